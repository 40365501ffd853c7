"""How the counters of Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011) are divided among their uses.

The key is the 64-bit seed. The counter is (index low, index high, stream, part). docs/random.md has the whole layout.
"""

from enum import IntEnum
from typing import Protocol

from fewbits._kernels.arithmetic.vector import Vector


class Stream(IntEnum):
    """Each use of random bits has a part of the counter space to itself. Stored results depend on these numbers."""

    ELEMENT_ROUNDING = 1
    SCALE_ROUNDING = 2
    CAST = 3
    UNIFORM = 16
    NORMAL = 17
    EXPONENTIAL = 18
    GAMMA = 19
    POISSON = 20
    NEGATIVE_BINOMIAL_RATE = 21
    NEGATIVE_BINOMIAL_COUNT = 22
    GENERALIZED_RATE = 23
    GENERALIZED_COUNT = 24


#: Added to a sampler's stream when it draws float64.
FLOAT64_STREAMS = 256
#: The chance of so many rejections is below 2^-250.
MOST_ATTEMPTS = 128
#: A counter's part is 16 times the attempt, plus one of these or the number of a shared word.
OWN_HIGH, OWN_LOW, FIRST_SHARED_LOW = 8, 9, 4


class Noise(Protocol):
    """A backend's source of the uint32 words that stochastic rounding uses."""

    def of_elements(self, seed: Vector, position: Vector) -> Vector:
        """Word p % 4 of counter p // 4, for each lane's position p from `position` on."""

    def of_blocks(self, seed: Vector, first: Vector, *, is_shared: bool) -> Vector:
        """The first word of each block's counter, from block `first` on; if shared, that of counter 0."""
