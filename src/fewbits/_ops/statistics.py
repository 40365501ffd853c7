"""Measuring error."""

from typing import Any

from fewbits._arrays import Array, as_floats, as_reals
from fewbits._formats import Scheme, as_scheme
from fewbits._kernels import cpu
from fewbits._ops.backends import elsewhere, needs_device_backend
from fewbits._ops.options import checked_axis, make_job
from fewbits._stats import ErrorStats


def measure(
    x: Any,
    scheme: str | Scheme,
    *,
    axis: int = -1,
    importance: Any = None,
    tensor_scale: Any = None,
    seed: int | None = None,
) -> ErrorStats:
    """The error of quantizing `x`, in one pass that stores nothing. The options are `quantize`'s.

    It equals `compare(x, dequantize(quantize(x, ...), dtype="float64"))`: decoded values are not narrowed to `x`'s
    dtype, and one NaN makes its whole block count as `nonfinite`.
    """
    if needs_device_backend(x):
        return elsewhere(measure)(x, scheme, axis=axis, importance=importance, tensor_scale=tensor_scale, seed=seed)  # type: ignore[no-any-return]
    array = as_floats(x, "x")
    axis = checked_axis(axis, array.data.ndim)
    return cpu.measure(make_job(array, as_scheme(scheme), axis, importance, tensor_scale, seed))


def compare(reference: Any, actual: Any) -> ErrorStats:
    """The error of `actual` against `reference`: arrays of one shape, in any float or integer dtypes."""
    if needs_device_backend(reference) or needs_device_backend(actual):
        return elsewhere(compare)(reference, actual)  # type: ignore[no-any-return]
    first, second = as_reals(reference, "reference"), as_reals(actual, "actual")
    check_same_shape(first, second)
    return cpu.compare(first, second)


def check_same_shape(first: Array, second: Array) -> None:
    if first.data.shape != second.data.shape:
        raise ValueError(f"reference has shape {first.data.shape}, but actual has shape {second.data.shape}")
