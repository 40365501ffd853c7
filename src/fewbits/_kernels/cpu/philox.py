"""Philox4x32-10 on many counters at once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from fewbits._kernels.arithmetic.control import counting, when
from fewbits._kernels.arithmetic.streams import Stream
from fewbits._kernels.arithmetic.vector import LANES, Operand, Vector, constant, full, maximum, minimum
from fewbits._kernels.cpu.simd import Pointer, concat, load, scratch, spill, store

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
_LOW = 0xFFFFFFFF
#: Words made at once. A round waits for the one before, so on Zen 3 32 took 0.87 ns each, 64 0.56 and 128 0.49.
FILL_STEP = 128
#: Positions whose words are made, and then used, within the first-level cache.
TILE = 1024


def philox(counter: Sequence[Vector], seed: Vector) -> list[Vector]:
    """Four vectors of uint32 words from four, in a multiple of four lanes."""
    # Multiplying swaps lanes. Each half of the state is made from the other, so one half starts out swapped.
    swapped = [lane & -4 | (0, 2, 1, 3)[lane % 4] for lane in range(counter[0].lanes)]
    c0, c1, c2, c3 = counter[0], counter[1], counter[2][swapped], counter[3][swapped]
    k0, k1 = seed.astype(np.uint32), (seed >> 32).astype(np.uint32)
    for _ in range(_ROUNDS):
        (high0, low0), (high1, low1) = _multiply(c0, _MULTIPLIERS[0]), _multiply(c2, _MULTIPLIERS[1])
        c0, c1, c2, c3 = high1 ^ (c1 ^ k0), low1, high0 ^ (c3 ^ k1), low0
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return [c0, c1, c2[swapped], c3[swapped]]


def _multiply(words: Vector, multiplier: int) -> tuple[Vector, Vector]:
    """The high and low words of the products, with the middle two of every four lanes swapped: one shuffle each."""
    pairs, lanes = words.view(np.uint64), words.lanes
    products = concat((pairs & _LOW) * multiplier, (pairs >> 32) * multiplier).view(np.uint32)
    lows = [start + side + lane for start in range(0, lanes, 4) for side in (0, lanes) for lane in (0, 2)]
    return products[[lane + 1 for lane in lows]], products[lows]


def words_of(seed: Vector, stream: int, first_index: Operand, steps: Vector, part: Operand = 0) -> list[Vector]:
    """The four words of each lane's counter, whose index is `first_index` plus the lane's uint32 step."""
    first, lanes = full(1, first_index, np.uint64), steps.lanes
    low = steps + first
    high = (low < steps).astype(np.uint32) + (first >> 32)
    return philox((low, high, full(lanes, stream, np.uint32), full(lanes, part, np.uint32)), seed)


def fill_words(room: Pointer, seed: Vector, stream: int, position: Vector, count: Operand, part: Operand = 0) -> None:
    """Store the uint32 words of `count` positions, rounded up to `FILL_STEP`: word p % 4 of counter p // 4 for each p.

    `position` is a multiple of `FILL_STEP`, and the positions stay within one tile.
    """
    counters, first = FILL_STEP // 4, position.view(np.uint64) >> 2
    # In this order, the words come together without leaving their 128 bits of a register.
    order = [lane & -8 | lane % 4 * 2 + lane % 8 // 4 for lane in range(counters)]
    fixed = [full(counters, word, np.uint32) for word in (first >> 32, stream, part)]
    with counting(0, count, FILL_STEP) as index:
        w0, w1, w2, w3 = philox((constant(order, np.uint32) + (first.bits + (index >> 2)), *fixed), seed)
        words = concat(concat(w0, w1), concat(w2, w3))
        store(room, index, words[[word * counters + order.index(n) for n in range(counters) for word in range(4)]])


@contextmanager
def tiles(position: Vector, count: Vector, most: int = TILE) -> Iterator[tuple[Vector, Vector]]:
    """The start and size of each run of `count` items whose positions lie between two multiples of `most`."""
    with counting(-(position & (most - 1)), count, most) as boundary:
        start = maximum(boundary, 0)
        yield start, minimum(boundary + most, count) - start


class RecentWords(NamedTuple):
    """`Noise` that keeps the last step of words made, for a loop that takes a vector of them at a time."""

    position: Pointer
    words: Pointer

    def of_elements(self, seed: Vector, position: Vector) -> Vector:
        """`position` is a multiple of `LANES`."""
        with when(position & -FILL_STEP != self.position[0]):
            self.position[0] = position & -FILL_STEP
            fill_words(self.words, seed, Stream.ELEMENT_ROUNDING, self.position[0], FILL_STEP)
        return load(self.words, position & (FILL_STEP - 1), LANES)

    def of_blocks(self, seed: Vector, first: Vector, *, is_shared: bool) -> Vector:
        steps = constant([0] * LANES if is_shared else range(LANES), np.uint32)
        return words_of(seed, Stream.SCALE_ROUNDING, 0 if is_shared else first, steps)[0]


def no_recent_words() -> RecentWords:
    return RecentWords(spill(full(1, -1, np.int64)), scratch(np.uint32, FILL_STEP))
