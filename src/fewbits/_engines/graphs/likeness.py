"""Whether one array could be another one quantized."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

#: Rounding normal values to one bit leaves a correlation of 0.8.
_LEAST_CORRELATION = 0.75
#: Fewer values than this correlate by chance.
FEWEST_VALUES = 8
#: The rows and columns of a weight that are enough to tell it from others.
_CORNER = 32


def are_alike(first: NDArray[Any], second: NDArray[Any]) -> bool:
    return _correlation(first, second) >= _LEAST_CORRELATION


def corner_of(weight: NDArray[Any]) -> NDArray[Any]:
    return weight.reshape(len(weight), -1)[:_CORNER, :_CORNER].copy()


def turned_like(reference: NDArray[Any], weight: NDArray[Any]) -> NDArray[Any] | None:
    """Return the weight in the reference's shape, or None. A quantizer may transpose a matrix, as a Gemm's."""
    turns = [weight, weight.T] if weight.ndim == 2 else [weight]
    fitting = [turned for turned in turns if turned.shape == reference.shape]
    if len(fitting) < 2:
        return next(iter(fitting), None)
    corner = reference[:_CORNER, :_CORNER]
    return max(fitting, key=lambda turned: _correlation(corner, turned[:_CORNER, :_CORNER]))


def _correlation(first: NDArray[Any], second: NDArray[Any]) -> float:
    if first.size < FEWEST_VALUES:
        return 0.0
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.corrcoef(first.ravel(), second.ravel())[0, 1]))
