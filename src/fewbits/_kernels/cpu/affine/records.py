"""Between a matrix's records and its parts, as calibration and MLX's files have them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._formats import Format
from fewbits._kernels.cpu.affine.coding import pack
from fewbits._kernels.cpu.ggml.numbers import SUB_BLOCK_NUMBERS
from fewbits._kernels.cpu.ggml.packing import record_bytes

#: A scale and a bias.
_LINE_BYTES = 4

#: For each row: its stream of codes as bytes, and the 16 bits of each block's scale, and of its bias.
Parts = tuple[NDArray[np.uint8], NDArray[np.uint16], NDArray[np.uint16]]


def parts_of(format: Format, records: NDArray[np.uint8]) -> Parts:
    rows, row_bytes = records.shape
    blocks = records.reshape(rows, row_bytes // record_bytes(format), record_bytes(format))
    lines = np.ascontiguousarray(blocks[..., -_LINE_BYTES:]).view(np.uint16)
    stream_bytes = row_bytes - _LINE_BYTES * blocks.shape[1]
    return blocks[..., :-_LINE_BYTES].reshape(rows, stream_bytes), lines[..., 0], lines[..., 1]


def records_from(format: Format, stream: NDArray[np.uint8], scales: NDArray[Any], biases: NDArray[Any]) -> NDArray[Any]:
    """Undo `parts_of`."""
    rows, blocks = scales.shape
    records = np.empty((rows, blocks, record_bytes(format)), np.uint8)
    records[..., :-_LINE_BYTES] = stream.reshape(rows, blocks, record_bytes(format) - _LINE_BYTES)
    lines = records[..., -_LINE_BYTES:].view(np.uint16)
    lines[..., 0] = scales
    lines[..., 1] = biases
    return records.reshape(rows, blocks * record_bytes(format))


def to_records(format: Format, codes: NDArray[np.uint8], sub_block_numbers: NDArray[np.int32]) -> NDArray[np.uint8]:
    """From a matrix of codes, one to a byte, and a `Panel`'s four numbers for each block."""
    bits = format.element.bits
    stream = np.empty(codes.size * bits // 8, np.uint8)
    pack[bits](codes.size, np.ascontiguousarray(codes), stream)
    return records_from(format, stream, sub_block_numbers[..., 0], sub_block_numbers[..., 1])


def sub_block_numbers(format: Format, records: NDArray[np.uint8]) -> NDArray[np.int32]:
    """Return those that `to_records` takes."""
    _, scales, biases = parts_of(format, records)
    numbers = np.zeros((*scales.shape, len(SUB_BLOCK_NUMBERS)), np.int32)
    numbers[..., 0] = scales
    numbers[..., 1] = biases
    return numbers
