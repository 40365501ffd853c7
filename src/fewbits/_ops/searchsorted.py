"""Finding where values belong among sorted boundaries."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import (
    FLOATS,
    Array,
    as_array,
    as_output,
    as_reals,
    dense,
    for_caller,
    is_compiling,
    is_ready,
    is_tensor,
    plain_pair,
)
from fewbits._kernels import cpu
from fewbits._ops.backends import elsewhere, forces_triton, needs_device_backend

_SEARCHABLE = frozenset((*FLOATS, *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))))


def searchsorted(
    sorted_sequence: Any,
    values: Any,
    *,
    side: str | None = None,
    right: bool = False,
    sorter: Any = None,
    out_int32: bool = False,
    out: Any = None,
) -> Any:
    """For each value, how many boundaries are below it, or with `right` not above it. As `torch.searchsorted`.

    NaN comes last, and different dtypes are compared by their exact values.

    Args:
        sorted_sequence: boundaries in rising order along the last axis. One row serves values of any shape; several
            need values with the same leading dimensions.
        values: an array or a number.
        side: "left" or "right", another way to give `right`.
        sorter: the indices that sort each row, if it is not sorted.
        out_int32: return int32 instead of int64.
        out: the array to fill and return.
    """
    if side is not None:
        if side not in ("left", "right"):
            raise ValueError(f"side must be 'left' or 'right', not {side!r}")
        if side == "left" and right:
            raise ValueError("side='left' conflicts with right=True")
        right = side == "right"
    if is_compiling() and is_tensor(sorted_sequence):
        from fewbits._ops import custom_ops

        return custom_ops.searchsorted(sorted_sequence, values, right, sorter, out_int32, out)

    if out is None and (plain := plain_pair(sorted_sequence, values)) and not forces_triton():
        quick = _small_tensors(sorted_sequence, values, plain, bool(right), sorter, out_int32)
        if quick is not None:
            return quick
    if needs_device_backend(sorted_sequence):
        options = {"right": right, "sorter": sorter, "out_int32": out_int32, "out": out}
        return elsewhere(searchsorted)(sorted_sequence, values, **options)

    boundaries = _searchable(sorted_sequence, "the boundaries")
    keys, right = as_keys(values, sorted_sequence, boundaries, right)
    shape, dtype = keys.data.shape, index_dtype(boundaries.data.shape, keys.data.shape, out_int32)
    target = None if out is None else as_output(out, "out", shape, dtype, boundaries.is_torch).data
    ordered = dense(boundaries.data) if sorter is None else _sorted_by(boundaries.data, sorter)

    result = target if target is not None and is_ready(target, ordered, keys.data) else np.empty(shape, dtype)
    if not ordered.size or not result.size:
        result[...] = 0
    elif keys.dtype == boundaries.dtype:
        cpu.searchsorted(ordered, dense(keys.data), keys.dtype, bool(right), result)
    else:
        _search_mixed(Array(ordered, boundaries.dtype), keys, bool(right), result)
    if target is None:
        return for_caller(result, dtype, boundaries.is_torch)
    if result is not target:
        target[...] = result
    return out


def bucketize(input: Any, boundaries: Any, *, right: bool = False, out_int32: bool = False, out: Any = None) -> Any:
    """`searchsorted` with the arguments exchanged, for one row of boundaries. As `torch.bucketize`."""
    if getattr(boundaries, "ndim", 1) != 1:
        raise ValueError(f"the boundaries must have one dimension, not shape {tuple(boundaries.shape)}")
    return searchsorted(boundaries, input, right=right, out_int32=out_int32, out=out)


def as_keys(values: Any, given: Any, boundaries: Array, right: bool) -> tuple[Array, bool]:
    if isinstance(values, int | float) and not isinstance(values, np.generic):
        return _number(values, given, boundaries, right)
    keys = _searchable(values, "the values")
    if keys.is_torch != boundaries.is_torch and not isinstance(values, np.generic):
        raise TypeError("the boundaries and the values must both be NumPy arrays, or both torch tensors")
    return keys, right


def index_dtype(rows: tuple[int, ...], shape: tuple[int, ...], out_int32: bool) -> str:
    """For boundaries and values of these shapes, which must go together."""
    if len(rows) != 1 and (not rows or rows[:-1] != shape[:-1] or not shape):
        raise ValueError(f"boundaries of shape {rows} must be one row, or lead with the same dimensions as {shape}")
    if out_int32 and rows[-1] >= 1 << 31:
        raise ValueError(f"int32 cannot count {rows[-1]} boundaries")
    return "int32" if out_int32 else "int64"


def check_sorter(order: Array, shape: tuple[int, ...]) -> None:
    if not order.dtype.startswith(("int", "uint")):
        raise TypeError(f"the sorter must hold integers, not {order.dtype}")
    if order.data.shape != shape:
        raise ValueError(f"the sorter has shape {order.data.shape}, but the boundaries have {shape}")


def _small_tensors(
    boundaries: Any, values: Any, plain: tuple[str, int, int], right: bool, sorter: Any, out_int32: bool
) -> Any:
    """The usual small call, in a third of the time. Anything else, mistakes included, is left to the general path."""
    (dtype, first, second), rows, shape, count = plain, boundaries.shape, values.shape, values.numel()
    if dtype not in _SEARCHABLE or not (rows and rows[-1] and 0 < count <= cpu.KEYS_PER_TASK) or rows[-1] >= 1 << 31:
        return None
    if len(rows) != 1 and rows != shape and (len(rows) != len(shape) or tuple(rows)[:-1] != tuple(shape)[:-1]):
        return None
    torch, length, size = sys.modules["torch"], rows[-1], boundaries.numel()
    if sorter is not None:
        order = plain_pair(sorter, sorter)
        if not order or order[0] != "int64" or sorter.shape != rows:
            return None
        arranged = torch.empty_like(boundaries)
        if not cpu.arrange(first, order[1], size // length, length, boundaries.itemsize, first := arranged.data_ptr()):
            return None
    result = torch.empty_like(values, dtype=torch.int32 if out_int32 else torch.int64)
    cpu.search_small(first, length, size // length, second, count, dtype, right, result.data_ptr(), result.itemsize)
    return result


def _searchable(x: Any, name: str) -> Array:
    array = as_array(x, name)
    if array.dtype in _SEARCHABLE:
        return array
    return Array(as_reals(array, name).data.astype(np.float32), "float32", array.is_torch)


def _number(value: float, given: Any, boundaries: Array, right: bool) -> tuple[Array, bool]:
    """A Python number as an array, and the side on which that array gives the number's own place."""
    if isinstance(value, float):
        if boundaries.is_torch and given.is_floating_point():
            return _searchable(sys.modules["torch"].tensor(value, dtype=given.dtype, device="cpu"), "the value"), right
        return Array(np.array(value), "float64"), right
    if -(1 << 63) <= value < 1 << 64:
        dtype = "int64" if value < 1 << 63 else "uint64"
        return Array(np.array(value, dtype), dtype), right
    nearest = float(value) if abs(value) < sys.float_info.max else math.inf if value > 0 else -math.inf
    return Array(np.array(nearest), "float64"), right if nearest == value else nearest < value


def _sorted_by(boundaries: NDArray[Any], sorter: Any) -> NDArray[Any]:
    check_sorter(order := as_array(sorter, "sorter"), boundaries.shape)
    if not boundaries.size:
        return boundaries
    boundaries, length = dense(boundaries), boundaries.shape[-1]
    indices, arranged = np.ascontiguousarray(order.data, np.int64), np.empty_like(boundaries)
    if not cpu.arrange(boundaries, indices, boundaries.size // length, length, boundaries.itemsize, arranged):
        lowest, highest = order.data.min(), order.data.max()
        raise ValueError(f"the sorter holds {lowest if lowest < 0 else highest}, out of range for {length} boundaries")
    return arranged


def _search_mixed(boundaries: Array, keys: Array, right: bool, out: NDArray[Any]) -> None:
    """Bring the keys to the boundaries' dtype. One that moved down goes right of its new value; one that rose, left."""
    if boundaries.dtype in ("float16", "bfloat16"):
        boundaries = Array(boundaries.widened(), "float64")
    wide = keys.widened() if keys.is_floating else dense(keys.data)
    moved, rose, fell = _nearest(wide.reshape(-1), boundaries.data.dtype)
    cpu.searchsorted(boundaries.data, moved, boundaries.dtype, right, out)
    if (other_side := (rose if right else fell).reshape(out.shape)).any():
        cpu.searchsorted(boundaries.data, moved, boundaries.dtype, not right, other := np.empty_like(out))
        np.copyto(out, other, where=other_side)


def _nearest(values: NDArray[Any], dtype: np.dtype[Any]) -> tuple[NDArray[Any], NDArray[np.bool_], NDArray[np.bool_]]:
    """A neighbour of each value in `dtype`, and exactly where it is above and where below the value."""
    with np.errstate(all="ignore"):
        if dtype.kind == "f":
            moved = values.astype(dtype)
            if values.dtype.kind == "f":
                return moved, moved > values, moved < values
            is_beyond, back = moved >= float(np.iinfo(values.dtype).max + 1), moved.astype(values.dtype)
            return moved, is_beyond | (back > values), ~is_beyond & (back < values)
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
        whole = np.floor(values) if values.dtype.kind == "f" else values
        is_under, is_over = whole < lowest, ~(whole < highest + 1)
        moved = whole.astype(dtype)
    moved[is_under], moved[is_over] = lowest, highest
    return moved, is_under, ~is_under & (is_over | (whole < values))
