"""`block=128x128`: each tile of a matrix is laid out as one row, which the kernels give one scale."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array
from fewbits._formats import TILE, Scheme
from fewbits._ops.quantized import Quantized


def for_tiles_as_rows(scheme: Scheme) -> Scheme:
    return Scheme(scheme.format, scale=scheme.scale, rounding=scheme.rounding, block="row")


def tiles_as_rows(matrices: Array) -> Iterator[Array]:
    """Tiles at the edges may be smaller, so there is an array for each size."""
    for tiles in _tiles(matrices.data):
        yield matrices._replace(data=np.ascontiguousarray(tiles).reshape(-1, tiles.shape[-2] * tiles.shape[-1]))


def quantize_tiles(matrix: Array, scheme: Scheme, quantize_rows: Callable[[Array, Scheme], Quantized]) -> Quantized:
    """The matrix's rows must be whole tiles long. Every row of the result has a copy of its tiles' scales."""
    shape = matrix.data.shape
    codes, scales = np.empty(shape, np.uint8), []
    for rows, room in zip(tiles_as_rows(matrix), _tiles(codes), strict=True):
        result = quantize_rows(rows, for_tiles_as_rows(scheme))
        room[...] = result.codes.reshape(room.shape)
        scales.append(result.scales.reshape(room.shape[:2]).repeat(room.shape[2], 0))
    return Quantized(codes, np.concatenate(scales), shape=shape, scheme=scheme._by_rows)


def _tiles(matrices: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Views, as [..., tiles down, tiles across, rows, columns]."""
    for rows, down, height in _runs(matrices.shape[-2]):
        for columns, across, width in _runs(matrices.shape[-1]):
            part = matrices[..., rows, columns]
            yield part.reshape(*part.shape[:-2], down, height, across, width).swapaxes(-3, -2)


def _runs(length: int) -> list[tuple[slice, int, int]]:
    """The whole tiles along an axis, and then the short one: where they lie, how many there are, and how long."""
    count, rest = divmod(length, TILE)
    runs = (slice(length - rest), count, TILE), (slice(length - rest, length), 1, rest)
    return [run for run in runs if run[1] * run[2]]
