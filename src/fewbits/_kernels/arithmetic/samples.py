"""Applying a distribution's parameters to its standard samples, and narrowing them to the stored dtype."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fewbits._kernels.arithmetic.floats import narrowed, round_down, saturate
from fewbits._kernels.arithmetic.grid import power_of_two_below
from fewbits._kernels.arithmetic.vector import Vector, full, maximum, minimum, where

#: Counts are float64 until they are stored, and stay below 2^52.
LARGEST_RATE = 4e15
_LARGEST = sys.float_info.max


def uniform_between(dtype: str, standard: Vector, low: Vector, high: Vector) -> Vector:
    values = _without_overflow(lambda low, high: (low, high - low), standard, low, high)
    below_high = where(high == 0, -5e-324, (high.bits + where(high > 0, full(1, -1, np.int64), 1)).view(np.float64))
    lowest, highest = -round_down(dtype, -low), round_down(dtype, below_high)
    # An empty range gives `low`, as in NumPy.
    lowest, highest = (where(low < high, end, saturate(dtype, low)) for end in (lowest, highest))
    return minimum(maximum(values, lowest.astype(values.dtype)), highest.astype(values.dtype))


def shifted_and_scaled(dtype: str, standard: Vector, loc: Vector, scale: Vector) -> Vector:
    return finite(dtype, _without_overflow(lambda *given: given, standard, loc, scale))


def finite(dtype: str, values: Vector) -> Vector:
    if dtype == "float64":
        return maximum(minimum(values, _LARGEST), -_LARGEST)
    return saturate("float32", values.astype(np.float32))


def as_stored(dtype: str, values: Vector) -> Vector:
    if dtype == "int64":
        return ((values + 2.0**52).bits & ((1 << 52) - 1) if values.dtype.kind == "f" else values).astype(np.int64)
    if dtype in ("float16", "bfloat16"):
        # A 16-bit sample is the cast of the float32 one.
        values = saturate(dtype, values.astype(np.float32))
    return narrowed(dtype, values)


def binomial_gamma(n: Vector, p: Vector) -> tuple[Vector, Vector]:
    """The shape and scale of the gamma distribution that a negative binomial draws its Poisson rate from."""
    return n, (1 - p) / p


def generalized_gamma(mu: Vector, alpha: Vector) -> tuple[Vector, Vector]:
    # With so large a shape, the rate is mu itself.
    alpha = maximum(alpha, 2.0**-200)
    return 1 / alpha, alpha * mu


def _without_overflow(line: Callable[..., Any], standard: Vector, first: Vector, second: Vector) -> Vector:
    """origin + slope * standard, in the dtype of `standard`, where `line(first, second)` gives origin and slope."""
    top = float(np.finfo(standard.dtype).maxexp - 1)
    roomy = 2.0 ** (top - 8)
    gain = maximum(power_of_two_below(maximum(abs(first), abs(second))) * (1 / roomy), 1.0)
    shrink = ((2 * 1023 << 52) - gain.bits).view(np.float64)
    origin, slope = (each.astype(standard.dtype) for each in line(first * shrink, second * shrink))
    shrunk: Vector = standard * slope + origin
    return shrunk * minimum(gain, 2.0**top).astype(standard.dtype)
