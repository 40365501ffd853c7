"""The CPU backend's fast paths for small, dense tensors, where making NumPy views would take longer than the kernel.

Each passes addresses straight to the kernel. For any other call, mistakes included, it returns None and raises nothing,
so the op's general path remains the only one that validates. What follows from dtypes and shapes is worked out once.
"""

import math
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fewbits._arrays import FLOATS, dtype_name, plain_address
from fewbits._kernels import cpu
from fewbits._kernels.arithmetic.curves import SMALLEST_SAFE_MEAN
from fewbits._ops.backends import forces_triton
from fewbits._ops.backends.cpu import SEARCHABLE
from fewbits._ops.backends.torch_internals import guard_for, scalar_allocator


class _LossCall(NamedTuple):
    """How to compute a reduced loss of any two tensors that pass `fits`."""

    fits: Callable[[Any, Any], bool]
    values: int
    itemsize: int
    add_up: Callable[..., float]
    make_scalar: Callable[[], Any]


#: The latest call with each shape and options. To ask torch about each property again takes longer than the kernel.
_loss_calls: dict[tuple[Any, ...], _LossCall] = {}
_MOST_LOSS_CALLS = 64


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
    torch = sys.modules.get("torch")
    if torch is None or type(input) is not torch.Tensor:
        return None
    try:
        call = _loss_calls.get((input.shape, reduction, knee, is_huber))
    except RuntimeError:  # A nested tensor has no shape.
        return None
    if call is None or not call.fits(input, target):
        call = _new_loss_call(input, target, reduction, knee, is_huber)
    if call is None or forces_triton():
        return None
    _, count, itemsize, add_up, make_scalar = call

    # A storage may have been freed or cut short, which no guard sees.
    if input.untyped_storage().nbytes() < (input.storage_offset() + count) * itemsize:
        return None
    if target.untyped_storage().nbytes() < (target.storage_offset() + count) * itemsize:
        return None
    result = make_scalar()
    divisor = count if reduction == "mean" else 1
    total = add_up(count, input.data_ptr(), target.data_ptr(), divisor, result.data_ptr())
    return result if count * SMALLEST_SAFE_MEAN <= total < math.inf else None


def _new_loss_call(input: Any, target: Any, reduction: str, knee: float, is_huber: bool) -> _LossCall | None:
    if not (pair := _small_pair(input, target)) or not (quick := _quick_loss(input.dtype, reduction, knee, is_huber)):
        return None
    if input.itemsize == 2 and sys.modules["torch"].is_autocast_enabled("cpu"):  # The result is then float32.
        return None
    if len(_loss_calls) >= _MOST_LOSS_CALLS:
        _loss_calls.clear()
    call = _LossCall(guard_for(input, target), pair[0], input.itemsize, *quick)
    _loss_calls[input.shape, reduction, knee, is_huber] = call
    return call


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
def _quick_loss(dtype: Any, reduction: str, knee: float, is_huber: bool) -> tuple[Any, Any] | None:
    """Return the kernel, and a function that allocates its result."""
    name = dtype_name(dtype)
    if name not in FLOATS or reduction not in ("mean", "sum"):
        return None
    add_up = cpu.quick_sum(name, cpu.curve_of(knee, is_huber))
    return (add_up, scalar_allocator(dtype)) if add_up else None


@lru_cache(maxsize=64)
def _quick_gradients(dtype: Any, options: tuple[str, float, bool], wanted: tuple[bool, bool]) -> Any:
    return _quick_loss(dtype, *options) and cpu.quick_gradients(dtype_name(dtype), cpu.curve_of(*options[1:]), wanted)
