"""The formats. A new minifloat format is a row here, not a kernel."""

import math
from dataclasses import dataclass, replace

from fewbits._formats.numbers import (
    BFLOAT16,
    E2M1,
    E2M3,
    E3M0,
    E3M2,
    E4M3,
    E5M2,
    E8M0,
    FLOAT16,
    FLOAT32,
    IQ1_M,
    IQ1_S,
    IQ2_S,
    IQ2_XS,
    IQ2_XXS,
    IQ3_S,
    IQ3_XXS,
    IQ4_NL,
    NF4,
    Codebook,
    Integer,
    Lattice,
    Minifloat,
    PowerOfTwo,
)

#: The side of a square of a matrix that shares one scale, and how a block of that kind is spelled.
TILE, TILED = 128, "128x128"
#: The lengths of MLX's groups.
AFFINE_BLOCKS = (32, 64, 128)


@dataclass(frozen=True)
class Format:
    """How values are stored: `block` elements share one scale, and perhaps all blocks one float32 multiplier.

    Get one from a scheme: `Scheme("nvfp4").format`.
    """

    name: str
    element: Minifloat | Integer | Codebook | Lattice
    #: A number of values, "row", "tensor" or "128x128".
    block: int | str
    scale_type: Minifloat | PowerOfTwo
    has_tensor_scale: bool = False
    default_scale: str = "floor"
    default_rounding: str = "half_even"
    #: FBGEMM's conventions: its default scale rule and ties, and a negative zero that decodes to +0.
    follows_fbgemm: bool = False
    #: Where a block is stored as a record: how many values share a scale. In a super-block that is fewer than
    #: `block`, and each such scale is a `sub_scale_type` times the block's float16. With a lattice, a stored s stands
    #: for 2s + 1.
    sub_block: int | None = None
    sub_scale_type: Integer | None = None
    #: For integers: whether scales are chosen among those that a bfloat16 holds too. They keep their own type.
    scales_fit_bfloat16: bool = False
    #: MLX's affine codes: each block has a bias of its scale's type, and a code stands for `scale * code + bias`.
    has_biases: bool = False

    @property
    def has_zero_points(self) -> bool:
        return self._is_unsigned and not self._has_records

    @property
    def bits(self) -> float:
        """Bits per value with each block's scale and zero point, but without padding or any wider scale."""
        element_bits = self.element.stored_bits if isinstance(self.element, Lattice) else self.element.bits
        return element_bits + (0 if isinstance(self.block, str) else self._scale_bits / self.block)

    @property
    def _scale_bits(self) -> int:
        if not self.sub_block:
            return self.scale_type.bits + 8 * self.has_zero_points
        sub_scales = self.sub_scale_type.bits * int(self.block) // self.sub_block if self.sub_scale_type else 0
        return (self.scale_type.bits + sub_scales) * (1 + self._is_unsigned)

    @property
    def _has_records(self) -> bool:
        """A block's codes and scales are stored together. With unsigned elements, each sub-block also has an offset."""
        return self.sub_block is not None

    @property
    def _is_ggml(self) -> bool:
        return self._has_records and not self.has_biases

    @property
    def _is_lattice(self) -> bool:
        return isinstance(self.element, Lattice)

    @property
    def _is_unsigned(self) -> bool:
        return isinstance(self.element, Integer) and not self.element.is_signed

    @property
    def _whole_bytes(self) -> int:
        """The fewest elements that fill whole bytes."""
        return 8 // math.gcd(self.element.bits, 8)

    def _block_in(self, row: int) -> int:
        """The length of a block in rows of this length. With one scale for the tensor, a block is still a row."""
        if self.block == TILED:
            raise ValueError(f"block={TILED} is for the weights of a checkpoint; for an array, use block={TILE}")
        return self.block if isinstance(self.block, int) else -(-max(1, row) // self._whole_bytes) * self._whole_bytes

    def _with_block(self, block: int | str) -> "Format":
        if self.has_biases:
            return replace(self, block=block, sub_block=int(block))
        if isinstance(self.element, Integer) and self.scale_type != E8M0:
            return replace(self, block=block, scale_type=FLOAT32 if isinstance(block, str) else FLOAT16)
        return replace(self, block=block)


def _signed(bits: int) -> Integer:
    return Integer(f"int{bits}", bits)


def _unsigned(bits: int) -> Integer:
    return Integer(f"uint{bits}", bits, is_signed=False)


def _ggml(
    name: str, element: Integer | Codebook | Lattice, sub_block: int = 32, sub_scale: Integer | None = None
) -> Format:
    block = 256 if sub_scale else sub_block
    return Format(name, element, block, FLOAT16, default_scale="search", sub_block=sub_block, sub_scale_type=sub_scale)


def _affine(bits: int) -> Format:
    return Format(f"mlx{bits}", _unsigned(bits), 64, BFLOAT16, default_scale="minmax", sub_block=64, has_biases=True)


_MX4 = Format("mx4", E2M1, 32, E8M0, default_scale="nearest", default_rounding="half_away", follows_fbgemm=True)

FORMATS = {
    row.name: row
    for row in (
        _MX4,
        Format("mxfp4", E2M1, 32, E8M0),
        Format("mxfp6_e2m3", E2M3, 32, E8M0),
        Format("mxfp6_e3m2", E3M2, 32, E8M0),
        Format("mxfp8_e4m3", E4M3, 32, E8M0),
        Format("mxfp8_e5m2", E5M2, 32, E8M0),
        Format("mxint8", Integer("int8", 8, step=2.0**-6), 32, E8M0),
        Format("nvfp4", E2M1, 16, E4M3, has_tensor_scale=True, default_scale="absmax"),
        Format("int4", Integer("int4", 4), 32, FLOAT16, default_scale="absmax"),
        Format("int8", Integer("int8", 8), 32, FLOAT16, default_scale="absmax"),
        Format("uint4", Integer("uint4", 4, is_signed=False), 32, FLOAT16, default_scale="minmax"),
        Format("uint8", Integer("uint8", 8, is_signed=False), "tensor", FLOAT32, default_scale="minmax"),
        Format("fp8_e4m3", E4M3, "row", FLOAT32, default_scale="absmax"),
        Format("fp8_e5m2", E5M2, "row", FLOAT32, default_scale="absmax"),
        Format("nf4", NF4, 64, FLOAT32, default_scale="absmax"),
        Format("iq4_nl", IQ4_NL, 32, FLOAT16, default_scale="absmax"),
        *(_affine(bits) for bits in (2, 3, 4, 5, 6, 8)),
        _ggml("q4_0", _signed(4)),
        _ggml("q4_1", _unsigned(4)),
        _ggml("q5_0", _signed(5)),
        _ggml("q5_1", _unsigned(5)),
        _ggml("q8_0", _signed(8)),
        _ggml("q2_k", _unsigned(2), 16, _unsigned(4)),
        _ggml("q3_k", _signed(3), 16, _signed(6)),
        _ggml("q4_k", _unsigned(4), 32, _unsigned(6)),
        _ggml("q5_k", _unsigned(5), 32, _unsigned(6)),
        _ggml("q6_k", _signed(6), 16, _signed(8)),
        _ggml("iq4_xs", IQ4_NL, 32, _signed(6)),
        _ggml("iq3_s", IQ3_S, 32, _unsigned(4)),
        _ggml("iq3_xxs", IQ3_XXS, 32, _unsigned(4)),
        _ggml("iq2_s", IQ2_S, 16, _unsigned(4)),
        _ggml("iq2_xs", IQ2_XS, 16, _unsigned(4)),
        _ggml("iq2_xxs", IQ2_XXS, 32, _unsigned(4)),
        _ggml("iq1_m", IQ1_M, 16, _unsigned(3)),
        _ggml("iq1_s", IQ1_S, 32, _unsigned(3)),
    )
}
ALIASES = {"mxfp8": "mxfp8_e4m3"}

#: Reached only through `compat.fbgemm`.
MX4_E3M0 = replace(_MX4, name="mx4_e3m0", element=E3M0)
