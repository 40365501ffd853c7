"""The running sums behind `ErrorStats`. They are float64, which no float32 can overflow or underflow."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from fewbits._kernels.arithmetic.floats import widened
from fewbits._kernels.arithmetic.vector import LANES, Operand, Vector, full, maximum, minimum, multiply_add
from fewbits._kernels.cpu.simd import Pointer, fold, inlined, processor, store


class Tally(NamedTuple):
    """One register for each figure, so that a loop can keep them all."""

    reference_squares: Vector
    actual_squares: Vector
    products: Vector
    error_squares: Vector
    error_sum: Vector
    max_error: Vector
    lowest: Vector
    highest: Vector
    zeros: Vector
    zeros_after: Vector


_COMBINE: list[Callable[[Vector, Vector], Vector]] = [
    *[operator.add] * 5,
    *(maximum, minimum, maximum),
    *[operator.add] * 2,
]


def empty_tally(reference_dtype: str) -> Tally:
    def register(number: float, dtype: type[np.number]) -> Vector:
        return full(min(LANES, processor().register_bytes // np.dtype(dtype).itemsize), number, dtype)

    floats = widened(reference_dtype)
    counts = np.int64 if floats is np.float64 else np.int32
    sums = [register(0, np.float64)] * 6
    return Tally(*sums, register(np.inf, floats), register(-np.inf, floats), *[register(0, counts)] * 2)  # type: ignore[call-arg]


def add_errors(tally: Tally, reference: Vector, actual: Vector, scale: Operand = 1.0) -> Tally:
    """Count `reference` against `actual * scale`. Flipping both signs changes nothing. NaN or inf spoils the sums."""
    lanes = tally.error_sum.lanes
    for exact, other in zip(reference.split(lanes), actual.split(lanes), strict=True):
        exact, other = exact.astype(np.float64), other.astype(np.float64) * scale
        error = abs(exact - other)
        tally = tally._replace(
            reference_squares=multiply_add(exact, exact, tally.reference_squares),
            actual_squares=multiply_add(other, other, tally.actual_squares),
            products=multiply_add(exact, other, tally.products),
            error_squares=multiply_add(error, error, tally.error_squares),
            error_sum=tally.error_sum + error,
            max_error=maximum(tally.max_error, error),
        )
    return tally


def add_range(tally: Tally, reference: Vector, after: Vector) -> Tally:
    """Count the reference's extremes and zeros, and the zeros of `after`, which is zero where the reference is."""
    lanes = tally.lowest.lanes
    return tally._replace(
        lowest=minimum(tally.lowest, fold(reference, minimum, lanes)),
        highest=maximum(tally.highest, fold(reference, maximum, lanes)),
        zeros=reduce(_count_zeros, reference.split(lanes), tally.zeros),
        zeros_after=reduce(_count_zeros, after.split(lanes), tally.zeros_after),
    )


def _count_zeros(counts: Vector, values: Vector) -> Vector:
    return counts + (values == 0).astype(counts.dtype)


@inlined
def fold_tally(tally: Tally) -> Tally:
    """The tally in scalars. Counting can go on from there, one value at a time."""
    return Tally(*map(fold, tally, _COMBINE))


@inlined
def store_tally(tally: Tally, results: Pointer) -> None:
    for index, figure in enumerate(tally):
        store(results.of(np.float64), index, figure.astype(np.float64))
