"""The ways to split text that llama.cpp knows by name. A tokenizer gets the name that splits a probe as it does."""

from typing import Any, NamedTuple

from tokenizers import Regex
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

#: It has what some pair of the known patterns splits differently.
PROBE = (
    "Hello,  world! I'M sure they'll say it's WE'VE: CamelCase, snake_case, HTTPServer a/b ...// (x)\r\n"
    "1 22 333 4444 1234567, 3.14 x  5 ½ ²\n\n\tnaïve café Привет 日本語のテキスト हिन्दी e\u0301 🙂!\n/ \n"
    "1. $a+b <= c^2 | `d` ~e x.y 한국어 中文、好。 “so” 12ab3  \n2.  end  "
)

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_CJK,
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)


class PreTokenizer(NamedTuple):
    name: str
    steps: Any
    #: Whether a word that is in the vocabulary skips the merges.
    ignores_merges: bool = False
    #: The steps of the tokenizers that llama.cpp has this name for, where its own differ from them.
    original_steps: Any = None


def _splitting(*patterns: str) -> Any:
    """Each pattern splits the pieces that the one before left."""
    splits = [Split(Regex(pattern), "isolated") for pattern in patterns]
    return Sequence([*splits, ByteLevel(add_prefix_space=False, use_regex=False)])


def _words(digits: str, marks: str = "", after_signs: str = r"[\r\n]*") -> str:
    letters = rf"{_BEFORE_WORD}[\p{{L}}{marks}]+"
    signs = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+{after_signs}"
    return "|".join([_CONTRACTIONS, letters, digits, signs, _SPACES])


def _cased_words(digits: str, ending: str = "") -> str:
    lower = f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{ending}"
    upper = f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{ending}"
    return "|".join([lower, upper, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


def known_pre_tokenizers() -> list[PreTokenizer]:
    return [
        PreTokenizer("gpt-2", _splitting(_GPT2)),
        PreTokenizer("smollm", _splitting(_DIGIT, _GPT2)),
        PreTokenizer("llama-bpe", _splitting(_words(_THREE_DIGITS)), ignores_merges=True),
        PreTokenizer("dbrx", _splitting(_words(_THREE_DIGITS))),
        PreTokenizer("qwen2", _splitting(_words(_DIGIT))),
        PreTokenizer("qwen35", _splitting(_words(_DIGIT, marks=r"\p{M}"))),
        PreTokenizer("seed-coder", _splitting(_words(_DIGIT, after_signs=""))),
        PreTokenizer("minicpm5", _splitting(_THREE_DIGITS, _words(r"\p{N}+")), ignores_merges=True),
        PreTokenizer("tekken", _splitting(_cased_words(_DIGIT)), ignores_merges=True),
        PreTokenizer("gpt-4o", _splitting(_cased_words(_THREE_DIGITS, f"{_CONTRACTIONS}?"))),
        PreTokenizer("poro-chat", _splitting(_BLOOM)),
        PreTokenizer("viking", _splitting(_BLOOM, _DIGIT)),
        PreTokenizer("deepseek-coder", _splitting(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
        PreTokenizer(
            "deepseek-llm", _splitting(*_DEEPSEEK_LLM, r"\p{N}+"), original_steps=_splitting(*_DEEPSEEK_LLM, _DIGIT)
        ),
        PreTokenizer("deepseek-v3", _splitting(*_DEEPSEEK_V3)),
    ]


def known_like(steps: Any, ignores_merges: bool) -> PreTokenizer | None:
    if steps is None:
        return None
    wanted = _pieces(steps)
    alike = [each for each in known_pre_tokenizers() if wanted in _ways_to_split(each)]
    return min(alike, key=lambda each: each.ignores_merges != ignores_merges, default=None)


def _ways_to_split(known: PreTokenizer) -> list[list[str]]:
    return [_pieces(steps) for steps in (known.steps, known.original_steps) if steps is not None]


def _pieces(steps: Any) -> list[str]:
    return [piece for piece, _ in steps.pre_tokenize_str(PROBE)]
