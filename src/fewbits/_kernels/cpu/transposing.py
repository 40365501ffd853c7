"""Copying between arrays whose fast axes differ, which NumPy does one cache miss at a time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._kernels.arithmetic.vector import Vector
from fewbits._kernels.cpu.simd import Pointer, inlined, kernel, load, store, transposed

_SIDE = 8
#: How many rows ahead to prefetch. They lie too far apart for the processor to guess.
_PREFETCH_ROWS = 16


def copy(destination: NDArray[Any], source: NDArray[Any]) -> None:
    """`destination[...] = source`, for arrays of one shape that do not overlap."""
    size = source.itemsize
    if 2 <= source.ndim <= 3 and source.dtype == destination.dtype and size in (2, 4, 8):
        if source.strides[-2] == size == destination.strides[-1] != source.strides[-1]:
            source, destination = source.swapaxes(-1, -2), destination.swapaxes(-1, -2)
        if source.strides[-1] == size == destination.strides[-2] != destination.strides[-1]:
            if source.ndim == 2:
                source, destination = source[np.newaxis], destination[np.newaxis]
            steps = (*source.strides[:2], destination.strides[0], destination.strides[2])
            _transpose[f"u{size}"](source, destination, *source.shape, *steps)
            return
    destination[...] = source


@kernel
def _transpose(
    dtype: str,
    source: Pointer,
    destination: Pointer,
    sheets: int,
    rows: int,
    columns: int,
    source_sheet: int,
    source_row: int,
    destination_sheet: int,
    destination_column: int,
) -> None:
    """Strides are in bytes. The source's columns and the destination's rows are adjacent."""
    for sheet in range(sheets):
        origin = _at(source, sheet * source_sheet), source_row
        target = _at(destination, sheet * destination_sheet), destination_column
        if min(rows, columns) < _SIDE:
            for row in range(rows):
                for column in range(columns):
                    _move_one(dtype, origin, target, row, column)
        else:
            # The last squares overlap their neighbours rather than being cut short.
            for row in range(0, rows, _SIDE):
                for column in range(0, columns, _SIDE):
                    _move_square(dtype, origin, target, min(row, rows - _SIDE), min(column, columns - _SIDE))


#: Where a matrix starts, and the bytes from one of its lines to the next.
_Lines = tuple[Pointer, Vector]


@inlined
def _at(pointer: Pointer, offset: Vector) -> Pointer:
    return pointer + offset


def _line(dtype: str, lines: _Lines, index: Vector) -> Pointer:
    return (lines[0] + index * lines[1]).of(dtype)


@inlined
def _move_one(dtype: str, origin: _Lines, target: _Lines, row: Vector, column: Vector) -> None:
    store(_line(dtype, target, column), row, _line(dtype, origin, row)[column])


@inlined
def _move_square(dtype: str, origin: _Lines, target: _Lines, row: Vector, column: Vector) -> None:
    vectors = [load(_line(dtype, origin, row + index), column, _SIDE) for index in range(_SIDE)]
    for index in range(_SIDE):
        (_line(dtype, origin, row + index + _PREFETCH_ROWS) + column).prefetch(0)
    for index, vector in enumerate(transposed(vectors)):
        store(_line(dtype, target, column + index), row, vector)
