"""Smooth-L1 and Huber losses: one pass forward, and one backward for both operands."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import empty
from fewbits._kernels.arithmetic.curves import (
    SHRINK,
    SMALLEST_SAFE_MEAN,
    Curve,
    careful_loss,
    loss_gradient,
    quick_loss,
)
from fewbits._kernels.arithmetic.floats import overflow, widened
from fewbits._kernels.arithmetic.vector import LANES, Vector, full
from fewbits._kernels.cpu import pool
from fewbits._kernels.cpu.floats import load_floats, store_floats
from fewbits._kernels.cpu.pieces import PIECE, Blocks, Piece
from fewbits._kernels.cpu.simd import Pointer, concat, fold, inlined, kernel, load

#: Values in one step of the sum, and in one run of steps that is added up in the values' own precision.
_STEP, _RUN = 2 * LANES, 32 * LANES
MOST_QUICK = 4 * PIECE


class _Gradients(NamedTuple):
    dtype: str
    is_ordinary: bool
    is_elementwise: bool
    wants_input: bool
    wants_target: bool


def quick_sum(dtype: str, curve: Curve) -> Callable[..., float] | None:
    """`reduced_loss` in one call, of a count up to `MOST_QUICK`, two dense arrays or addresses, a divisor and a result.

    It returns the sum, and is right if that is finite and at least `SMALLEST_SAFE_MEAN` times the count.
    """
    return partial(_sum[dtype, True], *curve[:3], 1.0) if curve.is_ordinary else None


def quick_gradients(dtype: str, curve: Curve, wanted: tuple[bool, bool]) -> Callable[..., None]:
    """The gradients of `quick_sum` in one call: of a factor that `is_ordinary_factor`, a count, both operands, an
    operand again, and both results."""
    return partial(_gradients[_Gradients(dtype, True, False, *wanted)], *curve.for_gradients)


def is_ordinary_factor(factor: float) -> bool:
    return 1e-18 < abs(factor) < 1e18


def reduced_loss(first: NDArray[Any], second: NDArray[Any], dtype: str, curve: Curve, divisor: int) -> NDArray[Any]:
    """The sum of the losses over `divisor`, as a 0-d array."""
    total = _total(first, second, (dtype, True), curve, 1.0) if curve.is_ordinary else math.nan
    # The quick sum may have overflowed, or lost terms that were too small.
    if not first.size * SMALLEST_SAFE_MEAN <= total < math.inf:
        total = _total(first, second, (dtype, False), curve, 1.0)
    mean = total / divisor if divisor else math.nan
    if total == math.inf:
        mean = _total(first, second, (dtype, False), curve, SHRINK) / divisor / SHRINK
    result = empty((), dtype)
    _narrow[dtype](mean, result)
    return result


def elementwise_loss(first: NDArray[Any], second: NDArray[Any], dtype: str, curve: Curve, out: NDArray[Any]) -> None:
    compute = _each[dtype]
    _on_pieces(lambda count, *arrays: compute(*curve[:3], count, *arrays), [first, second], [out])


def loss_gradients(
    first: NDArray[Any],
    second: NDArray[Any],
    dtype: str,
    curve: Curve,
    upstream: NDArray[Any] | float,
    outs: tuple[NDArray[Any] | None, NDArray[Any] | None],
) -> None:
    """`upstream` is the gradient of each loss, or one number for all."""
    factor, inputs = (upstream, [first, second]) if isinstance(upstream, float) else (1.0, [first, second, upstream])
    is_ordinary = curve.is_ordinary and is_ordinary_factor(factor)
    compute = _gradients[_Gradients(dtype, is_ordinary, len(inputs) == 3, outs[0] is not None, outs[1] is not None)]
    knee, width = curve.for_gradients

    def on_piece(count: int, *arrays: NDArray[Any]) -> None:
        compute(knee, width, factor, count, *arrays[:2], arrays[len(inputs) - 1], arrays[len(inputs)], arrays[-1])

    _on_pieces(on_piece, inputs, [out for out in outs if out is not None])


def _total(first: NDArray[Any], second: NDArray[Any], variant: tuple[str, bool], curve: Curve, gain: float) -> float:
    compute = _sum[variant]

    def add_up(count: int, left: NDArray[Any], right: NDArray[Any]) -> float:
        return float(compute(*curve[:3], gain, count, left, right, 1, np.empty(1)))

    parts = _on_pieces(add_up, [first, second], [])
    return parts[0] if len(parts) == 1 else float(sum(parts))


def _on_pieces(work: Any, inputs: list[NDArray[Any]], outs: list[NDArray[Any]]) -> list[Any]:
    """`work(count, *inputs, *outs)` on dense pieces of arrays of one shape. The outs are dense already."""
    for array in inputs:
        if array.size > MOST_QUICK or not (array.flags.c_contiguous and array.dtype.isnative):
            break
    else:
        return [work(inputs[0].size, *inputs, *outs)]
    sources, results = ([Blocks(np.atleast_1d(array), 1, 1) for array in arrays] for arrays in (inputs, outs))

    def on_piece(piece: Piece) -> Any:
        return work(piece.stop - piece.start, *(blocks.read(piece) for blocks in (*sources, *results)))

    return pool.run(on_piece, sources[0].pieces(*sources[1:], size=MOST_QUICK))


@kernel
def _sum(
    variant: tuple[str, bool],
    knee: float,
    width: float,
    slope: float,
    gain: float,
    count: int,
    first: Pointer,
    second: Pointer,
    divisor: int,
    result: Pointer,
) -> float:
    """Returns the sum, and stores it over `divisor` in the values' dtype."""
    curve, whole, totals = (knee, width, slope, gain), count - count % _STEP, _no_totals()
    for start in range(0, whole, _RUN):
        run = _empty_run(variant)
        for index in range(start, min(start + _RUN, whole), _STEP):
            run = _add_step(run, variant, curve, first, second, index)
        totals = _add_run(totals, run)
    total = _folded(variant, totals, width)
    for index in range(whole, count):
        total += _one_loss(variant, curve, first, second, index)
    _put_mean(variant, result, total / divisor)
    return total  # type: ignore[no-any-return]


@kernel
def _each(
    dtype: str, knee: float, width: float, slope: float, count: int, first: Pointer, second: Pointer, out: Pointer
) -> None:
    curve, whole = (knee, width, slope, 1.0), count - count % LANES
    for index in range(0, whole, LANES):
        _put_losses(dtype, curve, first, second, out, index, _wide())
    for index in range(whole, count):
        _put_losses(dtype, curve, first, second, out, index, _single())


@kernel
def _gradients(
    variant: _Gradients,
    knee: float,
    width: float,
    factor: float,
    count: int,
    first: Pointer,
    second: Pointer,
    upstream: Pointer,
    for_first: Pointer,
    for_second: Pointer,
) -> None:
    numbers, arrays = (knee, width, factor), (first, second, upstream, for_first, for_second)
    whole = count - count % LANES
    for index in range(0, whole, LANES):
        _put_gradients(variant, numbers, arrays, index, _wide())
    for index in range(whole, count):
        _put_gradients(variant, numbers, arrays, index, _single())


@kernel
def _narrow(dtype: str, value: float, result: Pointer) -> None:
    _put(dtype, result, 0, value)


@inlined
def _add_step(
    run: Vector, variant: tuple[str, bool], curve: tuple[Vector, ...], first: Pointer, second: Pointer, index: Vector
) -> Vector:
    (dtype, is_quick), knee = variant, curve[0]
    for offset in range(0, _STEP, run.lanes):
        left = _load_in_any_order(dtype, first, index + offset, run.lanes)
        right = _load_in_any_order(dtype, second, index + offset, run.lanes)
        run = quick_loss(left, right, knee, run) if is_quick else run + careful_loss(left, right, curve)
    return run


def _load_in_any_order(dtype: str, source: Pointer, index: Vector, lanes: int) -> Vector:
    if dtype != "bfloat16":
        return load_floats(dtype, source, index, lanes)
    # A sum does not mind the order, so each value is widened where it lies.
    pairs = load(source.of(np.uint16), index, lanes).view(np.uint32)
    return concat(pairs << 16, pairs & 0xFFFF0000).view(np.float32)


@inlined
def _empty_run(variant: tuple[str, bool]) -> Vector:
    dtype, is_quick = variant
    # A whole step of float64 sums and their operands would not fit in AVX2's registers.
    lanes = _STEP // 2 if dtype == "float64" else _STEP
    return full(lanes, 0, widened(dtype) if is_quick else np.float64)


@inlined
def _no_totals() -> Vector:
    return full(8, 0, np.float64)


@inlined
def _add_run(totals: Vector, run: Vector) -> Vector:
    return totals + fold(run, operator.add, totals.lanes).astype(np.float64)


@inlined
def _folded(variant: tuple[str, bool], totals: Vector, width: Vector) -> Vector:
    return fold(totals, operator.add) / (width if variant[1] else 1)


@inlined
def _one_loss(
    variant: tuple[str, bool], curve: tuple[Vector, ...], first: Pointer, second: Pointer, index: Vector
) -> Vector:
    return careful_loss(load_floats(variant[0], first, index, 1), load_floats(variant[0], second, index, 1), curve)


@inlined
def _put_mean(variant: tuple[str, bool], result: Pointer, mean: Vector) -> None:
    _put(variant[0], result, 0, mean)


@inlined
def _wide() -> int:
    return LANES


@inlined
def _single() -> int:
    return 1


@inlined
def _put(dtype: str, out: Pointer, index: Vector, values: Vector) -> None:
    store_floats(dtype, out, index, overflow(dtype, values))


@inlined
def _put_losses(
    dtype: str, curve: tuple[Vector, ...], first: Pointer, second: Pointer, out: Pointer, index: Vector, lanes: int
) -> None:
    left, right = load_floats(dtype, first, index, lanes), load_floats(dtype, second, index, lanes)
    _put(dtype, out, index, careful_loss(left, right, curve))


@inlined
def _put_gradients(
    variant: _Gradients, numbers: tuple[Vector, ...], arrays: tuple[Pointer, ...], index: Vector, lanes: int
) -> None:
    dtype = variant.dtype
    precision = widened(dtype) if variant.is_ordinary else np.float64
    knee, width, factor = (number.astype(precision) for number in numbers)
    first, second, upstream = (load_floats(dtype, array, index, lanes).astype(precision) for array in arrays[:3])
    gradient = loss_gradient(dtype, first, second, knee, width, upstream if variant.is_elementwise else factor)
    if variant.wants_input:
        store_floats(dtype, arrays[3], index, gradient)
    if variant.wants_target:
        store_floats(dtype, arrays[4], index, -gradient)
