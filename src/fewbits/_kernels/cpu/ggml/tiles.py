"""Between dense blocks of any float dtype, and tiles of float32: [tiles, values in a block, LANES]."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._kernels.arithmetic.floats import saturate, saturate_finite
from fewbits._kernels.arithmetic.vector import LANES, Vector, minimum
from fewbits._kernels.cpu.floats import load_floats, store_floats
from fewbits._kernels.cpu.simd import Pointer, inlined, kernel, load, store, transposed


def to_tiles(values: NDArray[Any], dtype: str, block: int) -> NDArray[np.float32]:
    """A short last tile repeats the last block."""
    blocks = values.size // block
    tiles = np.empty((-(-blocks // LANES), block, LANES), np.float32)
    _transpose[dtype, True](blocks, block, values, tiles)
    return tiles


def from_tiles(tiles: NDArray[np.float32], values: NDArray[Any], dtype: str) -> None:
    _transpose[dtype, False](values.size // tiles.shape[1], tiles.shape[1], values, tiles)


@kernel
def _transpose(variant: tuple[str, bool], blocks: int, block: int, values: Pointer, tiles: Pointer) -> None:
    for first in range(0, blocks, LANES):
        for offset in range(0, block, LANES):
            _transpose_square(variant, blocks, block, first, offset, values, tiles)


@inlined
def _transpose_square(
    variant: tuple[str, bool],
    blocks: Vector,
    block: Vector,
    first: Vector,
    offset: Vector,
    values: Pointer,
    tiles: Pointer,
) -> None:
    (dtype, is_to_tiles), square = variant, tiles.of(np.float32) + (first * block + offset * LANES)
    starts = [minimum(first + lane, blocks - 1) * block + offset for lane in range(LANES)]
    if is_to_tiles:
        rows = [load_floats(dtype, values, start) for start in starts]
        rows = [saturate_finite("float32", row).astype(np.float32) for row in rows] if dtype == "float64" else rows
        for index, column in enumerate(transposed(rows)):
            store(square, index * LANES, column)
        return
    rows = transposed([load(square, index * LANES, LANES) for index in range(LANES)])
    # Backward, so that the last block is written after the lanes that lie beyond it.
    for start, row in reversed([*zip(starts, rows, strict=True)]):
        store_floats(dtype, values, start, saturate(dtype, row))
