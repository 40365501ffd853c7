"""`scale=search`: try the scales around the default, and keep the one with the least squared error.

Every backend must choose alike, so the arithmetic is fixed. Errors are float32, in units of the power of two below the
candidate. Value j of a block is added to partial sum j % 16, in order, with no fused multiply-add; the 16 sums are
folded in halves. The default is tried first and the others from the lowest offset up. Only a smaller error wins.
"""

from typing import NamedTuple

import numpy as np

from fewbits._kernels.arithmetic.elements import clamp, element_spacing, nearest_element
from fewbits._kernels.arithmetic.floats import widened
from fewbits._kernels.arithmetic.grid import power_of_two_below
from fewbits._kernels.arithmetic.recipe import Rules
from fewbits._kernels.arithmetic.scales import (
    Extent,
    code_unit,
    exponent_codes,
    largest_code,
    scale_values,
    with_signs,
    zero_points_for,
)
from fewbits._kernels.arithmetic.vector import LANES, Vector, full, maximum, minimum, where

#: The default's error is discounted by more than a float32 sum can be off, so a winner is truly better.
_HEAD_START = 1 - 2.0**-20


class Best(NamedTuple):
    codes: Vector
    errors: Vector


class Measures(NamedTuple):
    """What the values of a block need to know of its candidate."""

    per_unit: Vector
    scale: Vector
    inverse_scale: Vector
    zero_point: Vector


class Candidates(NamedTuple):
    """One for each block."""

    codes: Vector
    units: Vector
    measures: Measures


def final_codes(rules: Rules, codes: Vector, extent: Extent) -> tuple[Vector, Vector]:
    """The scale codes to store, and the zero points."""
    if rules.variant.shares_scale:
        codes = candidate_codes(rules, codes, extent.largest, rules.numbers.shared_attempt)
    return with_signs(rules, extent, codes), zero_points_for(rules, extent, codes)


def attempts(rules: Rules) -> Vector:
    count = rules.numbers.search_to - rules.numbers.search_from + 1 if rules.variant.searches else 0
    return full(1, count, np.int64)


def nothing_tried(default: Vector) -> Best:
    return Best(default, full(LANES, np.inf, np.float64))


def candidate_codes(rules: Rules, default: Vector, maxima: Vector, attempt: Vector) -> Vector:
    numbers = rules.numbers
    offset = attempt.astype(np.float64) - 1 + numbers.search_from
    offset = where(offset < 0, offset, offset + 1) * numbers.search_step
    codes = default + offset
    if rules.variant.scales_are_powers:
        # Always the floor exponent and its two neighbours, wherever among them the default lies.
        floor = exponent_codes(rules, maxima, 0)
        codes = maximum(where(codes > floor + 1, floor - 1, codes), 0)
    else:
        codes = maximum(codes, code_unit(rules))
    codes = minimum(codes, largest_code(rules, maxima))
    if not rules.variant.holds_zero:  # A block too small for the smallest scale stays zero.
        codes = where(default == 0, default, codes)
    return where(attempt == 0, default, where((maxima > 0) & (maxima < np.inf), codes, default))


def candidates_for(rules: Rules, default: Vector, extent: Extent, attempt: Vector) -> Candidates:
    codes = candidate_codes(rules, default, extent.largest, attempt)
    values = scale_values(rules, codes).astype(np.float64)
    units = maximum(power_of_two_below(values), 2.0**-127)
    per_unit = ((2 * 1023 << 52) - units.bits).view(np.float64)
    scales = maximum((values * per_unit).astype(np.float32), 2.0**-126)
    per_unit = per_unit.astype(widened(rules.variant.dtype))
    per_unit = where(with_signs(rules, extent, codes) == codes, per_unit, -per_unit)
    return Candidates(codes, units, Measures(per_unit, scales, 1 / scales, zero_points_for(rules, extent, codes)))


def squared_errors(rules: Rules, values: Vector, measures: Measures) -> Vector:
    """Of values that are `unsigned_if_symmetric`."""
    variant = rules.variant
    values = (values * measures.per_unit).astype(np.float32)

    def times(vector: Vector, factor: Vector) -> Vector:
        return vector if variant.scales_are_powers else vector * factor

    clamped = clamp(rules, times(values, measures.inverse_scale), measures.zero_point)
    nearest = nearest_element(rules, clamped)
    error = values - times(nearest, measures.scale)
    squared = error * error
    if variant.rounding == "stochastic":
        # The expected error: choosing by the noise itself would bias the rounding.
        near = times(abs(clamped - nearest), measures.scale)
        far = times(element_spacing(rules, clamped), measures.scale) - near
        squared = where(near > 0, near * far, squared)
    return squared


def keep_better(best: Best, candidates: Candidates, sums: Vector, attempt: Vector) -> Best:
    errors = sums.astype(np.float64) * (candidates.units * candidates.units)
    errors = where(attempt == 0, errors * _HEAD_START, errors)
    is_better = errors < best.errors
    return Best(where(is_better, candidates.codes, best.codes), where(is_better, errors, best.errors))
