"""Integers of 1 to 8 bits that follow one another from the low bits up, as GPTQ and compressed-tensors pack them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def unpacked(words: NDArray[Any], bits: int, length: int) -> NDArray[np.uint8]:
    """Return the first `length` fields along the last axis. A field may straddle two words."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    rows = packed.shape[:-1]
    if 8 % bits != 0:  # Fields straddle bytes, so they are taken apart into single bits.
        each_bit = np.unpackbits(packed, axis=-1, count=length * bits, bitorder="little")
        return np.packbits(each_bit.reshape(*rows, length, bits), axis=-1, bitorder="little")[..., 0]
    mask = (1 << bits) - 1
    fields = np.stack([(packed >> shift) & mask for shift in range(0, 8, bits)], axis=-1)
    return fields.reshape(*rows, -1)[..., :length]
