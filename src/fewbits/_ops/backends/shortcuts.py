"""The CPU backend's fast paths for small, dense tensors, where making NumPy views would take longer than the kernel.

Each passes addresses straight to the kernel. For any other call, mistakes included, it returns None and raises nothing,
so the op's general path remains the only one that validates.
"""

import math
import sys
from functools import lru_cache, partial
from typing import Any

from fewbits._arrays import FLOATS, plain_pair
from fewbits._kernels import cpu
from fewbits._kernels.arithmetic.curves import SMALLEST_SAFE_MEAN
from fewbits._ops.backends import forces_triton
from fewbits._ops.backends.cpu import SEARCHABLE


def small_searchsorted(boundaries: Any, values: Any, right: bool, sorter: Any, out_int32: bool) -> Any:
    """Takes a third of the general path's time."""
    if not (plain := plain_pair(boundaries, values)) or forces_triton():
        return None
    (dtype, first, second), rows, shape, count = plain, boundaries.shape, values.shape, values.numel()
    if dtype not in SEARCHABLE or not (rows and rows[-1] and 0 < count <= cpu.KEYS_PER_TASK) or rows[-1] >= 1 << 31:
        return None
    if len(rows) != 1 and rows != shape and (len(rows) != len(shape) or tuple(rows)[:-1] != tuple(shape)[:-1]):
        return None
    torch, length, size = sys.modules["torch"], rows[-1], boundaries.numel()
    if sorter is not None:
        order = plain_pair(sorter, sorter)
        if not order or order[0] != "int64" or sorter.shape != rows:
            return None
        arranged = torch.empty_like(boundaries)
        if not cpu.arrange(first, order[1], size // length, length, boundaries.itemsize, first := arranged.data_ptr()):
            return None
    result = torch.empty_like(values, dtype=torch.int32 if out_int32 else torch.int64)
    cpu.search_small(first, length, size // length, second, count, dtype, right, result.data_ptr(), result.itemsize)
    return result


def small_loss(input: Any, target: Any, reduction: str, knee: float, is_huber: bool) -> Any:
    """At ten thousand values, the general path takes five times as long as the kernel."""
    if not (plain := plain_pair(input, target)) or not (quick := _quick_loss(plain[0], reduction, knee, is_huber)):
        return None
    (add_up, make_scalar, is_narrow), count = quick, input.numel()
    if input.requires_grad or target.requires_grad or count > cpu.MOST_QUICK or input.shape != target.shape:
        return None
    if (is_narrow and sys.modules["torch"].is_autocast_enabled("cpu")) or forces_triton():
        return None
    result = make_scalar()
    total = add_up(count, plain[1], plain[2], count if reduction == "mean" else 1, result.data_ptr())
    return result if 0 < count * SMALLEST_SAFE_MEAN <= total < math.inf else None


@lru_cache(maxsize=64)
def _quick_loss(dtype: str, reduction: str, knee: float, is_huber: bool) -> tuple[Any, Any, bool] | None:
    """Return the kernel, a function that allocates its result, and whether autocast would widen the dtype."""
    if (
        dtype not in FLOATS
        or reduction not in ("mean", "sum")
        or not (add_up := cpu.quick_sum(dtype, cpu.curve_of(knee, is_huber)))
    ):
        return None
    # Of torch's ways to make a 0-d tensor, this has the least to parse.
    torch = sys.modules["torch"]
    return (
        add_up,
        partial(torch.empty_like, torch.empty((), dtype=getattr(torch, dtype), device="cpu")),
        dtype.endswith("16"),
    )
