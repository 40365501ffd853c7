"""Turning documents and chats into a model's tokens, end to end, as training packs them."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol

from fewbits._text.pieces import Chat, Piece, pieces_of
from fewbits._words import cause_of

#: A cut in the text is taken to change no more than this many tokens on either side.
MARGIN = 16
#: JSON can spell half of a surrogate pair, which no tokenizer takes.
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer(Protocol):
    #: The tokens that it has. A model's vocabulary may be padded beyond them.
    size: int
    eos: int | None
    has_chat_template: bool

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        """Special tokens that the text spells out are found in any case."""

    def render(self, messages: list[dict[str, Any]]) -> str:
        """Apply the chat template."""


def special_tokens_around(encode: Callable[..., list[int]]) -> tuple[list[int], list[int]]:
    """Return what a `Tokenizer.encode` puts before a text, such as BOS, and after it."""
    marked = encode("a", add_special=True)
    bare = encode("a", add_special=False)
    first = next(n for n in range(len(marked) + 1) if marked[n : n + len(bare)] == bare)
    return marked[:first], marked[first + len(bare) :]


class Packer:
    def __init__(self, tokenizer: Tokenizer, *, encloses_samples: bool = False, overwrites: bool = False) -> None:
        """With `encloses_samples`, special tokens stand only around a whole sample, as an embedding model expects.

        If it `overwrites`, a sample's opening takes the place of its first tokens, as BOS does in llama-perplexity.
        """
        self.overwrites = overwrites
        self._tokenizer = tokenizer
        before, after = special_tokens_around(tokenizer.encode)
        #: What each sample starts and ends with.
        self.opening = before
        self.closing = after if encloses_samples else []
        if not after and tokenizer.eos is not None:
            after = [tokenizer.eos]
        self._before_document = [] if encloses_samples else before
        self._after_document = [] if encloses_samples else after

    def tokens(self, pieces: Sequence[Piece]) -> list[int]:
        ids: list[int] = []
        closing: list[int] = []
        for run in _unbroken_runs(pieces):
            text = _SURROGATE.sub("\ufffd", "".join(piece.text for piece in run))
            own = self._tokenizer.encode(text)
            ids += closing
            if run[0].offset:
                own = own[MARGIN:]
            elif not run[0].is_templated:
                ids += self._before_document
            ids += own
            closing = [] if run[0].is_templated else self._after_document
        return ids

    def written_out(self, chat: Chat) -> list[Piece]:
        """Apply the chat template. The pieces share the chat's size, so that spacing need not wait for the template."""
        is_templated = self._tokenizer.has_chat_template
        if not is_templated and not chat.may_be_plain:
            raise ValueError(
                f"{chat.where} is a chat, but the model has no chat template. "
                "Give plain text, or rows with only a `text` field."
            )
        try:
            messages = _in_parts(chat.messages) if is_templated and self._wants_parts else chat.messages
            text = self._tokenizer.render(messages) if is_templated else "\n\n".join(chat.contents)
        except Exception as error:  # A template can raise anything.
            raise ValueError(f"the model's chat template refuses {chat.where}: {cause_of(error)}") from None
        share = chat.size / max(len(text), 1)
        return [piece._replace(size=piece.size * share, is_templated=is_templated) for piece in pieces_of(text)]

    @cached_property
    def _wants_parts(self) -> bool:
        """The templates of some vision-language models write nothing for content that is a string."""
        messages = [{"role": "user", "content": "fewbits"}]
        return not self._shows_content(messages) and self._shows_content(_in_parts(messages))

    def _shows_content(self, messages: list[dict[str, Any]]) -> bool:
        try:
            return "fewbits" in self._tokenizer.render(messages)
        except Exception:
            return False


def _in_parts(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [each | {"content": [{"type": "text", "text": each.get("content") or ""}]} for each in messages]


def _unbroken_runs(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    """Group the pieces that follow one another in one document."""
    run: list[Piece] = []
    for piece in pieces:
        if run and piece.offset != run[-1].offset + len(run[-1].text):
            yield run
            run = []
        run.append(piece)
    if run:
        yield run
