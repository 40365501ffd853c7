"""Smooth-L1 and Huber losses, and their gradients."""

import math
import sys
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fewbits._kernels.arithmetic.floats import saturate
from fewbits._kernels.arithmetic.vector import Operand, Vector, maximum, minimum, multiply_add, where

#: A factor that brings any sum that can give a finite mean back into float64's range.
SHRINK = 2.0**-200
SMALLEST_SAFE_MEAN = 1e-25
_LARGEST = sys.float_info.max


class Curve(NamedTuple):
    """With z = |input - target| and m = min(z, knee), the loss is m^2 / (2 * width) + (z - m) * slope."""

    knee: float
    width: float
    slope: float
    #: Whether float32 holds these numbers with room to spare.
    is_ordinary: bool

    @property
    def for_gradients(self) -> tuple[float, float]:
        """The knee and the width. Under the smallest knee there is, the gradient is the sign."""
        return (self.knee, self.width) if self.knee else (math.ulp(0), math.ulp(0))


@lru_cache(maxsize=64)
def curve_of(knee: float, is_huber: bool) -> Curve:
    width, slope = (1.0, min(knee, _LARGEST)) if is_huber else (knee or 1.0, 1.0)
    return Curve(knee, width, slope, 1e-9 < knee < 1e9)


def careful_loss(first: Vector, second: Vector, curve: tuple[Vector, ...]) -> Vector:
    """The loss times a gain, in float64. Finite values give a finite loss."""
    knee, width, slope, gain = curve
    first, second = first.astype(np.float64), second.astype(np.float64)
    distance, half_distance = abs(first - second), abs(first * 0.5 - second * 0.5)
    inner = minimum(distance, knee)
    halved_excess = (half_distance - inner * 0.5) * gain * slope
    excess = where(distance < np.inf, (distance - inner) * gain * slope, halved_excess + halved_excess)
    loss = (inner * 0.5 * gain) * (inner / width) + excess
    return where(half_distance < np.inf, minimum(loss, where(gain < 1, gain * 0 + 2.0**950, _LARGEST)), loss)


def quick_loss(first: Vector, second: Vector, knee: Vector, addend: Operand) -> Vector:
    """The loss times the width, in the values' own precision. A mean below `SMALLEST_SAFE_MEAN` may be wrong."""
    distance = abs(first - second)
    inner = minimum(distance, knee)
    return multiply_add(inner, multiply_add(inner, -0.5, distance), addend)


def loss_gradient(dtype: str, first: Vector, second: Vector, knee: Vector, width: Vector, upstream: Vector) -> Vector:
    """With respect to `first`. All are of one precision."""
    gradient = maximum(-knee, minimum(knee, first - second)) / width * upstream
    # Overflow is left to become infinite here: loss scaling watches for it.
    if gradient.dtype == np.float64 and dtype != "float64":
        gradient = where(abs(gradient) > abs(saturate(dtype, gradient)), gradient * np.inf, gradient)
    return gradient
