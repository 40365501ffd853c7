"""Integers of 1 to 8 bits that follow one another from the low bits up, as GPTQ and compressed-tensors pack them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def unpacked(words: NDArray[Any], bits: int, length: int) -> NDArray[np.uint8]:
    """The first `length` along the last axis. A field may straddle two words."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits:
        each_bit = np.unpackbits(packed, axis=-1, count=length * bits, bitorder="little")
        return np.packbits(each_bit.reshape(*packed.shape[:-1], length, bits), axis=-1, bitorder="little")[..., 0]
    fields = np.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], axis=-1)
    return fields.reshape(*packed.shape[:-1], -1)[..., :length]
