"""The formats whose blocks are records are ggml's types and MLX's affine ones. Each kind has its own kernels."""

import numpy as np
from numpy.typing import NDArray

from fewbits._formats import Format
from fewbits._kernels.cpu.affine import records as affine
from fewbits._kernels.cpu.ggml import packing as ggml


def to_records(format: Format, codes: NDArray[np.uint8], numbers: NDArray[np.int32]) -> NDArray[np.uint8]:
    """From a matrix of codes, one to a byte, and [rows, sub-blocks in a row, 4] of the other numbers."""
    convert = affine.to_records if format.has_biases else ggml.to_records
    return convert(format, codes, numbers)


def sub_block_numbers(format: Format, records: NDArray[np.uint8]) -> NDArray[np.int32]:
    """Return the numbers that `to_records` takes, from a matrix's records."""
    convert = affine.sub_block_numbers if format.has_biases else ggml.sub_block_numbers
    return convert(format, records)
