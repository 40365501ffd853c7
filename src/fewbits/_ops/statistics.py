"""The public `measure` and `compare`, which return error statistics."""

from typing import Any

from fewbits._arrays import as_floats, as_reals
from fewbits._formats import Scheme, as_scheme
from fewbits._ops.backends import CPU, able_to_run, backend_for
from fewbits._ops.jobs import checked_job
from fewbits._ops.options import checked_axis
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
    backend = able_to_run(backend_for(x, importance), scheme := as_scheme(scheme))
    array = as_floats(x, "x", backend.view)
    axis = checked_axis(axis, array.data.ndim)
    return backend.measure(checked_job(backend, array, scheme, axis, importance, tensor_scale, seed))


def compare(reference: Any, actual: Any) -> ErrorStats:
    """The error of `actual` against `reference`: arrays of one shape, in any float or integer dtypes."""
    # Either side may be a NumPy array while the other is on a device.
    if (backend := backend_for(reference, actual)) is CPU:
        backend = backend_for(actual, reference)
    first, second = as_reals(reference, "reference", backend.view), as_reals(actual, "actual", backend.view)
    if first.data.shape != second.data.shape:
        raise ValueError(
            f"reference has shape {tuple(first.data.shape)}, but actual has shape {tuple(second.data.shape)}"
        )
    return backend.compare(first, second)
