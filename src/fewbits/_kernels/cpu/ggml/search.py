"""From tiles of values to their numbers.

Each sub-block's line is fitted, and the extremes of these give the block's two float16s. Then each sub-block tries the
integers around its own line, by the error that its values would really have. ggml only rounds to the nearest ones.
Last, the float16s are refitted to those integers.
"""

import numpy as np

from fewbits._formats import Format
from fewbits._kernels.arithmetic.control import Variable, counting
from fewbits._kernels.arithmetic.vector import LANES, Vector, full, maximum, minimum, where
from fewbits._kernels.cpu.ggml.fitting import Best, SubBlock, offer_neighbours
from fewbits._kernels.cpu.ggml.levels import Line, Stored, as_float16, code_for
from fewbits._kernels.cpu.ggml.numbers import (
    SUB_BLOCK_NUMBERS,
    numbers_in_block,
    sub_block_size,
    sub_blocks,
    write_stored,
)
from fewbits._kernels.cpu.ggml.refitting import NormalEquations
from fewbits._kernels.cpu.rows import Rows
from fewbits._kernels.cpu.simd import Pointer, inlined, kernel

#: Beyond any type's reach, and low enough that squares do not overflow.
_LARGEST = 2.0**30
#: As a share of a block's largest weight. Values that count for nothing are still rounded sensibly.
_LEAST_WEIGHT = 2.0**-24


@kernel
def search(format: Format, tiles: int, values: Pointer, weights: Pointer, numbers: Pointer) -> None:
    """It overwrites the values and their weights."""
    for tile in range(tiles):
        _search_tile(format, tile, values, weights, numbers)


@inlined
def _search_tile(format: Format, tile: Vector, *arrays: Pointer) -> None:
    block, size, count = int(format.block), sub_block_size(format), sub_blocks(format)
    values, weights = (Rows(array.of(np.float32)).after(tile * block) for array in arrays[:2])
    numbers = Rows(arrays[2].of(np.int32)).after(tile * numbers_in_block(format))
    is_finite = bring_into_range(values, weights, block)

    def sub_block(index: Vector) -> SubBlock:
        return SubBlock(format, values.after(index * size), weights.after(index * size))

    scales, offsets = (Rows.on_stack(count) for _ in range(2))
    extreme, lowest = (Variable(full(LANES, 0, np.float32)) for _ in range(2))
    with counting(0, count) as index:
        line = sub_block(index).fitted()
        scales.write(index, line.scale)
        offsets.write(index, line.offset)
        extreme.value = where(abs(line.scale) > abs(extreme.value), line.scale, extreme.value)
        lowest.value = minimum(line.offset, lowest.value)

    like = _super_block(format, Line(extreme.value, lowest.value))
    reach = 0 if format.sub_scale_type is None else 1 if format._is_unsigned else 2
    chosen, equations = [Rows.on_stack(count) for _ in Stored._fields], NormalEquations.empty()
    with counting(0, count) as index:
        best, wanted = Best.starting_with(like), Line(scales.read(index), offsets.read(index))
        offer_neighbours(format, best, wanted, like, sub_block(index).error, reach)
        for rows, part in zip(chosen, best.result(Stored), strict=True):
            rows.write(index, part)
        equations.add(sub_block(index), best.result(Stored))

    refitted = equations.solved(Stored(*(rows.read(0) for rows in chosen)))
    with counting(0, count) as index:
        stored = Stored(*(rows.read(index) for rows in chosen))._replace(d=refitted.d, dmin=refitted.dmin)
        with counting(index * size, (index + 1) * size) as place:
            numbers.write(place, code_for(format, values.read(place), stored.line))
        marked = stored._replace(d=where(is_finite, stored.d, np.nan))
        write_stored(format, numbers.after(block + len(SUB_BLOCK_NUMBERS) * index), marked)


def bring_into_range(values: Rows, weights: Rows, block: int) -> Vector:
    """Returns whether all of a block's values were finite."""
    zero, heaviest = (Variable(full(LANES, 0, np.float32)) for _ in range(2))
    with counting(0, block) as index:
        zero.value += values.read(index) * 0
        heaviest.value = maximum(weights.read(index), heaviest.value)
    factor = 1 / maximum(heaviest.value, 2.0**-126)
    with counting(0, block) as index:
        values.write(index, minimum(maximum(values.read(index), -_LARGEST), _LARGEST))
        weights.write(index, maximum(weights.read(index) * factor, _LEAST_WEIGHT))
    return zero.value == 0


def _super_block(format: Format, extremes: Line) -> Stored:
    """The float16s under which the largest scale, and the lowest offset, get the largest integers."""
    ones = full(LANES, 1, np.float32)
    if (integers := format.sub_scale_type) is None:
        return Stored(ones, ones, ones, -ones)
    d = float16_unit(extremes.scale, integers.min or integers.max)
    return Stored(d, float16_unit(-extremes.offset, integers.max), ones, ones)


def float16_unit(extreme: Vector, integer: float) -> Vector:
    """The float16 of which `extreme` is `integer` times as much."""
    wanted = extreme / integer
    # Subnormal float16s are so coarse that rounding down would clip.
    return as_float16(where(abs(as_float16(wanted)) < abs(wanted) * 0.99, _next_subnormal(wanted), wanted))


def _next_subnormal(values: Vector) -> Vector:
    return values + where(values < 0, full(LANES, -(2.0**-25), np.float32), 2.0**-25)
