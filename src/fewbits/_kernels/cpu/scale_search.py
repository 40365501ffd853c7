"""Choosing the scales of a tile of blocks."""

import operator
from typing import Any

import numpy as np

from fewbits._kernels.arithmetic.recipe import Rules
from fewbits._kernels.arithmetic.scale_search import (
    Best,
    Candidates,
    Measures,
    candidates_for,
    final_codes,
    keep_better,
    nothing_tried,
    search_attempts,
    searched_values,
    squared_errors,
)
from fewbits._kernels.arithmetic.scales import Extent, codes_by_rule
from fewbits._kernels.arithmetic.vector import LANES, Vector, full, minimum
from fewbits._kernels.cpu.extents import block_extents
from fewbits._kernels.cpu.floats import load_floats
from fewbits._kernels.cpu.scales import tile_of
from fewbits._kernels.cpu.sideways import on_stack, searched, turned
from fewbits._kernels.cpu.simd import Pointer, fold_each, inlined, load, routine, scratch, spill, store


@routine
def choose_tile(rules: Rules, source: Pointer, weights: Pointer, first: int, blocks: int) -> Any:
    """The scales of `blocks` blocks, at most `LANES`, from block `first` on."""
    codes, zero_points = choose_codes(rules, source, weights, first, blocks)
    return tile_of(rules, codes, zero_points)


@routine
def choose_codes(rules: Rules, source: Pointer, weights: Pointer, first: int, blocks: int) -> Any:
    """The scale codes and zero points of `choose_tile`."""
    extent = block_extents(rules, source, first, blocks)
    default, best, count = _begin(rules, source, weights, extent, first, blocks)
    for attempt in range(count):
        candidates, measures, sums = _candidates(rules, default, extent, attempt)
        for block in range(blocks):
            start = (first + block) * rules.span
            errors = _squared_errors(rules, source, weights, start, measures, block)
            for index in range(start + LANES, start + rules.span, LANES):
                errors = _plus(errors, _squared_errors(rules, source, weights, index, measures, block))
            store(sums, block * LANES, errors)
        best = _keep_better(best, candidates, sums, attempt)
    return _finished(rules, best.codes, extent)


@inlined
def _begin(
    rules: Rules, source: Pointer, weights: Pointer, extent: Extent, first: Vector, blocks: Vector
) -> tuple[Vector, Best, Vector]:
    """The default codes, the best so far, and the attempts that are left.

    Short blocks with many candidates are searched here, sideways. Three would not pay for turning the tile.
    """
    variant, default = rules.variant, codes_by_rule(rules, extent, first)
    if not (variant.searches and variant.span) or variant.scales_are_powers:
        return default, nothing_tried(rules, default), search_attempts(rules)
    # A short tile repeats its last block.
    starts = [(first + minimum(blocks - 1, block)) * variant.span for block in range(LANES)]
    values = [searched_values(rules, each) for each in turned(variant.dtype, source, starts, variant.span)]
    factors = on_stack(turned("float32", weights, starts, variant.span)) if variant.weighted else None
    codes = searched(rules, on_stack(values), factors, default, extent)
    return default, nothing_tried(rules, codes), full(1, 0, np.int64)


@inlined
def _candidates(rules: Rules, default: Vector, extent: Extent, attempt: Vector) -> Any:
    """Also their measures in memory, where the loop over blocks picks them up, and room for its sums."""
    candidates = candidates_for(rules, default, extent, attempt)
    return candidates, tuple(map(spill, candidates.measures)), scratch(np.float32, LANES**2)


@inlined
def _squared_errors(
    rules: Rules, source: Pointer, weights: Pointer, index: Vector, measures: tuple[Pointer, ...], block: Vector
) -> Vector:
    values = searched_values(rules, load_floats(rules.variant.dtype, source, index))
    squared = squared_errors(rules, values, Measures(*(each[block] for each in measures)))
    return squared * load_floats("float32", weights, index) if rules.variant.weighted else squared


@inlined
def _plus(first: Vector, second: Vector) -> Vector:
    return first + second


@inlined
def _keep_better(best: Best, candidates: Candidates, sums: Pointer, attempt: Vector) -> Best:
    folded = fold_each([load(sums, block * LANES, LANES) for block in range(LANES)], operator.add)
    return keep_better(best, candidates, folded, attempt)


@inlined
def _finished(rules: Rules, codes: Vector, extent: Extent) -> Any:
    return final_codes(rules, codes, extent)
