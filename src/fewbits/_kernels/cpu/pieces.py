"""Cutting an array into the dense, padded pieces that kernels take, and putting results back.

A dense array of whole blocks is used where it lies. Any other is copied a piece at a time, so the copy stays in cache.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fewbits._kernels.cpu.transposing import copy

#: Values in a piece: enough to dwarf the cost of a call, and few enough to share a layer's weights between threads.
#: It is fixed because sums are merged piece by piece, and must not depend on the number of threads.
PIECE = 1 << 17


class Piece(NamedTuple):
    """Blocks `start` to `stop`, counted through the whole array in C order, and where their values are."""

    start: int
    stop: int
    where: tuple[Any, ...]


def fits_one_call(values: NDArray[Any], block: int, span: int, most: int = PIECE) -> bool:
    """Whether a kernel can take the array whole, as it is. For a small one, cutting would cost more than the kernel."""
    is_whole_blocks = block == span and not values.shape[-1] % block
    return is_whole_blocks and values.size <= most and values.flags.c_contiguous and values.dtype.isnative


class Blocks:
    """An array in blocks of `block` values along its last axis, for kernels that want `span` values to a block."""

    __slots__ = ("block", "count", "is_dense", "span", "values")

    def __init__(self, values: NDArray[Any], block: int, span: int) -> None:
        self.values, self.block, self.span = values, block, span
        length = values.shape[-1]
        self.count = values.size // length * -(-length // block) if length else 0
        self.is_dense = fits_one_call(values, block, span, values.size)

    @property
    def is_padded(self) -> bool:
        return self.count * self.span != self.values.size

    def pieces(self, *others: "Blocks | None", size: int = PIECE) -> Sequence[Piece]:
        """Pieces that suit this array and `others` of its shape. Only dense arrays get pieces larger than `PIECE`."""
        if self.count * self.span <= PIECE:
            return [Piece(0, self.count, ())] if self.count else []
        if self.is_dense and all(other is None or other.is_dense for other in others):
            step = max(1, size // self.span)
            return [Piece(start, min(start + step, self.count), ()) for start in range(0, self.count, step)]
        return self._boxes(max(1, PIECE // self.span))

    def read(self, piece: Piece, dtype: DTypeLike | None = None) -> NDArray[Any]:
        """The piece's values, dense and padded with zeros."""
        if self.is_dense and (dtype is None or dtype == self.values.dtype):
            return self._in_place(piece)
        part = self.part(piece)
        allocate = np.zeros if self.is_padded else np.empty
        staged = allocate((piece.stop - piece.start) * self.span, dtype or part.dtype.newbyteorder("="))
        for inside, outside in self._matching_views(staged, part):
            copy(inside, outside)
        return staged

    def room(self, piece: Piece) -> NDArray[Any]:
        """Where a kernel should put the piece's values. Call `write` afterwards."""
        if self.is_dense:
            return self._in_place(piece)
        return np.empty((piece.stop - piece.start) * self.span, self.values.dtype.newbyteorder("="))

    def write(self, piece: Piece, room: NDArray[Any]) -> None:
        if not self.is_dense:
            self.unpad(room, self.part(piece))

    def unpad(self, staged: NDArray[Any], part: NDArray[Any]) -> None:
        for inside, outside in self._matching_views(staged, part):
            copy(outside, inside)

    def part(self, piece: Piece) -> NDArray[Any]:
        """The piece's own values, as a view."""
        return self._in_place(piece) if self.is_dense else self.values[piece.where]

    def _in_place(self, piece: Piece) -> NDArray[Any]:
        if piece.stop - piece.start == self.count:
            return self.values
        return self.values.reshape(-1)[piece.start * self.span : piece.stop * self.span]

    def _boxes(self, most_blocks: int) -> list[Piece]:
        """Pieces that are slices of the array: whole trailing axes, and a run along the axis before them."""
        grid = (*self.values.shape[:-1], -(-self.values.shape[-1] // self.block))
        axis = next(axis for axis in range(len(grid)) if math.prod(grid[axis + 1 :]) <= most_blocks)
        inner = math.prod(grid[axis + 1 :])
        step, unit = most_blocks // inner, self.block if axis == len(grid) - 1 else 1
        pieces, start = [], 0
        for outer in np.ndindex(grid[:axis]):
            for begin in range(0, grid[axis], step):
                end = min(begin + step, grid[axis])
                pieces.append(Piece(start, start + (end - begin) * inner, (*outer, slice(begin * unit, end * unit))))
                start = pieces[-1].stop
        return pieces

    def _matching_views(self, staged: NDArray[Any], part: NDArray[Any]) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        rows, length = part.shape[:-1], part.shape[-1]
        if self.block == self.span:
            return [(staged.reshape(*rows, -1)[..., :length], part)]
        blocks, (whole, rest) = staged.reshape(*rows, -1, self.span), divmod(length, self.block)
        pairs = [(blocks[..., :whole, : self.block], part[..., : length - rest].reshape(*rows, whole, self.block))]
        return [*pairs, (blocks[..., whole, :rest], part[..., length - rest :])] if rest else pairs
