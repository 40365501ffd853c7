"""The backend for NumPy arrays and CPU tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import FLOATS, Array, as_array, as_output, dense, empty, for_caller, is_ready, new_tuple
from fewbits._formats import Scheme
from fewbits._kernels import cpu
from fewbits._kernels.arithmetic.curves import Curve
from fewbits._kernels.jobs import Job, Packed, Panel
from fewbits._ops.options import tensor_scale_for

#: The dtypes that the search kernels read. Any other real dtype is exact in float32.
SEARCHABLE = frozenset((*FLOATS, *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))))


class CpuBackend:
    """Buffers are NumPy views of the caller's memory."""

    device: Any = None
    kernel_device: Any = None
    repeated: Any = None

    def __init__(self) -> None:
        # These fit the protocol as they are, and wrappers would add to the time of a small call.
        self.view = as_array
        self.empty = empty
        self.dense = dense
        self.is_ready = is_ready
        self.for_caller = for_caller
        self.quantize = cpu.quantize
        self.measure = cpu.measure
        self.measure_together = cpu.measure_together
        self.compare = cpu.compare
        self.cast = cpu.cast
        self.reduced_loss = cpu.reduced_loss
        self.elementwise_loss = cpu.elementwise_loss
        self.sample = cpu.sample

    def view_output(self, out: Any, name: str, shape: Sequence[int], dtype: str, is_torch: bool) -> NDArray[Any]:
        return as_output(out, name, shape, dtype, is_torch).data

    def zero(self, buffer: NDArray[Any]) -> None:
        buffer.fill(0)

    def make_job(
        self, values: NDArray[Any], dtype: str, scheme: Scheme, importance: Any, tensor_scale: float | None, seed: int
    ) -> Job:
        if tensor_scale is None and scheme.format.has_tensor_scale:
            tensor_scale = tensor_scale_for(cpu.largest_finite(values, dtype), scheme.format)
        return new_tuple(Job, (values, dtype, scheme, importance, tensor_scale or 1.0, seed, 0, None))

    def dequantize(
        self, packed: Packed, scheme: Scheme, tensor_scale: Any, out: NDArray[Any], dtype: str, may_overlap: bool
    ) -> None:
        if may_overlap:
            packed = Packed._make([part.copy() if _overlaps(part, out) else part for part in packed])
        cpu.dequantize(packed, scheme, float(tensor_scale), out, dtype)

    def fake_quantize(self, job: Job, out: NDArray[Any], may_overlap: bool) -> None:
        if may_overlap:
            values, importance = job.values, job.importance
            # A block is read before it is written, so working exactly in place is safe.
            if values is not out and _overlaps(values, out) and values.__array_interface__ != out.__array_interface__:
                job = job._replace(values=values.copy())
            if _overlaps(importance, out):
                job = job._replace(importance=importance.copy())
        cpu.fake_quantize(job, out)

    def round_panel(self, panel: Panel, scheme: Scheme, tensor_scale: float, is_first: bool) -> None:
        cpu.round_panel(Panel._make([part.numpy() for part in panel]), scheme, tensor_scale, is_first=is_first)

    def searchsorted(
        self, boundaries: Array, keys: Array, sorter: Array | None, right: bool, out: NDArray[Any]
    ) -> bool:
        if boundaries.dtype not in SEARCHABLE or keys.dtype not in SEARCHABLE:
            boundaries, keys = as_searchable(boundaries), as_searchable(keys)
        rows = dense(boundaries.data)
        if sorter is not None:
            indices, length, arranged = np.ascontiguousarray(sorter.data, np.int64), rows.shape[-1], np.empty_like(rows)
            if not cpu.arrange(rows, indices, rows.size // length, length, rows.itemsize, arranged):
                return False
            rows = arranged
        if not out.size:
            return True
        if keys.dtype == boundaries.dtype:
            cpu.searchsorted(rows, dense(keys.data), keys.dtype, right, out)
        else:
            _search_mixed(Array(rows, boundaries.dtype), keys, right, out)
        return True

    def loss_gradients(
        self,
        first: NDArray[Any],
        second: NDArray[Any],
        dtype: str,
        curve: Curve,
        upstream: Any,
        divisor: int | None,
        outs: tuple[NDArray[Any] | None, NDArray[Any] | None],
    ) -> None:
        factor = as_array(upstream, "the gradient").data if divisor is None else float(upstream) / max(1, divisor)
        cpu.loss_gradients(first, second, dtype, curve, factor, outs)


def as_searchable(array: Array) -> Array:
    return array if array.dtype in SEARCHABLE else Array(array.data.astype(np.float32), "float32", array.is_torch)


def _overlaps(operand: NDArray[Any] | None, out: NDArray[Any]) -> bool:
    return operand is not None and np.may_share_memory(operand, out)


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
