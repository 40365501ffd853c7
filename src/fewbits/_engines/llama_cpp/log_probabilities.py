"""Log-probabilities in 16 bits, and the KL between two models'.

A logit is stored as its distance below the row's largest, in steps of 1/1024 of a nat. Both models are rounded so,
and equal logits therefore have a KL of exactly 0. The rounding adds about 1e-7 to any other.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._kernels.cpu import pool

Codes = NDArray[np.uint16]

_STEPS_IN_NAT = 1024
#: 64 nats below the top. Whatever is less likely, or masked with minus infinity, counts as this.
_DEEPEST = 65535
#: A thread takes about this many logits at a time, which stay in its cache between passes.
_PIECE = 1 << 16


class Predictions(NamedTuple):
    """Of some positions."""

    #: [positions, vocabulary]
    codes: Codes
    top_tokens: NDArray[np.intp]
    #: False where the logits hold NaN or plus infinity, or rule out every token.
    is_finite: NDArray[np.bool_]


def predictions_from(logits: NDArray[np.float32]) -> Predictions:
    codes = np.empty(logits.shape, np.uint16)
    top_tokens = np.empty(len(logits), np.intp)

    def encode(rows: slice) -> None:
        piece = logits[rows]
        top_tokens[rows] = piece.argmax(axis=1)  # NaN counts as the largest.
        with np.errstate(all="ignore"):
            steps = np.take_along_axis(piece, top_tokens[rows, None], axis=1) - piece
            steps *= _STEPS_IN_NAT
            np.minimum(steps, _DEEPEST, out=steps)
            codes[rows] = np.rint(steps, out=steps)

    pool.run(encode, _pieces(logits))
    return Predictions(codes, top_tokens, np.isfinite(logits[np.arange(len(logits)), top_tokens]))


def compare(
    original_codes: Codes, original_top_tokens: NDArray[Any], actual: Predictions, labels: NDArray[Any]
) -> NDArray[np.float64]:
    """Return [4, positions]: the KL, whether the top token is the same, and each model's log-likelihood."""

    def figures(rows: slice) -> NDArray[np.float64]:
        original_logits = _logits(original_codes[rows])
        actual_logits = _logits(actual.codes[rows])
        weights = np.exp(original_logits)
        original_total = weights.sum(axis=1).astype(np.float64)
        actual_total = np.exp(actual_logits).sum(axis=1).astype(np.float64)

        every = np.arange(len(weights))
        same_top = (actual.top_tokens[rows] == original_top_tokens[rows]).astype(np.float64)
        original_likelihoods = original_logits[every, labels[rows]] - np.log(original_total)
        likelihoods = actual_logits[every, labels[rows]] - np.log(actual_total)

        gaps = np.subtract(original_logits, actual_logits, out=original_logits)
        mean_gap = np.multiply(gaps, weights, out=gaps).sum(axis=1) / original_total
        kl = mean_gap + np.log(actual_total / original_total)
        return np.stack([kl, same_top, original_likelihoods, likelihoods])

    found = np.concatenate(pool.run(figures, _pieces(original_codes)), axis=1)
    kl, same_top, _, likelihoods = found
    kl[~actual.is_finite] = np.nan
    same_top[~actual.is_finite] = 0
    likelihoods[~actual.is_finite] = np.nan
    return found


def _logits(codes: Codes) -> NDArray[np.float32]:
    return np.multiply(codes, np.float32(-1 / _STEPS_IN_NAT), dtype=np.float32)


def _pieces(rows: NDArray[Any]) -> list[slice]:
    count = max(1, _PIECE // rows.shape[1])
    return [slice(start, start + count) for start in range(0, len(rows), count)]
