"""What a sub-block can decode to: `scale * element + offset`, and how its scale and offset are stored."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fewbits._formats import BFLOAT16, FLOAT16, Codebook, Format, Integer
from fewbits._kernels.arithmetic.codebooks import nearest_code, value_of
from fewbits._kernels.arithmetic.floats import from_bits, narrowed, saturate
from fewbits._kernels.arithmetic.vector import Vector, copysign, maximum, minimum, where

#: Adding this leaves a float32 no bits for a fraction, so the FPU rounds to even.
_PIVOT = 1.5 * 2.0**23
_SMALLEST_FLOAT16 = 2.0**-24


class Line(NamedTuple):
    """Element q stands for `scale * q + offset`. The offset is zero unless the elements are unsigned."""

    scale: Vector
    offset: Vector


class Stored(NamedTuple):
    """A sub-block's line as a record holds it, in float32: `d * scale` and `-dmin * minimum`.

    Without super-blocks, `scale` is 1 and `minimum` is -1.
    """

    d: Vector
    dmin: Vector
    scale: Vector
    minimum: Vector

    @property
    def line(self) -> Line:
        return Line(self.d * self.scale, -self.dmin * self.minimum)


def element_range(format: Format) -> tuple[float, float]:
    element = format.element
    if isinstance(element, Codebook):
        return element.values[0], element.values[-1]
    assert isinstance(element, Integer)
    # llama.cpp never writes -128, and some of its kernels negate codes.
    return max(element.min, -127), element.max


def nearest_element(format: Format, scaled: Vector) -> Vector:
    if not isinstance(format.element, Codebook):
        return nearest_integer(scaled, *element_range(format))
    nearest = scaled * 0 + format.element.values[0]
    for lower, upper in pairwise(format.element.values):
        nearest = where(scaled > (lower + upper) / 2, upper, nearest)
    return nearest


def nearest_level(format: Format, line: Line) -> Callable[[Vector], Vector]:
    """A function that rounds values to the line's levels. It multiplies where `code_for` divides, which is quicker."""
    factor = inverse(line.scale)
    if format._is_unsigned:
        return lambda value: nearest_element(format, (value - line.offset) * factor) * line.scale + line.offset
    return lambda value: nearest_element(format, value * factor) * line.scale


def nearest_integer(values: Vector, lowest: float, highest: float) -> Vector:
    return (minimum(maximum(values, lowest), highest) + _PIVOT) - _PIVOT


def code_for(format: Format, value: Vector, line: Line) -> Vector:
    """The int32 code of the level nearest to a value."""
    scaled = (value - line.offset) / where(line.scale == 0, np.inf, line.scale)
    if isinstance(format.element, Codebook):
        return nearest_code(scaled, format.element)
    assert isinstance(format.element, Integer)
    return (nearest_element(format, scaled) - format.element.min).astype(np.int32)


def decoded(format: Format, code: Vector, line: Line) -> Vector:
    """The product is exact, so this rounds once, and as ggml does."""
    if isinstance(format.element, Codebook):
        return value_of(code, format.element) * line.scale
    assert isinstance(format.element, Integer)
    product = (code.astype(np.float32) + format.element.min) * line.scale
    return product + line.offset if format._is_unsigned else product


def inverse(scale: Vector) -> Vector:
    """Zero for a scale too small to be stored."""
    return where(abs(scale) > 2.0**-60, 1 / scale, 0.0)


def stored_like(format: Format, wanted: Line, other: Stored) -> Stored:
    """The nearest line that can be stored in the super-block of `other`."""
    if format.scale_type == BFLOAT16:
        return other._replace(d=_as_bfloat16(wanted.scale), dmin=_as_bfloat16(wanted.offset))
    if (integers := format.sub_scale_type) is None:
        return other._replace(d=as_float16(wanted.scale), dmin=as_float16_offset(wanted.offset))
    scale = nearest_integer(wanted.scale * inverse(other.d), integers.min, integers.max)
    least = nearest_integer(-wanted.offset * inverse(other.dmin), integers.min, integers.max)
    return other._replace(scale=scale, minimum=least)


def _as_bfloat16(values: Vector) -> Vector:
    return from_bits("bfloat16", narrowed("bfloat16", saturate("bfloat16", values)))


def as_float16(values: Vector) -> Vector:
    """Saturated, and never flushed: a scale that underflowed would wipe out its block."""
    magnitude = where(values == 0, 0.0, minimum(maximum(abs(values), _SMALLEST_FLOAT16), FLOAT16.max))
    return from_bits("float16", narrowed("float16", copysign(magnitude, values)))


def as_float16_offset(values: Vector) -> Vector:
    """Flushed if zero is nearer: the smallest float16 would move every value of a smaller block away."""
    return as_float16(where(abs(values) > _SMALLEST_FLOAT16 / 2, values, 0.0))
