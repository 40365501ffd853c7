"""The body of `searchsorted`."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from fewbits._arrays import Array, as_array, as_reals, is_tensor
from fewbits._ops.backends import Backend, backend_for
from fewbits._ops.backends.cpu import SEARCHABLE


def searchsorted(sorted_sequence: Any, values: Any, right: bool, sorter: Any, out_int32: bool, out: Any) -> Any:
    backend = backend_for(sorted_sequence, values, sorter, out)
    if backend.repeated and out is None:
        return backend.repeated(_search, (sorted_sequence, values, sorter), backend, right, out_int32)
    return _search(sorted_sequence, values, sorter, backend, right, out_int32, out)


def _search(
    sorted_sequence: Any, values: Any, sorter: Any, backend: Backend, right: bool, out_int32: bool, out: Any = None
) -> Any:
    boundaries = _checked_reals(backend, sorted_sequence, "the boundaries")
    keys, right = _checked_keys(backend, values, sorted_sequence, boundaries, right)
    rows, shape = tuple(boundaries.data.shape), tuple(keys.data.shape)
    dtype = _index_dtype(rows, shape, out_int32)
    given = None if out is None else backend.view_output(out, "out", shape, dtype, boundaries.is_torch)
    order = None if sorter is None else _checked_sorter(backend, sorter, rows)

    inputs = (boundaries.data, keys.data) if order is None else (boundaries.data, keys.data, order.data)
    result = given if given is not None and backend.is_ready(given, *inputs) else backend.empty(shape, dtype)
    if 0 in rows:
        backend.zero(result)
    elif not backend.searchsorted(boundaries, keys, order, right, result):
        indices = as_array(sorter.cpu() if is_tensor(sorter) else sorter, "sorter").data
        lowest, highest = indices.min(), indices.max()
        raise ValueError(
            f"the sorter holds {lowest if lowest < 0 else highest}, out of range for {rows[-1]} boundaries"
        )
    if given is None:
        return backend.for_caller(result, dtype, boundaries.is_torch)
    if result is not given:
        given[...] = result
    return out


def _checked_keys(backend: Backend, values: Any, given: Any, boundaries: Array, right: bool) -> tuple[Array, bool]:
    if isinstance(values, (int, float)) and not isinstance(values, np.generic):  # A union would be built on each call.
        return _number(values, given, boundaries, right)
    keys = _checked_reals(backend, values, "the values")
    if keys.is_torch != boundaries.is_torch and not isinstance(values, np.generic):
        raise TypeError("the boundaries and the values must both be NumPy arrays, or both torch tensors")
    return keys, right


def _index_dtype(rows: tuple[int, ...], shape: tuple[int, ...], out_int32: bool) -> str:
    """Check that boundaries and values of these shapes go together, and return the result's dtype."""
    if len(rows) != 1 and (not rows or rows[:-1] != shape[:-1] or not shape):
        raise ValueError(f"boundaries of shape {rows} must be one row, or lead with the same dimensions as {shape}")
    if out_int32 and rows[-1] >= 1 << 31:
        raise ValueError(f"int32 cannot count {rows[-1]} boundaries")
    return "int32" if out_int32 else "int64"


def _checked_sorter(backend: Backend, sorter: Any, shape: tuple[int, ...]) -> Array:
    order = backend.view(sorter, "sorter")
    if not order.dtype.startswith(("int", "uint")):
        raise TypeError(f"the sorter must hold integers, not {order.dtype}")
    if order.data.shape != shape:
        raise ValueError(f"the sorter has shape {tuple(order.data.shape)}, but the boundaries have {shape}")
    return order


def _checked_reals(backend: Backend, x: Any, name: str) -> Array:
    array = backend.view(x, name)
    return array if array.dtype in SEARCHABLE else as_reals(array, name)


def _number(value: float, given: Any, boundaries: Array, right: bool) -> tuple[Array, bool]:
    """Return a Python number as an array, and the `right` under which that array gets the number's own index."""
    if isinstance(value, float):
        if boundaries.is_torch and given.is_floating_point():
            return as_array(sys.modules["torch"].tensor(value, dtype=given.dtype, device="cpu"), "the value"), right
        return Array(np.array(value), "float64"), right
    if -(1 << 63) <= value < 1 << 64:
        dtype = "int64" if value < 1 << 63 else "uint64"
        return Array(np.array(value, dtype), dtype), right
    nearest = float(value) if abs(value) < sys.float_info.max else math.inf if value > 0 else -math.inf
    return Array(np.array(nearest), "float64"), right if nearest == value else nearest < value
