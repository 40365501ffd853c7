"""`scale=search`: try the scales around the default, and keep the one with the least squared error.

Every backend must choose alike, so the arithmetic is fixed. Errors are float32, in units of the power of two below the
candidate. Value j of a block is added to partial sum j % 16, in order, with no fused multiply-add; the 16 sums are
folded in halves. The default is tried first and the others from the lowest offset up. Only a smaller error wins.
"""

import operator
from typing import Any, NamedTuple

import numpy as np

from fewbits._kernels.cpu.elements import clamp, element_spacing, nearest_element, unsigned_if_symmetric
from fewbits._kernels.cpu.extents import Extent, block_extents
from fewbits._kernels.cpu.floats import LANES, load_floats, widened
from fewbits._kernels.cpu.grid import power_of_two_below
from fewbits._kernels.cpu.recipe import Rules
from fewbits._kernels.cpu.scales import (
    codes_by_rule,
    exponent_codes,
    largest_code,
    scale_values,
    tile_of,
    with_signs,
    zero_points_for,
)
from fewbits._kernels.cpu.simd import (
    Pointer,
    Vector,
    fold_each,
    full,
    inlined,
    load,
    maximum,
    minimum,
    routine,
    scratch,
    spill,
    store,
    where,
)

#: The default's error is discounted by more than a float32 sum can be off, so a winner is truly better.
_HEAD_START = 1 - 2.0**-20


class Best(NamedTuple):
    codes: Vector
    errors: Vector


class Candidates(NamedTuple):
    """One candidate for each block of a tile."""

    codes: Vector
    units: Vector
    per_unit: Pointer
    scales: Pointer
    inverse_scales: Pointer
    zero_points: Pointer
    sums: Pointer


@routine
def choose_tile(rules: Rules, source: Pointer, weights: Pointer, first: int, blocks: int) -> Any:
    """The scales of `blocks` blocks, at most `LANES`, from block `first` on."""
    extent = block_extents(rules, source, first, blocks)
    default = codes_by_rule(rules, extent, first)
    best = _nothing_tried(default)
    for attempt in range(attempts(rules)):
        candidates = _candidates(rules, default, extent, attempt)
        for block in range(blocks):
            start = (first + block) * rules.span
            errors = _squared_errors(rules, source, weights, start, candidates, block)
            for index in range(start + LANES, start + rules.span, LANES):
                errors = _plus(errors, _squared_errors(rules, source, weights, index, candidates, block))
            store(candidates.sums, block * LANES, errors)
        best = _keep_better(best, candidates, attempt)
    return _finished(rules, best.codes, extent)


@inlined
def _finished(rules: Rules, codes: Vector, extent: Extent) -> Any:
    if rules.variant.shares_scale:
        codes = candidate_codes(rules, codes, extent.largest, rules.numbers.shared_attempt)
    return tile_of(rules, with_signs(rules, extent, codes), zero_points_for(rules, extent, codes))


@inlined
def attempts(rules: Rules) -> Vector:
    count = rules.numbers.search_to - rules.numbers.search_from + 1 if rules.variant.searches else 0
    return full(1, count, np.int64)


@inlined
def _nothing_tried(default: Vector) -> Best:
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
        codes = maximum(codes, 1)
    codes = minimum(codes, largest_code(rules, maxima))
    return where(attempt == 0, default, where((maxima > 0) & (maxima < np.inf), codes, default))


@inlined
def _candidates(rules: Rules, default: Vector, extent: Extent, attempt: Vector) -> Candidates:
    codes = candidate_codes(rules, default, extent.largest, attempt)
    values = scale_values(rules, codes).astype(np.float64)
    units = maximum(power_of_two_below(values), 2.0**-127)
    per_unit = ((2 * 1023 << 52) - units.bits).view(np.float64)
    scales = maximum((values * per_unit).astype(np.float32), 2.0**-126)
    per_unit = per_unit.astype(widened(rules.variant.dtype))
    per_unit = where(with_signs(rules, extent, codes) == codes, per_unit, -per_unit)
    zero_points = zero_points_for(rules, extent, codes)
    return Candidates(
        codes,
        units,
        spill(per_unit),
        spill(scales),
        spill(1 / scales),
        spill(zero_points),
        scratch(np.float32, LANES**2),
    )


@inlined
def _squared_errors(
    rules: Rules, source: Pointer, weights: Pointer, index: Vector, candidates: Candidates, block: Vector
) -> Vector:
    variant = rules.variant
    values = unsigned_if_symmetric(rules, load_floats(variant.dtype, source, index))
    values = (values * candidates.per_unit[block]).astype(np.float32)

    def times(vector: Vector, factors: Pointer) -> Vector:
        return vector if variant.scales_are_powers else vector * factors[block]

    clamped = clamp(rules, times(values, candidates.inverse_scales), candidates.zero_points[block])
    nearest = nearest_element(rules, clamped)
    error = values - times(nearest, candidates.scales)
    squared = error * error
    if variant.rounding == "stochastic":
        # The expected error: choosing by the noise itself would bias the rounding.
        near = times(abs(clamped - nearest), candidates.scales)
        far = times(element_spacing(rules, clamped), candidates.scales) - near
        squared = where(near > 0, near * far, squared)
    return squared * load_floats("float32", weights, index) if variant.weighted else squared


@inlined
def _plus(first: Vector, second: Vector) -> Vector:
    return first + second


@inlined
def _keep_better(best: Best, candidates: Candidates, attempt: Vector) -> Best:
    sums = fold_each([load(candidates.sums, block * LANES, LANES) for block in range(LANES)], operator.add)
    errors = sums.astype(np.float64) * (candidates.units * candidates.units)
    errors = where(attempt == 0, errors * _HEAD_START, errors)
    is_better = errors < best.errors
    return Best(where(is_better, candidates.codes, best.codes), where(is_better, errors, best.errors))
