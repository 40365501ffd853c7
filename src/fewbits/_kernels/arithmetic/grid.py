"""Rounding to, and reading from, the values of any minifloat: elements, scales and float16 alike."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fewbits._formats import Minifloat
from fewbits._kernels.arithmetic.vector import Operand, Vector, copysign, full, maximum, minimum, multiply_add, where


class Grid(NamedTuple):
    """A minifloat's numbers: constants, or scalars known only at run time."""

    mantissa_bits: Operand
    smallest_normal: Operand


def grid_of(minifloat: Minifloat) -> Grid:
    return Grid(minifloat.mantissa_bits, minifloat.smallest_normal)


def of_magnitudes(choose: Callable[[Vector, Vector], Vector], first: Vector, second: Vector) -> Vector:
    """The `minimum` or `maximum` of floats that are not negative, where NaN counts as the largest.

    A float32 is compared as an integer, which a processor does sooner, and not on the units that multiply.
    """
    if first.dtype != np.float32:
        return choose(first, second)
    return choose(first.view(np.uint32), second.astype(np.float32).view(np.uint32)).view(np.float32)


def power_of_two_below(magnitude: Vector) -> Vector:
    """The magnitude without its mantissa."""
    return (magnitude.bits & full(1, np.inf, magnitude.dtype).bits).view(magnitude.dtype)


def spacing(magnitude: Vector, grid: Grid) -> Vector:
    """The distance between the grid's values on either side of `magnitude`."""
    return _pivot(magnitude, grid) * float(np.finfo(magnitude.dtype).eps)


def round_to_grid(magnitude: Vector, grid: Grid, near: Vector | None = None) -> Vector:
    """The nearest value, ties to even. The grid goes on past its largest value, so clamp first.

    The spacing may be taken at a `near` value that rounds alike, if it was worked out there already.
    """
    binade = _binade(magnitude if near is None else near, grid)
    return _plus_pivot(_plus_pivot(magnitude, binade, grid, 1), binade, grid, -1)


def round_down_to_grid(values: Vector, grid: Grid) -> Vector:
    nearest = copysign(round_to_grid(abs(values), grid), values)
    return where(nearest > values, nearest - spacing(abs(values), grid), nearest)


def with_ties_broken(values: Vector, rounding: str) -> Vector:
    """Adjusted so that rounding with ties to even gives `half_away` or `half_zero`."""
    # A tie ends in a zero bit. Making the last bit one moves it to one side, and moves nothing else across a tie.
    if rounding == "half_away":
        return (values.bits | 1).view(values.dtype)
    if rounding == "half_zero":
        return where(values == 0, values, ((values.bits - 1) | 1).view(values.dtype))
    return values


def round_stochastically(values: Vector, nearest: Vector, step: Vector, words: Vector) -> Vector:
    """From the nearest value, go to the other neighbour with a chance of distance / step."""
    uniform = ((words >> 8) | 1).bits.astype(values.dtype) * 2.0**-24
    remainder = values - nearest
    return where(uniform * step < abs(remainder), nearest + copysign(step, remainder), nearest)


def encode_magnitude(magnitude: Vector, grid: Grid) -> Vector:
    """The code of `round_to_grid(magnitude)`."""
    pivot = _pivot(magnitude, grid)
    steps = (magnitude + pivot).bits - pivot.bits
    lowest_pivot = _pivot(full(1, 0.0, magnitude.dtype), grid)
    # Unsigned, since AVX2 has no signed shift of 64 bits.
    binades = (pivot.bits - lowest_pivot.bits).view(f"u{magnitude.dtype.itemsize}")
    return steps + (binades >> _dropped_bits(magnitude, grid).view(binades.dtype)).bits


def encode_low_byte(magnitude: Vector, grid: Grid, near: Vector | None = None) -> tuple[Vector, Vector]:
    """`encode_magnitude` in fewer steps: a vector whose low bytes are the codes plus a constant, and that constant."""
    binade, dropped = _binade(magnitude if near is None else near, grid), _dropped_bits(magnitude, grid)
    steps = _plus_pivot(magnitude, binade, grid, 1).bits
    return steps + (binade.bits >> dropped), full(1, grid.smallest_normal, magnitude.dtype).bits >> dropped


def decode_magnitude(code: Vector, grid: Grid) -> Vector:
    """The float32 values of int32 codes that have no sign."""
    smallest_normal = full(1, grid.smallest_normal, np.float32)
    as_if_normal = ((code << _dropped_bits(smallest_normal, grid)) + (smallest_normal * 0.5).bits).view(np.float32)
    # A subnormal code has gained a leading one, which doubling and subtracting removes. For a normal code that
    # only makes a larger number. Multiplying float32 subnormals would be shorter, but stalls some processors.
    return minimum((as_if_normal + as_if_normal) - smallest_normal, as_if_normal)


def _pivot(magnitude: Vector, grid: Grid) -> Vector:
    """The power of two whose ULP is the grid's spacing at `magnitude`.

    Adding it pushes the unwanted bits off the end of the float, so the FPU does the ties-to-even rounding.
    """
    return _raised(_binade(magnitude, grid), grid)


def _binade(magnitude: Vector, grid: Grid) -> Vector:
    return of_magnitudes(maximum, power_of_two_below(magnitude), full(1, grid.smallest_normal, magnitude.dtype))


def _plus_pivot(values: Vector, binade: Vector, grid: Grid, sign: int) -> Vector:
    """The product is exact, so it does not matter whether a machine fuses it."""
    return multiply_add(binade, _raised(full(1, sign, values.dtype), grid), values)


def _raised(power: Vector, grid: Grid) -> Vector:
    return (power.bits + (_dropped_bits(power, grid) << int(np.finfo(power.dtype).nmant))).view(power.dtype)


def _dropped_bits(like: Vector, grid: Grid) -> Vector:
    return int(np.finfo(like.dtype).nmant) - full(1, grid.mantissa_bits, like.bits.dtype)
