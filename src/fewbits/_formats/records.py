"""Where ggml's block types keep each bit. A record is the bytes of one block, as a GGUF file holds them.

Below, `i` counts a block's values, `j` its sub-blocks and `k` a lattice's groups. Every integer counts up from its
type's lowest value.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

#: The values in a block of the K types, IQ4_XS and the lattices.
SUPER_BLOCK = 256


class Field(NamedTuple):
    """Some bits of each of a block's numbers of one kind."""

    #: An element's code; a sub-block's integer scale or minimum; or the float16 that multiplies the one or the other.
    #: In place of codes, a lattice has each group's entry in its grid, and flags.
    kind: Literal["code", "scale", "minimum", "d", "dmin", "entry", "flag"]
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


def _entry_bytes(start: int) -> Field:
    return Field("entry", 0, 8, lambda k: (start + k, 0))


def _sign_bits(start: int) -> Field:
    return Field("flag", 0, 1, lambda i: (start + i // 8, i % 8))


def _scale_nibbles(start: int) -> Field:
    return Field("scale", 0, 4, lambda j: (start + j // 2, 4 * (j % 2)))


def _signs_and_scale(start: int, stride: int) -> tuple[Field, Field]:
    """A sub-block's word of 32 bits: four times seven signs, and then its scale."""

    def sign_place(i: int) -> tuple[int, int]:
        byte, bit = divmod(7 * (i // 8 % 4) + i % 8, 8)
        return start + stride * (i // 32) + byte, bit

    return Field("flag", 0, 1, sign_place), Field("scale", 0, 4, lambda j: (start + stride * j + 3, 4))


def _nibble_of_d(nibble: int, byte: int) -> Field:
    return Field("d", 4 * nibble, 4, lambda _: (byte, 4))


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
        _scale_nibbles(4),
        _nibbles(8, 16),
    ),
    "iq3_s": (
        _float16("d", 0),
        _entry_bytes(2),
        Field("entry", 8, 1, lambda k: (66 + k // 8, k % 8)),
        _sign_bits(74),
        _scale_nibbles(106),
    ),
    "iq3_xxs": (_float16("d", 0), _entry_bytes(2), *_signs_and_scale(66, stride=4)),
    "iq2_s": (
        _float16("d", 0),
        _entry_bytes(2),
        _sign_bits(34),
        Field("entry", 8, 2, lambda k: (66 + k // 4, 2 * (k % 4))),
        _scale_nibbles(74),
    ),
    "iq2_xs": (
        _float16("d", 0),
        Field("entry", 0, 9, lambda k: (2 + 2 * k, 0)),
        Field("flag", 0, 1, lambda i: (3 + 2 * (i // 8), 1 + i % 8)),
        _scale_nibbles(66),
    ),
    "iq2_xxs": (
        _float16("d", 0),
        Field("entry", 0, 8, lambda k: (2 + 8 * (k // 4) + k % 4, 0)),
        *_signs_and_scale(6, stride=8),
    ),
    "iq1_m": (
        _entry_bytes(0),
        Field("entry", 8, 3, lambda k: (32 + k // 2, 4 * (k % 2))),
        Field("flag", 0, 1, lambda i: (32 + i // 16, 4 * (i // 8 % 2) + 3)),
        Field("scale", 0, 3, lambda j: (48 + 2 * (j // 4), 3 * (j % 4))),
        *(_nibble_of_d(nibble, 49 + 2 * nibble) for nibble in range(4)),
    ),
    "iq1_s": (
        _float16("d", 0),
        _entry_bytes(2),
        Field("entry", 8, 3, lambda k: (34 + 2 * (k // 4), 3 * (k % 4))),
        Field("scale", 0, 3, lambda j: (35 + 2 * j, 4)),
        Field("flag", 0, 1, lambda i: (35 + 2 * (i // 32), 7)),
    ),
}
