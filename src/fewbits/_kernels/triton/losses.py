"""Smooth-L1 and Huber losses, on dense tensors of one shape."""

from typing import Any

import numpy as np
import torch

from fewbits._kernels.arithmetic.control import Variable, counting, when
from fewbits._kernels.arithmetic.curves import (
    SHRINK,
    SMALLEST_SAFE_MEAN,
    Curve,
    careful_loss,
    loss_gradient,
    quick_loss,
)
from fewbits._kernels.arithmetic.floats import from_bits, narrowed, overflow, widened
from fewbits._kernels.arithmetic.vector import LANES, Vector, full, where
from fewbits._kernels.triton.launching import Kernel, Word, programs_for, tile_size
from fewbits._kernels.triton.recording import allocate
from fewbits._kernels.triton.tiles import Buffer, flat_tile, indices, program, reduced, shaped

_TILE, _SUM_TILE = 1024, 2048


def reduced_loss(first: Any, second: Any, dtype: str, curve: Curve, divisor: int) -> Any:
    """The sum of the losses over `divisor`. Programs' sums are added in a fixed order, so a run repeats exactly."""
    size, count = tile_size(_SUM_TILE), first.numel()
    programs, result = max(1, programs_for(count, size)), allocate((), first.dtype, first.device)
    sums = allocate((programs, 2), torch.float64, first.device)
    _sum((dtype, curve.is_ordinary, size), programs if count else 0, first, second, sums, count, *curve[:3], warps=8)
    _mean(dtype, 1, sums, Word(programs if count else 0), float(divisor), result)
    return result


def elementwise_loss(first: Any, second: Any, dtype: str, curve: Curve, out: Any) -> None:
    size = tile_size(_TILE)
    _each((dtype, size), programs_for(first.numel(), size), first, second, out, first.numel(), *curve[:3])


def loss_gradients(first: Any, second: Any, dtype: str, curve: Curve, upstream: Any, divisor: int, outs: Any) -> None:
    """`upstream` has the gradient of each loss, or if it is 0-d, that of their sum over `divisor`."""
    size, numbers = tile_size(_TILE), (*curve.for_gradients, float(divisor))
    variant = dtype, curve.is_ordinary, upstream.ndim > 0, size
    _gradients(variant, programs_for(first.numel(), size), first, second, upstream, *outs, first.numel(), *numbers)


@Kernel
def _sum(
    variant: tuple[str, bool, int], first: Buffer, second: Buffer, sums: Buffer, count: Vector, *curve: Vector
) -> None:
    """Stores the tile's sum, and that times `SHRINK`."""
    (dtype, is_ordinary, size), (knee, width, _) = variant, curve
    index, exists = flat_tile(size, count)
    left, right = (from_bits(dtype, buffer.load(index, exists).bits) for buffer in (first, second))
    quick = reduced("sum", quick_loss(left, right, knee, 0.0)).astype(np.float64) / width
    totals = [Variable(quick), Variable(quick * SHRINK)]
    # The quick sum may have overflowed, or lost terms that were too small.
    with when(~((quick >= size * SMALLEST_SAFE_MEAN) & (quick < np.inf) & is_ordinary)):
        for total, gain in zip(totals, (1.0, SHRINK), strict=True):
            total.value = reduced("sum", careful_loss(left, right, (*curve, full(1, gain, np.float64))))
    for number, total in enumerate(totals):
        sums.store(program() * 2 + number, total.value)


@Kernel
def _mean(dtype: str, sums: Buffer, count: Vector, divisor: Vector, result: Buffer) -> None:
    with shaped(_TILE):
        parts = [Variable(full(LANES, 0, np.float64)) for _ in range(2)]
        with counting(0, count, _TILE) as start:
            index = indices(_TILE) + start
            for number, part in enumerate(parts):
                part.value += sums.load(index * 2 + number, index < count)
        total, shrunk = (reduced("sum", part.value) for part in parts)
    mean = where(total == np.inf, shrunk / divisor / SHRINK, total / divisor)
    result.store(0, narrowed(dtype, overflow(dtype, mean)))


@Kernel
def _each(variant: tuple[str, int], first: Buffer, second: Buffer, out: Buffer, count: Vector, *curve: Vector) -> None:
    dtype, size = variant
    index, exists = flat_tile(size, count)
    left, right = (from_bits(dtype, buffer.load(index, exists).bits) for buffer in (first, second))
    losses = careful_loss(left, right, (*curve, full(1, 1, np.float64)))
    out.store(index, narrowed(dtype, overflow(dtype, losses)), exists)


@Kernel
def _gradients(
    variant: tuple[str, bool, bool, int], first: Buffer, second: Buffer, upstream: Buffer, *rest: Any
) -> None:
    (dtype, is_ordinary, is_elementwise, size), (for_first, for_second, count, knee, width, divisor) = variant, rest
    index, exists = flat_tile(size, count)
    left, right = (from_bits(dtype, buffer.load(index, exists).bits) for buffer in (first, second))
    factor = from_bits(dtype, (upstream.load(index, exists) if is_elementwise else upstream.load()).bits)
    if not is_elementwise:
        factor = factor.astype(np.float64) / divisor
    is_quick = full(1, is_ordinary, bool)
    is_quick = is_quick if is_elementwise else is_quick & (abs(factor) > 1e-18) & (abs(factor) < 1e18)
    for condition, precision in ((is_quick, widened(dtype)), (~is_quick, np.float64)):
        with when(condition):
            gradient = loss_gradient(dtype, *(each.astype(precision) for each in (left, right, knee, width, factor)))
            for out, values in ((for_first, gradient), (for_second, -gradient)):
                if out is not None:
                    out.store(index, narrowed(dtype, values), exists)
