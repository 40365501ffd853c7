"""A tile's numbers before they are packed: an int32 vector for each code, each integer scale and each float16."""

import numpy as np

from fewbits._formats import Format
from fewbits._kernels.arithmetic.floats import from_bits, narrowed
from fewbits._kernels.arithmetic.vector import LANES, full
from fewbits._kernels.cpu.ggml.levels import Stored
from fewbits._kernels.cpu.rows import Rows

#: The numbers that a sub-block has after the block's codes. Each has its own copy of the block's two float16s.
SUB_BLOCK_NUMBERS = ("d", "dmin", "scale", "minimum")


def sub_blocks(format: Format) -> int:
    return int(format.block) // sub_block_size(format)


def sub_block_size(format: Format) -> int:
    assert format.sub_block is not None
    return format.sub_block


def numbers_in_block(format: Format) -> int:
    return int(format.block) + len(SUB_BLOCK_NUMBERS) * sub_blocks(format)


def read_stored(format: Format, numbers: Rows) -> Stored:
    """From a sub-block's four numbers."""
    d, dmin = (from_bits(format.scale_type.name, numbers.read(index).astype(np.int16)) for index in (0, 1))
    if (integers := format.sub_scale_type) is None:
        return Stored(d, dmin, full(LANES, 1, np.float32), full(LANES, -1, np.float32))
    scale, minimum = (numbers.read(index).astype(np.float32) + integers.min for index in (2, 3))
    return Stored(d, dmin, 2 * scale + 1 if format._is_lattice else scale, minimum)


def write_stored(format: Format, numbers: Rows, stored: Stored) -> None:
    lowest = format.sub_scale_type.min if format.sub_scale_type else 0
    scale = (stored.scale - 1) * 0.5 if format._is_lattice else stored.scale
    integers = ((each - lowest).astype(np.int32) for each in (scale, stored.minimum))
    floats = (narrowed(format.scale_type.name, each).astype(np.int32) for each in (stored.d, stored.dmin))
    for index, number in enumerate((*floats, *integers)):
        numbers.write(index, number)
