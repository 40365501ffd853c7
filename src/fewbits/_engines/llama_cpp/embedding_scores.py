"""The cosine between embedding models and a reference. It runs in llama.cpp's process."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._engines.llama_cpp.gguf_file import GgufFile
from fewbits._engines.llama_cpp.lineup import Lineup
from fewbits._engines.llama_cpp.model import Context, Model, context_for, llama_cpp
from fewbits._engines.llama_cpp.process import Progress
from fewbits._engines.llama_cpp.vocabulary import tokenize
from fewbits._engines.score import EmbeddingScore
from fewbits._engines.scoring import cosines_between
from fewbits._text.tokenizing import special_tokens_around

#: The samples are cut into pieces of these lengths in turn: a query, a sentence, and up to a paragraph.
#: Four samples of 512 tokens then give some 50 embeddings, and not four.
_PIECE_LENGTHS = (8, 16, 32, 16, 64, 8, 32, 128)


class _Original(NamedTuple):
    pieces: list[NDArray[Any]]
    #: For each piece, [1 or its tokens, width].
    embeddings: list[NDArray[np.float32]]


def score_embeddings(lineup: Lineup, tokens: NDArray[Any]) -> list[EmbeddingScore]:
    original = lineup.run(lineup.reference, partial(_record, _pieces(lineup.reference, tokens)))
    return [lineup.run(actual, partial(_score, original)) for actual in lineup.actuals]


def _record(pieces: list[NDArray[Any]], model: Model, progress: Progress) -> _Original:
    embeddings = list(_embed(model, pieces, progress))
    if not all(np.isfinite(each).all() for each in embeddings):
        raise ValueError(f"{model.label} gives embeddings that are not finite, so nothing can be scored against it")
    return _Original(pieces, embeddings)


def _score(original: _Original, model: Model, progress: Progress) -> EmbeddingScore:
    found = []
    for expected, actual in zip(original.embeddings, _embed(model, original.pieces, progress), strict=True):
        if actual.shape != expected.shape:
            raise ValueError(f"{model.label} cannot be scored: its embeddings' pooling or width is not the reference's")
        found.append(cosines_between(expected, actual))
    cosines = np.concatenate(found)
    return EmbeddingScore(
        cosine=float(cosines.mean()),
        worst_cosine=float(cosines.min()),
        embeddings=len(cosines),
        tokens=sum(map(len, original.pieces)),
        leaves_out_head=_ranks(model) or llama_cpp.llama_model_is_diffusion(model.pointer),
    )


def _pieces(file: GgufFile, samples: NDArray[Any]) -> list[NDArray[Any]]:
    """Each has the tokens around it that the model expects, such as [CLS] and [SEP]. None is longer than a sample."""
    opening, closing = special_tokens_around(partial(tokenize, file))
    body = samples[~np.isin(samples, opening + closing)]
    longest = max(1, samples.shape[1] - len(opening) - len(closing))
    pieces: list[NDArray[Any]] = []
    start = 0
    while start < len(body):
        stop = start + min(longest, _PIECE_LENGTHS[len(pieces) % len(_PIECE_LENGTHS)])
        pieces.append(np.array([*opening, *body[start:stop], *closing], np.int32))
        start = stop
    return pieces


def _embed(model: Model, pieces: list[NDArray[Any]], progress: Progress) -> Iterator[NDArray[np.float32]]:
    # A reranker's output is one number, which has no direction. So the embeddings that its head reads are compared.
    pooling = llama_cpp.LLAMA_POOLING_TYPE_NONE if _ranks(model) else llama_cpp.LLAMA_POOLING_TYPE_UNSPECIFIED
    with context_for(model, max(map(len, pieces)), embeddings=True, pooling_type=pooling) as context:
        for number, piece in enumerate(pieces, 1):
            context.clear()
            if llama_cpp.llama_model_has_encoder(model.pointer):
                context.encode(piece[None])
            else:
                context.decode(piece[None])
            yield _embeddings_in(context, len(piece)).copy()
            progress(number, len(pieces))


def _embeddings_in(context: Context, tokens: int) -> NDArray[np.float32]:
    if llama_cpp.llama_pooling_type(context.pointer) == llama_cpp.LLAMA_POOLING_TYPE_NONE:
        return context.embeddings(tokens)
    width = llama_cpp.llama_model_n_embd_out(context.model.pointer)
    return np.ctypeslib.as_array(llama_cpp.llama_get_embeddings_seq(context.pointer, 0), (1, width))


def _ranks(model: Model) -> bool:
    return model.setting("pooling_type") == str(llama_cpp.LLAMA_POOLING_TYPE_RANK)
