"""Two helpers of `torch.compile`'s generated code, which save a small call a third of its time.

They are not public, so each has a slower stand-in for a torch that lacks it.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any


def guard_for(*tensors: Any) -> Callable[..., bool]:
    """Return a quick test of whether other objects are like these tensors. It may say no when they are.

    It compares their class, dtype, device, shape, strides and dispatch keys, which show a lazy negation and whether
    autocast is on. It does not look at their storage, and keeps no tensor alive.
    """
    try:
        guards = sys.modules["torch"]._C._dynamo.guards
        guard = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        check: Callable[..., bool] = guard.check
    except (AttributeError, TypeError):
        return lambda *others: False
    return check


def scalar_allocator(dtype: Any) -> Callable[[], Any]:
    """Return a function that makes an uninitialized 0-d CPU tensor."""
    torch = sys.modules["torch"]
    try:
        allocate = partial(torch._C._dynamo.guards._empty_strided_cpu, (), (), dtype)
        allocate()
    except (AttributeError, TypeError):
        return partial(torch.empty, (), dtype=dtype, device="cpu")
    return allocate
