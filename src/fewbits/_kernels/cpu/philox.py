"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), and how its counters are shared out.

The key is the 64-bit seed. The counter is (index low, index high, stream, 0).
"""

from enum import IntEnum

import numpy as np

from fewbits._kernels.cpu.simd import Operand, Vector, concat, constant, full

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
_LOW = 0xFFFFFFFF


class Stream(IntEnum):
    """Each use of random bits has a part of the counter space to itself. Stored results depend on these numbers."""

    ELEMENT_ROUNDING = 1
    SCALE_ROUNDING = 2


def philox(counter: tuple[Vector, Vector, Vector, Vector], seed: Vector) -> list[Vector]:
    """Four words from four. Each word sits in the low half of a uint64 lane, where x86 multiplies it."""
    c0, c1, c2, c3 = counter
    k0, k1 = seed.view(np.uint64), seed.view(np.uint64) >> 32
    for _ in range(_ROUNDS):
        # The high halves of the lanes fill with rubbish, which the multiplications ignore.
        p0, p1 = (c0 & _LOW) * _MULTIPLIERS[0], (c2 & _LOW) * _MULTIPLIERS[1]
        c0, c1, c2, c3 = (p1 >> 32) ^ (c1 ^ k0), p1, (p0 >> 32) ^ (c3 ^ k1), p0
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return [word & _LOW for word in (c0, c1, c2, c3)]


def words_at(seed: Vector, stream: Stream, first_index: Operand, counters: int) -> list[Vector]:
    """The four words of each of `counters` consecutive counters."""
    index = constant(range(counters), np.uint64) + first_index
    return philox((index, index >> 32, full(counters, stream, np.uint64), full(counters, 0, np.uint64)), seed)


def random_words(seed: Vector, stream: Stream, position: Vector, lanes: int) -> Vector:
    """uint32 words from `position`, a multiple of 4, onward. Position p has word p % 4 of counter p // 4."""
    counters = lanes // 4
    w0, w1, w2, w3 = words_at(seed, stream, position.view(np.uint64) >> 2, counters)
    pairs = concat(w0 | (w1 << 32), w2 | (w3 << 32))
    return pairs[[counter + half * counters for counter in range(counters) for half in (0, 1)]].view(np.uint32)
