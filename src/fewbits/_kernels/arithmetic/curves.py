"""Smooth-L1 and Huber losses, and their gradients."""

import math
import sys
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fewbits._kernels.arithmetic.floats import overflow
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
    is_ordinary = 1e-9 < knee < 1e9
    if is_huber:
        return Curve(knee, 1.0, min(knee, _LARGEST), is_ordinary)
    # Under an infinite knee every loss is 0, also where the distance is beyond float64.
    slope = 1.0 if knee < math.inf else 0.0
    return Curve(knee, knee or 1.0, slope, is_ordinary)


def careful_loss(first: Vector, second: Vector, curve: tuple[Vector, ...]) -> Vector:
    """The loss times a gain, in float64. It is infinite only if that product is beyond float64."""
    knee, width, slope, gain = curve
    first, second = first.astype(np.float64), second.astype(np.float64)
    distance, half_distance = abs(first - second), abs(first * 0.5 - second * 0.5)
    inner = minimum(distance, minimum(knee, _LARGEST))
    halved_excess = (half_distance - inner * 0.5) * gain * slope
    excess = where(distance < np.inf, (distance - inner) * gain * slope, halved_excess + halved_excess)
    return (inner * 0.5 * gain) * (inner / width) + excess


def quick_loss(first: Vector, second: Vector, knee: Vector, addend: Operand) -> Vector:
    """The loss times the width, in the values' own precision. A mean below `SMALLEST_SAFE_MEAN` may be wrong."""
    distance = abs(first - second)
    inner = minimum(distance, knee)
    return multiply_add(inner, multiply_add(inner, -0.5, distance), addend)


def loss_gradient(dtype: str, first: Vector, second: Vector, knee: Vector, width: Vector, upstream: Vector) -> Vector:
    """With respect to `first`. All are of one precision."""
    return overflow(dtype, maximum(-knee, minimum(knee, first - second)) / width * upstream)
