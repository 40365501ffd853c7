"""Logarithm, exponential, sine and cosine, accurate to a few ULPs (for sine and cosine, ULPs of 1).

They are polynomials in plain multiplications and additions, so every processor gives the same bits.
"""

import math
from collections.abc import Sequence

import numpy as np

from fewbits._kernels.arithmetic.vector import Vector, full, maximum, where

_LN2 = math.log(2)
#: ln 2 in two parts. The first is short, so that its products with an exponent are exact.
_LN2_HEAD, _LN2_TAIL = 0.6931471803691238, 1.9082149292705877e-10
#: Adding it rounds a float64 to a whole number, which is then in the low bits.
WHOLE_PIVOT = 1.5 * 2.0**52

# Coefficients of x^2n: Taylor's for float64, and for float32 from interpolation at Chebyshev's points.
#: Of cos(x pi / 2), and of sin(x pi / 2) / x.
_COSINE, _SINE = (
    {32: fitted, 64: [(-1) ** n * (math.pi / 2) ** (2 * n + odd) / math.factorial(2 * n + odd) for n in range(11)]}
    for odd, fitted in enumerate(
        (
            [0.99999994, -1.23369825, 0.253650665, -0.0208105147, 0.000858134474],
            [1.57079637, -0.645963788, 0.0796899199, -0.00467414362, 0.000151671702],
        )
    )
)
#: Of 2 (atanh(x) - x) / x^3.
_ATANH = {32: [0.666666865, 0.3998878, 0.295799494], 64: [2 / (2 * n + 3) for n in range(10)]}


def log(x: Vector, x_minus_one: Vector | None = None) -> Vector:
    """For positive, normal x. Give `x_minus_one` if it has digits that x has lost."""
    exponent, excess, rest = _log_terms(x, x_minus_one)
    return exponent * _LN2 + (excess + rest)


def log1p_minus(x: Vector) -> Vector:
    """log(1 + x) - x, which stays accurate as x goes to 0."""
    exponent, excess, rest = _log_terms(1 + x, x)
    return (exponent * _LN2 + (excess - x)) + rest


def exp_of_negative(x: Vector) -> Vector:
    """exp(-x), for float64 x from 0 to infinity. Results below 2^-1022 are 0."""
    x = maximum(-x, -710.0)
    shifted = x * (1 / _LN2) + WHOLE_PIVOT
    whole = shifted - WHOLE_PIVOT
    reduced = (x - whole * _LN2_HEAD) - whole * _LN2_TAIL
    power = ((shifted.bits + 1023) << 52).view(np.float64)
    return where(whole < -1022, 0.0, power) * _polynomial(reduced, [1 / math.factorial(n) for n in range(14)])


def cartesian(length: Vector, word: Vector, fraction: Vector) -> tuple[Vector, Vector]:
    """The point at the angle 2 pi (word + fraction) / 2^32. In float32 the fraction is left out."""
    # Quarter turns from the nearest half turn.
    x = (word << 1).bits.astype(length.dtype)
    x = (x if x.dtype == np.float32 else x + fraction * 2) * 2.0**-31
    is_opposite = (word + (1 << 30)).bits.astype(x.bits.dtype) & int(np.iinfo(x.bits.dtype).min)
    length, bits = (length.bits ^ is_opposite).view(x.dtype), 8 * x.dtype.itemsize
    return _polynomial(x * x, _COSINE[bits]) * length, _polynomial(x * x, _SINE[bits]) * (x * length)


def _log_terms(x: Vector, x_minus_one: Vector | None) -> tuple[Vector, Vector, Vector]:
    """With x = 2^e (1 + f) and 1 + f between sqrt(1/2) and sqrt(2): e, f and log(1 + f) - f."""
    digits = int(np.finfo(x.dtype).nmant)
    shift = (x.bits - full(1, math.sqrt(0.5), x.dtype).bits) & -(1 << digits)
    excess = (x.bits - shift).view(x.dtype) - 1
    if x_minus_one is not None:
        excess = where(shift == 0, x_minus_one, excess)
    # log(1 + f) = 2 atanh(s), and 2s - f = -sf.
    s = excess / (excess + 2)
    square = s * s
    series = _polynomial(square, _ATANH[8 * x.dtype.itemsize])
    return (shift >> digits).astype(np.int32).astype(x.dtype), excess, s * (square * series - excess)


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Estrin's scheme: its steps wait less for each other than Horner's."""
    terms = [full(x.lanes, coefficient, x.dtype) for coefficient in coefficients]
    while len(terms) > 1:
        terms = [terms[n] + terms[n + 1] * x if n + 1 < len(terms) else terms[n] for n in range(0, len(terms), 2)]
        x = x * x
    return terms[0]
