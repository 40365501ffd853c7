"""Encoding nvfp4 with no division: each magnitude is compared with the seven thresholds between its block's elements.

An E4M3 scale has only 128 codes, so a kernel first works out the thresholds of them all. Each is the largest float32
that still rounds down, which settles ties exactly.
"""

import numpy as np

from fewbits._formats import E4M3
from fewbits._kernels.arithmetic.codebooks import float32_below, limits_passed
from fewbits._kernels.arithmetic.control import counting
from fewbits._kernels.arithmetic.grid import decode_magnitude
from fewbits._kernels.arithmetic.recipe import Rules, Variant
from fewbits._kernels.arithmetic.scales import scale_from
from fewbits._kernels.arithmetic.vector import LANES, Vector, constant, full
from fewbits._kernels.cpu.simd import Pointer, inlined, scratch, store

_SCALE_CODES = 128
_THRESHOLDS = 7


def has_thresholds(variant: Variant) -> bool:
    is_like_nvfp4 = variant.scale_type == E4M3 and variant.is_minifloat and variant.element_bits == 4
    return is_like_nvfp4 and variant.dtype != "float64" and variant.rounding != "stochastic"


@inlined
def threshold_table(rules: Rules) -> Pointer:
    """A row for each threshold and a column for each scale code, as bits. It is left empty unless `has_thresholds`."""
    table = scratch(np.int32, _THRESHOLDS * _SCALE_CODES)
    if not has_thresholds(rules.variant):
        return table
    midpoints = [_midpoint_above(rules, code) for code in range(_THRESHOLDS)]
    with counting(0, _SCALE_CODES, LANES) as first:
        scale_codes = constant(range(LANES), np.int32) + first
        scales = scale_from(rules, scale_codes, full(LANES, 0, np.int32)).factor
        for row, midpoint in enumerate(midpoints):
            store(table, row * _SCALE_CODES + first, float32_below(scales * midpoint).bits)
    return table


def codes_by_thresholds(values: Vector, table: Pointer, scale_code: Vector) -> Vector:
    """The elements' codes as int32, or garbage under a scale of NaN."""
    thresholds = [(table + scale_code)[row * _SCALE_CODES] for row in range(_THRESHOLDS)]
    signs = (values.view(np.uint32) >> 31).bits
    return limits_passed(abs(values).bits, thresholds) + (signs << 3)


def _midpoint_above(rules: Rules, code: int) -> Vector:
    """Halfway to the next element. Where a tie goes up it is lowered, by too little to pass any float32."""
    lower, upper = (decode_magnitude(full(1, each, np.int32), rules.grid) for each in (code, code + 1))
    midpoint = (lower + upper).astype(np.float64) * 0.5
    tie_goes_up = {"half_even": code % 2 == 1, "half_away": True, "half_zero": False}[rules.variant.rounding]
    return midpoint * (1 - 2.0**-51) if tie_goes_up else midpoint
