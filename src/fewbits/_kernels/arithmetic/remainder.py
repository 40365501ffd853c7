"""Dividing by a scale in float32, with no branch, so that the quotient rounds as the true one does.

A rough quotient is rounded to the nearest value or tie of the grid. The remainder from there is exact, so its sign says
on which side of a tie the true quotient lies, or that it lies on it.
"""

import numpy as np

from fewbits._kernels.arithmetic.grid import Grid, round_to_grid
from fewbits._kernels.arithmetic.vector import Vector, full, maximum, minimum, multiply_add, where

#: A float64's sign, exponent and first 14 significant bits. A scale has at most 28, and a tie at most 5.
_HIGH_BITS = -1 << 39
#: A relative step that leaves a tie, and reaches no other.
_NUDGE = 2.0**-8


def quotient_by_remainder(magnitude: Vector, divisor: Vector, grid: Grid, largest: Vector) -> tuple[Vector, Vector]:
    """A stand-in for the quotient, clamped to `largest`, and the rough quotient. `divisor` is a float64 scalar."""
    # Moved toward 1, every scale keeps all the products below within float32's range.
    shift = where(divisor < 1, full(1, 2.0**64, np.float32), 2.0**-32)
    divisor, magnitude = divisor * shift.astype(np.float64), magnitude * shift
    high = (divisor.bits & _HIGH_BITS).view(np.float64)
    high, low = high.astype(np.float32), (divisor - high).astype(np.float32)

    rough = minimum(magnitude * (1 / high), largest)
    nearest = round_to_grid(rough, grid._replace(mantissa_bits=grid.mantissa_bits + 1))
    # Both products are exact, so it does not matter whether a machine fuses them.
    remainder = multiply_add(nearest, -low, multiply_add(nearest, -high, magnitude))
    side = minimum(maximum(multiply_add(remainder, 2.0**127, 0.5), 0.0), 1.0)
    return nearest * multiply_add(side, 2 * _NUDGE, 1 - _NUDGE), rough
