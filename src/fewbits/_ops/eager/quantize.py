"""The bodies of `quantize`, `dequantize` and `fake_quantize`."""

import sys
from itertools import combinations
from typing import Any

from fewbits._arrays import as_floats, float_name, share_memory
from fewbits._formats import Scheme, as_scheme
from fewbits._ops.backends import Backend, able_to_run, backend_for
from fewbits._ops.jobs import checked_job, is_repeatable
from fewbits._ops.options import axis_last, checked_axis
from fewbits._ops.quantized import PackedLayout, Quantized, layout_of


def quantize(
    x: Any, scheme: str | Scheme, axis: int, importance: Any, tensor_scale: Any, seed: int | None, out: Quantized | None
) -> Quantized:
    backend = able_to_run(backend_for(x, importance, out), scheme := as_scheme(scheme))
    if backend.repeated and importance is tensor_scale is seed is None and out is None and is_repeatable(scheme):
        return backend.repeated(_quantize, (x,), backend, scheme, axis)  # type: ignore[no-any-return]
    return _quantize(x, backend, scheme, axis, importance, tensor_scale, seed, out)


def _quantize(
    x: Any,
    backend: Backend,
    scheme: Scheme,
    axis: int,
    importance: Any = None,
    tensor_scale: Any = None,
    seed: int | None = None,
    out: Quantized | None = None,
) -> Quantized:
    data, dtype, is_torch = array = as_floats(x, "x", backend.view)
    shape, axis = tuple(data.shape), checked_axis(axis, data.ndim)
    layout = layout_of(shape, axis, scheme)
    if out is not None:
        _check_out(out, scheme, shape, axis)
        given = _writable_parts(out, layout, backend, is_torch)
    job = checked_job(backend, array, scheme, axis, importance, tensor_scale, seed)

    inputs = (job.values,) if job.importance is None else (job.values, job.importance)
    is_direct = out is not None and 0 not in shape and all(backend.is_ready(part, *inputs) for part in given)
    parts = given if is_direct else layout.empty(backend)
    backend.quantize(job, layout.packed(parts))

    if out is None:
        out = Quantized.__new__(Quantized)
    else:
        if not is_direct:
            for destination, part in zip(given, parts, strict=True):
                destination[...] = part
        parts = out._parts
    return out._fill(parts, 1.0 if job.tensor_scale is None else job.tensor_scale, shape, axis, dtype, scheme, is_torch)


def dequantize(q: Quantized, dtype: Any, out: Any) -> Any:
    backend = able_to_run(q._backend(out), scheme := q.scheme)
    if backend.repeated and out is None:
        return backend.repeated(_dequantize, (q,), backend, scheme, dtype)
    return _dequantize(q, backend, scheme, dtype, out)


def _dequantize(q: Quantized, backend: Backend, scheme: Scheme, dtype: Any, out: Any = None) -> Any:
    is_torch = q._is_torch
    layout = layout_of(q._shape, q._axis, scheme)
    packed = layout.packed(list(map(backend.dense, q._arrays(layout, backend.view))))
    if out is None:
        name = q._dtype if dtype is None else float_name(dtype)
        result = backend.empty(q._shape, name)
    else:
        name = as_floats(out, "out", backend.view).dtype if dtype is None else float_name(dtype)
        result = backend.view_output(out, "out", q._shape, name, is_torch)
    backend.dequantize(packed, scheme, q._tensor_scale, axis_last(result, q._axis), name, out is not None)
    return backend.for_caller(result, name, is_torch) if out is None else out


def fake_quantize(
    x: Any, scheme: str | Scheme, axis: int, importance: Any, tensor_scale: Any, seed: int | None, out: Any
) -> Any:
    backend = able_to_run(backend_for(x, importance, out), scheme := as_scheme(scheme))
    needs_gradient = getattr(x, "requires_grad", False) and sys.modules["torch"].is_grad_enabled()
    if needs_gradient and out is not None:
        raise ValueError("x requires a gradient, which a result written to out cannot carry")
    if backend.repeated and importance is tensor_scale is seed is None and out is None and is_repeatable(scheme):
        result = backend.repeated(_fake_quantize, (x,), backend, scheme, axis)
    else:
        result = _fake_quantize(x, backend, scheme, axis, importance, tensor_scale, seed, out)
    return with_straight_through(x, result) if needs_gradient else result


def with_straight_through(x: Any, result: Any) -> Any:
    from fewbits._ops.gradients import StraightThrough

    return StraightThrough.apply(x, lambda: result)  # type: ignore[no-untyped-call]


def _fake_quantize(
    x: Any,
    backend: Backend,
    scheme: Scheme,
    axis: int,
    importance: Any = None,
    tensor_scale: Any = None,
    seed: int | None = None,
    out: Any = None,
) -> Any:
    data, dtype, is_torch = array = as_floats(x, "x", backend.view)
    axis = checked_axis(axis, data.ndim)
    if out is None:
        result = backend.empty(data.shape, dtype)
    else:
        result = backend.view_output(out, "out", data.shape, dtype, is_torch)
    job = checked_job(backend, array, scheme, axis, importance, tensor_scale, seed)
    # With one buffer for both, the backend sees at once that the call is in place.
    backend.fake_quantize(job, axis_last(data if out is x else result, axis), out is not None)
    return backend.for_caller(result, dtype, is_torch) if out is None else out


def _writable_parts(out: Quantized, layout: PackedLayout, backend: Backend, is_torch: bool) -> list[Any]:
    parts = {
        name: backend.view_output(getattr(out, name), f"out.{name}", shape, dtype, is_torch)
        for name, (shape, dtype) in layout.described().items()
    }
    for first, second in combinations(parts, 2):
        if share_memory(parts[first], parts[second]):
            raise ValueError(f"out.{first} and out.{second} share memory: give each a buffer of its own")
    return list(parts.values())


def _check_out(out: Quantized, scheme: Scheme, shape: tuple[int, ...], axis: int) -> None:
    if not isinstance(out, Quantized):
        raise TypeError(f"out must be a Quantized, not {type(out).__name__}")
    if (out.scheme, out.shape, out.axis) != (scheme, shape, axis):
        raise ValueError(f"out is {out}, but the result is {scheme} with shape={shape}, axis={axis}")
