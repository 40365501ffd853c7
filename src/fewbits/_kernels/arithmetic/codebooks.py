"""Rounding to a codebook such as NF4, by counting the midpoints that a value exceeds."""

from itertools import pairwise

import numpy as np

from fewbits._formats import Codebook
from fewbits._kernels.arithmetic.vector import Vector, full, where


def nearest_code(scaled: Vector, codebook: Codebook, rounding: str = "half_even") -> Vector:
    """Return the codes, as integers of `scaled`'s width. On a tie, `half_even` takes the even code."""
    code = full(scaled.lanes, 0, scaled.bits.dtype)
    for index, (lower, upper) in enumerate(pairwise(codebook.values)):
        midpoint = (lower + upper) / 2
        tie_goes_up = {"half_away": midpoint > 0, "half_zero": midpoint < 0}.get(rounding, index % 2 == 1)
        code = code + (scaled >= midpoint if tie_goes_up else scaled > midpoint).astype(code.dtype)
    return code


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
