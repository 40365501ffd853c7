"""The dtypes that `cast` narrows to, under ml_dtypes' and torch's names."""

import math
from typing import NamedTuple


class FloatType(NamedTuple):
    name: str
    bits: int
    mantissa_bits: int
    bias: int
    #: The code of the largest finite value. Infinity, if there is one, is the next.
    max_code: int
    nan_code: int | None
    has_infinity: bool = False

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, 1 - self.bias)

    @property
    def max(self) -> float:
        exponent, mantissa = divmod(self.max_code, 1 << self.mantissa_bits)
        return math.ldexp(1 + mantissa / (1 << self.mantissa_bits), exponent - self.bias)

    @property
    def has_negative_zero(self) -> bool:
        """The "fnuz" types use its code for NaN."""
        return self.nan_code != 1 << (self.bits - 1)


FLOAT_TYPES = {
    row.name: row
    for row in (
        FloatType("float32", 32, 23, 127, 0x7F7FFFFF, 0x7FC00000, has_infinity=True),
        FloatType("float16", 16, 10, 15, 0x7BFF, 0x7E00, has_infinity=True),
        FloatType("bfloat16", 16, 7, 127, 0x7F7F, 0x7FC0, has_infinity=True),
        FloatType("float8_e4m3fn", 8, 3, 7, 0x7E, 0x7F),
        FloatType("float8_e5m2", 8, 2, 15, 0x7B, 0x7E, has_infinity=True),
        FloatType("float8_e4m3", 8, 3, 7, 0x77, 0x7C, has_infinity=True),
        FloatType("float8_e3m4", 8, 4, 3, 0x6F, 0x78, has_infinity=True),
        FloatType("float8_e4m3fnuz", 8, 3, 8, 0x7F, 0x80),
        FloatType("float8_e4m3b11fnuz", 8, 3, 11, 0x7F, 0x80),
        FloatType("float8_e5m2fnuz", 8, 2, 16, 0x7F, 0x80),
        FloatType("float6_e2m3fn", 6, 3, 1, 0x1F, None),
        FloatType("float6_e3m2fn", 6, 2, 3, 0x1F, None),
        FloatType("float4_e2m1fn", 4, 1, 1, 0x7, None),
    )
}
