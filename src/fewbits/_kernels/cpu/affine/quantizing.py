"""Quantizing, decoding and measuring in the affine formats, a piece of an array at a time, on the thread pool."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array
from fewbits._formats import Format
from fewbits._kernels.arithmetic.vector import LANES
from fewbits._kernels.cpu import comparing, pool
from fewbits._kernels.cpu.affine import coding
from fewbits._kernels.cpu.affine.coding import Coding
from fewbits._kernels.cpu.affine.search import search
from fewbits._kernels.cpu.ggml.packing import record_bytes
from fewbits._kernels.cpu.ggml.tiles import to_tiles
from fewbits._kernels.cpu.pieces import PIECE, Blocks, Piece
from fewbits._kernels.jobs import Job
from fewbits._stats import ErrorStats

#: Without a search a piece is soon done, so pieces are larger and fewer.
_PLAIN_PIECE = 4 * PIECE
_NO_LINES = np.empty(0, np.uint32)


class _Source:
    """A job cut into blocks."""

    def __init__(self, job: Job) -> None:
        self.format = job.scheme.format
        self.dtype = job.dtype
        self.searches = job.scheme.scale == "search"
        self.blocks = _in_blocks(job.values, self.format)
        importance = job.importance
        if importance is None and self.searches and self.blocks.is_padded:
            # Padding then gets a weight of zero.
            importance = np.broadcast_to(np.float32(1), job.values.shape)
        self.weights = None if importance is None else _in_blocks(importance, self.format)

    def encode(self, piece: Piece, records: NDArray[np.uint8]) -> None:
        values = self._values(piece)
        lines = self._searched_lines(piece, values) if self.searches else _NO_LINES
        encode = coding.encode[Coding(self.format, self.dtype, self.searches)]
        encode(len(records), values, lines, records, records.strides[0])

    def records(self, piece: Piece) -> NDArray[np.uint8]:
        records = np.empty((piece.stop - piece.start, record_bytes(self.format)), np.uint8)
        self.encode(piece, records)
        return records

    def _values(self, piece: Piece) -> NDArray[Any]:
        """Pad a short block with its last value. Zeros could widen its range."""
        values = self.blocks.read(piece)
        if self.blocks.is_padded:
            *rows, length = self.blocks.part(piece).shape
            by_row = values.reshape(*rows, -1)
            by_row[..., length:] = by_row[..., length - 1 : length]
        return values

    def _searched_lines(self, piece: Piece, values: NDArray[Any]) -> NDArray[np.uint32]:
        length = self.blocks.block
        tiles = to_tiles(values, self.dtype, length)
        weights = to_tiles(self.weights.read(piece), "float32", length) if self.weights else np.ones_like(tiles)
        lines = np.empty(len(tiles) * LANES, np.uint32)
        search[self.format](len(tiles), tiles, weights, lines)
        return lines


def quantize(job: Job, records: NDArray[np.uint8]) -> None:
    source = _Source(job)
    pieces = source.blocks.pieces(source.weights, size=PIECE if source.searches else _PLAIN_PIECE)
    pool.run(lambda piece: source.encode(piece, records[piece.start : piece.stop]), pieces)


def dequantize(records: NDArray[np.uint8], format: Format, out: NDArray[Any], dtype: str) -> None:
    results = _in_blocks(out, format)

    def decode(piece: Piece) -> None:
        _decode(format, records[piece.start : piece.stop], results, piece, dtype)

    pool.run(decode, results.pieces(size=_PLAIN_PIECE))


def fake_quantize(job: Job, out: NDArray[Any]) -> None:
    source = _Source(job)
    results = _in_blocks(out, source.format)

    def round_trip(piece: Piece) -> None:
        _decode(source.format, source.records(piece), results, piece, job.dtype)

    pool.run(round_trip, source.blocks.pieces(source.weights, results))


def measure(job: Job) -> ErrorStats:
    source = _Source(job)

    def tally(piece: Piece) -> ErrorStats:
        part = source.blocks.part(piece)
        results = _in_blocks(np.empty(part.shape, np.float32), source.format)
        _decode(source.format, source.records(piece), results, Piece(0, results.count, ()), "float32")
        return comparing.compare(Array(part, job.dtype), Array(results.values, "float32"))

    return ErrorStats._merged(pool.run(tally, source.blocks.pieces(source.weights)))


def _in_blocks(values: NDArray[Any], format: Format) -> Blocks:
    return Blocks(values, int(format.block), int(format.block))


def _decode(format: Format, records: NDArray[np.uint8], results: Blocks, piece: Piece, dtype: str) -> None:
    room = results.room(piece)
    coding.decode[Coding(format, dtype)](len(records), records, records.strides[0], room)
    results.write(piece, room)
