"""GPTQ's inner loop on the CPU. `arithmetic/feedback.py` defines the loss that it lowers.

Arrays are transposed, with a row for each column of the weight, so a vector's lanes are the weight's rows.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._formats import Format, Lattice, Scheme
from fewbits._kernels.arithmetic.control import Variable, counting, when
from fewbits._kernels.arithmetic.feedback import PANEL, candidate, float32_scale, round_column
from fewbits._kernels.arithmetic.recipe import Rules, Variant, recipe_for
from fewbits._kernels.arithmetic.scale_search import attempts
from fewbits._kernels.arithmetic.scales import Extent, codes_by_rule
from fewbits._kernels.arithmetic.vector import LANES, Vector, full, maximum, minimum, multiply_add, where
from fewbits._kernels.cpu import pool
from fewbits._kernels.cpu.ggml.fitting import Best, SubBlock, offer_neighbours
from fewbits._kernels.cpu.ggml.lattice.feedback import search_entries
from fewbits._kernels.cpu.ggml.lattice.grid import Grid, grid_table
from fewbits._kernels.cpu.ggml.levels import Line, Stored, code_for, decoded, nearest_level
from fewbits._kernels.cpu.ggml.numbers import SUB_BLOCK_NUMBERS, read_stored, write_stored
from fewbits._kernels.cpu.rows import Rows
from fewbits._kernels.cpu.scales import load_rules
from fewbits._kernels.cpu.simd import Pointer, inlined, kernel
from fewbits._kernels.jobs import Panel

_MOST_ROWS_PER_TASK = 8 * LANES
#: Columns whose errors move the rest of their block in one pass over it. They stay in AVX2's registers.
_FED_TOGETHER = 4
#: Rounds a block's column, given its targets, under the chosen scales: the decoded values, and their codes.
_Rounder = Callable[[Vector, Vector], tuple[Vector, Vector]]


def round_panel(panel: Panel, scheme: Scheme, tensor_scale: float, *, is_first: bool) -> None:
    """Round a panel in place. Scales are kept unless `scheme` searches.

    After the first sweep, a block changes only if that lowers its loss.
    """
    (columns, rows), block = panel.weights.shape, panel.factors.shape[-1]
    numbers: NDArray[Any]
    if isinstance(scheme.format.element, Lattice):
        round_rows, numbers = _round[scheme.format], grid_table(scheme.format.element)
    elif scheme.format._has_records:
        round_rows, numbers = _round[scheme.format], np.empty(0)
    else:
        recipe = recipe_for(scheme, "float32", rows)
        round_rows, numbers = _round[recipe.variant._replace(span=0)], recipe.numbers
    # Every thread gets as many tasks as the others, and tasks differ by at most one vector of rows.
    vectors, threads = rows // LANES, pool.num_threads()
    tasks = min(vectors, threads * math.ceil(rows / (threads * _MOST_ROWS_PER_TASK)))

    def on_rows(task: int) -> None:
        first, stop = vectors * task // tasks * LANES, vectors * (task + 1) // tasks * LANES
        round_rows(numbers, tensor_scale, is_first, columns, block, rows, first, stop, *panel)

    pool.run(on_rows, range(tasks))


def packed_codes(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Pack 4- or 8-bit codes that are given one to a byte."""
    return np.ascontiguousarray(codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4)


@kernel
def _round(
    variant: Variant | Format,
    numbers: Pointer,
    tensor_scale: float,
    is_first: int,
    columns: int,
    block: int,
    rows: int,
    first: int,
    stop: int,
    weights: Pointer,
    targets: Pointer,
    feedback: Pointer,
    factors: Pointer,
    errors: Pointer,
    codes: Pointer,
    scales: Pointer,
) -> None:
    for row in range(first, stop, LANES):
        arrays = weights, targets, feedback, factors, errors, codes, scales
        _round_rows((variant, numbers, tensor_scale), is_first, columns, block, rows, row, arrays)


@inlined
def _round_rows(
    scheme: tuple[Variant | Format, Pointer, Vector],
    is_first: Vector,
    columns: Vector,
    size: Vector,
    rows: Vector,
    row: Vector,
    arrays: tuple[Pointer, ...],
) -> None:
    dtypes = (*[np.float32] * 5, np.uint8, np.int32)
    panel = Panel(*(array.of(dtype) for array, dtype in zip(arrays, dtypes, strict=True)))
    weights, given_targets, errors, codes, scales = (
        Rows(array + row, rows) for array in (panel.weights, panel.targets, panel.errors, panel.codes, panel.scales)
    )
    if not isinstance(variant := scheme[0], Format):
        search = partial(_search_scales, load_rules(*scheme, 0, 0))
    elif isinstance(variant.element, Lattice):
        search = partial(_search_lattice, variant, Grid.at(variant.element, scheme[1]))
    else:
        search = partial(_search_lines, variant)
    targets, number = Rows.on_stack(PANEL), Variable(full(1, 0, np.int64))
    with counting(0, columns) as column:
        targets.write(column, given_targets.read(column))
    with counting(0, columns, size) as first:
        block = _Block(targets.after(first), size, panel.factors + first * size)
        least = Variable(full(LANES, np.inf, np.float32))
        with when(is_first == 0):
            least.value = block.loss(lambda column, _: weights.read(first + column) - errors.read(first + column))
        earlier, round_column = least.value, search(block, scales, number.value, least)
        is_changed = (least.value < earlier) | full(LANES, is_first != 0, bool)

        def keep(column: Vector, target: Vector) -> Vector:
            column, (decoded, code) = first + column, round_column(column, target)
            old = errors.read(column)
            error = where(is_changed, weights.read(column) - decoded, old)
            errors.write(column, error)
            codes.write(column, where(is_changed, code, codes.read(column)))
            with counting(first + size, columns) as later:
                share = panel.feedback[later * columns + column]
                targets.write(later, multiply_add(error - old, share, targets.read(later)))
            return decoded

        with when(is_changed):
            block.loss(keep)
        number.value += 1


class _Block(NamedTuple):
    targets: Rows
    size: Vector
    factors: Pointer

    def loss(self, decode: Callable[[Vector, Vector], Vector]) -> Vector:
        """Return the block's loss when each column decodes to `decode(column, its target after feedback)`."""
        moved, total = Rows.on_stack(PANEL), Variable(full(LANES, 0, np.float32))
        with counting(0, self.size) as column:
            moved.write(column, self.targets.read(column))
        errors = Rows.on_stack(_FED_TOGETHER)
        with counting(0, self.size, _FED_TOGETHER) as first:
            stop = minimum(first + _FED_TOGETHER, self.size)
            with counting(first, stop) as column:
                factors = self.factors + column * self.size
                decoded = decode(column, moved.read(column))
                miss = (moved.read(column) - decoded) * factors[column]
                total.value = multiply_add(miss, miss, total.value)
                error = self.targets.read(column) - decoded
                errors.write(column - first, error)
                with counting(column + 1, stop) as later:
                    moved.write(later, multiply_add(error, factors[later], moved.read(later)))

            fed = [(errors.read(index), self.factors + (first + index) * self.size) for index in range(_FED_TOGETHER)]
            with counting(stop, self.size) as later:
                target = moved.read(later)
                for error, factors in fed:
                    target = multiply_add(error, factors[later], target)
                moved.write(later, target)
        return total.value


def _search_scales(rules: Rules, block: _Block, scales: Rows, number: Vector, least: Variable) -> _Rounder:
    """Move block `number` to any scale whose loss is below `least`, which follows."""
    given = scales.read(number)
    best, above, below = Variable(given), *(Variable(full(LANES, 0, np.float32)) for _ in range(2))
    with counting(0, block.size) as column:
        above.value = maximum(block.targets.read(column), above.value)
        below.value = maximum(-block.targets.read(column), below.value)
    extent = Extent(above.value, below.value)
    default = codes_by_rule(rules, extent, number)
    with counting(0, attempts(rules) if rules.variant.searches else 1) as attempt:
        codes = candidate(rules, default, extent, attempt) if rules.variant.searches else given
        scale = float32_scale(rules, codes)
        loss = block.loss(lambda _, target: round_column(rules, target, scale)[0])
        is_better = loss < least.value
        best.value, least.value = where(is_better, codes, best.value), where(is_better, loss, least.value)
    scales.write(number, best.value)
    chosen = float32_scale(rules, best.value)
    return lambda _, target: round_column(rules, target, chosen)


def _search_lines(format: Format, block: _Block, scales: Rows, number: Vector, least: Variable) -> _Rounder:
    """Likewise for a sub-block of a record. Any super-block's float16s stay as they are."""
    numbers, weights = scales.after(number * len(SUB_BLOCK_NUMBERS)), Rows.on_stack(PANEL)
    with counting(0, block.size) as column:
        own = block.factors[column * block.size + column]
        weights.write(column, full(LANES, own * own, np.float32))

    def loss(line: Line) -> Vector:
        level = nearest_level(format, line)
        return block.loss(lambda _, target: level(target))

    given = read_stored(format, numbers)
    best, fitted = Best(least, [*map(Variable, given)]), SubBlock(format, block.targets, weights).fitted()
    # `d` and `dmin` were fitted to the given integers. If one column dominates the loss, no others do as well.
    best.offer(given, loss(given.line))
    offer_neighbours(format, best, fitted, given, loss, 2 if format._is_unsigned else 6)
    write_stored(format, numbers, chosen := best.result(Stored))

    def rounded(_: Vector, target: Vector) -> tuple[Vector, Vector]:
        code = code_for(format, target, chosen.line)
        return decoded(format, code, chosen.line), code.astype(np.uint8)

    return rounded


def _search_lattice(
    format: Format, grid: Grid, block: _Block, scales: Rows, number: Vector, least: Variable
) -> _Rounder:
    """Likewise for a lattice, whose codes are found with the scale and not after it."""
    numbers = scales.after(number * len(SUB_BLOCK_NUMBERS))
    rounded = search_entries(format, grid, block.targets, block.factors, numbers, least)
    return lambda column, _: rounded(column)
