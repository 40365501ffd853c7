"""`scale=search`: try the scales around the default, and keep the one with the least squared error.

Every backend must choose alike, so the arithmetic is fixed. Errors are float32, in units of the power of two below the
candidate, or of the candidate itself if it is an E4M3. Value j of a block is added to partial sum j % 16, in order,
with no fused multiply-add; the 16 sums are folded in halves. The default is tried first and the others in a fixed
order. Only a smaller error wins.
"""

from typing import NamedTuple

import numpy as np

from fewbits._formats import E4M3
from fewbits._kernels.arithmetic.elements import clamp, element_spacing, nearest_element, unsigned_if_symmetric
from fewbits._kernels.arithmetic.floats import widened
from fewbits._kernels.arithmetic.grid import decode_magnitude, encode_magnitude, grid_of, power_of_two_below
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
#: Where all errors count alike, a block of nvfp4 does best with its largest magnitude near the element 6, or near 4.
#: So the shortlist has the default, the two codes below it and the one above, and then three around that second place.
_NEAR_DEFAULT = 4
_SHORTLIST = _NEAR_DEFAULT + 3
#: The last of those three puts the largest magnitude nearest to this. Tuned on normal and heavy-tailed values.
_SECOND_PLACE = 3.8
#: Below this code, E4M3's steps down are a ninth or more.
_WIDELY_SPACED = 10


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
    """How many `candidate_codes` there are."""
    count = rules.numbers.search_to - rules.numbers.search_from + 1 if rules.variant.searches else 0
    return full(1, count, np.int64)


def search_attempts(rules: Rules) -> Vector:
    """How many candidates `candidates_for` gives."""
    return full(1, _SHORTLIST, np.int64) if _has_shortlist(rules) else attempts(rules)


def nothing_tried(rules: Rules, default: Vector) -> Best:
    # The square of an E4M3 is within float32's range.
    dtype = np.float32 if rules.variant.scale_type == E4M3 else np.float64
    return Best(default, full(LANES, np.inf, dtype))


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


def searched_values(rules: Rules, values: Vector) -> Vector:
    """The values as `squared_errors` takes them, which is the same for every candidate."""
    values = unsigned_if_symmetric(rules, values)
    if rules.variant.scale_type != E4M3:
        return values
    return (values * _tensor_shift(rules)).astype(np.float32)


def candidates_for(rules: Rules, default: Vector, extent: Extent, attempt: Vector) -> Candidates:
    if rules.variant.scale_type == E4M3:
        return _e4m3_candidates(rules, default, extent, attempt)
    codes = candidate_codes(rules, default, extent.largest, attempt)
    values = scale_values(rules, codes).astype(np.float64)
    units = maximum(power_of_two_below(values), 2.0**-127)
    per_unit = _inverse_of_power(units)
    scales = maximum((values * per_unit).astype(np.float32), 2.0**-126)
    per_unit = per_unit.astype(widened(rules.variant.dtype))
    per_unit = where(with_signs(rules, extent, codes) == codes, per_unit, -per_unit)
    return Candidates(codes, units, Measures(per_unit, scales, 1 / scales, zero_points_for(rules, extent, codes)))


def squared_errors(rules: Rules, values: Vector, measures: Measures) -> Vector:
    """Of `searched_values`."""
    variant = rules.variant
    values = (values * measures.per_unit).astype(np.float32)

    def times(vector: Vector, factor: Vector) -> Vector:
        is_in_units_of_scale = variant.scales_are_powers or variant.scale_type == E4M3
        return vector if is_in_units_of_scale else vector * factor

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
    errors = sums.astype(best.errors.dtype) * (candidates.units * candidates.units)
    errors = where(attempt == 0, errors * _HEAD_START, errors)
    is_better = errors < best.errors
    return Best(where(is_better, candidates.codes, best.codes), where(is_better, errors, best.errors))


def _e4m3_candidates(rules: Rules, default: Vector, extent: Extent, attempt: Vector) -> Candidates:
    """These need no float64, since `searched_values` has taken the tensor scale's exponent out."""
    tensor_scale = (rules.tensor_scale * _tensor_shift(rules)).astype(np.float32)
    if _has_shortlist(rules):
        codes = _shortlisted_codes(rules, default, searched_values(rules, extent.largest), tensor_scale, attempt)
    else:
        codes = candidate_codes(rules, default, extent.largest, attempt)
    # A block of zeros has the code 0, and no error under any scale.
    units = decode_magnitude(maximum(codes, 1), grid_of(E4M3))
    one = full(LANES, 1, np.float32)
    return Candidates(codes, units, Measures(1 / (units * tensor_scale), one, one, full(LANES, 0, np.int32)))


def _has_shortlist(rules: Rules) -> bool:
    """Importance and stochastic rounding spread the best scales over all the candidates."""
    variant = rules.variant
    is_plain_search = variant.searches and not variant.weighted and variant.rounding != "stochastic"
    return is_plain_search and variant.scale_type == E4M3


def _shortlisted_codes(rules: Rules, default: Vector, maxima: Vector, tensor_scale: Vector, attempt: Vector) -> Vector:
    ideal = minimum(maxima * (1 / (tensor_scale * _SECOND_PLACE)), E4M3.max)
    # Subnormal scales are so far apart that the two groups would overlap.
    last = maximum(encode_magnitude(ideal, grid_of(E4M3)), default + 4)
    number = attempt.astype(np.int32)
    near_default = default + where(number < 3, number - 3, 1)
    near_last = last + (number - (_SHORTLIST - 1))
    codes = where(number < _NEAR_DEFAULT, near_default, near_last)
    # For the same reason, two codes down would clip too much there. One more at the top does better.
    codes = where((default < _WIDELY_SPACED) & (codes == default - 2), last + 1, codes)
    highest = largest_code(rules, maxima)
    codes = minimum(maximum(codes, 1), highest)
    # Blocks of zeros, and those with the code of NaN, keep their default.
    return where(attempt == 0, default, where((default > 0) & (default <= highest), codes, default))


def _tensor_shift(rules: Rules) -> Vector:
    """A power of two that brings the tensor scale near 1, and that a float32 holds."""
    return _inverse_of_power(maximum(power_of_two_below(rules.tensor_scale), 2.0**-127))


def _inverse_of_power(power: Vector) -> Vector:
    return ((2 * 1023 << 52) - power.bits).view(np.float64)
