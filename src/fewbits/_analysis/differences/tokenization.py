"""What two tokenizers must agree on, whether they come from a folder or a GGUF."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from tokenizers.decoders import ByteLevel

from fewbits._analysis.differences.difference import Difference, contrast
from fewbits._report.gaps import DIFFERS
from fewbits._words import counted

TOKENIZER = "tokenizer"

Encoder = Callable[[str], list[int]]

#: Words of the vocabulary that are tokenized as a probe, and how many of them make one text.
_MOST_WORDS = 2000
_WORDS_IN_A_TEXT = 10
_SPACE_MARKS = "\u2581\u0120"
#: As a byte-level tokenizer spells them.
_WORD = re.compile("\u0120?[A-Za-z]+")
_ASCII = re.compile("[!-~\u0109\u010a\u010d\u0120]+")
#: Converters disagree on which of these are special, and a text has them only on purpose.
_TAG = re.compile(r"\s*[<\[].*[>\]]|\s*", re.DOTALL)


class Tokenization(NamedTuple):
    #: By id, without those that only pad the vocabulary.
    tokens: Mapping[int, str]
    #: The ids of the tokens that are cut out of a text before it is split.
    special: frozenset[int]
    #: The ids that go around a text.
    before: list[int]
    after: list[int]
    #: The ids of a chat template's `bos_token` and `eos_token`, under "bos" and "eos".
    named: Mapping[str, int]
    #: For a byte-level tokenizer. Others' merges are derived from scores, and converters order ties differently.
    merges: list[str] | None


def differs(detail: str) -> Difference:
    return Difference(TOKENIZER, DIFFERS, detail)


def vocabulary_difference(reference: Tokenization, actual: Tokenization, size: int | None = None) -> Difference | None:
    """A special token whose id is `size` or more has no embedding, so a side may lack it."""
    expected, found = (_spelled(side.tokens) for side in (reference, actual))
    special = reference.special | actual.special
    numbers = [n for n in sorted(expected.keys() | found.keys()) if size is None or n < size or n not in special]
    if changed := [number for number in numbers if expected.get(number) != found.get(number)]:
        example = f"id {changed[0]} is {contrast(reference.tokens.get(changed[0]), actual.tokens.get(changed[0]))}"
        return differs(f"its vocabulary differs in {counted(len(changed), 'token')}: {example}")
    for number in numbers:
        token = expected[number]
        if number in reference.special and number not in actual.special and token.strip():
            return differs(f"{token!r} is no special token in it")
        if number in actual.special and number not in reference.special and not _TAG.fullmatch(token):
            return differs(f"{token!r} is a special token only in it")
    if reference.merges is not None and actual.merges is not None and reference.merges != actual.merges:
        return differs("its merges are not the same")
    return None


def framing_differences(reference: Tokenization, actual: Tokenization) -> Iterator[Difference]:
    if reference.before != actual.before:
        detail = f"the ids before a text are {contrast(reference.before, actual.before)}"
        name = "bos_token_id" if reference.before and actual.before else "add_bos_token"
        yield Difference(name, DIFFERS, detail, (TOKENIZER,))
    if reference.after != actual.after:
        detail = f"the ids after a text are {contrast(reference.after, actual.after)}"
        yield Difference("add_eos_token", DIFFERS, detail, (TOKENIZER,))


def vocabulary_as_texts(tokenization: Tokenization) -> list[str]:
    """Texts from all over the vocabulary, which bring out merges and splits that a few sentences would not."""
    ordinary = [token for number, token in sorted(tokenization.tokens.items()) if number not in tokenization.special]
    words = _some([word for token in ordinary if (word := token.lstrip(_SPACE_MARKS)).isascii() and word.isalpha()])
    texts = [" ".join(words[start : start + _WORDS_IN_A_TEXT]) for start in range(0, len(words), _WORDS_IN_A_TEXT)]
    if tokenization.merges:
        # Ways to split text disagree about digits, signs and white space.
        decoder = ByteLevel()
        others = _some([token for token in ordinary if not _WORD.fullmatch(token) and _ASCII.fullmatch(token)])
        texts += [decoder.decode([token]) for token in others]
    return texts


def _some(tokens: list[str]) -> list[str]:
    return tokens[:: 1 + len(tokens) // _MOST_WORDS]


def splitting_difference(
    reference: Encoder, actual: Encoder, texts: Iterable[str], tokens: Mapping[int, str]
) -> Difference | None:
    for text in texts:
        expected, found = reference(text), actual(text)
        if expected != found:
            pairs = enumerate(zip(expected, found, strict=False))
            start = next((place for place, (one, other) in pairs if one != other), min(len(expected), len(found)))
            shown = ([tokens.get(number, "?") for number in ids[start : start + 3]] for ids in (expected, found))
            return differs(f"it splits text differently, as into {contrast(*shown)}")
    return None


def _spelled(tokens: Mapping[int, str]) -> dict[int, str]:
    """llama.cpp's converter writes a space for SentencePiece's mark in added tokens."""
    return {number: token.replace("\u2581", " ") for number, token in tokens.items()}
