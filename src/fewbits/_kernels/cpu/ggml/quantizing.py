"""Quantizing, decoding and measuring in ggml's types, a piece of an array at a time, on the thread pool."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array
from fewbits._formats import Format
from fewbits._kernels.arithmetic.vector import LANES
from fewbits._kernels.cpu import comparing, pool
from fewbits._kernels.cpu.ggml import packing
from fewbits._kernels.cpu.ggml.decoding import decode
from fewbits._kernels.cpu.ggml.lattice.codes import lattice_of
from fewbits._kernels.cpu.ggml.lattice.grid import grid_table
from fewbits._kernels.cpu.ggml.lattice.search import search_lattice
from fewbits._kernels.cpu.ggml.numbers import numbers_in_block
from fewbits._kernels.cpu.ggml.search import search
from fewbits._kernels.cpu.ggml.tiles import from_tiles, to_tiles
from fewbits._kernels.cpu.pieces import Blocks, Piece
from fewbits._kernels.jobs import Job
from fewbits._stats import ErrorStats


class _Source:
    """A job cut into blocks."""

    def __init__(self, job: Job) -> None:
        self.format, self.dtype, self.block = job.scheme.format, job.dtype, int(job.scheme.format.block)
        self.blocks, importance = Blocks(job.values, self.block, self.block), job.importance
        if importance is None and self.blocks.is_padded:  # Padding then gets a weight of zero.
            importance = np.broadcast_to(np.float32(1), job.values.shape)
        self.weights = None if importance is None else Blocks(importance, self.block, self.block)

    def numbers(self, piece: Piece) -> NDArray[np.int32]:
        values = to_tiles(self.blocks.read(piece), self.dtype, self.block)
        weights = to_tiles(self.weights.read(piece), "float32", self.block) if self.weights else np.ones_like(values)
        numbers = np.empty((len(values), numbers_in_block(self.format), LANES), np.int32)
        if self.format._is_lattice:
            search_lattice[self.format](len(values), values, weights, numbers, grid_table(lattice_of(self.format)))
        else:
            search[self.format](len(values), values, weights, numbers)
        return numbers


def quantize(job: Job, records: NDArray[np.uint8]) -> None:
    source = _Source(job)

    def encode(piece: Piece) -> None:
        packing.pack(source.format, source.numbers(piece), records[piece.start : piece.stop])

    pool.run(encode, source.blocks.pieces(source.weights))


def dequantize(records: NDArray[np.uint8], format: Format, out: NDArray[Any], dtype: str) -> None:
    blocks = Blocks(out, int(format.block), int(format.block))

    def decode_piece(piece: Piece) -> None:
        _write(format, packing.unpack(format, records[piece.start : piece.stop]), blocks, piece, dtype)

    pool.run(decode_piece, blocks.pieces())


def fake_quantize(job: Job, out: NDArray[Any]) -> None:
    source = _Source(job)
    results = Blocks(out, source.block, source.block)

    def round_trip(piece: Piece) -> None:
        _write(source.format, source.numbers(piece), results, piece, job.dtype)

    pool.run(round_trip, source.blocks.pieces(source.weights, results))


def measure(job: Job) -> ErrorStats:
    source = _Source(job)

    def tally(piece: Piece) -> ErrorStats:
        part = source.blocks.part(piece)
        results = Blocks(np.empty(part.shape, np.float32), source.block, source.block)
        _write(source.format, source.numbers(piece), results, Piece(0, results.count, ()), "float32")
        return comparing.compare(Array(part, job.dtype), Array(results.values, "float32"))

    return ErrorStats._merged(pool.run(tally, source.blocks.pieces(source.weights)))


def _write(format: Format, numbers: NDArray[np.int32], blocks: Blocks, piece: Piece, dtype: str) -> None:
    tiles, room = np.empty((len(numbers), blocks.block, LANES), np.float32), blocks.room(piece)
    decode[format](len(numbers), numbers, tiles)
    from_tiles(tiles, room, dtype)
    blocks.write(piece, room)
