"""From tiles of values to their numbers.

The largest of the sub-blocks' fitted scales gives the block's float16. Then each sub-block tries the integers around
its own scale, each with the grid's truly nearest entries. Last, the float16 is refitted to all that was chosen.
"""

import numpy as np

from fewbits._formats import Format
from fewbits._kernels.arithmetic.control import Variable, counting
from fewbits._kernels.arithmetic.vector import LANES, Vector, full, maximum, where
from fewbits._kernels.cpu.ggml.lattice.codes import lattice_of
from fewbits._kernels.cpu.ggml.lattice.fitting import Fit, SubBlock
from fewbits._kernels.cpu.ggml.lattice.grid import Grid
from fewbits._kernels.cpu.ggml.lattice.trials import BestCodes, each_integer_near, each_shift, largest_integer
from fewbits._kernels.cpu.ggml.levels import Stored, as_float16, inverse
from fewbits._kernels.cpu.ggml.numbers import (
    SUB_BLOCK_NUMBERS,
    numbers_in_block,
    sub_block_size,
    sub_blocks,
    write_stored,
)
from fewbits._kernels.cpu.ggml.search import bring_into_range, float16_unit
from fewbits._kernels.cpu.rows import Rows
from fewbits._kernels.cpu.simd import Pointer, inlined, kernel

#: How many integer scales a sub-block tries, by its whole bits a value. With one bit, each is tried with both shifts.
_INTEGERS = {1: 2, 2: 4, 3: 6}


@kernel
def search_lattice(
    format: Format, tiles: int, values: Pointer, weights: Pointer, numbers: Pointer, table: Pointer
) -> None:
    """It overwrites the values and their weights. `table` is the lattice's `grid_table`."""
    for tile in range(tiles):
        _search_tile(format, tile, values, weights, numbers, table)


@inlined
def _search_tile(
    format: Format, tile: Vector, all_values: Pointer, all_weights: Pointer, all_numbers: Pointer, table: Pointer
) -> None:
    block = int(format.block)
    size = sub_block_size(format)
    count = sub_blocks(format)
    grid = Grid.at(lattice_of(format), table)
    values = Rows(all_values.of(np.float32)).after(tile * block)
    weights = Rows(all_weights.of(np.float32)).after(tile * block)
    numbers = Rows(all_numbers.of(np.int32)).after(tile * numbers_in_block(format))
    is_finite = bring_into_range(values, weights, block)
    zero = full(LANES, 0, np.float32)

    def sub_block(index: Vector) -> SubBlock:
        return SubBlock(format, grid, values.after(index * size), weights.after(index * size))

    scales = Rows.on_stack(count)
    largest = Variable(zero)
    with counting(0, count) as index:
        scales.write(index, sub_block(index).fitted_scale())
        largest.value = maximum(scales.read(index), largest.value)
    d = float16_unit(largest.value, largest_integer(format))

    tries = _INTEGERS[int(format.bits)]
    integers = Rows.on_stack(count)
    trial = Rows.on_stack(size, np.int32)
    # The whole block's fit, in which an element counts as many times as its integer says.
    sums = [Variable(zero) for _ in Fit._fields]
    with counting(0, count) as index:
        best = BestCodes.into(numbers.after(index * size), size, zero + 1, zero, zero)
        wanted = scales.read(index) * inverse(d)
        with each_integer_near(format, wanted, tries) as integer, each_shift(grid.lattice, size) as flag:
            fit = sub_block(index).round(d * integer, flag, trial)
            best.offer(fit.miss_miss, trial, integer, fit.miss_element, fit.element_element)
        integer, miss_element, element_element = (number.value for number in best.numbers)
        integers.write(index, integer)
        terms = best.least.value, integer * miss_element, integer * integer * element_element
        for total, term in zip(sums, terms, strict=True):
            total.value += term

    d = _refitted(d, Fit(*(total.value for total in sums)), _error_of_zeros(values, weights, block))
    d = where(is_finite, d, np.nan)
    with counting(0, count) as index:
        own_numbers = numbers.after(block + len(SUB_BLOCK_NUMBERS) * index)
        write_stored(format, own_numbers, Stored(d, zero, integers.read(index), zero))


def _refitted(d: Vector, fit: Fit, error_of_zeros: Vector) -> Vector:
    """The float16 that least squares gives, where it lowers the error."""
    refitted = as_float16(maximum(d + fit.step, 0.0))
    step = refitted - d
    gain = maximum(step * (2 * fit.miss_element - step * fit.element_element), 0.0)
    # No lattice has an element of zero, so under the smallest float16 a tiny block can be further off than zeros.
    return where(fit.miss_miss - gain > error_of_zeros, 0.0, where(gain > 0, refitted, d))


def _error_of_zeros(values: Rows, weights: Rows, block: int) -> Vector:
    total = Variable(full(LANES, 0, np.float32))
    with counting(0, block) as place:
        total.value += weights.read(place) * values.read(place) * values.read(place)
    return total.value
