"""Products of float32 matrices in 16-bit integers, of which x86 multiplies twice as many in an instruction.

A line is a row of the left matrix or a column of the right one. Lines are cut into runs, and each run gets a scale that
makes its integers' norm about 46,000. By Cauchy and Schwarz the dot product of two runs then fits in an int32, where
it is exact. A value is off by about 1e-4 of its run's root mean square: a tenth of what bfloat16 does to a typical one.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._kernels.arithmetic.control import Variable, counting, when
from fewbits._kernels.arithmetic.vector import LANES, Vector, full, maximum, minimum, multiply_add, sqrt, where
from fewbits._kernels.cpu import pool
from fewbits._kernels.cpu.rows import Rows
from fewbits._kernels.cpu.simd import (
    Pointer,
    for_each_vector,
    inlined,
    kernel,
    load,
    pair_products,
    processor,
    scratch,
    transposed,
)

_RUN = 256
#: A tile holds one run of `LANES` lines: a vector for each pair of values, and then a vector of scales.
_PAIRS = _RUN // 2
_TILE = (_PAIRS + 1) * LANES
#: Rounding adds at most 8 to a run's norm, and the square of the sum is below 2^31.
_NORM = 46_300
#: Adding this leaves a small number's nearest integer in the low bits of the float.
_ROUNDER = 1.5 * 2**23
#: Tiles that are filled side by side, so that each row of the source gives several cache lines.
_TILES_AT_A_TIME = 4
_PREFETCH_ROWS = 8
#: A task's part of the result has at most this many tiles a side. It then stays in the L2 cache with its operands.
_BLOCK = 12
_TASKS_PER_THREAD = 4


class Operand(NamedTuple):
    #: [runs, strips of `LANES` lines, _TILE]
    tiles: NDArray[np.int32]
    lines: int
    depth: int


def rounded_operand(lines: NDArray[np.float32]) -> Operand:
    """Round a matrix of [lines, depth]. One of its axes must be dense."""
    count, depth = lines.shape
    strips = math.ceil(count / LANES)
    tiles = _on_cache_lines((math.ceil(depth / _RUN), strips, _TILE))
    line_stride, depth_stride = (stride // lines.itemsize for stride in lines.strides)
    pack = _pack[line_stride == 1]

    def on_strips(span: tuple[int, int]) -> None:
        pack(lines, line_stride, depth_stride, count, depth, tiles, strips, *span)

    pool.run(on_strips, _spans(strips, _TASKS_PER_THREAD * pool.num_threads()))
    return Operand(tiles, count, depth)


def multiply(
    left: Operand, right: Operand, out: NDArray[np.float32], factor: float, *, adds: bool, is_symmetric: bool = False
) -> None:
    """Write `factor * left @ right.T` to `out`, whose rows are dense, or add it.

    Of a symmetric result, most of what lies below the diagonal is left as it is.
    """
    left_strips = left.tiles.shape[1]
    right_strips = right.tiles.shape[1]
    out_stride = out.strides[0] // out.itemsize
    run = _multiply[processor().register_bytes]

    def on_block(block: tuple[int, int, int, int]) -> None:
        sizes = left.lines, right.lines, left.depth
        run(left.tiles, right.tiles, *sizes, out, out_stride, factor, adds, is_symmetric, *block)

    fewest_tasks = _TASKS_PER_THREAD * pool.num_threads()
    side = min(_BLOCK, math.ceil(math.sqrt(left_strips * right_strips / fewest_tasks)))
    row_spans = _spans(left_strips, math.ceil(left_strips / side))
    column_spans = _spans(right_strips, math.ceil(right_strips / side))
    pool.run(on_block, [(*rows, *columns) for rows in row_spans for columns in column_spans])


def _on_cache_lines(shape: tuple[int, ...]) -> NDArray[np.int32]:
    """Allocate so that no vector straddles two."""
    size = math.prod(shape)
    room = np.empty(size + LANES, np.int32)
    skipped = -room.ctypes.data // room.itemsize % LANES
    return room[skipped : skipped + size].reshape(shape)


def _spans(count: int, parts: int) -> list[tuple[int, int]]:
    parts = min(parts, count)
    return list(pairwise(count * part // parts for part in range(parts + 1)))


@kernel
def _pack(
    has_adjacent_lines: bool,
    source: Pointer,
    line_stride: int,
    depth_stride: int,
    lines: int,
    depth: int,
    tiles: Pointer,
    strips: int,
    first_strip: int,
    stop_strip: int,
) -> None:
    matrix = source, line_stride, depth_stride, lines, depth
    _pack_strips(has_adjacent_lines, matrix, tiles, strips, first_strip, stop_strip)


class _Matrix(NamedTuple):
    start: Pointer
    line_stride: Vector
    depth_stride: Vector
    lines: Vector
    depth: Vector

    def at(self, line: Vector, place: Vector) -> Pointer:
        return self.start.of(np.float32) + (line * self.line_stride + place * self.depth_stride)


@inlined
def _pack_strips(
    has_adjacent_lines: bool, given: tuple[Vector, ...], tiles: Pointer, strips: Vector, first: Vector, stop: Vector
) -> None:
    matrix = _Matrix(*given)  # type: ignore[arg-type]
    # The extra row is a zero, to pair with the last value of an odd run.
    floats = Rows.on_stack(_TILES_AT_A_TIME * (_RUN + 1))

    def finish(values: Rows, strip: Vector, start: Vector, length: Vector, copied: Vector) -> None:
        _copy_one_by_one(matrix, values, strip * LANES, start, copied, length)
        values.write(length, full(LANES, 0, np.float32))
        _round_tile(values, length, Rows(tiles.of(np.int32) + ((start >> 8) * strips + strip) * _TILE))

    if has_adjacent_lines:
        with counting(0, matrix.depth, _RUN) as start, counting(first, stop, _TILES_AT_A_TIME) as strip:
            length = minimum(matrix.depth - start, _RUN)
            count = minimum(stop - strip, _TILES_AT_A_TIME)
            whole = minimum(count, (matrix.lines >> 4) - strip)
            with counting(0, length) as place, counting(0, whole) as tile:
                line = (strip + tile) * LANES
                matrix.at(line, start + place + _PREFETCH_ROWS).prefetch(0)
                floats.write(tile * (_RUN + 1) + place, load(matrix.at(line, start + place), 0, LANES))
            with counting(0, count) as tile:
                finish(floats.after(tile * (_RUN + 1)), strip + tile, start, length, where(tile < whole, length, 0))
    else:
        with counting(first, stop) as strip, counting(0, matrix.depth, _RUN) as start:
            length = minimum(matrix.depth - start, _RUN)
            copied = where((strip + 1) * LANES <= matrix.lines, length & -LANES, 0)
            with counting(0, copied, LANES) as place:
                _copy_transposed(matrix, floats.after(place), strip * LANES, start + place)
            finish(floats, strip, start, length, copied)


def _copy_transposed(matrix: _Matrix, values: Rows, first_line: Vector, start: Vector) -> None:
    """Copy `LANES` values of as many lines."""
    half = LANES // 2
    for top in (0, half):
        sources = [matrix.at(first_line + top + line, start) for line in range(half)]
        for source in sources:
            source.prefetch(4 * _RUN)
        for left in (0, half):
            for place, vector in enumerate(transposed([load(source, left, half) for source in sources])):
                values.after(left + place).start[top] = vector


def _copy_one_by_one(
    matrix: _Matrix, values: Rows, first_line: Vector, start: Vector, copied: Vector, length: Vector
) -> None:
    """Copy what whole vectors could not, at the matrix's edges."""
    with counting(copied, length) as place:
        values.write(place, full(LANES, 0, np.float32))
        with counting(0, minimum(matrix.lines - first_line, LANES)) as line:
            values.after(place).start[line] = matrix.at(first_line + line, start + place)[0]


def _round_tile(values: Rows, length: Vector, tile: Rows) -> None:
    largest = Variable(full(LANES, 0, np.float32))
    squares = Variable(full(LANES, 0, np.float32))
    with counting(0, length, 2) as place:
        even = values.read(place)
        odd = values.read(place + 1)
        largest.value = maximum(maximum(abs(even), abs(odd)), largest.value)
        squares.value += multiply_add(even, even, odd * odd)

    # Where the squares may have left float32's range, the largest value bounds the norm.
    is_extreme = (largest.value < 2.0**-50) | (largest.value > 2.0**50)
    for_norm = where(is_extreme, largest.value * (math.sqrt(_RUN) / _NORM), sqrt(squares.value) * (1 / _NORM))
    scale = maximum(maximum(for_norm, largest.value * (1 / 32767)), 2.0**-126)
    # A NaN reaches the results through the scale.
    scale = where(squares.value != squares.value, squares.value, scale)
    tile.write(_PAIRS, scale.bits)

    inverse = 1 / scale
    with counting(0, length, 2) as place:
        even = multiply_add(values.read(place), inverse, _ROUNDER).bits
        odd = multiply_add(values.read(place + 1), inverse, _ROUNDER).bits
        tile.write(place >> 1, (even & 0xFFFF) | odd << 16)


@kernel
def _multiply(
    register_bytes: int,
    left: Pointer,
    right: Pointer,
    rows: int,
    columns: int,
    depth: int,
    out: Pointer,
    out_stride: int,
    factor: float,
    adds: int,
    is_symmetric: int,
    first_row: int,
    stop_row: int,
    first_column: int,
    stop_column: int,
) -> None:
    """The last four count strips."""
    block = first_row, stop_row, first_column, stop_column, is_symmetric
    sums = _sum_block(register_bytes, left, right, rows, columns, depth, block)
    _write_block(sums, out, out_stride, rows, columns, factor, adds, block)


@inlined
def _sum_block(
    register_bytes: int,
    left: Pointer,
    right: Pointer,
    rows: Vector,
    columns: Vector,
    depth: Vector,
    block: tuple[Vector, ...],
) -> Pointer:
    """Return the block's sums, as squares of `LANES` a side."""
    first_row, stop_row, first_column, stop_column, is_symmetric = block
    sums = Rows(scratch(np.float32, (_BLOCK * LANES) ** 2))
    with counting(0, (stop_row - first_row) * _BLOCK * LANES) as index:
        sums.write(index, full(LANES, 0, np.float32))

    def tile_of(operand: Pointer, lines: Vector, start: Vector, strip: Vector) -> Rows:
        strips = (lines + LANES - 1) >> 4
        return Rows(operand.of(np.int32) + ((start >> 8) * strips + strip) * _TILE)

    # As many rows at a time as there are registers for their sums.
    row_groups = [range(LANES)] if register_bytes == 64 else [range(6), range(6, 11), range(11, 16)]
    with counting(0, depth, _RUN) as start, counting(first_row, stop_row) as row:
        pairs = (minimum(depth - start, _RUN) + 1) >> 1
        with counting(_first_wanted(row, first_column, is_symmetric), stop_column) as column:
            square = sums.after(((row - first_row) * _BLOCK + column - first_column) * LANES)
            for group in row_groups:
                _add_run(square, tile_of(left, rows, start, row), tile_of(right, columns, start, column), pairs, group)
    return sums.start


def _first_wanted(row: Vector, first_column: Vector, is_symmetric: Vector) -> Vector:
    return where(is_symmetric != 0, maximum(row, first_column), first_column)


def _add_run(square: Rows, left: Rows, right: Rows, pairs: Vector, rows: range) -> None:
    totals = {row: Variable(full(LANES, 0, np.int32)) for row in rows}
    with counting(0, pairs) as pair:
        columns = right.read(pair)
        for row, total in totals.items():
            total.value += pair_products(full(LANES, left.after(pair).start[row], np.int32), columns)

    row_scales = left.after(_PAIRS).start.of(np.float32)
    column_scales = right.read(_PAIRS).view(np.float32)
    for row, total in totals.items():
        scaled = total.value.astype(np.float32) * row_scales[row]
        square.write(row, multiply_add(scaled, column_scales, square.read(row)))


@inlined
def _write_block(
    sums: Pointer,
    out: Pointer,
    stride: Vector,
    rows: Vector,
    columns: Vector,
    factor: Vector,
    adds: Vector,
    block: tuple[Vector, ...],
) -> None:
    first_row, stop_row, first_column, stop_column, is_symmetric = block
    with counting(first_row * LANES, minimum(stop_row * LANES, rows)) as row:
        strip = row >> 4
        with counting(_first_wanted(strip, first_column, is_symmetric), stop_column) as column:
            square = (strip - first_row) * _BLOCK + column - first_column
            source = sums + (square * LANES + (row & LANES - 1)) * LANES
            destination = out.of(np.float32) + (row * stride + column * LANES)
            (destination + _PREFETCH_ROWS * stride).prefetch(0)

            def write(index: Vector, lanes: int) -> None:
                result = Variable(load(source, index, lanes) * factor.astype(np.float32))
                with when(adds != 0):
                    result.value += load(destination, index, lanes)
                destination[index] = result.value

            for_each_vector(minimum(columns - column * LANES, LANES), LANES, write)
