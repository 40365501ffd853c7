"""A tokenizer's vocabulary as a GGUF holds it, and the ways in which llama.cpp can be told to use it."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import gguf
from gguf import TokenType

from fewbits._targets.gguf.needs_converter import NeedsConverterError
from fewbits._targets.gguf.pre_tokenizers import PreTokenizer, known_like
from fewbits._targets.gguf.tokenizer_files import ModelTokenizer
from fewbits._targets.gguf.tokenizer_pieces import SPACE

#: If a model's name has "phi3" or "phi-3", llama.cpp strips the white space after all special tokens but these.
UNSTRIPPED_IN_PHI3 = frozenset({"<unk>", "<s>", "<|endoftext|>"})
#: llama.cpp's converter takes added tokens like these for control tokens, even if they are not marked as special.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]", re.DOTALL)
_BYTE = re.compile("<0x[0-9A-F]{2}>")
#: The converter's scores for tokens that no merge should make.
_SCORE_OF_ADDED, _SCORE_OF_PADDING = -1000.0, -10000.0


class Vocabulary(NamedTuple):
    """All that decides the ids which llama.cpp gives a text."""

    tokens: list[str]
    kinds: list[TokenType]
    #: For a byte-level tokenizer, which is merged by its list of merges.
    splitting: PreTokenizer | None = None
    #: For any other, which is merged by scores.
    scores: list[float] | None = None
    #: Whether a space goes before the text, and after each special token.
    prefixes_space: bool = False
    strips_like_phi3: bool = False

    def describe(self, writer: gguf.GGUFWriter, merges: list[list[str]]) -> None:
        writer.add_tokenizer_model("gpt2" if self.splitting else "llama")
        writer.add_tokenizer_pre(self.splitting.name if self.splitting else "default")
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.kinds)
        if self.scores is None:
            writer.add_token_merges([" ".join(pair) for pair in merges])
        else:
            writer.add_token_scores(self.scores)
            writer.add_add_space_prefix(self.prefixes_space)


def prefixes_space(tokenizer: ModelTokenizer) -> bool:
    """Whether the tokenizer puts a space before a plain text."""
    with_space = {tokenizer.ids.get(token) for token in (SPACE, f"{SPACE}a")}
    return tokenizer.byte_level is None and not with_space.isdisjoint(tokenizer.encode("a"))


def vocabularies(tokenizer: ModelTokenizer, size: int, has_chat: bool) -> Iterator[Vocabulary]:
    """Yield each way to describe the tokenizer, the likeliest to give its ids first."""
    tokens, kinds = _tokens_and_kinds(tokenizer, size)
    plain = Vocabulary(tokens, kinds)
    if tokenizer.byte_level is not None:
        splitting = _splitting(tokenizer)
        for strips in _ways_to_strip(tokenizer):
            yield plain._replace(splitting=splitting, strips_like_phi3=strips)
        return
    prefixes = [prefixes_space(tokenizer)]
    # Metaspace adds no space after a special token, or none before a space. llama.cpp adds one everywhere or nowhere.
    if has_chat and prefixes[0]:
        prefixes.append(False)
    ways = itertools.product(prefixes, _ways_to_strip(tokenizer), _ways_to_score(tokenizer, plain), _spellings(plain))
    for prefix, strips, scores, spelled in ways:
        yield spelled._replace(scores=scores, prefixes_space=prefix, strips_like_phi3=strips)


def _tokens_and_kinds(tokenizer: ModelTokenizer, size: int) -> tuple[list[str], list[TokenType]]:
    tokens = [f"[PAD{number}]" for number in range(size)]
    kinds = [TokenType.UNUSED] * size
    # Nearly all of a byte-level tokenizer's 100,000 or so tokens are plain, which is quick to tell.
    is_plain = tokenizer.byte_level is not None and not tokenizer.pieces
    normal = TokenType.NORMAL
    for token, number in tokenizer.ids.items():
        if 0 <= number < size:
            tokens[number] = token
            kinds[number] = normal if is_plain and token not in tokenizer.added else _kind(token, number, tokenizer)
        elif token not in tokenizer.added:
            raise ValueError(
                f"the tokenizer has ids up to {max(tokenizer.ids.values())}, and config.json's vocab_size is {size}. "
                "Give the model its own tokenizer."
            )
    return tokens, kinds


def _kind(token: str, number: int, tokenizer: ModelTokenizer) -> TokenType:
    if tokenizer.byte_level is None and _BYTE.fullmatch(token):
        return TokenType.BYTE
    is_piece = number < len(tokenizer.pieces) and tokenizer.pieces[number].text == token
    own = tokenizer.pieces[number].kind if is_piece else TokenType.NORMAL
    if own in (TokenType.UNKNOWN, TokenType.CONTROL) and token not in tokenizer.listed:
        return own
    if (added := tokenizer.added.get(token)) is not None:
        return TokenType.CONTROL if added.special or _LOOKS_SPECIAL.fullmatch(token) else TokenType.USER_DEFINED
    # llama.cpp may put a space after a token that it cuts out, and a single character is found without that.
    if own is TokenType.USER_DEFINED and (tokenizer.merges or len(token) == 1):
        return TokenType.NORMAL
    return own


def _splitting(tokenizer: ModelTokenizer) -> PreTokenizer:
    assert tokenizer.byte_level is not None
    splitting = known_like(tokenizer.byte_level.pre_tokenizer, tokenizer.byte_level.model.ignore_merges)
    if splitting is None:
        raise NeedsConverterError(
            f"the tokenizer's {tokenizer.steps} is a pre-tokenizer that splits text in no way that fewbits knows "
            "llama.cpp to have a name for"
        )
    return splitting


def _ways_to_strip(tokenizer: ModelTokenizer) -> list[bool]:
    flags = [token.rstrip for text, token in tokenizer.added.items() if text not in UNSTRIPPED_IN_PHI3]
    # Under Phi-3's name, llama.cpp fails to load a vocabulary that lacks one of these.
    if not any(flags) or not {"</s>", *UNSTRIPPED_IN_PHI3} <= tokenizer.ids.keys():
        return [False]
    return [True, False] if flags.count(True) > flags.count(False) else [False, True]


def _ways_to_score(tokenizer: ModelTokenizer, vocabulary: Vocabulary) -> list[list[float]]:
    """llama.cpp joins the neighbours whose result scores highest, which is what the order of the merges records."""
    results = list(dict.fromkeys("".join(pair) for pair in tokenizer.merges))
    ways = []
    if tokenizer.pieces:
        own = {piece.text: piece.score for piece in tokenizer.pieces}
        in_order = [own.get(token, _SCORE_OF_ADDED) for token in results if token not in tokenizer.added]
        if all(earlier >= later for earlier, later in itertools.pairwise(in_order)):
            own |= dict.fromkeys(tokenizer.listed | (tokenizer.added.keys() - own.keys()), _SCORE_OF_ADDED)
            ways.append([own.get(token, _SCORE_OF_PADDING) for token in vocabulary.tokens])
    if tokenizer.merges or not ways:
        ranks = {token: rank for rank, token in enumerate(results)}
        ways.append([-float(ranks.get(token, len(ranks))) for token in vocabulary.tokens])
    return ways


def _spellings(vocabulary: Vocabulary) -> list[Vocabulary]:
    """llama.cpp seeks an added token in the raw text and prints it as it is, but Gemma's runs of spaces are escaped.

    Either they get real spaces, as in the converter's files, or they are left to the merges.
    """
    escaped = [
        number
        for number, token in enumerate(vocabulary.tokens)
        if SPACE in token and vocabulary.kinds[number] is TokenType.USER_DEFINED
    ]
    if not escaped:
        return [vocabulary]
    tokens = list(vocabulary.tokens)
    kinds = list(vocabulary.kinds)
    for number in escaped:
        tokens[number] = tokens[number].replace(SPACE, " ")
        kinds[number] = TokenType.NORMAL
    merged = vocabulary._replace(kinds=kinds)
    # llama.cpp aborts on a vocabulary that has a token twice.
    return [vocabulary._replace(tokens=tokens), merged] if len(set(tokens)) == len(tokens) else [merged]
