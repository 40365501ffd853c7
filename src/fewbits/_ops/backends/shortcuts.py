"""The CPU backend's fast paths for small, dense tensors, where making NumPy views would take longer than the kernel.

Each passes addresses straight to the kernel. For any other call, mistakes included, it returns None and raises nothing,
so the op's general path remains the only one that validates. What follows from dtypes and shapes is worked out once.
"""

import math
import sys
from functools import lru_cache, partial
from typing import Any

import numpy as np

from fewbits._arrays import FLOATS, dtype_name, plain_address
from fewbits._kernels import cpu
from fewbits._kernels.arithmetic.curves import SMALLEST_SAFE_MEAN
from fewbits._ops.backends import forces_triton
from fewbits._ops.backends.cpu import SEARCHABLE


def small_searchsorted(boundaries: Any, values: Any, right: bool, sorter: Any, out_int32: bool) -> Any:
    """Takes a third of the general path's time."""
    torch = sys.modules.get("torch")
    if torch is None or not type(boundaries) is type(values) is torch.Tensor:
        return None
    if forces_triton() or not (first := plain_address(boundaries)) or not (second := plain_address(values)):
        return None
    if (dtype := values.dtype) is not boundaries.dtype:
        return None
    if not (quick := _quick_search(dtype, shape := boundaries.shape, values.shape, right, out_int32)):
        return None
    search, arrange, rows, length, per_row, size, template = quick
    ordered: Any = first
    if sorter is not None:
        order = type(sorter) is torch.Tensor and sorter.dtype is torch.int64 and plain_address(sorter)
        if not order or sorter.shape != shape:
            return None
        if not arrange(first, order, rows, length, ordered := np.empty(size, np.uint8)):
            return None
    result = torch.empty_like(template)
    search(ordered, length, second, per_row, rows, result.data_ptr())
    return result


def small_loss(input: Any, target: Any, reduction: str, knee: float, is_huber: bool) -> Any:
    """At ten thousand values, the general path takes five times as long as the kernel. No gradient is recorded."""
    if not (pair := _small_pair(input, target)) or not (quick := _quick_loss(input.dtype, reduction, knee, is_huber)):
        return None
    (add_up, make_scalar, is_narrow), (count, first, second) = quick, pair
    if is_narrow and sys.modules["torch"].is_autocast_enabled("cpu"):
        return None
    result = make_scalar()
    total = add_up(count, first, second, count if reduction == "mean" else 1, result.data_ptr())
    return result if 0 < count * SMALLEST_SAFE_MEAN <= total < math.inf else None


def small_loss_gradients(
    upstream: Any, input: Any, target: Any, options: tuple[str, float, bool], wanted: tuple[bool, bool]
) -> tuple[Any, Any] | None:
    torch = sys.modules["torch"]
    if torch.is_grad_enabled() or not (pair := _small_pair(input, target)):
        return None
    if not (compute := _quick_gradients(input.dtype, options, wanted)) or not plain_address(upstream):
        return None
    factor = upstream.item() / (pair[0] if options[0] == "mean" else 1)
    if not cpu.is_ordinary_factor(factor):
        return None
    one = torch.empty_like(input)
    other = torch.empty_like(input) if wanted == (True, True) else one
    compute(factor, *pair, pair[1], one.data_ptr(), other.data_ptr())
    return one if wanted[0] else None, other if wanted[1] else None


def _small_pair(input: Any, target: Any) -> tuple[int, int, int] | None:
    """The size and the addresses of two tensors of one shape and dtype."""
    torch = sys.modules.get("torch")
    if torch is None or not type(input) is type(target) is torch.Tensor or input.dtype is not target.dtype:
        return None
    if forces_triton() or not (first := plain_address(input)) or not (second := plain_address(target)):
        return None
    is_small = 0 < (count := input.numel()) <= cpu.MOST_QUICK
    return (count, first, second) if is_small and input.shape == target.shape else None


@lru_cache(maxsize=64)
def _quick_search(dtype: Any, ours: Any, theirs: Any, right: bool, out_int32: bool) -> tuple[Any, ...] | None:
    """For boundaries of the shape `ours`, and values of the shape `theirs`."""
    (name, torch), size, count = (dtype_name(dtype), sys.modules["torch"]), math.prod(ours), math.prod(theirs)
    if name not in SEARCHABLE or not (ours and size and 0 < count <= cpu.KEYS_PER_TASK) or ours[-1] >= 1 << 31:
        return None
    if len(ours) != 1 and (len(ours) != len(theirs) or ours[:-1] != theirs[:-1]):
        return None
    rows, index_dtype = size // ours[-1], torch.int32 if out_int32 else torch.int64
    kernels = cpu.search_kernels(name, dtype.itemsize, right, index_dtype.itemsize)
    # Of torch's ways to make a tensor, copying another's description has the least to parse.
    template = torch.empty(theirs, dtype=index_dtype, device="cpu")
    return *kernels, rows, ours[-1], count // rows, size * dtype.itemsize, template


@lru_cache(maxsize=64)
def _quick_loss(dtype: Any, reduction: str, knee: float, is_huber: bool) -> tuple[Any, Any, bool] | None:
    """Return the kernel, a function that allocates its result, and whether autocast would widen the dtype."""
    name, curve, torch = dtype_name(dtype), cpu.curve_of(knee, is_huber), sys.modules["torch"]
    if name not in FLOATS or reduction not in ("mean", "sum") or not (add_up := cpu.quick_sum(name, curve)):
        return None
    return add_up, partial(torch.empty_like, torch.empty((), dtype=dtype, device="cpu")), dtype.itemsize == 2


@lru_cache(maxsize=64)
def _quick_gradients(dtype: Any, options: tuple[str, float, bool], wanted: tuple[bool, bool]) -> Any:
    return _quick_loss(dtype, *options) and cpu.quick_gradients(dtype_name(dtype), cpu.curve_of(*options[1:]), wanted)
