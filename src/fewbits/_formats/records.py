"""Where ggml's block types keep each bit. A record is the bytes of one block, as a GGUF file holds them.

Below, `i` counts a block's values and `j` its sub-blocks. Every integer counts up from its type's lowest value.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

#: The values in a block of the K types and IQ4_XS.
SUPER_BLOCK = 256


class Field(NamedTuple):
    """Some bits of each of a block's numbers of one kind."""

    #: An element's code; a sub-block's integer scale or minimum; or the float16 that multiplies the one or the other.
    kind: Literal["code", "scale", "minimum", "d", "dmin"]
    low_bit: int
    bits: int
    #: From a number's index to its byte and lowest bit in the record.
    place: Callable[[int], tuple[int, int]]
    #: Stored inverted, which makes a byte two's complement.
    flipped: int = 0


def _float16(kind: Literal["d", "dmin"], byte: int) -> Field:
    return Field(kind, 0, 16, lambda _: (byte, 0))


def _nibbles(start: int, run: int) -> Field:
    """The low four bits: `run` values in the low halves of bytes, and the next `run` in their high halves."""
    return Field("code", 0, 4, lambda i: (start + run * (i // (2 * run)) + i % run, 4 * (i // run % 2)))


def _bit_pairs(start: int, low_bit: int) -> Field:
    return Field("code", low_bit, 2, lambda i: (start + 32 * (i // 128) + i % 32, 2 * (i // 32 % 4)))


def _bit_planes(start: int, bit: int) -> Field:
    return Field("code", bit, 1, lambda i: (start + i % 32, i // 32))


def _fifth_bits(start: int) -> Field:
    return Field("code", 4, 1, lambda i: (start + i // 8, i % 8))


#: How Q4_K and Q5_K begin: sixteen numbers of six bits in twelve bytes.
_SIX_BIT_SCALES = (
    _float16("d", 0),
    _float16("dmin", 2),
    Field("scale", 0, 4, lambda j: (4 + j if j < 4 else 8 + j, 0)),
    Field("scale", 4, 2, lambda j: (4 + j, 4) if j < 4 else (j, 6)),
    Field("minimum", 0, 4, lambda j: (8 + j, 0 if j < 4 else 4)),
    Field("minimum", 4, 2, lambda j: (8 + j, 4) if j < 4 else (4 + j, 6)),
)

RECORDS = {
    "q4_0": (_float16("d", 0), _nibbles(2, 16)),
    "q4_1": (_float16("d", 0), _float16("dmin", 2), _nibbles(4, 16)),
    "q5_0": (_float16("d", 0), _fifth_bits(2), _nibbles(6, 16)),
    "q5_1": (_float16("d", 0), _float16("dmin", 2), _fifth_bits(4), _nibbles(8, 16)),
    "q8_0": (_float16("d", 0), Field("code", 0, 8, lambda i: (2 + i, 0), flipped=0x80)),
    "q2_k": (
        Field("scale", 0, 4, lambda j: (j, 0)),
        Field("minimum", 0, 4, lambda j: (j, 4)),
        _bit_pairs(16, 0),
        _float16("d", 80),
        _float16("dmin", 82),
    ),
    "q3_k": (
        _bit_planes(0, 2),
        _bit_pairs(32, 0),
        Field("scale", 0, 4, lambda j: (96 + j % 8, 4 * (j // 8))),
        Field("scale", 4, 2, lambda j: (104 + j % 4, 2 * (j // 4))),
        _float16("d", 108),
    ),
    "q4_k": (*_SIX_BIT_SCALES, _nibbles(16, 32)),
    "q5_k": (*_SIX_BIT_SCALES, _bit_planes(16, 4), _nibbles(48, 32)),
    "q6_k": (
        _nibbles(0, 64),
        _bit_pairs(128, 4),
        Field("scale", 0, 8, lambda j: (192 + j, 0), flipped=0x80),
        _float16("d", 208),
    ),
    "iq4_xs": (
        _float16("d", 0),
        Field("scale", 4, 2, lambda j: (2 + j // 4, 2 * (j % 4))),
        Field("scale", 0, 4, lambda j: (4 + j // 2, 4 * (j % 2))),
        _nibbles(8, 16),
    ),
}
