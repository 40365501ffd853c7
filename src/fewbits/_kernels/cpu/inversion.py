"""Poisson counts at small rates, from the distribution function."""

from collections.abc import Iterator

import numpy as np

from fewbits._kernels.arithmetic.control import Variable, as_long_as, counting, lane_mask
from fewbits._kernels.arithmetic.elementary import WHOLE_PIVOT, exp_of_negative
from fewbits._kernels.arithmetic.laws import MOST_STEPS, Uniform, place_in_distribution
from fewbits._kernels.arithmetic.vector import Operand, Vector, constant, full
from fewbits._kernels.cpu.simd import load, spill, store

#: Lanes that walk it together. With more, their state would not stay in registers.
_WALKERS = 8


class Distribution:
    """Walks up Poisson's distribution function, from its value at 0."""

    def __init__(self, rate: Vector, mass: Vector) -> None:
        self._rate, self._mass, self._total = rate, Variable(mass), Variable(mass)
        self._divisors = Variable(constant(range(1, 5), np.float64))

    def is_below(self, uniform: Operand) -> Vector:
        """Whether the next value is, in any lane."""
        return (lane_mask(self._total.value < uniform) != 0) & (self._divisors.value[0] < MOST_STEPS)

    def next_four(self) -> Iterator[Vector]:
        reciprocals = 1 / self._divisors.value
        self._divisors.value += 4
        for step in range(4):
            yield self._total.value
            self._mass.value *= self._rate * reciprocals[step]
            self._total.value += self._mass.value


def poisson_by_inversion(uniform: Uniform, rate: Vector) -> Vector:
    """How many of the distribution function's values lie below `uniform`."""
    places, lanes = spill(place_in_distribution(uniform)), uniform.word.lanes
    rates, masses = spill(rate), spill(exp_of_negative(rate))
    with counting(0, lanes, _WALKERS) as lane:
        own = (load(each, lane, _WALKERS) if rate.lanes > 1 else each[0] for each in (rates, masses))
        distribution, place = Distribution(*own), load(places, lane, _WALKERS)
        count = Variable(full(_WALKERS, WHOLE_PIVOT, np.float64).bits)
        with as_long_as(lambda: distribution.is_below(place)):
            for total in distribution.next_four():
                count.value += (place > total).astype(np.int64)
        store(places, lane, count.value.view(np.float64) - WHOLE_PIVOT)
    return load(places, 0, lanes)
