"""Whether one array could be another one quantized."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: Unrelated models' activations can share a pattern, such as a mask's or the input's own. Their weights hardly do.
_LEAST_FOR_VALUES = 0.75
_LEAST_FOR_WEIGHTS = 0.5
#: The standard errors by which a correlation must lie above chance.
_SIGNIFICANCE = 4
FEWEST_VALUES = 8
#: The rows and columns of a weight that are enough to tell it from others.
_CORNER = 32


def are_alike(first: NDArray[Any], second: NDArray[Any], least_correlation: float = _LEAST_FOR_VALUES) -> bool:
    if first.size < FEWEST_VALUES:
        return False
    by_chance = math.tanh(_SIGNIFICANCE / math.sqrt(first.size - 3))
    return _correlation(first, second) >= max(least_correlation, by_chance)


def are_like_weights(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Tell from two `corner_of`s, though one may be transposed, or have a norm's gains folded into its channels."""
    for turned in (each for each in (second, second.T) if each.shape == first.shape):
        if are_alike(first, turned, _LEAST_FOR_WEIGHTS):
            return True
        for axis in (axis for axis in (0, 1) if first.shape[axis] >= FEWEST_VALUES):
            if are_alike(_normalized(first, axis), _normalized(turned, axis), _LEAST_FOR_WEIGHTS):
                return True
    return False


def corner_of(weight: NDArray[Any]) -> NDArray[Any]:
    return weight.reshape(len(weight), -1)[:_CORNER, :_CORNER].copy()


def turned_like(reference: NDArray[Any], weight: NDArray[Any], *, may_turn: bool) -> NDArray[Any] | None:
    """Return the weight in the reference's shape, or None. A quantizer may transpose a matrix, as a Gemm's."""
    turns = [weight, weight.T] if weight.ndim == 2 else [weight]
    fitting = [turned for turned in turns if turned.shape == reference.shape]
    if len(fitting) < 2 or not may_turn:
        return next(iter(fitting), None)
    return max(fitting, key=lambda turned: _correlation(corner_of(reference), turned[:_CORNER, :_CORNER]))


@np.errstate(all="ignore")
def _normalized(matrix: NDArray[Any], axis: int) -> NDArray[Any]:
    return np.asarray(np.nan_to_num(matrix / np.linalg.norm(matrix, axis=axis, keepdims=True)))


@np.errstate(all="ignore")
def _correlation(first: NDArray[Any], second: NDArray[Any]) -> float:
    if first.size < 2:
        return 0.0
    return float(np.nan_to_num(np.corrcoef(first.ravel(), second.ravel())[0, 1]))
