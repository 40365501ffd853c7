"""The entry of a grid with the least weighted squared error, found exactly.

An entry's error is that of its prefix plus that of its suffix. So each suffix's is tabulated, and an entry then costs
one load and one minimum. Every lane tries the same entry at the same time, so nothing is gathered on the way.
"""

from collections.abc import Sequence
from functools import reduce
from operator import xor

import numpy as np

from fewbits._formats import Lattice
from fewbits._kernels.arithmetic.control import Variable, counting
from fewbits._kernels.arithmetic.vector import LANES, Vector, full, maximum, minimum, where
from fewbits._kernels.cpu.ggml.lattice.codes import OCTET, code_of, shift_of
from fewbits._kernels.cpu.ggml.lattice.grid import CHUNK, RUN_HEADER, Grid, quarters
from fewbits._kernels.cpu.rows import Rows
from fewbits._kernels.cpu.simd import load

#: A suffix's number takes the place of these bits of its error, so the minimum that finds the one finds the other.
_SUFFIX_MASK = 0x7F
#: In units of the scale. Beyond it, squares would no longer tell the levels apart.
_FARTHEST = 2.0**12


def nearest_codes(grid: Grid, scaled: Sequence[Vector], weights: Sequence[Vector], shift_flag: Vector) -> list[Vector]:
    """Round an octet of values that were divided by their scale. `shift_flag` is for a lattice that has a shift."""
    lattice = grid.lattice
    scaled = [minimum(maximum(value, -_FARTHEST), _FARTHEST) for value in scaled]
    if lattice.shift:
        flags = [shift_flag] * OCTET
        wanted = [value - shift_of(lattice, shift_flag) for value in scaled]
    else:
        are_negative = _signs(lattice, scaled, weights)
        flags = [is_negative.astype(np.int32) for is_negative in are_negative]
        wanted = [where(is_negative, -value, value) for is_negative, value in zip(are_negative, scaled, strict=True)]

    levels = []
    for first in range(0, OCTET, lattice.group):
        group = slice(first, first + lattice.group)
        levels += grid.levels_of(_nearest_entry(grid, wanted[group], weights[group]))
    return [code_of(level, flag) for level, flag in zip(levels, flags, strict=True)]


def _signs(lattice: Lattice, scaled: Sequence[Vector], weights: Sequence[Vector]) -> list[Vector]:
    """Which values get a minus sign. If their number must be even, the one that loses least by it takes a wrong one."""
    are_negative = [value < 0 for value in scaled]
    if not lattice.has_even_signs:
        return are_negative

    least = full(LANES, np.inf, np.float32)
    cheapest = full(LANES, 0, np.int32)
    for place, (value, weight) in enumerate(zip(scaled, weights, strict=True)):
        wrong_way = abs(value) + lattice.levels[0]
        loss = weight * (wrong_way * wrong_way - reduce(minimum, _squared_misses(lattice, abs(value))))
        cheapest = where(loss < least, place, cheapest)
        least = minimum(loss, least)
    is_odd = reduce(xor, are_negative)
    return [is_negative ^ (is_odd & (cheapest == place)) for place, is_negative in enumerate(are_negative)]


def _squared_misses(lattice: Lattice, value: Vector) -> list[Vector]:
    return [(value - level) * (value - level) for level in lattice.levels]


def _nearest_entry(grid: Grid, wanted: Sequence[Vector], weights: Sequence[Vector]) -> Vector:
    count = quarters(grid.lattice)
    first, second, third, fourth = _errors_of_quarters(grid.lattice, wanted, weights)

    of_suffixes = Rows.on_stack(count * count, np.int32)
    with counting(0, count) as outer:
        for inner in range(count):
            suffix = outer * count + inner
            error = third.read(outer) + fourth.read(inner)
            of_suffixes.write(suffix, error.bits & ~_SUFFIX_MASK | suffix.astype(np.int32))

    least = Variable(full(LANES, np.inf, np.float32))
    best_position = Variable(full(LANES, 0, np.int32))
    cursor = Variable(full(1, 1, np.int64))
    with counting(0, grid.runs[0].astype(np.int64)):
        run = grid.runs + cursor.value
        position, first_offset, second_offset, length = (run[index] for index in range(len(RUN_HEADER)))
        offsets = run + len(RUN_HEADER)
        cursor.value += length.astype(np.int64) + len(RUN_HEADER)

        # Floats that are not negative have the order of their bits.
        best = Variable(full(LANES, np.iinfo(np.int32).max, np.int32))
        with counting(0, length.astype(np.int64), CHUNK) as index:
            chunk = [load(of_suffixes.start, offsets[index + step], LANES) for step in range(CHUNK)]
            best.value = reduce(minimum, chunk, best.value)

        of_prefix = load(first.start, first_offset, LANES) + load(second.start, second_offset, LANES)
        error = of_prefix + (best.value & ~_SUFFIX_MASK).view(np.float32)
        best_position.value = where(error < least.value, (best.value & _SUFFIX_MASK) + position, best_position.value)
        least.value = minimum(error, least.value)
    return grid.entry_at(best_position.value)


def _errors_of_quarters(lattice: Lattice, wanted: Sequence[Vector], weights: Sequence[Vector]) -> list[Rows]:
    """For each quarter of a group, its error under each choice of its levels."""
    of_values = []
    for value, weight in zip(wanted, weights, strict=True):
        misses = _squared_misses(lattice, value)
        # What no level avoids is left out, or a heavy value's error would drown the differences between the others'.
        unavoidable = reduce(minimum, misses)
        of_values.append([weight * (miss - unavoidable) for miss in misses])

    size = lattice.group // 4
    tables = []
    for start in range(0, lattice.group, size):
        errors = of_values[start]
        for of_next in of_values[start + 1 : start + size]:
            errors = [error + further for error in errors for further in of_next]
        table = Rows.on_stack(len(errors))
        for index, error in enumerate(errors):
            table.write(index, error)
        tables.append(table)
    return tables
