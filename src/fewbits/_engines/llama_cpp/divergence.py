"""Scoring GGUFs against a reference, as llama.cpp runs them."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._engines.llama_cpp.gguf_file import GgufFile
from fewbits._engines.llama_cpp.process import Progress, in_llama_cpp
from fewbits._engines.score import EmbeddingScore, Score
from fewbits._progress import Stage, begin

EVERY_POSITION = slice(None)
_RECORD = "log_probabilities"


def as_llama_perplexity(length: int) -> slice:
    """Return the positions that llama-perplexity scores: a sample's second half, but for its last token."""
    return slice(length // 2, length - 1)


def score(
    reference: GgufFile,
    actuals: Sequence[GgufFile],
    tokens: NDArray[Any],
    spill: Path | None,
    progress: Progress,
    positions: slice = EVERY_POSITION,
) -> list[Score | EmbeddingScore]:
    """Score each of `actuals` on `tokens`, which is [samples, length]. Outputs that are not finite make its score NaN.

    The reference runs once, and its log-probabilities at `positions` wait in the folder `spill`. An embedding model
    and an encoder-decoder model have no use for `positions`.
    """
    for actual in actuals:
        if actual.embeds != reference.embeds:
            embedder, other = (actual, reference) if actual.embeds else (reference, actual)
            raise ValueError(f"{embedder.label} gives embeddings and {other.label} logits, which cannot be compared")
    begin(Stage.SCORE)
    folder = Path(spill or tempfile.gettempdir()).absolute()
    work = partial(_score, reference, list(actuals), tokens, folder, positions)
    return in_llama_cpp(reference.label, work, progress)


def is_recorded(folder: Path) -> bool:
    return _RECORD in KeptFiles(folder).names


def record(reference: GgufFile, tokens: NDArray[Any], folder: Path, progress: Progress) -> None:
    """Keep a language model's log-probabilities in `folder`, for files that are made of it later, one by one."""
    begin(Stage.SCORE)
    in_llama_cpp(reference.label, partial(_record, reference, tokens, folder.absolute()), progress)


def score_on_record(actual: GgufFile, tokens: NDArray[Any], folder: Path, progress: Progress) -> Score:
    """The file must have the vocabulary of the model whose `record` is in `folder`."""
    begin(Stage.SCORE)
    return in_llama_cpp(actual.label, partial(_score_on_record, actual, tokens, folder.absolute()), progress)


# The rest runs in llama.cpp's process.


def _record(reference: GgufFile, tokens: NDArray[Any], folder: Path) -> None:
    from fewbits._engines.llama_cpp import logit_scores
    from fewbits._engines.llama_cpp.lineup import Lineup

    kept = KeptFiles(folder)
    with kept.writing(_RECORD) as codes:
        logit_scores.record_logits(Lineup(reference, [], tokens), tokens, codes, folder)
    kept.commit()


def _score_on_record(actual: GgufFile, tokens: NDArray[Any], folder: Path) -> Score:
    from fewbits._engines.llama_cpp import logit_scores
    from fewbits._engines.llama_cpp.lineup import Lineup

    with (folder / _RECORD).open("rb") as codes:
        return logit_scores.score_on_record(Lineup(actual, [], tokens), tokens, codes)


def _score(
    reference: GgufFile, actuals: list[GgufFile], tokens: NDArray[Any], spill: Path, positions: slice
) -> list[Score | EmbeddingScore]:
    from fewbits._engines.llama_cpp.embedding_scores import score_embeddings
    from fewbits._engines.llama_cpp.lineup import Lineup
    from fewbits._engines.llama_cpp.logit_scores import score_logits

    lineup = Lineup(reference, actuals, tokens)
    if reference.embeds:
        return [*score_embeddings(lineup, tokens)]
    return [*score_logits(lineup, tokens, positions, spill)]
