"""Checking the arguments that `quantize`, `fake_quantize` and `measure` share, and settling their defaults."""

import math
import operator
import os
import sys
from ctypes import c_float
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import as_reals, is_tensor
from fewbits._formats import Format, Scheme

_FLOAT32 = np.finfo(np.float32)
_SMALLEST, _SMALLEST_NORMAL, _LARGEST = 2.0**-149, float(_FLOAT32.smallest_normal), float(_FLOAT32.max)


def checked_axis(axis: int, ndim: int) -> int:
    """Return the axis counted from the front. A 0-d array is one row of one value."""
    axis, count = operator.index(axis), ndim or 1
    if not -count <= axis < count:
        raise ValueError(f"axis {axis} is out of range for an array of {ndim} dimensions")
    return axis % count


def axis_last(data: Any, axis: int) -> Any:
    """Return a view of a NumPy array or a tensor with `axis` moved to the end. A 0-d one becomes a row."""
    if axis == data.ndim - 1:
        return data
    permute = data.transpose if isinstance(data, np.ndarray) else data.permute
    return permute(*range(axis), *range(axis + 1, data.ndim), axis) if data.ndim else data.reshape(1)


def checked_seed(seed: int) -> int:
    if not 0 <= operator.index(seed) < 1 << 64:
        raise ValueError(f"the seed must be from 0 to 2**64 - 1, not {seed}")
    return operator.index(seed)


def checked_tensor_scale(tensor_scale: Any, format: Format) -> float:
    if not format.has_tensor_scale:
        raise ValueError(f"{format.name} has no tensor scale, so tensor_scale must be None")
    if not isinstance(tensor_scale, int | float):
        given = as_reals(tensor_scale.cpu() if is_tensor(tensor_scale) else tensor_scale, "tensor_scale")
        if given.data.size != 1:
            raise ValueError(f"tensor_scale must be one number, not an array of shape {given.data.shape}")
        tensor_scale = given._replace(data=given.data.reshape(1)).widened().item()
    if not _SMALLEST <= tensor_scale <= _LARGEST:
        raise ValueError(f"tensor_scale must be a positive, finite float32, not {tensor_scale}")
    return float(np.float32(tensor_scale))


def tensor_scale_for(largest: float, format: Format) -> float:
    """Return the tensor scale that gives the block holding `largest` the largest block scale."""
    if not largest:
        return 1.0
    ideal = largest / (format.element.max * format.scale_type.max)
    if ideal < _SMALLEST_NORMAL:
        # Subnormals are so coarse that rounding down would clip, or give zero.
        return max(1, math.ceil(ideal / _SMALLEST)) * _SMALLEST
    return c_float(ideal).value if ideal < _LARGEST else _LARGEST


def seed_for(seed: int | None, is_random: bool, is_torch: bool) -> int:
    """Return the caller's seed, or else a fresh one if the work needs it."""
    if seed is not None:
        return checked_seed(seed)
    if not is_random:
        return 0
    if is_torch:  # So that torch.manual_seed and activation checkpointing work.
        return int(sys.modules["torch"].randint(-(1 << 63), (1 << 63) - 1, (), device="cpu")) % (1 << 64)
    return int.from_bytes(os.urandom(8))


def checked_weights(importance: Any, shape: tuple[int, ...], axis: int, scheme: Scheme) -> NDArray[np.float32]:
    if scheme.scale != "search":
        raise ValueError(f"importance weights the scale search, but {scheme} does not search: add scale=search")
    given = as_reals(importance, "importance")
    data = np.atleast_1d(given.data)
    if given.dtype != "float32":
        data = given._replace(data=data).widened()
    lowest, highest = float(data.min(initial=0)), float(data.max(initial=0))
    if not 0 <= lowest <= highest < math.inf:
        raise ValueError(f"importance must be finite and not negative, but holds {lowest if lowest else highest}")
    # Only ratios matter. Well above 1, products with small errors stay clear of float32's lower end.
    exponent = math.frexp(highest)[1]
    with np.errstate(under="ignore"):
        weights = (data if 0 <= exponent <= 40 else np.ldexp(data, 20 - exponent)).astype(np.float32, copy=False)
    if weights.ndim == 1 and shape and len(weights) == shape[axis]:
        weights = weights.reshape(-1, *[1] * (len(shape) - 1 - axis))
    try:
        return np.broadcast_to(weights, shape or (1,))
    except ValueError:
        raise ValueError(
            f"importance has shape {given.data.shape}: it must have one weight for each place along axis {axis}, "
            f"or broadcast to {shape}"
        ) from None
