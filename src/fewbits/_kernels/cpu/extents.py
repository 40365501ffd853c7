"""Finding each block's extent, its largest magnitudes above and below zero: one lane for each block of a tile."""

from functools import reduce
from typing import Any

import numpy as np

from fewbits._kernels.arithmetic.floats import from_bits, widened
from fewbits._kernels.arithmetic.recipe import Rules
from fewbits._kernels.arithmetic.scales import Extent
from fewbits._kernels.arithmetic.vector import LANES, Vector, full, maximum, minimum
from fewbits._kernels.cpu.floats import advance, magnitude_bits
from fewbits._kernels.cpu.simd import Pointer, fold_each, inlined, routine


@routine
def block_extents(rules: Rules, source: Pointer, first: int, blocks: int) -> Any:
    peaks = _peaks(rules, source, first, blocks, 0)
    for offset in range(_stretch(rules), rules.span, LANES):
        peaks = _larger(peaks, _peaks(rules, source, first, blocks, offset))
    return _as_extent(rules, peaks)


@inlined
def _stretch(rules: Rules) -> Vector:
    """How much of each block `_peaks` covers: all of it, if its length is known."""
    return full(1, rules.variant.span or LANES, np.int64)


@inlined
def _peaks(rules: Rules, source: Pointer, first: Vector, blocks: Vector, offset: Vector) -> tuple[Vector, ...]:
    variant = rules.variant
    tile = advance(variant.dtype, source, first * rules.span + offset)
    # A short tile repeats its last block.
    last = ((blocks - 1) * rules.span).view(np.uint64)
    starts = [minimum((block * rules.span).view(np.uint64), last) for block in range(LANES)]
    steps = range(0, variant.span or LANES, LANES)

    def on(side: int) -> Vector:
        rows = [[magnitude_bits(variant.dtype, tile, start + step, side) for step in steps] for start in starts]
        return maximum(fold_each([reduce(maximum, row) for row in rows], maximum), 0)

    return (on(1), on(-1)) if variant.has_zero_points or variant.has_signed_scales else (on(0),)


@inlined
def _larger(first: tuple[Vector, ...], second: tuple[Vector, ...]) -> tuple[Vector, ...]:
    return tuple(map(maximum, first, second))


@inlined
def _as_extent(rules: Rules, peaks: tuple[Vector, ...]) -> Extent:
    dtype = rules.variant.dtype
    if not rules.variant.shares_scale:
        return Extent(from_bits(dtype, peaks[0]), from_bits(dtype, peaks[-1]))
    # The peaks go unused, so the compiler drops the pass that finds them.
    return Extent(
        *(full(LANES, reach, widened(dtype)) for reach in (rules.numbers.shared_above, rules.numbers.shared_below))
    )
