"""Narrowing floats to any of the small float types, with one rounding."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._formats import FloatType
from fewbits._kernels.cpu import pool
from fewbits._kernels.cpu.floats import LANES, load_floats, prefetch_floats, store_saturated, widened
from fewbits._kernels.cpu.grid import (
    Grid,
    encode_magnitude,
    round_stochastically,
    round_to_grid,
    spacing,
    with_ties_broken,
)
from fewbits._kernels.cpu.philox import FILL_STEP, TILE, Stream, fill_words, tiles
from fewbits._kernels.cpu.pieces import PIECE, Blocks, Piece
from fewbits._kernels.cpu.simd import (
    Pointer,
    Variable,
    Vector,
    for_each_vector,
    full,
    inlined,
    kernel,
    lane_mask,
    load,
    minimum,
    scratch,
    store,
    when,
    where,
)


class Findings(NamedTuple):
    """What a cast met. A plain saturating cast to 16 or 32 bits does not look."""

    overflow: bool
    infinity: bool
    nan: bool


class _Variant(NamedTuple):
    dtype: str
    #: The types of one byte are all "", and share their machine code.
    to: str
    rounding: str


class _Numbers(NamedTuple):
    mantissa_bits: Any
    smallest_normal: Any
    largest: Any
    sign: Any
    #: The codes for NaN, infinity, and a finite value beyond the largest.
    nan: Any
    infinity: Any
    overflow: Any
    #: The lowest code that takes a sign.
    first_signed: Any


def cast(
    values: NDArray[Any], dtype: str, to: FloatType, overflow: str, rounding: str, seed: int, out: NDArray[Any]
) -> Findings:
    """`out` is dense, and holds the codes."""
    is_plain = to.bits > 8 and (overflow, rounding) == ("saturate", "half_even")
    narrow = _cast[_Variant(dtype, to.name if to.bits > 8 else "", "plain" if is_plain else rounding)]
    numbers, blocks, flat = _numbers(to, overflow == "inf"), Blocks(np.atleast_1d(values), 1, 1), out.reshape(-1)

    def on_piece(piece: Piece) -> int:
        return int(
            narrow(numbers, seed, piece.start, piece.stop - piece.start, blocks.read(piece), flat[piece.start :])
        )

    found = pool.run(on_piece, blocks.pieces(size=4 * PIECE))
    return Findings(*(any(flags >> bit & 1 for flags in found) for bit in range(len(Findings._fields))))


@cache
def _numbers(to: FloatType, overflows: bool) -> NDArray[np.float64]:
    nan = to.nan_code or 0
    infinity = to.max_code + 1 if to.has_infinity else nan
    shape = to.mantissa_bits, to.smallest_normal, to.max, 1 << (to.bits - 1)
    return np.array(_Numbers(*shape, nan, infinity, to.max_code + overflows, not to.has_negative_zero), np.float64)


@kernel
def _cast(
    variant: _Variant, numbers: Pointer, seed: int, position: int, count: int, source: Pointer, out: Pointer
) -> float:
    """Returns the findings, one bit each."""
    return _cast_tiles(variant, numbers, seed, position, count, source, out)  # type: ignore[no-any-return]


@inlined
def _cast_tiles(
    variant: _Variant, table: Pointer, seed: Vector, position: Vector, count: Vector, source: Pointer, out: Pointer
) -> Vector:
    numbers = _Numbers(*(table.of(np.float64)[index] for index in range(len(_Numbers._fields))))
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
                encoded = _encode(variant, numbers, values, load(words, index + skipped, lanes), found)
                store(codes, start + index, encoded.astype(codes.dtype))

        for_each_vector(size, LANES, narrow_at)
    return found.value.astype(np.float64)


def _encode(variant: _Variant, numbers: _Numbers, values: Vector, words: Vector, found: Variable) -> Vector:
    # Rounding adds a far larger number, for which float32 has no room at the top of its own range.
    precision = np.float64 if variant.to in ("bfloat16", "float32") else widened(variant.dtype)
    magnitude, grid = abs(values).astype(precision), Grid(numbers.mantissa_bits, numbers.smallest_normal)
    largest = numbers.largest.astype(precision)
    rounded = minimum(magnitude, largest * 2)
    if variant.rounding == "stochastic":
        drawn = round_stochastically(rounded, round_to_grid(rounded, grid), spacing(rounded, grid), words)
        # Whether a value overflows should not be left to chance.
        rounded = where(rounded > largest, largest * 2, drawn)
    code = Variable(encode_magnitude(with_ties_broken(rounded, variant.rounding), grid))
    is_beyond = code.value > encode_magnitude(largest, grid)
    with when(is_beyond, likely=False):
        kinds = is_beyond & (magnitude < np.inf), magnitude == np.inf, magnitude != magnitude
        for bit, (is_kind, special) in enumerate(
            zip(kinds, (numbers.overflow, numbers.infinity, numbers.nan), strict=True)
        ):
            code.value = where(is_kind, special.astype(code.value.dtype), code.value)
            found.value |= (lane_mask(is_kind) != 0).astype(np.int64) << bit
    takes_sign = (values.bits < 0) & (code.value >= numbers.first_signed.astype(code.value.dtype))
    return code.value | where(takes_sign, numbers.sign.astype(code.value.dtype), 0)
