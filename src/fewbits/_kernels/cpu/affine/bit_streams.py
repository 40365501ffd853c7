"""Between codes of a byte each, and a little-endian stream of their bits."""

import math

import numpy as np

from fewbits._kernels.arithmetic.vector import Vector


def packed(codes: Vector, bits: int) -> Vector:
    """Join neighbouring codes, then neighbouring pairs and so on, until each word holds whole bytes."""
    words = codes
    used_bits = bits
    while used_bits % 8:
        half = 8 * words.dtype.itemsize
        pairs = words.view(f"u{2 * words.dtype.itemsize}")
        words = (pairs & ((1 << used_bits) - 1)) | ((pairs >> half) << used_bits)
        used_bits *= 2
    used_bytes = [byte for byte in range(codes.lanes) if byte % words.dtype.itemsize < used_bits // 8]
    return words.view(np.uint8)[used_bytes]


def unpacked(stream: Vector, bits: int) -> Vector:
    """Undo `packed`."""
    codes_in_word = 8 // math.gcd(bits, 8)
    used_bits = codes_in_word * bits
    starts = range(0, stream.lanes, used_bits // 8)
    spread = [min(start + byte, stream.lanes - 1) for start in starts for byte in range(codes_in_word)]
    words = stream[spread].view(f"u{codes_in_word}")
    while used_bits > bits:
        used_bits //= 2
        mask = (1 << used_bits) - 1
        half = 4 * words.dtype.itemsize
        pairs = (words & mask) | (((words >> used_bits) & mask) << half)
        words = pairs.view(f"u{words.dtype.itemsize // 2}")
    return words
