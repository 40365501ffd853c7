"""The Triton kernel of `searchsorted`: a binary search with one key in each lane."""

from typing import Any, NamedTuple

import numpy as np

from fewbits._arrays import dtype_name
from fewbits._kernels.arithmetic.control import Variable, as_long_as
from fewbits._kernels.arithmetic.order import precedes
from fewbits._kernels.arithmetic.vector import LANES, Operand, Vector, full, maximum, minimum, where
from fewbits._kernels.triton.comparing import numbers_from
from fewbits._kernels.triton.launching import Kernel, Word, programs_for, tile_size
from fewbits._kernels.triton.tiles import Buffer, flat_tile, quotient

#: Two keys for each thread: small searches then still spread over the device.
_TILE = 256


class _Variant(NamedTuple):
    boundary_dtype: str
    key_dtype: str
    right: bool
    is_batched: bool
    size: int


def searchsorted(boundaries: Any, keys: Any, sorter: Any, right: bool, out: Any) -> None:
    """All tensors are dense and not empty. The sorter is clamped, since checking it would make the host wait."""
    length, size = boundaries.shape[-1], tile_size(_TILE)
    rows = boundaries.numel() // length
    variant = _Variant(dtype_name(boundaries.dtype), dtype_name(keys.dtype), right, rows > 1, size)
    sizes = Word(length), Word(keys.numel() // rows), keys.numel()
    _search(variant, programs_for(keys.numel(), size), boundaries, keys, sorter, out, *sizes)


@Kernel
def _search(
    variant: _Variant,
    boundaries: Buffer,
    keys: Buffer,
    sorter: Any,
    out: Buffer,
    length: Vector,
    per_row: Vector,
    count: Vector,
) -> None:
    index, exists = flat_tile(variant.size, count)
    given = numbers_from(variant.key_dtype, keys.load(index, exists))
    row = quotient(minimum(index, count - 1), per_row) * length if variant.is_batched else 0
    passed, left = Variable(index * 0), Variable(length)

    def try_step(step: Operand) -> None:
        place = passed.value + step - 1
        if sorter is not None:
            place = minimum(maximum(sorter.load(place + row), 0), length - 1)
        probed = numbers_from(variant.boundary_dtype, boundaries.load(place + row))
        passed.value += where(_exactly_precedes(probed, given, variant.right), full(1, step, np.int64), 0)

    # The steps depend on the length alone, so no order of boundaries can lead outside them.
    with as_long_as(lambda: left.value > 1):
        try_step(half := left.value >> 1)
        left.value -= half
    try_step(1)
    out.store(index, passed.value.astype(out.dtype), exists)


def _exactly_precedes(boundary: Vector, keys: Vector, right: bool) -> Vector:
    if boundary.dtype == keys.dtype:
        return precedes(boundary, keys, right)
    (first, first_rest), (second, second_rest) = _in_two_parts(boundary), _in_two_parts(keys)
    return where(first == second, precedes(first_rest, second_rest, right), precedes(first, second, right))


def _in_two_parts(numbers: Vector) -> tuple[Vector, Vector]:
    """The nearest float64, and what it leaves out of a 64-bit integer."""
    nearest = numbers.astype(np.float64)
    if numbers.dtype.kind == "f" or numbers.dtype.itemsize < 8:
        return nearest, full(LANES, 0, np.float64)
    low = numbers & 0x7FF
    return nearest, ((numbers - low).astype(np.float64) - nearest) + low.astype(np.float64)
