"""Rounding to a codebook such as NF4, by counting the midpoints that a value exceeds."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from fewbits._formats import Codebook
from fewbits._kernels.arithmetic.emitter import emitter
from fewbits._kernels.arithmetic.vector import Operand, Vector, constant, full, where


def nearest_code(scaled: Vector, codebook: Codebook, rounding: str = "half_even") -> Vector:
    """Return the int32 codes. On a tie, `half_even` takes the even code."""
    midpoints = [(scaled.dtype.type(each), goes_up) for each, goes_up in _midpoints(codebook, rounding)]
    limits = [float(np.nextafter(each, each - 1) if goes_up else each) for each, goes_up in midpoints]
    return limits_passed(scaled, limits)


def nearest_code_under(values: Vector, scale: Vector, codebook: Codebook, rounding: str) -> Vector:
    """`nearest_code` of float32 values over a positive float64 scalar. The midpoints are scaled, and not the values."""
    # Where a tie goes up, the midpoint is lowered by too little to pass any float32. The other products are exact.
    midpoints = [each - abs(each) * 2.0**-51 * goes_up for each, goes_up in _midpoints(codebook, rounding)]
    if emitter.get().is_tiled:
        return limits_passed(values, [float32_below(scale * midpoint) for midpoint in midpoints])
    return limits_passed(values, float32_below(constant([*midpoints, 0], np.float64) * scale).split(1)[:-1])


def limits_passed(values: Vector, limits: Sequence[Operand]) -> Vector:
    """How many of the rising limits each value exceeds, by binary search. There is one fewer than a power of two."""
    left, code = [full(values.lanes, limit, values.dtype) for limit in limits], full(values.lanes, 0, np.int32)
    while left:
        half = len(left) // 2
        is_above = values > left[half]
        code = code + code + is_above.astype(np.int32)
        left = [where(is_above, upper, lower) for lower, upper in zip(left[:half], left[half + 1 :], strict=True)]
    return code


def _midpoints(codebook: Codebook, rounding: str) -> Iterator[tuple[float, bool]]:
    """Each, and whether a tie there goes up."""
    for index, (lower, upper) in enumerate(pairwise(codebook.values)):
        midpoint = (lower + upper) / 2
        yield midpoint, {"half_away": midpoint > 0, "half_zero": midpoint < 0}.get(rounding, index % 2 == 1)


def float32_below(exact: Vector) -> Vector:
    """Round float64 values down."""
    bits = exact.astype(np.float32).bits
    return where(bits.view(np.float32).astype(np.float64) > exact, bits - (bits >> 31 | 1), bits).view(np.float32)


def value_of(code: Vector, codebook: Codebook) -> Vector:
    """Look up each code's float32 value, by halving the table once for each bit of the code."""
    code = code.astype(np.int32)
    values = [full(code.lanes, value, np.float32) for value in codebook.values]
    for bit in range(codebook.bits):
        is_set = (code << (31 - bit)) < 0
        values = [where(is_set, odd, even) for even, odd in zip(values[::2], values[1::2], strict=True)]
    return values[0]


def gap_around(scaled: Vector, codebook: Codebook) -> Vector:
    """The distance between the values on either side."""
    gap = full(scaled.lanes, codebook.values[1] - codebook.values[0], scaled.dtype)
    for lower, upper in pairwise(codebook.values[1:]):
        gap = where(scaled > lower, upper - lower, gap)
    return gap
