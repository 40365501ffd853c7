"""The ways to split text that llama.cpp knows by name. A tokenizer gets the name that splits a probe as it does."""

from typing import Any, NamedTuple

from tokenizers import Regex
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

_CONTRACTIONS, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER, _BEFORE = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
#: Each line has what some pair of the known patterns splits differently.
_PROBE = (
    "Hello,  world! I'M sure they'll say it's WE'VE: CamelCase, snake_case, HTTPServer a/b ...// (x)\r\n"
    "1 22 333 4444 1234567, 3.14 x  5 ½ ²\n\n\tnaïve café Привет 日本語のテキスト हिन्दी e\u0301 🙂!\n/ \n  end  "
)


class PreTokenizer(NamedTuple):
    name: str
    steps: Any
    #: Whether a word that is in the vocabulary skips the merges.
    ignores_merges: bool = False


def _by_pattern(*branches: str) -> Any:
    return Sequence([Split(Regex("|".join((*branches, _SPACES))), "isolated"), ByteLevel(False, use_regex=False)])


def _by_words(digits: str, marks: str = "") -> Any:
    letters, others = rf"{_BEFORE}[\p{{L}}{marks}]+", rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*"
    return _by_pattern(_CONTRACTIONS, letters, digits, others)


def _by_case(digits: str, ending: str = "") -> Any:
    words = f"{_BEFORE}{_UPPER}*{_LOWER}+{ending}", f"{_BEFORE}{_UPPER}+{_LOWER}*{ending}"
    return _by_pattern(*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*")


def known_like(steps: Any, ignores_merges: bool) -> PreTokenizer | None:
    known = (
        PreTokenizer("gpt-2", ByteLevel(False)),
        PreTokenizer("smollm", Sequence([Digits(True), ByteLevel(False)])),
        PreTokenizer("llama-bpe", _by_words(r"\p{N}{1,3}"), ignores_merges=True),
        PreTokenizer("dbrx", _by_words(r"\p{N}{1,3}")),
        PreTokenizer("qwen2", _by_words(r"\p{N}")),
        PreTokenizer("qwen35", _by_words(r"\p{N}", r"\p{M}")),
        PreTokenizer("tekken", _by_case(r"\p{N}"), ignores_merges=True),
        PreTokenizer("gpt-4o", _by_case(r"\p{N}{1,3}", f"{_CONTRACTIONS}?")),
    )
    alike = [each for each in known if steps is not None and _pieces(each.steps) == _pieces(steps)]
    return min(alike, key=lambda each: each.ignores_merges != ignores_merges, default=None)


def _pieces(steps: Any) -> list[str]:
    return [piece for piece, _ in steps.pre_tokenize_str(_PROBE)]
