"""Quantizing and decoding on a GPU."""

from contextlib import ExitStack
from typing import Any

import torch

from fewbits._arrays import as_floats, float_name, is_tensor, outline
from fewbits._formats import Scheme, as_scheme
from fewbits._kernels.jobs import Job, Packed
from fewbits._ops.device.tensors import axis_last, dense, result_like, room_for, with_gradient_of
from fewbits._ops.interleaved import packed_shape, unpacked_shape
from fewbits._ops.options import checked_axis, checked_tensor_scale, checked_weights, seed_for
from fewbits._ops.quantize import check_quantized_out
from fewbits._ops.quantized import Quantized, layout_of
from fewbits._stats import ErrorStats


def quantize(x: Any, scheme: Any, *, axis: int, out: Any, kernels: Any, **options: Any) -> Quantized:
    job, axis, shape = _job(kernels, x, scheme, axis, **options), checked_axis(axis, x.ndim), tuple(x.shape)
    layout = layout_of(shape, axis, job.scheme)
    if out is not None:
        check_quantized_out(out, job.scheme, shape, axis)
    described = layout.described()
    parts = [result_like(x, *part, out and getattr(out, name), f"out.{name}") for name, part in described.items()]
    if not x.numel():  # An empty tensor's one scale is never written.
        for part in parts:
            part.zero_()
    with ExitStack() as rooms:
        kernels.quantize(job, layout.packed([rooms.enter_context(room_for(part, job.values)) for part in parts]))
    multiplier = 1.0 if job.tensor_scale is None else job.tensor_scale
    return (out or Quantized.__new__(Quantized))._fill(parts, multiplier, shape, axis, job.dtype, job.scheme, True)


def dequantize(q: Quantized, *, dtype: Any, out: Any, kernels: Any) -> Any:
    layout, parts = layout_of(q.shape, q.axis, q.scheme), list(map(dense, q._tensors()))
    q._arrays(layout, outline)
    name = (
        float_name(dtype)
        if dtype is not None
        else q._dtype
        if out is None
        else as_floats(outline(out, "out"), "out").dtype
    )
    result, multiplier = result_like(parts[0], q.shape, name, out), q.tensor_scale
    with room_for(axis_last(result, q.axis), *parts) as room:
        kernels.dequantize(layout.packed(parts), q.scheme, multiplier, room, name)
    return result


def fake_quantize(x: Any, scheme: Any, *, axis: int, out: Any, kernels: Any, **options: Any) -> Any:
    if out is not None and x.requires_grad and torch.is_grad_enabled():
        raise ValueError("x requires a gradient, which a result written to out cannot carry")
    job = _job(kernels, x, scheme, axis, **options)
    result = result_like(x, x.shape, job.dtype, out)
    with room_for(axis_last(result, checked_axis(axis, x.ndim)), job.values) as room:
        kernels.fake_quantize(job, room)
    return with_gradient_of(x, result)


def measure(x: Any, scheme: Any, *, axis: int, kernels: Any, **options: Any) -> ErrorStats:
    stats: ErrorStats = kernels.measure(_job(kernels, x, scheme, axis, **options))
    return stats


def quantize_interleaved(x: Any, scheme: Scheme, *, kernels: Any) -> Any:
    shape, record = packed_shape(tuple(x.shape), scheme)
    job, packed = _job(kernels, x, scheme, -1, None, None, None), x.new_empty(shape, dtype=torch.uint8)
    kernels.quantize(job, _records(packed, record))
    return packed


def dequantize_interleaved(packed: Any, scheme: Scheme, dtype: str, *, kernels: Any) -> Any:
    shape, record = unpacked_shape(outline(packed, "tensor"), scheme)
    kernels.dequantize(
        _records(dense(packed), record), scheme, None, result := result_like(packed, shape, dtype, None), dtype
    )
    return result


def _job(kernels: Any, x: Any, scheme: Any, axis: int, importance: Any, tensor_scale: Any, seed: int | None) -> Job:
    dtype, scheme, axis = as_floats(outline(x, "x"), "x").dtype, as_scheme(scheme), checked_axis(axis, x.ndim)
    values, format = dense(axis_last(x, axis)), scheme.format
    if importance is not None:
        weights = checked_weights(
            importance.cpu() if is_tensor(importance) else importance, tuple(x.shape), axis, scheme
        )
        distinct = weights[tuple(slice(None if step else 1) for step in weights.strides)]
        importance = dense(axis_last(torch.from_numpy(distinct.copy()).to(x.device).expand(weights.shape), axis))
    if tensor_scale is not None:
        tensor_scale = x.new_full((), checked_tensor_scale(tensor_scale, format), dtype=torch.float32)
    elif format.has_tensor_scale:
        tensor_scale = kernels.tensor_scale(values, dtype, format)
    return Job(
        values,
        dtype,
        scheme,
        importance,
        tensor_scale,
        seed_for(seed, scheme._is_random, True),
    )


def _records(packed: Any, record: int) -> Packed:
    records = packed.view(-1, record)
    return Packed(records[:, :-1], records[:, -1])
