"""Tokenizing a text as llama.cpp would from a GGUF's keys. llama.cpp itself is no dependency."""

import copy
import math
import string
from collections.abc import Callable, Mapping
from itertools import pairwise

from gguf import TokenType
from tokenizers import Tokenizer

from fewbits._targets.gguf.pre_tokenizers import PreTokenizer
from fewbits._targets.gguf.tokenizer_pieces import SPACE, split_at
from fewbits._targets.gguf.tokenizer_vocabulary import UNSTRIPPED_IN_PHI3, Vocabulary

Encoder = Callable[[str], list[int]]

_CUT_OUT = TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN


def llama_cpp_encoder(vocabulary: Vocabulary, byte_level: Tokenizer | None) -> Encoder:
    """Cut out the special tokens, and encode what lies between them. `byte_level` supplies a list of merges."""
    ids = {token: number for number, token in enumerate(vocabulary.tokens)}
    special = [token for token, kind in zip(vocabulary.tokens, vocabulary.kinds, strict=True) if kind in _CUT_OUT]
    if byte_level is not None and vocabulary.splitting is not None:
        encode_between = _by_merges(byte_level, vocabulary.splitting)
    else:
        encode_between = _by_scores(ids, vocabulary.scores or [], vocabulary.prefixes_space)

    def encode(text: str) -> list[int]:
        parts = split_at(special, text)
        result = encode_between(parts[0])
        for token, following in zip(parts[1::2], parts[2::2], strict=True):
            if vocabulary.strips_like_phi3 and token not in UNSTRIPPED_IN_PHI3:
                following = following.lstrip(string.whitespace)
            result += [ids[token], *encode_between(following)]
        return result

    return encode


def _by_merges(tokenizer: Tokenizer, splitting: PreTokenizer) -> Encoder:
    model = tokenizer.model
    if model.ignore_merges != splitting.ignores_merges:
        model = copy.deepcopy(model)
        model.ignore_merges = splitting.ignores_merges
    return lambda text: [each.id for word, _ in splitting.steps.pre_tokenize_str(text) for each in model.tokenize(word)]


def _by_scores(ids: Mapping[str, int], scores: list[float], prefixes_space: bool) -> Encoder:
    """SentencePiece's way: join the neighbours whose result scores highest, and spell what is left in bytes."""

    def pair_scores(symbols: list[str]) -> list[float]:
        return [scores[ids[left + right]] if left + right in ids else -math.inf for left, right in pairwise(symbols)]

    def encode(text: str) -> list[int]:
        if text and prefixes_space:
            text = f" {text}"
        symbols = list(text.replace(" ", SPACE))
        pairs = pair_scores(symbols)
        while (best := max(pairs, default=-math.inf)) > -math.inf:
            place = pairs.index(best)
            symbols[place : place + 2] = [symbols[place] + symbols[place + 1]]
            first = max(place - 1, 0)
            pairs[first : place + 2] = pair_scores(symbols[first : place + 2])
        spelled = ([each] if each in ids else [f"<0x{byte:02X}>" for byte in each.encode()] for each in symbols)
        return [ids.get(token, -1) for tokens in spelled for token in tokens]

    return encode
