"""Tokenizing a corpus a piece at a time, with its documents and chats end to end, as training packs them."""

import math
import re
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

from fewbits._llm.corpus import PIECE, Corpus, Row
from fewbits._words import cause_of

#: A cut in the text is taken to change no more than this many tokens on either side.
_MARGIN = 16
#: How many earlier characters a piece is tokenized with. The longer ones are for long runs of digits, spaces and so on.
_CONTEXTS = (256, 1024, 4096, 16384)
#: JSON can spell half of a surrogate pair, which no tokenizer takes.
_SURROGATE = re.compile("[\ud800-\udfff]")


class _Piece(NamedTuple):
    text: str
    #: The position at which the next piece starts.
    stop: float
    #: The special tokens around it. They are None where its document goes on.
    before: list[int] | None
    after: list[int] | None


class Packer:
    def __init__(self, corpus: Corpus, tokenizer: Any) -> None:
        self._corpus, self._tokenizer = corpus, tokenizer
        marked, bare = tokenizer("a").input_ids, self._encode("a")
        first = next(n for n in range(len(marked) + 1) if marked[n : n + len(bare)] == bare)
        #: What the tokenizer puts around a text, such as BOS.
        self._before, self._after = marked[:first], marked[first + len(bare) :]
        #: The last row read, and its text. Many samples may come from one long document.
        self._row, self._text = Row(0, 0, ""), ""

    def row_at(self, position: float) -> Row:
        if not self._row.start <= position < self._row.stop:
            row = self._corpus.row_at(int(position))
            self._row, self._text = row, row.content if isinstance(row.content, str) else self._rendered(row)
        return self._row

    def tokens(self, position: float, count: int) -> tuple["array[int]", float]:
        """Return `count` tokens, or all that are left, and the position at which the unread text starts."""
        ids, history, skip = array("q"), "", None
        for piece in self._pieces(position):
            if skip is None:
                skip = _MARGIN if piece.before is None else 0
            if piece.before is not None:
                ids.extend(piece.before)
                history = ""
            self._extend(ids, history, piece.text)
            ids.extend(piece.after or ())
            history, position = history[-_CONTEXTS[-1] :] + piece.text, piece.stop
            if len(ids) >= skip + count + (_MARGIN if piece.after is None else 0):
                break
        return ids[skip or 0 :][:count], position

    def _pieces(self, position: float) -> Iterator[_Piece]:
        corpus, eos = self._corpus, self._tokenizer.eos_token_id
        while position < corpus.size:
            row = self.row_at(position)
            text, span = self._text, row.stop - row.start
            if corpus.is_one_document:
                before, after = self._before, self._after
                yield _Piece(text, row.stop, None if row.start else before, None if row.stop < corpus.size else after)
            else:
                # A chat's template has written its own special tokens.
                before, after = [], []
                if isinstance(row.content, str):
                    before, after = self._before, self._after or ([] if eos is None else [eos])
                count = math.ceil(len(text) / PIECE)
                for n in range(round((position - row.start) / span * count), count):
                    part = _SURROGATE.sub("\ufffd", text[n * PIECE : (n + 1) * PIECE])
                    stop = row.start + span * (n + 1) / count
                    yield _Piece(part, stop, None if n else before, None if n + 1 < count else after)
            position = row.stop

    def _extend(self, ids: "array[int]", history: str, text: str) -> None:
        """Append the tokens of `text`, as tokenizing it together with all that came before would give them.

        The end of `history` is tokenized with and without `text`. Where the two part, the new tokens replace the old.
        That is right if `ids` agrees with both for a margin before that point. If not, the context was too short.
        """
        for length in _CONTEXTS if history else ():
            old, new = self._encode(history[-length:]), self._encode(history[-length:] + text)
            same = next((n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
            tail = old[max(same - _MARGIN, 0) :]
            if (same >= _MARGIN or length >= len(history)) and ids[len(ids) - len(tail) :].tolist() == tail:
                ids[len(ids) - len(old) + same :] = array("q", new[same:])
                return
        ids.extend(self._encode(text))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def _rendered(self, row: Row) -> str:
        if not self._tokenizer.chat_template:
            raise ValueError(
                f"{self._corpus.where(row.start)} is a chat, but the model has no chat template. "
                "Give plain text, or rows with only a `text` field."
            )
        try:
            return str(self._tokenizer.apply_chat_template(row.content, tokenize=False))
        except Exception as error:  # A template can raise anything.
            where = self._corpus.where(row.start)
            raise ValueError(f"the model's chat template refuses {where}: {cause_of(error)}") from None
