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
    """A register or two for each figure, so that a loop can keep them all."""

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


def empty_tally(reference_dtype: str, registers_per_sum: int = 1) -> Tally:
    """`registers_per_sum` is for the four sums of squares and products."""

    def register(number: float, dtype: type[np.number], count: int = 1) -> Vector:
        return full(min(LANES, count * processor().register_bytes // np.dtype(dtype).itemsize), number, dtype)

    floats = widened(reference_dtype)
    counts = np.int64 if floats is np.float64 else np.int32
    sums = [register(0, np.float64, registers_per_sum)] * 4 + [register(0, np.float64)] * 2
    return Tally(*sums, register(np.inf, floats), register(-np.inf, floats), *[register(0, counts)] * 2)  # type: ignore[call-arg]


def add_errors(tally: Tally, reference: Vector, actual: Vector, scale: Operand = 1.0) -> Tally:
    """Count `reference` against `actual * scale`. Flipping both signs changes nothing. NaN or inf spoils the sums."""
    lanes = tally.products.lanes
    for exact, other in zip(reference.split(lanes), actual.split(lanes), strict=True):
        exact, other = exact.astype(np.float64), other.astype(np.float64) * scale
        error = abs(exact - other)
        tally = tally._replace(
            reference_squares=multiply_add(exact, exact, tally.reference_squares),
            actual_squares=multiply_add(other, other, tally.actual_squares),
            products=multiply_add(exact, other, tally.products),
            error_squares=multiply_add(error, error, tally.error_squares),
            error_sum=tally.error_sum + fold(error, operator.add, tally.error_sum.lanes),
            max_error=maximum(tally.max_error, fold(error, maximum, tally.max_error.lanes)),
        )
    return tally


def add_known_errors(tally: Tally, actual: Vector, error: Vector) -> Tally:
    """A shorter `add_errors`, where the reference is exactly `actual + error`. Finish with `with_reference_sums`."""
    actual, error = actual.astype(np.float64), error.astype(np.float64)
    size = abs(error)
    return tally._replace(
        actual_squares=multiply_add(actual, actual, tally.actual_squares),
        products=multiply_add(actual, error, tally.products),
        error_squares=multiply_add(error, error, tally.error_squares),
        error_sum=tally.error_sum + fold(size, operator.add, tally.error_sum.lanes),
        max_error=maximum(tally.max_error, fold(size, maximum, tally.max_error.lanes)),
    )


def with_reference_sums(tally: Tally) -> Tally:
    """Multiply out `actual + error`. Little cancels, since rounding to nearest at most doubles a value."""
    products = tally.actual_squares + tally.products
    return tally._replace(reference_squares=products + tally.products + tally.error_squares, products=products)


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


def merged(first: Tally, second: Tally) -> Tally:
    return Tally(*(combine(*pair) for combine, *pair in zip(_COMBINE, first, second, strict=True)))


@inlined
def fold_tally(tally: Tally) -> Tally:
    """The tally in scalars. Counting can go on from there, one value at a time."""
    return Tally(*map(fold, tally, _COMBINE))


@inlined
def store_tally(tally: Tally, results: Pointer) -> None:
    for index, figure in enumerate(tally):
        store(results.of(np.float64), index, figure.astype(np.float64))
