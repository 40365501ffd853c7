"""From tiles of values to the lines that give them the least weighted squared error."""

import numpy as np

from fewbits._formats import BFLOAT16, Format
from fewbits._kernels.arithmetic.control import counting
from fewbits._kernels.arithmetic.vector import LANES, Vector, full, maximum, minimum
from fewbits._kernels.cpu.affine.lines import covering_line, words_of
from fewbits._kernels.cpu.ggml.fitting import Best, SubBlock, offer_neighbours
from fewbits._kernels.cpu.ggml.levels import Line, Stored
from fewbits._kernels.cpu.ggml.search import bring_into_range
from fewbits._kernels.cpu.rows import Rows
from fewbits._kernels.cpu.simd import Pointer, inlined, kernel, store

_EXPONENT_BITS = 0x7F800000


@kernel
def search(format: Format, tiles: int, values: Pointer, weights: Pointer, lines: Pointer) -> None:
    """Write a word for each block. This overwrites the values and their weights."""
    for tile in range(tiles):
        _search_tile(format, tile, values, weights, lines)


@inlined
def _search_tile(format: Format, tile: Vector, all_values: Pointer, all_weights: Pointer, lines: Pointer) -> None:
    length = int(format.block)
    values = Rows(all_values.of(np.float32)).after(tile * length)
    weights = Rows(all_weights.of(np.float32)).after(tile * length)
    block = SubBlock(format, values, weights)
    ones = full(LANES, 1, np.float32)
    unit = _normalize(block) if format.scale_type == BFLOAT16 else ones
    bring_into_range(values, weights, length)

    # The plain rule goes first, so the search is never worse.
    covering = covering_line(format, *block.extremes())
    plain = Stored(covering.scale, covering.offset, ones, -ones)
    best = Best.starting_with(plain)
    best.offer(plain, block.error(covering))
    offer_neighbours(format, best, block.fitted(), plain, block.error, reach=1)

    found = best.result(Stored).line
    store(lines.of(np.uint32), tile * LANES, words_of(format, Line(found.scale * unit, found.offset * unit)))


def _normalize(block: SubBlock) -> Vector:
    """Divide the values by a power of two, and return it. A bfloat16 scale follows values whose squares overflow."""
    lowest, highest = block.extremes()
    binade = (maximum(-lowest, highest).bits & _EXPONENT_BITS).view(np.float32)
    unit = minimum(maximum(binade, 2.0**-126), 2.0**126)
    factor = 1 / unit
    with counting(0, int(block.format.block)) as index:
        block.values.write(index, block.values.read(index) * factor)
    return unit
