"""Comparing the ids that llama.cpp would give sample texts with the model's own, and naming the cause of a gap."""

import copy
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from tokenizers import decoders

from fewbits._targets.gguf.pre_tokenizers import PROBE
from fewbits._targets.gguf.tokenizer_files import ModelTokenizer
from fewbits._targets.gguf.tokenizer_imitation import llama_cpp_encoder
from fewbits._targets.gguf.tokenizer_vocabulary import Vocabulary, prefixes_space

_SENTENCES = (
    "The quick brown fox jumps over the lazy dog, and it doesn't stop.",
    'In 1969, NASA\'s Apollo 11 flew 384,400 km; Armstrong said: "one small step".',
    "def area(r):\n    if r:\n        return 3.14159 * r**2  # square   metres\n\nprint(area(2))\n",
    "Über den naïven Señor: ½ ﬁn. Привет, мир! 日本語のテキスト 🙂",
    # llama.cpp never composes accents, and nearly all text comes composed.
    unicodedata.normalize("NFC", PROBE),
)
_FLAGS = "rstrip", "lstrip", "single_word"
_MOST_WORDS = 20


class Chat(NamedTuple):
    """As the model's template gives it, and as llama.cpp renders that with the file's first and end tokens."""

    own: str
    in_llama_cpp: str


def difference(tokenizer: ModelTokenizer, vocabulary: Vocabulary, chats: list[Chat]) -> str | None:
    """Name the setting by which plain text or a chat gets other ids, with an example."""
    encode = llama_cpp_encoder(vocabulary, tokenizer.byte_level)
    # Where a chat needs llama.cpp to add no space, a plain prompt has to bring its own.
    lead = " " if prefixes_space(tokenizer) and not vocabulary.prefixes_space else ""
    for text, setting in _plain_texts(tokenizer, vocabulary):
        expected, found = tokenizer.encode(text), encode(lead + text)
        if expected != found:
            return f"{setting}: in {text[:70]!r} {_example(tokenizer, expected, found)}"
    for chat in chats:
        expected, found = tokenizer.encode(chat.own), encode(chat.in_llama_cpp)
        if expected != found:
            setting = _setting_in_chat(tokenizer, len(vocabulary.tokens), chat, expected, found)
            return f"{setting}: in a chat {_example(tokenizer, expected, found)}"
    return None


def _plain_texts(tokenizer: ModelTokenizer, vocabulary: Vocabulary) -> Iterator[tuple[str, str]]:
    """Yield texts, each with the setting that is to blame if it differs."""
    for text in _SENTENCES:
        yield text, tokenizer.steps
    for word in _words_that_merges_miss(tokenizer, vocabulary):
        yield word, "ignore_merges"
    # Words that were added to the vocabulary occur in plain text. One of each kind stands for the others.
    words = {
        (*(getattr(token, flag) for flag in _FLAGS), token.normalized): text
        for text, token in tokenizer.added.items()
        if text.strip().isalnum() and not token.special and tokenizer.ids[text] < len(vocabulary.tokens)
    }
    for word in words.values():
        for text in (f"the {word} sat", f"the{word}cat"):
            yield text, _flags_on(tokenizer, word) or f"added token {word!r} with its {tokenizer.steps}"


def _words_that_merges_miss(tokenizer: ModelTokenizer, vocabulary: Vocabulary) -> list[str]:
    """Find tokens that only a look-up of the whole word gives, if just one of the two tokenizers looks words up."""
    own, splitting = tokenizer.byte_level, vocabulary.splitting
    if own is None or splitting is None or own.model.ignore_merges == splitting.ignores_merges:
        return []
    model = copy.deepcopy(own.model)
    model.ignore_merges = False
    missed = (token for token in tokenizer.ids if token not in tokenizer.added and len(model.tokenize(token)) > 1)
    texts = (decoders.ByteLevel().decode([token]) for token in sorted(missed))
    return [text for text in texts if len(splitting.steps.pre_tokenize_str(text)) == 1][:_MOST_WORDS]


def _setting_in_chat(tokenizer: ModelTokenizer, size: int, chat: Chat, expected: list[int], found: list[int]) -> str:
    if chat.own != chat.in_llama_cpp:
        return "post_processor, which adds another token than the chat template's bos_token or eos_token"
    start = _first_difference(expected, found)
    nearby = slice(max(start - 1, 0), start + 2)
    for token in _spelled(tokenizer, expected[nearby] + found[nearby]):
        if flags := _flags_on(tokenizer, token):
            return flags
    for token in _spelled(tokenizer, expected[nearby]):
        if tokenizer.ids.get(token, 0) >= size:
            return f"added token {token}, for which the model has no embedding"
    # A normalizer that puts a space before the text also puts one before such a token, which is then missed elsewhere.
    for token in _spelled(tokenizer, found[nearby]):
        if token in tokenizer.added and tokenizer.added[token].normalized:
            return f"normalized on {token}, with its {tokenizer.steps}"
    return tokenizer.steps


def _flags_on(tokenizer: ModelTokenizer, token: str) -> str | None:
    flags = [flag for flag in _FLAGS if token in tokenizer.added and getattr(tokenizer.added[token], flag)]
    return f"{' and '.join(flags)} on {token}" if flags else None


def _example(tokenizer: ModelTokenizer, expected: list[int], found: list[int]) -> str:
    start = max(_first_difference(expected, found) - 1, 0)
    shown = slice(start, start + 4)
    return f"it finds {_spelled(tokenizer, found[shown])}, and the model expects {_spelled(tokenizer, expected[shown])}"


def _first_difference(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(first), len(second)))


def _spelled(tokenizer: ModelTokenizer, ids: list[int]) -> list[str]:
    tokens = {number: token for token, number in tokenizer.ids.items() if number in ids}
    return [tokens.get(number, "?") for number in ids]
