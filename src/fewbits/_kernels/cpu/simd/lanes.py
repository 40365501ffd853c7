"""Work across the lanes of a vector, which only a CPU can do."""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from llvmlite import ir

from fewbits._kernels.arithmetic.control import counting
from fewbits._kernels.arithmetic.emitter import emitter
from fewbits._kernels.arithmetic.vector import Vector
from fewbits._kernels.cpu.simd.llvm import builder, call_intrinsic
from fewbits._kernels.cpu.simd.processor import processor


def concat(first: Vector, second: Vector) -> Vector:
    return _shuffle(first, second, range(2 * first.lanes))


def fold(vector: Vector, combine: Callable[[Vector, Vector], Vector], lanes: int = 1) -> Vector:
    """Combine the lower half with the upper half until `lanes` are left."""
    while vector.lanes > lanes:
        vector = combine(*vector.split(vector.lanes // 2))
    return vector


def fold_each(vectors: Sequence[Vector], combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """Lane i is `fold(vectors[i], combine)`, for as many vectors as each has lanes.

    Two half-folded vectors share one register, so all the folds together cost about two shuffles a vector.
    """
    lanes = len(vectors)
    owners = [[index] * lanes for index in range(lanes)]
    half = lanes // 2
    while half:
        # Stay inside 128-bit groups where possible: shuffles across them are slower.
        group = max(2 * half, 16 // vectors[0].dtype.itemsize)
        lower = [
            side + lane
            for start in range(0, lanes, group)
            for side in (0, lanes)
            for lane in range(start, start + group)
            if not lane & half
        ]
        upper = [lane + half for lane in lower]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(_shuffle(*pair, lower), _shuffle(*pair, upper)) for pair in pairs]
        owners = [[(a + b)[lane] for lane in lower] for a, b in zip(owners[::2], owners[1::2], strict=True)]
        half //= 2
    return vectors[0][[owners[0].index(index) for index in range(lanes)]]


def transposed(rows: Sequence[Vector]) -> list[Vector]:
    """The columns of a square, or of several side by side. Off-diagonal halves are exchanged, then quarters..."""
    vectors, side, lanes = [*rows], len(rows), rows[0].lanes
    for half in (side >> step for step in range(1, side.bit_length())):
        first = [lane + (lanes - half if lane & half else 0) for lane in range(lanes)]
        for index in (index for index in range(side) if not index & half):
            pair = concat(vectors[index], vectors[index + half])
            vectors[index], vectors[index + half] = pair[first], pair[[lane + half for lane in first]]
    return vectors


def for_each_vector(count: Vector, lanes: int, body: Callable[[Vector, int], None]) -> None:
    """`body(index, lanes)` over `count` items: in whole vectors, and then one at a time."""
    whole = count & -lanes
    with counting(0, whole, lanes) as index:
        body(index, lanes)
    with counting(whole, count) as index:
        body(index, 1)


def pair_products(first: Vector, second: Vector) -> Vector:
    """Take each int32 lane as two int16s, and return the dot product of the two pairs. This needs AVX2."""
    is_wide = processor().register_bytes == 64
    name = "llvm.x86.avx512.pmaddw.d.512" if is_wide else "llvm.x86.avx2.pmadd.wd"
    lanes = 16 if is_wide else 8
    parts = []
    for left, right in zip(first.split(lanes), second.split(lanes), strict=True):
        parts.append(
            left._with(call_intrinsic(name, left.value.type, left.view(np.int16).value, right.view(np.int16).value))
        )
    return reduce(concat, parts)


def trailing_zeros(word: Vector) -> Vector:
    """Count the trailing zero bits of a scalar that is not zero."""
    return word._with(builder.get().cttz(word.value, ir.IntType(1)(1)))


def _shuffle(first: Vector, second: Vector, lanes: Sequence[int]) -> Vector:
    return Vector(emitter.get().shuffle(first, second, lanes), first.dtype, len(lanes))
