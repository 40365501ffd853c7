"""The CPU kernel of `cast`."""

import operator
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._formats import FloatType
from fewbits._kernels.arithmetic.control import Variable
from fewbits._kernels.arithmetic.narrowing import Findings, Limits, Narrowing, limits_of, narrow_codes, narrowing_for
from fewbits._kernels.arithmetic.streams import Stream
from fewbits._kernels.arithmetic.vector import LANES, Vector, full
from fewbits._kernels.cpu import pool
from fewbits._kernels.cpu.floats import load_floats, prefetch_floats, store_saturated
from fewbits._kernels.cpu.philox import FILL_STEP, TILE, fill_words, tiles
from fewbits._kernels.cpu.pieces import PIECE, Blocks, Piece
from fewbits._kernels.cpu.simd import Pointer, for_each_vector, inlined, kernel, load, scratch, store


def cast(
    values: NDArray[Any], dtype: str, to: FloatType, overflow: str, rounding: str, seed: int, out: NDArray[Any]
) -> Findings:
    """`out` is dense, and holds the codes."""
    narrow = _cast[narrowing_for(dtype, to, overflow, rounding)]
    numbers, blocks, flat = limits_of(to, overflow == "inf"), Blocks(np.atleast_1d(values), 1, 1), out.reshape(-1)

    def on_piece(piece: Piece) -> int:
        return int(
            narrow(numbers, seed, piece.start, piece.stop - piece.start, blocks.read(piece), flat[piece.start :])
        )

    found = pool.run(on_piece, blocks.pieces(size=4 * PIECE))
    return Findings.from_bits(reduce(operator.or_, found, 0))


@kernel
def _cast(
    variant: Narrowing, numbers: Pointer, seed: int, position: int, count: int, source: Pointer, out: Pointer
) -> float:
    """Returns the findings, one bit each."""
    return _cast_tiles(variant, numbers, seed, position, count, source, out)  # type: ignore[no-any-return]


@inlined
def _cast_tiles(
    variant: Narrowing, table: Pointer, seed: Vector, position: Vector, count: Vector, source: Pointer, out: Pointer
) -> Vector:
    numbers = Limits(*(table.of(np.float64)[index] for index in range(len(Limits._fields))))
    words, found = scratch(np.uint32, TILE), Variable(full(1, 0, np.int64))
    codes = out.of({"": np.uint8, "float32": np.uint32}.get(variant.to, np.uint16))
    with tiles(position, count) as (start, size):
        skipped = (position + start) & (FILL_STEP - 1)
        if variant.rounding == "stochastic":
            fill_words(words, seed, Stream.CAST, position + start - skipped, size + skipped)

        def narrow_at(index: Vector, lanes: int) -> None:
            prefetch_floats(variant.dtype, source, start + index)
            values = load_floats(variant.dtype, source, start + index, lanes)
            if variant.rounding == "plain":
                store_saturated(variant.to, out, start + index, values)
            else:
                encoded = narrow_codes(variant, numbers, values, load(words, index + skipped, lanes), found)
                store(codes, start + index, encoded.astype(codes.dtype))

        for_each_vector(size, LANES, narrow_at)
    return found.value.astype(np.float64)
