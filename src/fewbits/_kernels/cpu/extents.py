"""Finding each block's extent, its largest magnitudes above and below zero: one lane for each block of a tile."""

from functools import reduce

import numpy as np

from fewbits._kernels.arithmetic.control import Variable, counting
from fewbits._kernels.arithmetic.floats import from_bits, widened
from fewbits._kernels.arithmetic.recipe import Rules
from fewbits._kernels.arithmetic.scales import Extent
from fewbits._kernels.arithmetic.vector import LANES, Operand, Vector, full, maximum, minimum, where
from fewbits._kernels.cpu.floats import advance, magnitude_bits
from fewbits._kernels.cpu.rows import Rows
from fewbits._kernels.cpu.simd import Pointer, fold_each, inlined


@inlined
def block_extents(rules: Rules, source: Pointer, first: Vector, blocks: Vector) -> Extent:
    variant = rules.variant
    tile = advance(variant.dtype, source, first * rules.span)
    sides = (1, -1) if variant.has_zero_points or variant.has_signed_scales else (0,)
    # A short tile repeats its last block.
    last = ((blocks - 1) * rules.span).view(np.uint64)

    def bits_at(block: Operand, offset: Operand) -> list[Vector]:
        start = minimum((block * rules.span).view(np.uint64), last).bits + offset
        return [magnitude_bits(variant.dtype, tile, start, side) for side in sides]

    if variant.span:
        steps = range(0, variant.span, LANES)
        peaks = [reduce(_larger, [bits_at(block, step) for step in steps]) for block in range(LANES)]
    else:
        found = [Rows.on_stack(LANES, each.dtype.type) for each in bits_at(0, 0)]
        with counting(0, LANES) as block:
            highest = [Variable(each) for each in bits_at(block, 0)]
            with counting(LANES, where(block < blocks, rules.span, 0), LANES) as offset:
                for peak, bits in zip(highest, bits_at(block, offset), strict=True):
                    peak.value = maximum(peak.value, bits)
            for rows, peak in zip(found, highest, strict=True):
                rows.write(block, peak.value)
        peaks = [[rows.read(block) for rows in found] for block in range(LANES)]
    return _as_extent(rules, [maximum(fold_each(side, maximum), 0) for side in zip(*peaks, strict=True)])


def _larger(first: list[Vector], second: list[Vector]) -> list[Vector]:
    return list(map(maximum, first, second))


def _as_extent(rules: Rules, peaks: list[Vector]) -> Extent:
    dtype = rules.variant.dtype
    if not rules.variant.shares_scale:
        return Extent(from_bits(dtype, peaks[0]), from_bits(dtype, peaks[-1]))
    # The peaks go unused, so the compiler drops the pass that finds them.
    return Extent(
        *(full(LANES, reach, widened(dtype)) for reach in (rules.numbers.shared_above, rules.numbers.shared_below))
    )
