"""GPTQ's inner loop in Triton: a program takes a tile of the weight's rows through a whole panel.

Tiles have four axes: the panel's blocks, a block's columns, the candidate scales, and the weight's rows. The CPU tries
candidates in turn, and here they run side by side. Each value still goes through the same operations in the same order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fewbits._formats import Scheme
from fewbits._kernels.arithmetic.control import Variable, counting, when
from fewbits._kernels.arithmetic.feedback import candidate, float32_scale, round_column
from fewbits._kernels.arithmetic.recipe import Numbers, Rules, recipe_for
from fewbits._kernels.arithmetic.scale_search import attempts
from fewbits._kernels.arithmetic.scales import Extent, codes_by_rule
from fewbits._kernels.arithmetic.vector import LANES, Vector, full, maximum, minimum, multiply_add, where
from fewbits._kernels.jobs import Panel
from fewbits._kernels.triton.launching import IS_INTERPRETED, Kernel, Word
from fewbits._kernels.triton.philox import TileNoise
from fewbits._kernels.triton.tiles import Buffer, indices, program, reduced, shaped, weak

_BLOCKS, _COLUMNS, _CANDIDATES, _ROWS = range(4)
#: It divides `LANES`, so no row needs a mask. Triton spreads a warp along the columns, and each thread holds every row
#: and candidate: with 4 rows, nvfp4 spills on sm_90. The interpreter's time goes by the number of programs.
_ROWS_PER_PROGRAM = LANES if IS_INTERPRETED else 1


class _Shape(NamedTuple):
    """The axes' lengths, padded to powers of two."""

    blocks: int
    columns: int
    candidates: int
    rows: int

    def along(self, axis: int) -> Vector:
        return indices(*(length if each == axis else 1 for each, length in enumerate(self)), axis=axis)


class _Variant(NamedTuple):
    scheme: Scheme
    block: int
    shape: _Shape


def round_panel(panel: Panel, scheme: Scheme, tensor_scale: float, *, is_first: bool) -> None:
    (columns, rows), block = panel.weights.shape, panel.factors.shape[-1]
    recipe = recipe_for(scheme, "float32", 1)
    numbers = Numbers(*recipe.numbers.tolist())
    tried = int(numbers.search_to - numbers.search_from) + 1 if recipe.variant.searches else 1
    blocks, width, candidates = (1 << (count - 1).bit_length() for count in (columns // block, block, tried))
    variant = _Variant(scheme, block, _Shape(blocks, width, candidates, _ROWS_PER_PROGRAM))
    programs = rows // _ROWS_PER_PROGRAM
    # With more warps, one could store a new error while another has yet to load the old one.
    _round_panel(variant, programs, float(tensor_scale), Word(is_first), Word(columns), rows, *panel, warps=1)


@Kernel
def _round_panel(
    variant: _Variant, tensor_scale: Vector, is_first: Vector, columns: Vector, rows: Vector, *buffers: Any
) -> None:
    panel, (scheme, size, shape) = Panel(*buffers), variant
    recipe, zero = recipe_for(scheme, "float32", 1), full(1, 0, np.int64)
    numbers = Numbers(*(full(1, number, np.float64) for number in recipe.numbers.tolist()))
    rules = Rules(recipe.variant, numbers, zero, tensor_scale, zero, zero, TileNoise())

    row = shape.along(_ROWS) + program() * shape.rows
    every_column = shape.along(_BLOCKS) * size + shape.along(_COLUMNS)
    exists = (shape.along(_COLUMNS) < size) & (every_column < columns)
    with shaped(*shape._replace(candidates=1)):
        targets, number = Variable(panel.targets.load(every_column * rows + row, exists)), Variable(zero)
    with shaped(1, 1, 1, shape.rows), counting(0, columns, size) as first:
        own = _picked(targets.value, shape.along(_BLOCKS) == number.value, _BLOCKS)
        block = _Block(rules, variant, own, first, panel.factors)

        def place(column: Vector) -> Vector:
            return (first + column) * rows + row

        least = Variable(full(LANES, np.inf, np.float32))
        with when(is_first == 0):
            least.value = block.loss(lambda at, _: panel.weights.load(place(at)) - panel.errors.load(place(at)))
        given = panel.scales.load(number.value * rows + row)
        best, is_better = block.search(given, least.value)
        scale_codes, is_changed = where(is_better, best, given), is_better | full(LANES, is_first != 0, bool)
        panel.scales.store(number.value * rows + row, scale_codes)
        scale, is_later = float32_scale(rules, scale_codes), exists & (every_column >= first + size)

        def keep(column: Vector, target: Vector) -> Vector:
            old, (decoded, code) = panel.errors.load(place(column)), round_column(rules, target, scale)
            error = where(is_changed, panel.weights.load(place(column)) - decoded, old)
            panel.errors.store(place(column), error)
            panel.codes.store(place(column), code, is_changed)
            feedback = panel.feedback.load(every_column * columns + first + column, is_later)
            targets.value = multiply_add(error - old, feedback, targets.value)
            return decoded

        with when(is_changed):
            block.loss(keep)
        number.value += 1


class _Block(NamedTuple):
    rules: Rules
    variant: _Variant
    targets: Vector
    first: Vector
    factors: Buffer

    def loss(self, decode: Callable[[Vector, Vector], Vector], candidates: int = 1) -> Vector:
        """Return the block's loss when each column decodes to `decode(column, its target after feedback)`."""
        _, size, shape = self.variant
        inside = shape.along(_COLUMNS)
        with shaped(1, shape.columns, candidates, shape.rows):
            moved = Variable(self.targets)
        with shaped(1, 1, candidates, shape.rows):
            total = Variable(full(LANES, 0, np.float32))
        with counting(0, size) as column:
            before, after = (_picked(tile, inside == column, _COLUMNS) for tile in (self.targets, moved.value))
            start, decoded = (self.first + column) * size, decode(column, after)
            miss = (after - decoded) * self.factors.load(start + column)
            total.value = multiply_add(miss, miss, total.value)
            factors = self.factors.load(start + inside, (inside > column) & (inside < size))
            moved.value = multiply_add(before - decoded, factors, moved.value)
        return total.value

    def search(self, given: Vector, least: Vector) -> tuple[Vector, Vector]:
        """Return the code of the first scale with the lowest loss, and where that loss is below `least`."""
        rules, shape, codes = self.rules, self.variant.shape, given
        attempt = shape.along(_CANDIDATES)
        if rules.variant.searches:
            extent = Extent(*(reduced("max", maximum(side, 0), _COLUMNS) for side in (self.targets, -self.targets)))
            default = codes_by_rule(rules, extent, self.first)
            # The padding repeats the last candidate.
            codes = candidate(rules, default, extent, weak(minimum(attempt, attempts(rules) - 1)))
        scale = float32_scale(rules, codes)
        losses = minimum(self.loss(lambda _, target: round_column(rules, target, scale)[0], shape.candidates), np.inf)
        lowest = reduced("min", losses, _CANDIDATES)
        winner = reduced("min", where(losses == lowest, attempt, shape.candidates), _CANDIDATES)
        return _picked(codes, attempt == winner, _CANDIDATES), lowest < least


def _picked(tile: Vector, is_chosen: Vector, axis: int) -> Vector:
    """Return the one chosen slice along an axis. A tile cannot be indexed, and a sum of bits is exact, even for -0."""
    return reduced("sum", where(is_chosen, tile.bits, 0), axis).view(tile.dtype)
