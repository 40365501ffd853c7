"""Views of matrices in ggml's types, with each block's float16 scale multiplied by a factor. Its codes stay."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._checkpoints.overlay import file_name_for
from fewbits._checkpoints.quantizing import tensor_of_codes
from fewbits._checkpoints.tensor import Tensor
from fewbits._formats.records import RECORDS, Field
from fewbits._ops import Quantized
from fewbits._ops.quantized import matrix_from

#: A matrix's factors, as [rows, blocks].
Factors = NDArray[np.float32]

_LARGEST_SCALE = float(np.finfo(np.float16).max)


def rescaled(tensor: Tensor, read_factors: Callable[[], Factors]) -> Tensor:
    """Return the quantized matrix with the factors that `read_factors` gives whenever it is read."""
    encoding = tensor.encoding
    read_plain = tensor.read_codes
    assert encoding is not None and read_plain is not None
    fields = RECORDS[encoding.scheme.format.name]

    def read_codes(start: int, stop: int) -> Quantized:
        plain = read_plain(start, stop)
        factors = read_factors()[start:stop]
        records = plain.codes.reshape(*factors.shape, -1).copy()
        # A minimum is scaled too, so that every value of the block is.
        for kind in ("d", "dmin"):
            _multiply(records, [field for field in fields if field.kind == kind], factors)
        return matrix_from([records.reshape(plain.codes.shape), plain.scales], plain.shape, plain.scheme, None)

    return tensor_of_codes(tensor.name, tensor.shape, encoding, read_codes)


def keep_factors(kept: KeptFiles, name: str, factors: Factors) -> None:
    with kept.writing(_file_name(name)) as file:
        np.save(file, factors)


def with_kept_factors(checkpoint: Checkpoint, kept: KeptFiles) -> Checkpoint:
    return checkpoint.view(_with_factors_in, kept.folder)


def _with_factors_in(checkpoint: Checkpoint, folder: Path) -> list[Tensor]:
    tensors = []
    for tensor in checkpoint.tensors:
        path = folder / _file_name(tensor.name)
        tensors.append(rescaled(tensor, partial(np.load, path, mmap_mode="r")) if path.exists() else tensor)
    return tensors


def _file_name(name: str) -> str:
    return f"{Path(file_name_for(name)).stem}.npy"


def _multiply(records: NDArray[np.uint8], fields: Sequence[Field], factors: Factors) -> None:
    """Multiply the float16 that these fields hold, in place. IQ1_M has it in four nibbles, and the others whole."""
    words = np.zeros(factors.shape, np.uint16)
    for byte, shift, mask, low_bit in _pieces_of(fields):
        words |= (records[..., byte] >> shift & mask).astype(np.uint16) << low_bit

    scales = np.clip(words.view(np.float16) * factors, -_LARGEST_SCALE, _LARGEST_SCALE)
    words = scales.astype(np.float16).view(np.uint16)
    for byte, shift, mask, low_bit in _pieces_of(fields):
        records[..., byte] &= 0xFF ^ mask << shift
        records[..., byte] |= (words >> low_bit & mask).astype(np.uint8) << shift


def _pieces_of(fields: Sequence[Field]) -> list[tuple[int, int, int, int]]:
    """List each byte that has some of their bits, with those bits' shift and mask, and their place in the number."""
    pieces = []
    for field in fields:
        first_byte, shift = field.place(0)
        mask = (1 << min(field.bits, 8)) - 1
        for offset in range(0, field.bits, 8):
            pieces.append((first_byte + offset // 8, shift, mask, field.low_bit + offset))
    return pieces
