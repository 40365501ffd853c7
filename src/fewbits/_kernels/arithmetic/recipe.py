"""A scheme as the kernels need it: a variant to compile for, and numbers to pass at run time.

Schemes that differ only in numbers, such as mxfp8_e4m3 and mxfp8_e5m2:scale=ceil, share their machine code.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._formats import (
    E4M3,
    E8M0,
    FLOAT16,
    FLOAT32,
    FLOAT_TYPES,
    Codebook,
    Format,
    Integer,
    Minifloat,
    PowerOfTwo,
    Scheme,
)
from fewbits._kernels.arithmetic.floats import widened
from fewbits._kernels.arithmetic.grid import Grid
from fewbits._kernels.arithmetic.streams import Noise
from fewbits._kernels.arithmetic.vector import LANES, Vector

#: Blocks of these spans get their loops unrolled.
_COMPILED_SPANS = (16, 32)
_SCALE_TYPES: dict[str, Minifloat | PowerOfTwo] = {kind.name: kind for kind in (E8M0, E4M3, FLOAT16, FLOAT32)}
_MANTISSA = 1 << 52
#: The most candidates that `_search_range` gives.
MOST_ATTEMPTS = 13


class Variant(NamedTuple):
    dtype: str
    element_bits: int
    is_integer: bool
    #: A name, since a variant is hashed on every call.
    scale_name: str
    has_tensor_scale: bool
    #: A block's length, padded to whole vectors; 0 if it is known only at run time.
    span: int
    has_zero_points: bool
    codebook: Codebook | None
    rounding: str = "half_even"
    flushes: bool = False
    random_scale: bool = False
    searches: bool = False
    weighted: bool = False
    #: Whether every block takes the extent given in `Numbers`, and so the same scale.
    shares_scale: bool = False

    @property
    def is_minifloat(self) -> bool:
        return not self.is_integer and self.codebook is None

    @property
    def holds_zero(self) -> bool:
        return self.codebook is None or 0 in self.codebook.values

    @property
    def has_signed_scales(self) -> bool:
        return self.codebook is not None and self.codebook.is_lopsided

    @property
    def scale_type(self) -> Minifloat | PowerOfTwo:
        return _SCALE_TYPES[self.scale_name]

    @property
    def scales_are_powers(self) -> bool:
        return self.scale_type == E8M0

    @property
    def exact_dtype(self) -> type[np.floating]:
        """A dtype that holds any element, or midpoint of two, times its scale.

        Then a rounded quotient lands on a tie only if the true one does, so the element is still rounded once.
        """
        return np.float64 if self.has_tensor_scale or self.scale_type == FLOAT32 else widened(self.dtype)


class Numbers(NamedTuple):
    """Python numbers when a recipe is made, float64 scalars inside a kernel."""

    span: Any
    mantissa_bits: Any
    #: For integers: the step.
    smallest_normal: Any
    lowest: Any
    largest: Any
    #: What a code just above the largest decodes to.
    beyond_largest: Any
    #: Added to each decoded element: -0 changes nothing, +0 turns -0 into +0.
    zero: Any
    #: Added to the mantissa of a block's maximum. If that carries, the power-of-two scale goes up.
    carry: Any
    #: How far the scale's exponent lies below the maximum's.
    headroom: Any
    #: The largest scale byte under which every element is a finite float32.
    top_byte: Any
    #: For integers: every scale's code is a multiple of this power of two.
    scale_unit: Any
    #: For a codebook without zero: a block that reaches no further than this gets the scale zero.
    least_reach: Any
    search_from: Any
    search_to: Any
    search_step: Any
    #: For one scale in the whole tensor: how far it reaches above and below zero, and which candidate to take.
    shared_above: Any = 0
    shared_below: Any = 0
    shared_attempt: Any = 0


class Rules(NamedTuple):
    """All that a running kernel knows about its scheme."""

    variant: Variant
    numbers: Numbers
    span: Any
    tensor_scale: Vector
    seed: Vector
    #: The index, in the whole tensor, of the first block of this call. Random bits depend on it.
    first_block: Vector
    noise: Noise

    @property
    def grid(self) -> Grid:
        return Grid(self.numbers.mantissa_bits, self.numbers.smallest_normal)


class Recipe(NamedTuple):
    variant: Variant
    #: The variant for decoding, which is the same however the codes were chosen.
    decoding: Variant
    numbers: NDArray[np.float64]
    block: int
    span: int


@lru_cache(maxsize=512)
def recipe_for(scheme: Scheme, dtype: str, row: int, weighted: bool = False) -> Recipe:
    """Return the recipe for rows of `row` values."""
    format, element = scheme.format, scheme.format.element
    block, shares_scale = format._block_in(row), format.block == "tensor"
    span = -(-block // LANES) * LANES
    decoding = Variant(
        dtype,
        element.bits,
        isinstance(element, Integer),
        format.scale_type.name,
        format.has_tensor_scale,
        span if span in _COMPILED_SPANS else 0,
        format.has_zero_points,
        element if isinstance(element, Codebook) else None,
    )
    variant = decoding._replace(
        rounding=scheme.rounding,
        flushes=isinstance(element, Minifloat) and element.flushes and scheme.rounding != "stochastic",
        random_scale=scheme.scale == "stochastic",
        searches=scheme.scale == "search" and not shares_scale,
        weighted=weighted and not shares_scale,
        shares_scale=shares_scale,
    )
    return Recipe(variant, decoding, np.array(_numbers(scheme, span), np.float64), block, span)


def _numbers(scheme: Scheme, span: int) -> Numbers:
    format, element = scheme.format, scheme.format.element
    # FBGEMM leaves as many binades as there are exponent bits, which for E3M0 is one too few.
    headroom = element.exponent_bits if isinstance(element, Minifloat) and format.follows_fbgemm else _top(element.max)
    return Numbers(
        span,
        getattr(element, "mantissa_bits", 0),
        element.smallest_normal if isinstance(element, Minifloat) else getattr(element, "step", 0),
        element.min if isinstance(element, Integer) else -element.max,
        element.max,
        math.inf if isinstance(element, Minifloat) and element.has_infinity else math.nan,
        0.0 if format.follows_fbgemm else -0.0,
        _carry(format, scheme._first_rule),
        headroom,
        252 if format.follows_fbgemm else 254 - headroom,
        _scale_unit(format),
        _least_reach(scheme),
        *_search_range(format),
    )


def _scale_unit(format: Format) -> int:
    spare_bits = getattr(format.scale_type, "mantissa_bits", 0) - FLOAT_TYPES["bfloat16"].mantissa_bits
    return 1 << spare_bits if format.scales_fit_bfloat16 else 1


def _least_reach(scheme: Scheme) -> float:
    """The largest magnitude of a block below which the smallest scale might be further off than zeros."""
    element, block = scheme.format.element, scheme.format.block
    if not isinstance(element, Codebook) or 0 in element.values or scheme.rounding == "stochastic":
        return 0
    # In squared scales, rounding to IQ4_NL costs a value at most 10 more than zero would: -4.5 goes to 1. The extreme
    # value must make up for all the others. Beyond half the largest element, the smallest scale is the nearest anyway.
    steps = min(math.sqrt(12 * block), element.max / 2) if isinstance(block, int) else element.max / 2
    return steps * FLOAT16.smallest_normal * 2.0**-FLOAT16.mantissa_bits


def _top(value: float) -> int:
    return math.frexp(value)[1] - 1


def _carry(format: Format, rule: str) -> float:
    """With the maximum written m * 2^k: what makes m carry exactly where the rule rounds up."""
    if not isinstance(format.element, Minifloat | Integer):
        return 0
    half_step = _MANTISSA >> (format.element.mantissa_bits + 1)
    largest_mantissa = int(format.element.max / 2.0 ** _top(format.element.max) * _MANTISSA) - _MANTISSA
    return {
        "ceil": _MANTISSA - 1,
        "rceil": _MANTISSA - 1 - largest_mantissa,
        "nearest": 2 * _MANTISSA - 1 - math.isqrt(2 * _MANTISSA**2),
        # At exactly 1.75 FBGEMM stays down and torchao goes up.
        "even": half_step - format.follows_fbgemm,
        # The range of the random carry.
        "stochastic": 2 * half_step,
    }.get(rule, 0)


def _search_range(format: Format) -> tuple[int, int, int]:
    """The candidates, as multiples of a step in scale codes away from the default."""
    if format.scale_type == E8M0:
        return -1, 1, 1
    if format.scale_type == E4M3:
        return -3, 7, 1
    # A step, as a share of a binade, moves the largest element by a fraction of its spacing.
    element = format.element
    share = 1 / ((4 if element.is_signed else 2) * element.max) if isinstance(element, Integer) else 1 / 32
    assert isinstance(format.scale_type, Minifloat)
    step = share * 2**format.scale_type.mantissa_bits / (2 if isinstance(element, Minifloat) else 1)
    return -6, 6, max(1, round(step / _scale_unit(format))) * _scale_unit(format)
