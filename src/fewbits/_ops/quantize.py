"""To a few-bit format and back."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import (
    as_floats,
    as_output,
    dense,
    empty,
    float_name,
    for_caller,
    is_compiling,
    is_ready,
    is_tensor,
)
from fewbits._formats import Scheme, as_scheme
from fewbits._kernels import cpu
from fewbits._ops.backends import elsewhere, needs_device_backend
from fewbits._ops.options import axis_last, checked_axis, make_job
from fewbits._ops.quantized import Quantized, layout_of


def quantize(
    x: Any,
    scheme: str | Scheme,
    *,
    axis: int = -1,
    importance: Any = None,
    tensor_scale: Any = None,
    seed: int | None = None,
    out: Quantized | None = None,
) -> Quantized:
    """Quantize a NumPy array or torch tensor, in blocks along `axis`.

    Each value is rounded once, and overflow saturates. A block that holds NaN or an infinity decodes to NaN.

    Args:
        x: float64, float32, float16 or bfloat16, of any shape and strides. It is not changed.
        scheme: such as "mxfp4" or "nvfp4:scale=search".
        importance: for `scale=search`, the weight of each squared error: one for each place along `axis`, or an
            array that broadcasts to `x`.
        tensor_scale: for nvfp4, the multiplier to use instead of the largest finite magnitude / 2688.
        seed: for stochastic schemes. By default fresh entropy, or torch's generator for a tensor.
        out: an earlier result with the same scheme, shape and axis, to fill again and return.
    """
    if is_compiling() and is_tensor(x):
        from fewbits._ops import custom_ops

        return custom_ops.quantize(x, scheme, axis, importance, tensor_scale, seed, out)
    if needs_device_backend(x):
        options = {"axis": axis, "importance": importance, "tensor_scale": tensor_scale, "seed": seed, "out": out}
        return elsewhere(quantize)(x, scheme, **options)  # type: ignore[no-any-return]
    array, scheme = as_floats(x, "x"), as_scheme(scheme)
    data, dtype, is_torch = array
    axis = checked_axis(axis, data.ndim)
    layout = layout_of(data.shape, axis, scheme)
    if out is not None:
        check_quantized_out(out, scheme, data.shape, axis)
        targets = [
            as_output(getattr(out, n), f"out.{n}", *part, is_torch).data for n, part in layout.described().items()
        ]
    job = make_job(array, scheme, axis, importance, tensor_scale, seed)

    parts = targets if out is not None and all(is_ready(t, job.values) for t in targets) else layout.empty()
    cpu.quantize(job, layout.packed(parts))

    if out is None:
        out = Quantized.__new__(Quantized)
    else:
        if parts is not targets:
            for target, part in zip(targets, parts, strict=True):
                target[...] = part
        parts = out._parts
    return out._fill(parts, job.tensor_scale, data.shape, axis, dtype, scheme, is_torch)


def dequantize(q: Quantized, *, dtype: Any = None, out: Any = None) -> Any:
    """Decode to an array of the original's shape and kind. Values are rounded once, and saturate at the dtype's range.

    Args:
        dtype: float64, float32, float16 or bfloat16. By default `out`'s, or else the original's.
        out: the array to fill and return.
    """
    if not isinstance(q, Quantized):
        raise TypeError(f"dequantize takes what quantize returns, not {type(q).__name__}")
    if q._is_torch and is_compiling():
        from fewbits._ops import custom_ops

        return custom_ops.dequantize(q, dtype, out)
    if q._is_torch and q._is_elsewhere():
        return elsewhere(dequantize)(q, dtype=dtype, out=out)
    scheme = q.scheme
    layout = layout_of(q._shape, q._axis, scheme)
    parts, is_torch = list(map(dense, q._arrays(layout))), q._is_torch
    if out is None:
        name = q._dtype if dtype is None else float_name(dtype)
        result = empty(q._shape, name)
    else:
        name = as_floats(out, "out").dtype if dtype is None else float_name(dtype)
        result = as_output(out, "out", q._shape, name, is_torch).data
        parts = [part.copy() if np.may_share_memory(result, part) else part for part in parts]
    cpu.dequantize(layout.packed(parts), scheme, float(q._tensor_scale), axis_last(result, q._axis), name)
    return for_caller(result, name, is_torch) if out is None else out


def fake_quantize(
    x: Any,
    scheme: str | Scheme,
    *,
    axis: int = -1,
    importance: Any = None,
    tensor_scale: Any = None,
    seed: int | None = None,
    out: Any = None,
) -> Any:
    """`dequantize(quantize(x, ...))` in one pass. In torch, the gradient passes straight through.

    The options are `quantize`'s. `out` is an array like `x`, and may be `x` itself.
    """
    if is_compiling() and is_tensor(x):
        from fewbits._ops import custom_ops

        return custom_ops.fake_quantize(x, scheme, axis, importance, tensor_scale, seed, out)
    if needs_device_backend(x):
        return elsewhere(fake_quantize)(
            x, scheme, axis=axis, importance=importance, tensor_scale=tensor_scale, seed=seed, out=out
        )
    array, scheme = as_floats(x, "x"), as_scheme(scheme)
    data, dtype, is_torch = array
    axis = checked_axis(axis, data.ndim)
    needs_gradient = is_torch and x.requires_grad and sys.modules["torch"].is_grad_enabled()
    if needs_gradient and out is not None:
        raise ValueError("x requires a gradient, which a result written to out cannot carry")
    result = empty(data.shape, dtype) if out is None else as_output(out, "out", data.shape, dtype, is_torch).data
    job = make_job(array, scheme, axis, importance, tensor_scale, seed)
    if out is not None:
        job = _apart_from(job, result, in_place=out is x or _is_same_view(data, result))
    cpu.fake_quantize(job, axis_last(result, axis))

    if needs_gradient:
        from fewbits._ops.gradients import StraightThrough

        return StraightThrough.apply(x, lambda: for_caller(result, dtype, True))  # type: ignore[no-untyped-call]
    return for_caller(result, dtype, is_torch) if out is None else out


def check_quantized_out(out: Quantized, scheme: Scheme, shape: tuple[int, ...], axis: int) -> None:
    if not isinstance(out, Quantized):
        raise TypeError(f"out must be a Quantized, not {type(out).__name__}")
    if (out.scheme, out.shape, out.axis) != (scheme, shape, axis):
        raise ValueError(f"out is {out}, but the result is {scheme} with shape={shape}, axis={axis}")


def _is_same_view(first: NDArray[Any], second: NDArray[Any]) -> bool:
    return np.may_share_memory(first, second) and first.__array_interface__ == second.__array_interface__


def _apart_from(job: cpu.Job, result: NDArray[Any], *, in_place: bool) -> cpu.Job:
    """Copy the inputs that the result would spoil. A block is read before it is written, so in place is safe."""
    if not in_place and np.may_share_memory(job.values, result):
        job = job._replace(values=job.values.copy())
    if job.importance is not None and np.may_share_memory(job.importance, result):
        job = job._replace(importance=job.importance.copy())
    return job
