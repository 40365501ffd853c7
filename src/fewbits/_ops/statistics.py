"""Measuring error."""

from collections.abc import Sequence
from typing import Any

from fewbits._arrays import Array, as_floats, as_reals
from fewbits._formats import Scheme, as_scheme
from fewbits._kernels import cpu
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
    array = as_floats(x, "x")
    axis = checked_axis(axis, array.data.ndim)
    return cpu.measure(make_job(array, as_scheme(scheme), axis, importance, tensor_scale, seed))


def measure_schemes(array: Array, schemes: Sequence[Scheme], axis: int, seed: int) -> list[ErrorStats]:
    """`measure` with each scheme."""
    return cpu.measure_together([make_job(array, scheme, axis, None, None, seed) for scheme in schemes])


def compare(reference: Any, actual: Any) -> ErrorStats:
    """The error of `actual` against `reference`: arrays of one shape, in any float or integer dtypes."""
    first, second = as_reals(reference, "reference"), as_reals(actual, "actual")
    if first.data.shape != second.data.shape:
        raise ValueError(f"reference has shape {first.data.shape}, but actual has shape {second.data.shape}")
    return cpu.compare(first, second)
