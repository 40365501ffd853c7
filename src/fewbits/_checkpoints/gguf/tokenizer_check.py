"""Tokenizing probe texts as llama.cpp would from a GGUF's keys, and comparing that with the model's own tokenizer."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from fewbits._checkpoints.gguf.pre_tokenizers import PreTokenizer

SPACE = "\u2581"
_SENTENCES = (
    "The quick brown fox jumps over the lazy dog, and it doesn't stop.",
    'In 1969, NASA\'s Apollo 11 flew 384,400 km; Armstrong said: "one small step".',
    "def area(r):\n    return 3.14159 * r**2  # square metres\n\nprint(area(2))\n",
    "Über den naïven Señor: ½ ﬁn. Привет, мир! 日本語のテキスト 🙂",
)
_LEADING_SPACES = " The cat", "  The cat"
_FLAGS = "rstrip", "lstrip", "single_word"

Encoder = Callable[[str], list[int]]


class LlamaCpp(NamedTuple):
    """It cuts out the special tokens, and encodes what lies between them."""

    special: Mapping[str, int]
    #: Those special tokens that take the white space after them along.
    stripping: frozenset[str]
    encode_between: Encoder

    def encode(self, text: str) -> list[int]:
        present = sorted((token for token in self.special if token in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        ids = []
        for number, piece in enumerate(pieces):
            piece = piece.lstrip() if number % 2 == 0 and number and pieces[number - 1] in self.stripping else piece
            ids += [self.special[piece]] if number % 2 else self.encode_between(piece) if piece else []
        return ids


def by_merges(tokenizer: Tokenizer, splitting: PreTokenizer) -> Encoder:
    model = tokenizer.model
    if model.ignore_merges != splitting.ignores_merges:
        model = copy.deepcopy(model)
        model.ignore_merges = splitting.ignores_merges
    return lambda text: [each.id for word, _ in splitting.steps.pre_tokenize_str(text) for each in model.tokenize(word)]


def by_scores(ids: Mapping[str, int], scores: list[float], prefixes_space: bool) -> Encoder:
    """SentencePiece's way: join the neighbours whose result scores highest, and spell what is left in bytes."""

    def encode(text: str) -> list[int]:
        symbols = [*(" " * prefixes_space + text).replace(" ", SPACE)]
        while joins := [(scores[ids[a + b]], -place) for place, (a, b) in enumerate(pairwise(symbols)) if a + b in ids]:
            place = -max(joins)[1]
            symbols[place : place + 2] = [symbols[place] + symbols[place + 1]]
        spelled = ([each] if each in ids else [f"<0x{byte:02X}>" for byte in each.encode()] for each in symbols)
        return [ids.get(token, -1) for tokens in spelled for token in tokens]

    return encode


def sentence_that_differs(tokenizer: Tokenizer, llama: LlamaCpp) -> str | None:
    return next(_differences(tokenizer, llama, _SENTENCES), None)


def warnings_for(tokenizer: Tokenizer, described: Mapping[str, Any], llama: LlamaCpp) -> list[str]:
    """One for each setting by which leading spaces, or the text around special tokens, get other ids."""
    spacing, found = _spacing_setting(described), {}
    if example := next(_differences(tokenizer, llama, _LEADING_SPACES), None):
        found[f"{spacing}, at the start of a text"] = example
    # One token of each kind stands for the others.
    kinds = {
        (*(token[flag] for flag in _FLAGS), token["normalized"], token["special"]): token
        for token in reversed(described["added_tokens"])
        if token["content"] in llama.special
    }
    for token in kinds.values():
        text, flags = token["content"], " and ".join(flag for flag in _FLAGS if token[flag])
        probes = f"{text}The cat", f"the cat {text} sat", f"the{text}cat", f"the cat{text}\nsat"
        if example := next(_differences(tokenizer, llama, probes), None):
            setting = f"{flags} on {text}" if flags else f"{spacing}, beside special tokens as in a chat"
            found.setdefault(setting, example)
    return [f"Warning: llama.cpp cannot follow the tokenizer's {setting}: {text}." for setting, text in found.items()]


def _differences(tokenizer: Tokenizer, llama: LlamaCpp, texts: tuple[str, ...]) -> Iterator[str]:
    for text in texts:
        ours, theirs = tokenizer.encode(text, add_special_tokens=False).ids, llama.encode(text)
        if ours != theirs:
            start = next((n for n, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), 0)
            shown = ([tokenizer.id_to_token(max(n, 0)) for n in ids[start : start + 3]] for ids in (theirs, ours))
            yield f"in {text!r} it finds {next(shown)}, where transformers finds {next(shown)}"


def _spacing_setting(described: Mapping[str, Any]) -> str:
    for step in (steps := steps_of(described)):
        if step["type"] == "Metaspace":
            return f"Metaspace prepend_scheme={step.get('prepend_scheme')} (see legacy in tokenizer_config.json)"
    return f"{' + '.join(step['type'] for step in steps)} on normalized tokens"


def steps_of(described: Mapping[str, Any]) -> list[Any]:
    """The normalizers and pre-tokenizers of a tokenizer.json."""
    stages = [step for step in (described["normalizer"], described["pre_tokenizer"]) if step]
    return [step for stage in stages for step in stage.get("normalizers", stage.get("pretokenizers", [stage]))]
