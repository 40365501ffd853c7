"""Turning random words into samples of each distribution. Parameters are float64: a scalar, or one for each lane."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from fewbits._kernels.arithmetic.control import Variable, lane_mask, when
from fewbits._kernels.arithmetic.elementary import WHOLE_PIVOT, cartesian, exp_of_negative, log, log1p_minus
from fewbits._kernels.arithmetic.vector import Vector, copysign, full, minimum, sqrt, where

#: Below this rate, walking up the distribution function is quicker than rejection.
LARGE_RATE = 32
#: Above this rate, 32 bits would fall unevenly on neighbouring counts.
_FINE_RATE = 2.0**20
#: A word this close to either end gets a low word, so that tails go on to a chance of 2^-64.
TAIL_WORDS = 1 << 16
#: The distribution function of a small rate has reached 1 by then.
MOST_STEPS = 4 * LARGE_RATE


class Uniform(NamedTuple):
    """A number strictly between 0 and 1: (word + fraction) / 2^32, but with the fraction counted from the near end."""

    word: Vector
    fraction: Vector

    @property
    def is_upper(self) -> Vector:
        return self.word.bits < 0

    @property
    def distance(self) -> Vector:
        """The distance to the nearer of 0 and 1. It keeps its digits where the number itself would round to 1."""
        steps = self.word.bits ^ (self.word.bits >> 31)
        return (steps.astype(self.fraction.dtype) + self.fraction) * 2.0**-32

    @property
    def value(self) -> Vector:
        return where(self.is_upper, 1 - self.distance, self.distance)

    def widened(self) -> "Uniform":
        return Uniform(self.word, self.fraction.astype(np.float64))


class Words(NamedTuple):
    """One attempt's uint32 words, a sample to a lane. Only float64 always needs the low ones."""

    high: Sequence[Vector]
    low: Callable[[], Sequence[Vector]]
    is_float64: bool

    def uniforms(self, *tailed: int, refine: Vector | None = None) -> list[Uniform]:
        """In float64 or float32. In float32 only the `tailed` ones get low words: at their ends, and where `refine`."""
        if self.is_float64:
            return [Uniform(*pair) for pair in zip(self.high, _fractions(self.low(), np.float64), strict=False)]
        fractions = [Variable(full(word.lanes, 0.5, np.float32)) for word in self.high]
        is_rare = lane_mask(in_tail(*(self.high[index] for index in tailed))) != 0
        with when(is_rare if refine is None else is_rare | (lane_mask(refine) != 0), likely=False):
            fine = _fractions(self.low(), np.float32)
            for index in tailed:
                is_wanted = in_tail(self.high[index])
                fractions[index].value = where(is_wanted if refine is None else is_wanted | refine, fine[index], 0.5)
        return [Uniform(word, fraction.value) for word, fraction in zip(self.high, fractions, strict=True)]


class Attempt(NamedTuple):
    #: float64, and garbage where rejected.
    values: Vector
    #: One bit for each lane.
    rejected: Vector


def in_tail(*words: Vector) -> Vector:
    """Whether any is within `TAIL_WORDS` of either end."""
    return reduce(minimum, (word + TAIL_WORDS for word in words)) < 2 * TAIL_WORDS


def standard_uniform(words: Words) -> Vector:
    """A multiple of 2^-24 or 2^-53 below 1."""
    if not words.is_float64:
        return (words.high[0] >> 8).bits.astype(np.float32) * 2.0**-24
    return words.high[0].astype(np.float64) * 2.0**-32 + (words.low()[0] >> 11).bits.astype(np.float64) * 2.0**-53


def standard_exponential(uniform: Uniform) -> Vector:
    return -log(uniform.value, -uniform.distance)


def standard_normals(radius: Uniform, angle: Uniform) -> tuple[Vector, Vector]:
    """A pair of standard normals, by the Box-Muller transform."""
    return cartesian(sqrt(standard_exponential(radius) * 2), *angle)


def gamma_attempt(words: Words, shape: Vector, scale: Vector) -> Attempt:
    """Marsaglia and Tsang's method (2000): d (1 + t)^3 with t = z / sqrt(9d). The result may be infinite."""
    radius, angle, chance, boost = words.uniforms(0, 3)
    z = standard_normals(radius, angle)[1]
    d = where(shape < 1, shape + 2 / 3, shape - 1 / 3)
    # Beyond this nothing is rejected anyway, and float32 could not hold the terms.
    bounded = d.astype(z.dtype) if words.is_float64 else minimum(d, 1e15).astype(z.dtype)
    t = z * (1 / 3 / sqrt(bounded))
    # The paper's z^2 / 2 + d (1 - v + log v), with the terms that cancel taken out.
    log_chance = (log1p_minus(t) + t * t * (0.5 - t * (1 / 3))) * bounded * 3
    root = z.astype(np.float64) * (1 / 3 / sqrt(d)) + 1
    is_accepted = minimum(t + (1 - 2.0**-20), log_chance + standard_exponential(chance)) > 0

    unscaled = root * root * root * d
    result = Variable(unscaled * scale)
    with when(shape < 1):
        # Times u^(1 / shape), in two halves: the whole may underflow where the product with the scale would not.
        half = exp_of_negative(standard_exponential(boost).astype(np.float64) * (0.5 / abs(shape)))
        result.value = where(shape < 1, (unscaled * half) * (half * scale), result.value)
    return Attempt(result.value, lane_mask(~is_accepted))


def place_in_distribution(uniform: Uniform) -> Vector:
    # The function may end some ULPs short of 1. Staying below that cuts off a tail of 1e-14.
    return minimum(uniform.widened().value, 1 - 2.0**-46)


def poisson_attempt(invert: Callable[[Uniform, Vector], Vector], words: Words, rate: Vector) -> Attempt:
    """With a rate for each lane. `invert` counts the distribution function's values that lie below a uniform number."""
    first, second = words.uniforms(0, 1, refine=rate > _FINE_RATE)
    counts, rejected = Variable(full(first.word.lanes, 0, np.float64)), Variable(lane_mask(full(rate.lanes, 0, bool)))
    is_small = rate < LARGE_RATE
    with when(is_small):
        counts.value = invert(first, where(is_small, rate, 0.0))
    with when(~is_small):
        large = _poisson_by_rejection(first.widened(), second, rate)
        counts.value = where(is_small, counts.value, large.values)
        rejected.value = large.rejected & ~lane_mask(is_small)
    return Attempt(counts.value, rejected.value)


def large_poisson_attempt(words: Words, rate: Vector) -> Attempt:
    """`poisson_attempt` where no rate is small."""
    first, second = words.uniforms(0, 1, refine=rate > _FINE_RATE)
    return _poisson_by_rejection(first.widened(), second, rate)


def _poisson_by_rejection(place: Uniform, chance: Uniform, rate: Vector) -> Attempt:
    """Hoermann's transformed rejection (PTRS, 1993), with the probability written so that nothing cancels."""
    b = sqrt(rate) * 2.53 + 0.931
    a = b * 0.02483 - 0.059
    distance = place.distance
    reciprocal = 1 / distance
    shift = (reciprocal * (a + a) + b) * copysign(0.5 - distance, (~place.word).bits.astype(np.float64))
    # The floor of shift + rate + 0.43, adding the whole part of the rate last.
    whole = (rate + 2.0**52) - 2.0**52
    k = (((shift + ((rate - whole) - 0.07)) + WHOLE_PIVOT) - WHOLE_PIVOT) + whole

    n, gap, rate, a, b, reciprocal = (x.astype(np.float32) for x in (k + 1, rate - (k + 1), rate, a, b, reciprocal))
    per_n = 1 / n
    stirling = per_n * (1 / 12 - per_n * per_n * (1 / 360 - per_n * per_n * (1 / 1260)))
    # The probability of k is exp(this) sqrt(n / 2 pi) / rate.
    exponent = n * log1p_minus(gap * per_n) - stirling
    # The published envelope dips up to 0.41% below the distribution at these rates.
    area = (1.1328 / (b - 3.4) + 1.1239) * rate * (1.006 * math.sqrt(2 * math.pi))
    height = chance.value * (area * sqrt(per_n) / (reciprocal * reciprocal * a + b))
    # A reciprocal of 1024 lies 50 deviations out.
    return Attempt(k, lane_mask(~((minimum(n, 1024 - reciprocal) > 0) & (log(height) <= exponent))))


def _fractions(low_words: Sequence[Vector], dtype: type[np.floating]) -> list[Vector]:
    return [((word >> 1).bits.astype(dtype) + 0.5) * 2.0**-31 for word in low_words]
