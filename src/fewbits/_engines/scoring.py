"""The arithmetic of a score, from figures for each token or embedding. It knows nothing of what ran the models."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._engines.score import Score

#: Neighbouring tokens' errors go together, so the standard error is that of the means of runs of this many.
_RUN = 64


class TokenFigures(NamedTuple):
    """Each is [samples, scored positions]."""

    kl: NDArray[Any]
    same_top: NDArray[Any]
    #: Of the next token, in each model. A position that has no next token is left off the end.
    original_log_likelihoods: NDArray[Any]
    log_likelihoods: NDArray[Any]


def score_of(figures: TokenFigures) -> Score:
    """A token's KL that is NaN makes the mean, the percentile and the largest NaN."""
    kl = figures.kl.astype(np.float64).ravel()
    runs = np.array_split(kl, max(2, len(kl) // _RUN))
    with np.errstate(all="ignore"):
        means = np.array([run.sum() / len(run) for run in runs])
        return Score(
            kl=_not_negative(kl.mean()),
            standard_error=float(means.std(ddof=1)) / math.sqrt(len(means)),
            same_top=float(figures.same_top.mean(dtype=np.float64)),
            original_perplexity=_perplexity(figures.original_log_likelihoods),
            perplexity=_perplexity(figures.log_likelihoods),
            tokens=len(kl),
            kl_p99=_not_negative(np.percentile(kl, 99)),
            kl_max=_not_negative(kl.max()),
        )


def _not_negative(kl: Any) -> float:
    return float(np.maximum(kl, 0.0))


def _perplexity(log_likelihoods: NDArray[Any]) -> float:
    return float(np.exp(-log_likelihoods.sum(dtype=np.float64) / log_likelihoods.size))


def cosines_between(original: NDArray[Any], actual: NDArray[Any]) -> NDArray[np.float64]:
    """Both are [embeddings, width]. Equal ones give exactly 1, a zero gives 0, and one that is not finite NaN."""
    original = original.astype(np.float64)
    actual = actual.astype(np.float64)
    with np.errstate(all="ignore"):
        norms = np.linalg.norm(original, axis=1) * np.linalg.norm(actual, axis=1)
        cosines = np.where(norms == 0, 0.0, (original * actual).sum(axis=1) / norms)
    return np.where((original == actual).all(axis=1), 1.0, cosines.clip(-1, 1))
