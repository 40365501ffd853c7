"""The samplers as docs/random.md defines them, one sample at a time, with the textbook formulas."""

import itertools
import math

from scipy import stats

from tests.reference.philox import philox

STREAMS = {"uniform": 16, "normal": 17, "exponential": 18, "gamma": 19, "poisson": 20}


class Sample:
    def __init__(self, seed, stream, position, is_float64=False):
        self.key, self.stream = (seed % 2**32, seed >> 32), stream + 256 * is_float64
        self.position, self.is_float64 = position, is_float64

    def _counter(self, index, part):
        return philox((index % 2**32, index >> 32, self.stream, part), self.key)

    def high(self, word, attempt=0):
        if attempt:
            return self._counter(self.position, 16 * attempt + 8)[word]
        return self._counter(self.position // 4, word)[self.position % 4]

    def low(self, word, attempt=0):
        if self.is_float64 and not attempt:
            return self._counter(self.position // 4, 4 + word)[self.position % 4]
        return self._counter(self.position, 16 * attempt + 9)[word]

    def fraction(self, word, attempt, refine):
        is_tail = not 2**16 <= self.high(word, attempt) < 2**32 - 2**16
        return (self.low(word, attempt) // 2 + 0.5) / 2**31 if self.is_float64 or is_tail or refine else 0.5

    def uniform(self, word, attempt=0, refine=False):
        """u and 1 - u."""
        high = self.high(word, attempt)
        distance = (min(high, 2**32 - 1 - high) + self.fraction(word, attempt, refine)) / 2**32
        return (distance, 1 - distance) if high < 2**31 else (1 - distance, distance)

    def exponential(self, word, attempt=0):
        u, rest = self.uniform(word, attempt)
        return -math.log(u) if u < 0.5 else -math.log1p(-rest)

    def angle(self, word, attempt=0):
        fraction = self.fraction(word, attempt, False) if self.is_float64 else 0
        return 2 * math.pi * (self.high(word, attempt) + fraction) / 2**32


def uniform(sample):
    return (
        (sample.high(0) * 2**21 + (sample.low(0) >> 11)) / 2**53 if sample.is_float64 else (sample.high(0) >> 8) / 2**24
    )


def exponential(sample):
    return sample.exponential(0)


def normal(sample):
    seed, stream = sample.key[0] | sample.key[1] << 32, STREAMS["normal"]
    even, odd = (Sample(seed, stream, sample.position // 2 * 2 + side, sample.is_float64) for side in (0, 1))
    return math.sqrt(2 * even.exponential(0)) * (math.sin if sample.position % 2 else math.cos)(odd.angle(0))


def gamma(sample, shape):
    d = shape + (shape < 1) - 1 / 3
    for attempt in itertools.count():
        z = math.sqrt(2 * sample.exponential(0, attempt)) * math.sin(sample.angle(1, attempt))
        v = (1 + z / math.sqrt(9 * d)) ** 3
        if v > 0 and -sample.exponential(2, attempt) < z * z / 2 + d * (1 - v + math.log(v)):
            return d * v * (math.exp(-sample.exponential(3, attempt) / shape) if shape < 1 else 1)


def poisson(sample, rate):
    if rate < 32:
        return int(stats.poisson.isf(sample.uniform(0)[1], rate))
    b = 0.931 + 2.53 * math.sqrt(rate)
    a, area = -0.059 + 0.02483 * b, 1.006 * (1.1239 + 1.1328 / (b - 3.4))
    for attempt in itertools.count():
        u, v = (sample.uniform(word, attempt, rate > 2**20)[0] for word in (0, 1))
        distance = min(u, 1 - u)
        k = math.floor((2 * a / distance + b) * (u - 0.5) + rate + 0.43)
        if k >= 0 and v * area / (a / distance**2 + b) <= stats.poisson.pmf(k, rate):
            return k
