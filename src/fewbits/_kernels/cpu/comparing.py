"""Error statistics on the CPU. A piece with NaN, infinities or extreme values is redone by a slower, safe path."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import FLOATS, Array, memory_order
from fewbits._kernels.cpu import loops, pool
from fewbits._kernels.cpu.pieces import PIECE, Blocks, Piece
from fewbits._kernels.cpu.tally import Tally
from fewbits._stats import ErrorStats, Sums


def compare(reference: Array, actual: Array) -> ErrorStats:
    sides = [reference.data, actual.data]
    if reference.dtype in FLOATS and actual.dtype in FLOATS and (stats := _compare_dense(reference, actual)):
        return stats
    dtypes = (_compared_as(reference), _compared_as(actual))
    kernel, is_float64 = loops.compare[dtypes], "float64" in dtypes
    if not sides[0].flags.c_contiguous:
        order = memory_order(sides[0])
        sides = [side.transpose(order) for side in sides]
    first, second = (Blocks(side if side.ndim else side.reshape(1), 1, 1) for side in sides)
    may_round = not {reference.dtype, actual.dtype}.isdisjoint(("int64", "uint64"))

    def tally(piece: Piece) -> ErrorStats:
        count, figures = piece.stop - piece.start, room_for_tally()
        left = first.read(piece, None if reference.dtype in FLOATS else dtypes[0])
        right = second.read(piece, None if actual.dtype in FLOATS else dtypes[1])
        kernel(count, left, right, figures)
        rounded = may_round and max(np.abs(left).max(), np.abs(right).max()) >= 2.0**53
        if not rounded and (stats := trusted_stats(figures, count, 0, is_float64=is_float64)):
            return stats
        parts = Array(first.part(piece), reference.dtype), Array(second.part(piece), actual.dtype)
        left, right = (part.widened().reshape(-1) for part in parts)
        return careful_stats(left, right, _exact_difference(*parts) if rounded else None)

    return ErrorStats._merged(pool.run(tally, first.pieces(second)))


def _compare_dense(reference: Array, actual: Array) -> ErrorStats | None:
    """The fast path for dense float arrays, which runs between a model's layers. Returns None for any others."""
    first, second, dtypes = reference.data, actual.data, (reference.dtype, actual.dtype)
    if not (first.flags.c_contiguous and second.flags.c_contiguous and first.dtype.isnative and second.dtype.isnative):
        return None
    kernel, size, is_float64 = loops.compare[dtypes], first.size, "float64" in dtypes
    if size <= PIECE:
        kernel(size, first, second, figures := room_for_tally())
        return trusted_stats(figures, size, 0, is_float64=is_float64)
    first, second = first.ravel(), second.ravel()

    def tally(start: int) -> ErrorStats:
        count, figures = min(PIECE, size - start), room_for_tally()
        kernel(count, first[start:], second[start:], figures)
        if stats := trusted_stats(figures, count, 0, is_float64=is_float64):
            return stats
        return careful_stats(
            *(Array(side[start : start + count], d).widened() for side, d in zip((first, second), dtypes, strict=True))
        )

    return ErrorStats._merged(pool.run(tally, range(0, size, PIECE)))


def room_for_tally() -> NDArray[np.float64]:
    return np.empty(len(Tally._fields))


def trusted_stats(figures: NDArray[np.float64], count: int, padding: int, *, is_float64: bool) -> ErrorStats | None:
    """A kernel's tally of `count` values and `padding` zeros, or None if it may be wrong."""
    *totals, zeros, zeros_after = figures.tolist()
    sums = Sums._make(totals)
    if not sums.can_be_trusted(is_float64=is_float64) or (
        padding and zeros == padding and 0 in (sums.lowest, sums.highest)
    ):
        return None
    return ErrorStats(count, 0, 0, count + padding - int(zeros), int(zeros_after - zeros), sums)


def careful_stats(
    reference: NDArray[np.float64], actual: NDArray[np.float64], difference: NDArray[np.float64] | None = None
) -> ErrorStats:
    """Set NaN and infinities aside, and bring each array near 1 by a power of two before squaring it."""
    is_finite = np.isfinite(reference) & np.isfinite(actual)
    count, nonfinite = is_finite.size, is_finite.size - int(np.count_nonzero(is_finite))
    unmatched = int(np.count_nonzero(reference[~is_finite] != actual[~is_finite]))
    reference, actual = reference[is_finite], actual[is_finite]
    if count == nonfinite:
        return ErrorStats(count, nonfinite, unmatched)

    with np.errstate(over="ignore", under="ignore"):
        difference, doubling = reference - actual if difference is None else difference[is_finite], 1
        if np.isinf(difference).any():
            difference, doubling = reference / 2 - actual / 2, 2
        (left, left_unit), (right, right_unit), (error, error_unit) = map(_near_one, (reference, actual, difference))
    error_unit *= doubling
    pair, errors = _tally(left, right), _tally(error, np.zeros_like(error))
    sums = Sums(
        pair["reference_squares"] * left_unit**2,
        pair["actual_squares"] * right_unit**2,
        pair["products"] * left_unit * right_unit,
        errors["error_squares"] * error_unit**2,
        errors["error_sum"] * error_unit,
        errors["max_error"] * error_unit,
        float(reference.min()),
        float(reference.max()),
    )
    was_nonzero = reference != 0
    zeroed = int(np.count_nonzero(was_nonzero & (actual == 0)))
    return ErrorStats(count, nonfinite, unmatched, int(np.count_nonzero(was_nonzero)), zeroed, sums)


def _compared_as(array: Array) -> str:
    """One of the four float dtypes that holds the array's values, 64-bit integers aside."""
    return array.dtype if array.dtype in FLOATS else "float32" if array.data.itemsize <= 2 else "float64"


def _exact_difference(reference: Array, actual: Array) -> NDArray[np.float64]:
    """For integers that float64 cannot hold: subtract the rounded values, then what the rounding left out."""

    def left_out(array: Array) -> Any:
        if array.dtype not in ("int64", "uint64"):
            return 0.0
        low = array.data.reshape(-1) & 0x7FF
        return ((array.data.reshape(-1) - low).astype(np.float64) - array.widened().reshape(-1)) + low

    rounded = reference.widened().reshape(-1) - actual.widened().reshape(-1)
    return rounded + (left_out(reference) - left_out(actual))  # type: ignore[no-any-return]


def _near_one(values: NDArray[np.float64]) -> tuple[NDArray[np.float64], Fraction]:
    exponent = math.frexp(np.abs(values).max())[1]
    return np.ldexp(values, -exponent), Fraction(2) ** exponent


def _tally(reference: NDArray[np.float64], actual: NDArray[np.float64]) -> dict[str, Fraction]:
    figures = room_for_tally()
    loops.compare["float64", "float64"](reference.size, reference, actual, figures)
    return dict(zip(Tally._fields, map(Fraction, figures.tolist()), strict=True))
