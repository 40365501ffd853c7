"""Binary search, with many keys descending in step: no branch to mispredict, and their cache misses overlap."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import FLOATS
from fewbits._kernels.arithmetic.floats import from_bits
from fewbits._kernels.arithmetic.order import precedes
from fewbits._kernels.arithmetic.vector import Vector, full, minimum, where
from fewbits._kernels.cpu import pool
from fewbits._kernels.cpu.simd import Pointer, gather, inlined, kernel, load, routine, store

#: Keys in step. On Zen 3, 16 leave the loads idle and 64 spill too many registers.
_KEYS = 32
#: Up to this many bytes of boundaries, comparing with each beats fetching a different one for each key.
_FEW_BYTES = 256
#: For the same reason, more are first cut into this many stretches, and every key is compared with the end of each.
_STRETCHES = 16
KEYS_PER_TASK = 1 << 15


class _Variant(NamedTuple):
    dtype: str
    right: bool
    index_bytes: int
    is_long: bool


_variant = cache(_Variant)


def search_kernels(dtype: str, itemsize: int, right: bool, index_bytes: int) -> tuple[Any, Any]:
    """`_search` for rows of under 2^31, and `_arrange`: for a caller that has addresses, and no time to lose."""
    return _search[_variant(dtype, right, index_bytes, False)], _arrange[f"u{itemsize}"]


def searchsorted(boundaries: NDArray[Any], keys: NDArray[Any], dtype: str, right: bool, out: NDArray[Any]) -> None:
    """All three are dense and native, and `boundaries` has one row, or one for each row of `keys`."""
    length = boundaries.shape[-1]
    search = _search[_variant(dtype, right, out.itemsize, length >= 1 << 31)]
    rows = boundaries.size // length
    per_row = keys.size // rows
    if keys.size <= KEYS_PER_TASK or pool.num_threads() == 1:
        search(boundaries, length, keys, per_row, rows, out)
        return
    boundaries, keys, out = boundaries.reshape(rows, -1), keys.reshape(rows, -1), out.reshape(rows, -1)
    step = max(1, KEYS_PER_TASK // per_row)

    def search_part(corner: tuple[int, int]) -> None:
        row, key = corner
        counts = min(KEYS_PER_TASK, per_row - key), min(step, rows - row)
        search(boundaries[row], length, keys[row, key:], *counts, out[row, key:])

    pool.run(search_part, [(row, key) for row in range(0, rows, step) for key in range(0, per_row, KEYS_PER_TASK)])


def arrange(boundaries: Any, sorter: Any, rows: int, length: int, itemsize: int, out: Any) -> bool:
    """Put each row in the sorter's order; False if an index is out of range. Checking alone would cost as much."""
    return bool(_arrange[f"u{itemsize}"](boundaries, sorter, rows, length, out))


@kernel
def _search(
    variant: _Variant, boundaries: Pointer, length: int, keys: Pointer, per_row: int, rows: int, out: Pointer
) -> None:
    stretch = 1 if length <= _few_boundaries(variant) else (length - 1) // _STRETCHES + 1
    for row in range(rows):
        ours = _row(variant, boundaries, row * length)
        if per_row < _KEYS:
            for index in range(row * per_row, (row + 1) * per_row):
                key = _one_key(variant, keys, index)
                _put(variant, out, index, _descend(variant, ours, length, key, _none_passed(variant, key)))
            continue
        for start in range(0, per_row, _KEYS):
            # The last group overlaps the one before it rather than being cut short.
            index = row * per_row + min(start, per_row - _KEYS)
            group = _many_keys(variant, keys, index)
            passed = _count(variant, ours, length, stretch, group)
            if stretch > 1:
                passed = _descend(variant, ours, stretch, group, _stretch_start(passed, stretch, length))
            _put(variant, out, index, passed)


@routine
def _descend(variant: _Variant, boundaries: Pointer, left: int, keys: Vector, passed: Any) -> Any:
    """Through the `left` boundaries after those passed. No order of boundaries can lead outside them."""
    while left > 1:
        half = left >> 1
        passed = _try_step(variant, boundaries, keys, passed, half)
        left -= half
    return _try_step(variant, boundaries, keys, passed, 1)


@routine
def _count(variant: _Variant, boundaries: Pointer, length: int, stretch: int, keys: Vector) -> Any:
    """The whole stretches that each key passes."""
    passed = _none_passed(variant, keys)
    for index in range(stretch - 1, length, stretch):
        boundary = _boundary(variant, boundaries, index)
        # Knowing that the boundary is a number saves half of the work.
        if boundary == boundary:
            passed = _count_number(variant, boundary, keys, passed)
        else:
            passed = _count_any(variant, boundary, keys, passed)
    return passed


@inlined
def _few_boundaries(variant: _Variant) -> Vector:
    return full(1, _FEW_BYTES // (8 if variant.dtype.endswith("64") else 4), np.int64)


@inlined
def _stretch_start(stretches: Vector, stretch: Vector, length: Vector) -> Vector:
    """The last stretch may be short. It then overlaps the one before."""
    return minimum(stretches.view(f"u{stretches.dtype.itemsize}") * stretch, length - stretch).bits


@inlined
def _try_step(variant: _Variant, boundaries: Pointer, keys: Vector, passed: Vector, step: Vector) -> Vector:
    probed = _widened(variant, gather(boundaries + (step - 1), passed))
    return passed + where(precedes(probed, keys, variant.right), step.astype(passed.dtype), 0)


@inlined
def _boundary(variant: _Variant, boundaries: Pointer, index: Vector) -> Vector:
    return _widened(variant, boundaries[index])


@inlined
def _count_number(variant: _Variant, boundary: Vector, keys: Vector, passed: Vector) -> Vector:
    return passed + (~(boundary > keys if variant.right else boundary >= keys)).astype(passed.dtype)


@inlined
def _count_any(variant: _Variant, boundary: Vector, keys: Vector, passed: Vector) -> Vector:
    return passed + precedes(boundary, keys, variant.right).astype(passed.dtype)


def _stored_as(variant: _Variant) -> str:
    return "int16" if variant.dtype in ("float16", "bfloat16") else variant.dtype


def _widened(variant: _Variant, stored: Vector) -> Vector:
    if variant.dtype in FLOATS:
        return from_bits(variant.dtype, stored.bits)
    return stored.astype(np.int32) if stored.dtype.itemsize < 4 else stored


@inlined
def _row(variant: _Variant, boundaries: Pointer, start: Vector) -> Pointer:
    return boundaries.of(_stored_as(variant)) + start


@inlined
def _one_key(variant: _Variant, keys: Pointer, index: Vector) -> Vector:
    return _widened(variant, keys.of(_stored_as(variant))[index])


@inlined
def _many_keys(variant: _Variant, keys: Pointer, index: Vector) -> Vector:
    return _widened(variant, load(keys.of(_stored_as(variant)), index, _KEYS))


@inlined
def _none_passed(variant: _Variant, keys: Vector) -> Vector:
    return full(keys.lanes, 0, np.int64 if variant.is_long else np.int32)


@inlined
def _put(variant: _Variant, out: Pointer, index: Vector, passed: Vector) -> None:
    store(out.of(f"i{variant.index_bytes}"), index, passed.astype(f"i{variant.index_bytes}"))


@kernel
def _arrange(dtype: str, values: Pointer, sorter: Pointer, rows: int, length: int, out: Pointer) -> float:
    source, order, destination = _typed(dtype, values, sorter, out)
    for row in range(rows):
        start = row * length
        for index in range(start, start + length):
            place = order[index]
            if not 0 <= place < length:
                return 0.0
            destination[index] = source[start + place]
    return 1.0


@inlined
def _typed(dtype: str, values: Pointer, sorter: Pointer, out: Pointer) -> tuple[Pointer, ...]:
    return values.of(dtype), sorter.of(np.int64), out.of(dtype)
