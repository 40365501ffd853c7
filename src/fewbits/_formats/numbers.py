"""The small number types that elements and scales are stored in. Limits are named as in `numpy.finfo`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Minifloat:
    """A sign, an exponent and a mantissa. Codes above that of `max` are infinity (if any), then NaN."""

    name: str
    exponent_bits: int
    mantissa_bits: int
    max: float
    has_infinity: bool = False
    #: Whether magnitudes below `smallest_normal` become zero instead of being rounded to nearest.
    flushes: bool = False

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def smallest_normal(self) -> float:
        return float(2.0 ** (2 - 2 ** (self.exponent_bits - 1)))


@dataclass(frozen=True)
class Integer:
    """A two's complement integer that counts in units of `step`, or an unsigned one with a zero point."""

    name: str
    bits: int
    step: float = 1.0
    is_signed: bool = True

    @property
    def min(self) -> float:
        return -(1 << (self.bits - 1)) * self.step if self.is_signed else 0.0

    @property
    def max(self) -> float:
        return self.min + ((1 << self.bits) - 1) * self.step

    @property
    def mantissa_bits(self) -> int:
        """The bits after the leading one, in the top binade."""
        return self.bits - 2


@dataclass(frozen=True)
class Codebook:
    """Code i stands for `values[i]`. They rise, and the first has the largest magnitude."""

    name: str
    values: tuple[float, ...]
    bits: int = 4

    @property
    def max(self) -> float:
        return -self.values[0]

    @property
    def is_lopsided(self) -> bool:
        """Then a scale has a sign, which turns the longer side toward its block's largest magnitude."""
        return self.values[-1] < self.max


@dataclass(frozen=True)
class Lattice:
    """A `group` of values is stored as one entry of a grid, which gives each of them one of `levels`.

    Flags finish the value. A flag is a minus sign; or, if there is a `shift`, it subtracts that instead of adding it.
    """

    #: That of ggml's type, under which gguf-py has the grid.
    name: str
    levels: tuple[float, ...]
    group: int
    entry_bits: int
    #: Whether eight values must have an even number of minus signs. The last one's is then not stored.
    has_even_signs: bool = False
    shift: float = 0.0
    values_per_flag: int = 1

    @property
    def bits(self) -> int:
        """Those of a value's level and flag, before its group is packed."""
        return (len(self.levels) - 1).bit_length() + 1

    @property
    def stored_bits(self) -> float:
        """Per value."""
        flags = 7 / 8 if self.has_even_signs else 1 / self.values_per_flag
        return self.entry_bits / self.group + flags

    @property
    def max(self) -> float:
        return self.levels[-1] + self.shift


@dataclass(frozen=True)
class PowerOfTwo:
    """Byte b stands for 2^(b - 127), and 255 for NaN."""

    name: str = "e8m0"
    bits: int = 8
    max: float = 2.0**127


E2M1 = Minifloat("e2m1", 2, 1, max=6.0)
E3M0 = Minifloat("e3m0", 3, 0, max=16.0, flushes=True)
E2M3 = Minifloat("e2m3", 2, 3, max=7.5)
E3M2 = Minifloat("e3m2", 3, 2, max=28.0)
E4M3 = Minifloat("e4m3", 4, 3, max=448.0)
E5M2 = Minifloat("e5m2", 5, 2, max=57344.0, has_infinity=True)
FLOAT16 = Minifloat("float16", 5, 10, max=65504.0, has_infinity=True)
BFLOAT16 = Minifloat("bfloat16", 8, 7, max=(2 - 2.0**-7) * 2.0**127, has_infinity=True)
FLOAT32 = Minifloat("float32", 8, 23, max=(2 - 2.0**-23) * 2.0**127, has_infinity=True)
E8M0 = PowerOfTwo()

# fmt: off
#: QLoRA's quantiles of the normal distribution, as float32 values.
NF4 = Codebook("nf4", (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
))
# fmt: on
#: ggml's.
IQ4_NL = Codebook("iq4_nl", (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))

_IQ1_LEVELS = (-1.0, 0.0, 1.0)
_IQ2_LEVELS = (1.0, 3.125, 5.375)
IQ1_S = Lattice("iq1_s", _IQ1_LEVELS, group=8, entry_bits=11, shift=0.125, values_per_flag=32)
IQ1_M = Lattice("iq1_m", _IQ1_LEVELS, group=8, entry_bits=11, shift=0.125, values_per_flag=8)
IQ2_XXS = Lattice("iq2_xxs", _IQ2_LEVELS, group=8, entry_bits=8, has_even_signs=True)
IQ2_XS = Lattice("iq2_xs", _IQ2_LEVELS, group=8, entry_bits=9, has_even_signs=True)
IQ2_S = Lattice("iq2_s", _IQ2_LEVELS, group=8, entry_bits=10)
IQ3_XXS = Lattice("iq3_xxs", (1.0, 3.0, 5.0, 7.0, 9.0, 11.0, 13.0, 15.5), group=4, entry_bits=8, has_even_signs=True)
IQ3_S = Lattice("iq3_s", (1.0, 3.0, 5.0, 7.0, 9.0, 11.0, 13.0, 15.0), group=4, entry_bits=9)
