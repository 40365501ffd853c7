"""Random words, from Triton's own Philox4x32-10."""

import numpy as np

from fewbits._kernels.arithmetic.streams import Stream
from fewbits._kernels.arithmetic.vector import Operand, Vector, full
from fewbits._kernels.triton.tiles import interleaved, results_of


def words_of(seed: Vector, stream: int, index: Vector, part: Operand = 0) -> list[Vector]:
    """The four uint32 words of each counter."""
    halves = index.astype(np.uint32), (index >> 32).astype(np.uint32)
    operands = seed, *halves, full(1, stream, np.uint32), full(1, part, np.uint32)
    return results_of("tl.philox({}, {}, {}, {}, {})", operands, 4, index.value.shape, np.uint32)


def words_from(seed: Vector, stream: int, position: Vector, part: Operand = 0) -> Vector:
    """A word for each position. Only every fourth is given, and is a multiple of 4."""
    return interleaved(words_of(seed, stream, (position.view(np.uint64) >> 2).bits, part))


class TileNoise:
    """`Noise` for a tile, which gives the number of each of its blocks and of every fourth element."""

    def of_elements(self, seed: Vector, position: Vector) -> Vector:
        return words_from(seed, Stream.ELEMENT_ROUNDING, position)

    def of_blocks(self, seed: Vector, first: Vector, *, is_shared: bool) -> Vector:
        return words_of(seed, Stream.SCALE_ROUNDING, first * 0 if is_shared else first)[0]
