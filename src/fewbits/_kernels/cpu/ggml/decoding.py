"""From tiles of numbers to their values."""

import numpy as np

from fewbits._formats import Format, Lattice
from fewbits._kernels.arithmetic.control import counting
from fewbits._kernels.arithmetic.vector import Vector
from fewbits._kernels.cpu.ggml.lattice.codes import element_of
from fewbits._kernels.cpu.ggml.levels import decoded
from fewbits._kernels.cpu.ggml.numbers import (
    SUB_BLOCK_NUMBERS,
    numbers_in_block,
    read_stored,
    sub_block_size,
    sub_blocks,
)
from fewbits._kernels.cpu.rows import Rows
from fewbits._kernels.cpu.simd import Pointer, inlined, kernel


@kernel
def decode(format: Format, tiles: int, numbers: Pointer, values: Pointer) -> None:
    for tile in range(tiles):
        _decode_tile(format, tile, numbers, values)


@inlined
def _decode_tile(format: Format, tile: Vector, all_numbers: Pointer, all_values: Pointer) -> None:
    block, size = int(format.block), sub_block_size(format)
    numbers = Rows(all_numbers.of(np.int32)).after(tile * numbers_in_block(format))
    values = Rows(all_values.of(np.float32)).after(tile * block)
    with counting(0, sub_blocks(format)) as index:
        line = read_stored(format, numbers.after(block + len(SUB_BLOCK_NUMBERS) * index)).line
        with counting(index * size, (index + 1) * size) as place:
            code = numbers.read(place)
            if isinstance(format.element, Lattice):
                values.write(place, element_of(format.element, code) * line.scale)
            else:
                values.write(place, decoded(format, code, line))
