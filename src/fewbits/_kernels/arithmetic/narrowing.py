"""Narrowing floats to any of the small float types, with one rounding."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._formats import FloatType
from fewbits._kernels.arithmetic.control import Variable, lane_mask, when
from fewbits._kernels.arithmetic.floats import widened
from fewbits._kernels.arithmetic.grid import (
    Grid,
    encode_magnitude,
    round_stochastically,
    round_to_grid,
    spacing,
    with_ties_broken,
)
from fewbits._kernels.arithmetic.vector import Vector, minimum, where


class Findings(NamedTuple):
    """The special values that a cast met. A plain saturating cast to 16 or 32 bits does not look for them."""

    overflow: bool
    infinity: bool
    nan: bool

    @classmethod
    def from_bits(cls, found: int) -> "Findings":
        return cls(*(bool(found >> bit & 1) for bit in range(len(cls._fields))))


class Narrowing(NamedTuple):
    dtype: str
    #: The types of one byte are all "", and share their machine code.
    to: str
    rounding: str


class Limits(NamedTuple):
    mantissa_bits: Any
    smallest_normal: Any
    largest: Any
    sign: Any
    #: The codes for NaN, infinity, and a finite value beyond the largest.
    nan: Any
    infinity: Any
    overflow: Any
    #: The lowest code that takes a sign.
    first_signed: Any


def narrowing_for(dtype: str, to: FloatType, overflow: str, rounding: str) -> Narrowing:
    is_plain = to.bits > 8 and (overflow, rounding) == ("saturate", "half_even")
    return Narrowing(dtype, to.name if to.bits > 8 else "", "plain" if is_plain else rounding)


@cache
def limits_of(to: FloatType, overflows: bool) -> NDArray[np.float64]:
    nan = to.nan_code or 0
    infinity = to.max_code + 1 if to.has_infinity else nan
    shape = to.mantissa_bits, to.smallest_normal, to.max, 1 << (to.bits - 1)
    return np.array(Limits(*shape, nan, infinity, to.max_code + overflows, not to.has_negative_zero), np.float64)


def narrow_codes(variant: Narrowing, numbers: Limits, values: Vector, words: Vector, found: Variable) -> Vector:
    """The findings are added to `found`, one bit each."""
    # Rounding adds a far larger number, for which float32 has no room at the top of its own range.
    precision = np.float64 if variant.to in ("bfloat16", "float32") else widened(variant.dtype)
    magnitude, grid = abs(values).astype(precision), Grid(numbers.mantissa_bits, numbers.smallest_normal)
    largest = numbers.largest.astype(precision)
    rounded = minimum(magnitude, largest * 2)
    if variant.rounding == "stochastic":
        drawn = round_stochastically(rounded, round_to_grid(rounded, grid), spacing(rounded, grid), words)
        # Whether a value overflows should not be left to chance.
        rounded = where(rounded > largest, largest * 2, drawn)
    code = Variable(encode_magnitude(with_ties_broken(rounded, variant.rounding), grid))
    is_beyond = code.value > encode_magnitude(largest, grid)
    with when(is_beyond, likely=False):
        kinds = is_beyond & (magnitude < np.inf), magnitude == np.inf, magnitude != magnitude
        for bit, (is_kind, special) in enumerate(
            zip(kinds, (numbers.overflow, numbers.infinity, numbers.nan), strict=True)
        ):
            code.value = where(is_kind, special.astype(code.value.dtype), code.value)
            found.value |= (lane_mask(is_kind) != 0).astype(np.int64) << bit
    takes_sign = (values.bits < 0) & (code.value >= numbers.first_signed.astype(code.value.dtype))
    return code.value | where(takes_sign, numbers.sign.astype(code.value.dtype), 0)
