"""Rounding a sub-block of a lattice type by its loss under the Hessian, which `arithmetic/feedback.py` defines.

Octets are rounded in turn, and each one's error moves the targets of those after it. An octet gets the entries nearest
to the values that would have no loss, weighted by its Hessian's diagonal; scales and shifts are then judged by the
whole loss. Searching again along the gradient of that loss gained only 0.01 dB on granite-4.0-350m.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fewbits._formats import Format
from fewbits._kernels.arithmetic.control import Variable, counting
from fewbits._kernels.arithmetic.vector import LANES, Operand, Vector, full, multiply_add
from fewbits._kernels.cpu.ggml.lattice.codes import OCTET, element_of
from fewbits._kernels.cpu.ggml.lattice.fitting import SubBlock
from fewbits._kernels.cpu.ggml.lattice.grid import Grid
from fewbits._kernels.cpu.ggml.lattice.nearest import nearest_codes
from fewbits._kernels.cpu.ggml.lattice.trials import BestCodes, each_integer_near, each_shift
from fewbits._kernels.cpu.ggml.levels import inverse
from fewbits._kernels.cpu.ggml.numbers import read_stored, sub_block_size, write_stored
from fewbits._kernels.cpu.rows import Rows
from fewbits._kernels.cpu.simd import Pointer

#: How many integer scales a sub-block tries. Six lower the loss by about 1%, and take half as long again.
_INTEGERS = 4
_INTEGERS_WITH_SHIFTS = 3


def search_entries(
    format: Format, grid: Grid, targets: Rows, factors: Pointer, numbers: Rows, least: Variable
) -> Callable[[Vector], tuple[Vector, Vector]]:
    """Find codes and an integer scale whose loss is below `least`, which follows. The block's float16 stays.

    Return a function from a column to its decoded values and its codes, for the lanes where that was possible.
    """
    size = sub_block_size(format)
    block = _Block(grid, size, targets, factors)
    weights = block.diagonal()
    given = read_stored(format, numbers)
    wanted = SubBlock(format, grid, targets, weights).fitted_scale() * inverse(given.d)

    trial = Rows.on_stack(size, np.int32)
    best = BestCodes.into(Rows.on_stack(size, np.int32), size, given.scale, least=least)
    tries = _INTEGERS_WITH_SHIFTS if grid.lattice.shift else _INTEGERS
    # `d` was fitted to the given integers. If one column dominates the loss, no others do as well.
    with each_integer_near(format, wanted, tries, given.scale) as integer, each_shift(grid.lattice, size) as flag:
        best.offer(block.round(given.d * integer, flag, weights, trial), trial, integer)
    chosen = given._replace(scale=best.numbers[0].value)
    write_stored(format, numbers, chosen)

    def rounded(column: Vector) -> tuple[Vector, Vector]:
        code = best.codes.read(column)
        return element_of(grid.lattice, code) * chosen.line.scale, code.astype(np.uint8)

    return rounded


class _Block(NamedTuple):
    grid: Grid
    size: int
    targets: Rows
    factors: Pointer

    def share(self, column: Operand, later: Operand) -> Vector:
        """How much of a column's error moves a later column's target."""
        return self.factors[full(1, column, np.int64) * self.size + later]

    def cost(self, column: Vector) -> Vector:
        """That of a squared miss of the column's moved target."""
        own = self.share(column, column)
        return own * own

    def diagonal(self) -> Rows:
        """That of each octet's Hessian, when the octets after it are still free to move."""
        diagonal = Rows.on_stack(self.size)
        with counting(0, self.size) as column:
            total = Variable(self.cost(column))
            with counting(column + 1, (column | (OCTET - 1)) + 1) as later:
                total.value += self.cost(later) * self.share(column, later) * self.share(column, later)
            diagonal.write(column, full(LANES, total.value, np.float32))
        return diagonal

    def round(self, scale: Vector, shift_flag: Vector, diagonal: Rows, codes: Rows) -> Vector:
        """Write the codes, and return their loss."""
        moved = Rows.on_stack(self.size)
        with counting(0, self.size) as column:
            moved.write(column, self.targets.read(column))

        total = Variable(full(LANES, 0, np.float32))
        trial = Rows.on_stack(OCTET, np.int32)
        with counting(0, self.size, OCTET) as first:
            best = BestCodes.into(codes.after(first), OCTET)
            with each_shift(self.grid.lattice, OCTET, shift_flag) as flag:
                best.offer(self._round_octet(first, moved, scale, flag, diagonal, trial), trial)
            total.value += best.least.value

            with counting(first, first + OCTET) as column:
                error = self.targets.read(column) - element_of(self.grid.lattice, codes.read(column)) * scale
                with counting(first + OCTET, self.size) as later:
                    moved.write(later, multiply_add(error, self.share(column, later), moved.read(later)))
        return total.value

    def _round_octet(
        self, first: Vector, moved: Rows, scale: Vector, shift_flag: Vector, diagonal: Rows, codes: Rows
    ) -> Vector:
        """Write the codes of the octet that starts at column `first`, and return their loss."""
        columns = [first + place for place in range(OCTET)]
        lossless: list[Vector] = []
        for column in columns:
            lossless.append(self._moved_within(columns, moved.read(column), lossless))

        per_scale = inverse(scale)
        scaled = [value * per_scale for value in lossless]
        weights = [diagonal.read(column) for column in columns]
        loss = full(LANES, 0, np.float32)
        decoded: list[Vector] = []
        for place, code in enumerate(nearest_codes(self.grid, scaled, weights, shift_flag)):
            codes.write(place, code)
            target = self._moved_within(columns, moved.read(columns[place]), decoded)
            decoded.append(element_of(self.grid.lattice, code) * scale)
            miss = target - decoded[-1]
            loss = multiply_add(miss * miss, self.cost(columns[place]), loss)
        return loss

    def _moved_within(self, columns: list[Vector], target: Vector, earlier: list[Vector]) -> Vector:
        """The target of the column that follows an octet's `earlier` values."""
        column = columns[len(earlier)]
        for before, value in zip(columns, earlier, strict=False):
            target = multiply_add(self.targets.read(before) - value, self.share(before, column), target)
        return target
