"""Between a tile's codes and what a record stores of them, in place.

As stored, a value's number holds its flag, and that of a group's first value also holds the group's entry.
"""

from functools import reduce
from operator import xor

import numpy as np
from numpy.typing import NDArray

from fewbits._formats import Format, Lattice
from fewbits._kernels.arithmetic.control import counting
from fewbits._kernels.arithmetic.vector import Vector
from fewbits._kernels.cpu.ggml.lattice.codes import OCTET, code_of, flag_in, lattice_of, level_in
from fewbits._kernels.cpu.ggml.lattice.grid import Grid, grid_table
from fewbits._kernels.cpu.ggml.numbers import numbers_in_block
from fewbits._kernels.cpu.rows import Rows
from fewbits._kernels.cpu.simd import Pointer, inlined, kernel

#: An entry lies above its value's flag.
ENTRY_SHIFT = 1


def is_flag_stored(lattice: Lattice, index: int) -> bool:
    """The other flags of a block follow from those that are."""
    if lattice.has_even_signs:
        return index % OCTET != OCTET - 1
    return index % lattice.values_per_flag == 0


def codes_to_entries(format: Format, numbers: NDArray[np.int32]) -> None:
    _convert[format, "to entries"](len(numbers), numbers, grid_table(lattice_of(format)))


def entries_to_codes(format: Format, numbers: NDArray[np.int32]) -> None:
    _convert[format, "to codes"](len(numbers), numbers, grid_table(lattice_of(format)))


@kernel
def _convert(variant: tuple[Format, str], tiles: int, numbers: Pointer, table: Pointer) -> None:
    for tile in range(tiles):
        _convert_tile(variant, tile, numbers, table)


@inlined
def _convert_tile(variant: tuple[Format, str], tile: Vector, all_numbers: Pointer, table: Pointer) -> None:
    format, direction = variant
    grid = Grid.at(lattice_of(format), table)
    numbers = Rows(all_numbers.of(np.int32)).after(tile * numbers_in_block(format))
    if direction == "to entries":
        with counting(0, int(format.block), grid.lattice.group) as first:
            _group_to_entry(grid, numbers.after(first))
    else:
        with counting(0, int(format.block), OCTET) as first:
            _octet_to_codes(grid, numbers, first)


def _group_to_entry(grid: Grid, numbers: Rows) -> None:
    codes = [numbers.read(place) for place in range(grid.lattice.group)]
    entry = grid.entry_with([level_in(code) for code in codes])
    numbers.write(0, entry << ENTRY_SHIFT | flag_in(codes[0]))


def _octet_to_codes(grid: Grid, numbers: Rows, first: Vector) -> None:
    lattice = grid.lattice
    if lattice.shift:
        flags = [flag_in(numbers.read(first & -lattice.values_per_flag))] * OCTET
    else:
        flags = [flag_in(numbers.read(first + place)) for place in range(OCTET)]
    if lattice.has_even_signs:
        flags[-1] = reduce(xor, flags[:-1])

    levels = []
    for place in range(0, OCTET, lattice.group):
        levels += grid.levels_of(numbers.read(first + place) >> ENTRY_SHIFT)
    for place in range(OCTET):
        numbers.write(first + place, code_of(levels[place], flags[place]))
