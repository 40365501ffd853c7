"""How GGUF lays out the blocks of the formats that we share with it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._formats import RECORDS
from fewbits._ops import Quantized


class BlockType(NamedTuple):
    """A record is the scales of `blocks` blocks, and then their codes."""

    type_name: str
    blocks: int
    block_bytes: int
    scale_dtype: str
    #: Q4_0 counts up from -8, where we use two's complement.
    flipped_bits: int = 0

    @property
    def scale_bytes(self) -> int:
        return self.blocks * np.dtype(self.scale_dtype).itemsize


_BLOCK_TYPES = {
    "mxfp4": BlockType("MXFP4", 1, 16, "u1"),
    "nvfp4": BlockType("NVFP4", 4, 8, "u1"),
    "iq4_nl": BlockType("IQ4_NL", 1, 16, "<f2"),
    "int4": BlockType("Q4_0", 1, 16, "<f2", 0x88),
    "int8": BlockType("Q8_0", 1, 32, "<f2"),
}
#: For each format that GGUF holds, its type. The codes of ggml's own types are records already.
TYPE_NAMES = {name: layout.type_name for name, layout in _BLOCK_TYPES.items()}
TYPE_NAMES |= {name: name.upper() for name in RECORDS}
FORMAT_OF_TYPE = {type_name: format for format, type_name in TYPE_NAMES.items()}
_LOW_NIBBLES = 0x0F0F0F0F0F0F0F0F


def to_records(quantized: Quantized) -> NDArray[np.uint8]:
    """Lay out a matrix's codes and scales as GGUF does, with one row of records for each of its rows."""
    if quantized.scheme.format._is_ggml:
        return quantized.codes  # type: ignore[no-any-return]
    layout = _BLOCK_TYPES[quantized.scheme.format.name]
    codes = quantized.codes
    rows = quantized.shape[0]
    if quantized.scheme.format.element.bits == 4:
        # Our byte j holds values 2j and 2j + 1. Theirs holds value j of each half of the block.
        halves = codes.view(f"<u{layout.block_bytes // 2}").reshape(-1, 2)
        even, odd = _exchange_nibbles(halves[:, 0], halves[:, 1])
        pairs = even.astype("<u2") | (odd.astype("<u2") << 8)
        codes = pairs.view(np.uint8) ^ layout.flipped_bits
    scales = quantized.scales.astype(layout.scale_dtype).view(np.uint8).reshape(-1, layout.scale_bytes)
    return np.concatenate([scales, codes.reshape(len(scales), -1)], axis=1).reshape(rows, -1)


def from_records(records: NDArray[np.uint8], format: str, shape: tuple[int, ...]) -> Quantized:
    """Take GGUF's records apart into codes and scales. `format` is a value of `FORMAT_OF_TYPE`."""
    if format in RECORDS:
        return Quantized(records, np.empty((*shape[:-1], 0), np.float16), shape=shape, scheme=format)
    layout = _BLOCK_TYPES[format]
    records = records.reshape(-1, layout.scale_bytes + layout.blocks * layout.block_bytes)
    scale_bytes = records[:, : layout.scale_bytes].copy()
    scales = scale_bytes.view(layout.scale_dtype).reshape(*shape[:-1], -1)

    # This undoes the exchange of nibbles in `to_records`, half a block at a time.
    half_block = f"<u{layout.block_bytes // 2}"
    pairs = records[:, layout.scale_bytes :].copy().view("<u2").ravel()
    halves = _exchange_nibbles(pairs.astype(np.uint8).view(half_block), (pairs >> 8).astype(np.uint8).view(half_block))
    codes = np.stack([half.view(half_block) for half in halves], axis=1).view(np.uint8)
    tensor_scale = 1.0 if format == "nvfp4" else None
    return Quantized(codes.reshape(*shape[:-1], -1), scales, shape=shape, scheme=format, tensor_scale=tensor_scale)


def _exchange_nibbles(first: NDArray[Any], second: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Swap each high nibble of the first array of words with the low nibble of the second, and return their bytes."""
    low_nibbles = _LOW_NIBBLES & np.iinfo(first.dtype).max
    differing = ((first >> 4) ^ second) & low_nibbles
    return (first ^ (differing << 4)).view(np.uint8), (second ^ differing).view(np.uint8)
