"""Turning the arguments that `quantize`, `fake_quantize` and `measure` share into a backend's `Job`."""

from typing import Any

from fewbits._arrays import Array, is_tensor
from fewbits._formats import Scheme
from fewbits._kernels.jobs import Job
from fewbits._ops.backends import Backend
from fewbits._ops.options import axis_last, checked_tensor_scale, checked_weights, seed_for


def is_repeatable(scheme: Scheme) -> bool:
    """Whether it quantizes without drawing a seed, and without the host comparing candidates."""
    return not scheme._is_random and (scheme.format.block != "tensor" or scheme.scale != "search")


def checked_job(
    backend: Backend, x: Array, scheme: Scheme, axis: int, importance: Any, tensor_scale: Any, seed: int | None
) -> Job:
    """Check `importance`, `tensor_scale` and `seed`. The others have been checked already."""
    data, dtype, is_torch = x
    if importance is not None:
        if backend.device is not None and is_tensor(importance):
            importance = importance.cpu()
        importance = axis_last(checked_weights(importance, tuple(data.shape), axis, scheme), axis)
    if tensor_scale is not None:
        tensor_scale = checked_tensor_scale(tensor_scale, scheme.format)
    seed = seed_for(seed, scheme._is_random, is_torch)
    return backend.make_job(axis_last(data, axis), dtype, scheme, importance, tensor_scale, seed)
