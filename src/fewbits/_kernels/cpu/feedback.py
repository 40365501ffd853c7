"""GPTQ's inner loop on the CPU. `arithmetic/feedback.py` defines the loss that it lowers.

Arrays are transposed, with a row for each column of the weight, so a vector's lanes are the weight's rows.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._formats import Scheme
from fewbits._kernels.arithmetic.control import Variable, counting, when
from fewbits._kernels.arithmetic.feedback import PANEL, float32_scale, round_column
from fewbits._kernels.arithmetic.recipe import Rules, Variant, recipe_for
from fewbits._kernels.arithmetic.scale_search import attempts, candidate_codes
from fewbits._kernels.arithmetic.scales import Extent, codes_by_rule, with_signs
from fewbits._kernels.arithmetic.vector import LANES, Vector, full, maximum, multiply_add, where
from fewbits._kernels.cpu import pool
from fewbits._kernels.cpu.scales import load_rules
from fewbits._kernels.cpu.simd import Pointer, inlined, kernel, load, scratch, store
from fewbits._kernels.jobs import Panel

_MOST_ROWS_PER_TASK = 8 * LANES


def round_panel(panel: Panel, scheme: Scheme, tensor_scale: float, *, is_first: bool) -> None:
    """Round a panel in place. Scales are kept unless `scheme` searches.

    After the first sweep, a block changes only if that lowers its loss.
    """
    (columns, rows), block = panel.weights.shape, panel.factors.shape[-1]
    recipe = recipe_for(scheme, "float32", rows)
    round_rows = _round[recipe.variant._replace(span=0)]
    # Every thread gets as many tasks as the others, and tasks differ by at most one vector of rows.
    vectors, threads = rows // LANES, pool.num_threads()
    tasks = min(vectors, threads * math.ceil(rows / (threads * _MOST_ROWS_PER_TASK)))

    def on_rows(task: int) -> None:
        first, stop = vectors * task // tasks * LANES, vectors * (task + 1) // tasks * LANES
        round_rows(recipe.numbers, tensor_scale, is_first, columns, block, rows, first, stop, *panel)

    pool.run(on_rows, range(tasks))


def packed_codes(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Pack 4- or 8-bit codes that are given one to a byte."""
    return np.ascontiguousarray(codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4)


@kernel
def _round(
    variant: Variant,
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
    rules = load_rules(variant, numbers, tensor_scale, 0, 0)
    for row in range(first, stop, LANES):
        _round_rows(
            rules, is_first, columns, block, rows, row, (weights, targets, feedback, factors, errors, codes, scales)
        )


@inlined
def _round_rows(
    rules: Rules,
    is_first: Vector,
    columns: Vector,
    size: Vector,
    rows: Vector,
    row: Vector,
    arrays: tuple[Pointer, ...],
) -> None:
    dtypes = (*[np.float32] * 5, np.uint8, np.int32)
    panel = Panel(*(array.of(dtype) for array, dtype in zip(arrays, dtypes, strict=True)))
    targets, number = _Columns(), Variable(full(1, 0, np.int64))
    with counting(0, columns) as column:
        targets[column] = load(panel.targets, column * rows + row, LANES)
    with counting(0, columns, size) as first:
        block = _Block(rules, targets, first, size, panel.factors + first * size)

        def place(column: Vector) -> Vector:
            return (first + column) * rows + row

        def weight_and_error(column: Vector) -> tuple[Vector, Vector]:
            return load(panel.weights, place(column), LANES), load(panel.errors, place(column), LANES)

        scale_codes = Variable(load(panel.scales, number.value * rows + row, LANES))
        least = Variable(full(LANES, np.inf, np.float32))
        with when(is_first == 0):
            least.value = block.loss(lambda column, _: weight_and_error(column)[0] - weight_and_error(column)[1])
        is_changed = block.search(scale_codes, least) | full(LANES, is_first != 0, bool)
        store(panel.scales, number.value * rows + row, scale_codes.value)
        scale = float32_scale(rules, scale_codes.value)

        def keep(column: Vector, target: Vector) -> Vector:
            (weight, old), (decoded, code) = weight_and_error(column), round_column(rules, target, scale)
            error = where(is_changed, weight - decoded, old)
            store(panel.errors, place(column), error)
            store(panel.codes, place(column), where(is_changed, code, load(panel.codes, place(column), LANES)))
            with counting(first + size, columns) as later:
                targets[later] = multiply_add(
                    error - old, panel.feedback[later * columns + first + column], targets[later]
                )
            return decoded

        with when(is_changed):
            block.loss(keep)
        number.value += 1


class _Columns:
    """A vector for each column of a panel."""

    def __init__(self) -> None:
        self._room = scratch(np.float32, PANEL * LANES)

    def __getitem__(self, column: Vector) -> Vector:
        return load(self._room, column * LANES, LANES)

    def __setitem__(self, column: Vector, vector: Vector) -> None:
        store(self._room, column * LANES, vector)


class _Block(NamedTuple):
    rules: Rules
    targets: _Columns
    first: Vector
    size: Vector
    factors: Pointer

    def loss(self, decode: Any) -> Vector:
        """Return the block's loss when each column decodes to `decode(column, its target after feedback)`."""
        moved, total = _Columns(), Variable(full(LANES, 0, np.float32))
        with counting(0, self.size) as column:
            moved[column] = self.targets[self.first + column]
        with counting(0, self.size) as column:
            factors, decoded = self.factors + column * self.size, decode(column, moved[column])
            miss, error = (moved[column] - decoded) * factors[column], self.targets[self.first + column] - decoded
            total.value = multiply_add(miss, miss, total.value)
            with counting(column + 1, self.size) as later:
                moved[later] = multiply_add(error, factors[later], moved[later])
        return total.value

    def search(self, best: Variable, least: Variable) -> Vector:
        """Move `best` to any scale code whose loss is below `least`. Returns where one was."""
        rules, given, earlier = self.rules, best.value, least.value
        above, below = (Variable(full(LANES, 0, np.float32)) for _ in range(2))
        with counting(self.first, self.first + self.size) as column:
            above.value = maximum(self.targets[column], above.value)
            below.value = maximum(-self.targets[column], below.value)
        extent = Extent(above.value, below.value)
        default = codes_by_rule(rules, extent, self.first)
        with counting(0, attempts(rules) if rules.variant.searches else 1) as attempt:
            codes = given
            if rules.variant.searches:
                codes = with_signs(rules, extent, candidate_codes(rules, default, extent.largest, attempt))
            scale = float32_scale(rules, codes)
            loss = self.loss(lambda _, target: round_column(rules, target, scale)[0])
            best.value, least.value = (
                where(loss < least.value, codes, best.value),
                where(loss < least.value, loss, least.value),
            )
        return least.value < earlier
