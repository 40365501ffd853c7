"""The Metal kernel for Apple's GPUs. There is only one: `searchsorted`."""

import warnings
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
import torch

from fewbits._kernels import cpu
from fewbits._words import cause_of

__all__ = ["can_search", "searchsorted"]

_INFINITIES = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80, torch.float32: 0x7F800000, torch.float64: 0x7FF << 52}
#: A thread's number has 32 bits.
_MOST_KEYS = (1 << 32) - 1


def can_search(boundaries: Any, keys: Any) -> bool:
    return bool(boundaries.dtype == keys.dtype and keys.numel() <= _MOST_KEYS and _is_right(boundaries.device))


def searchsorted(boundaries: Any, keys: Any, sorter: Any, right: bool, out: Any) -> None:
    """All tensors are dense and not empty."""
    length, count = boundaries.shape[-1], keys.numel()
    numbers = count, count // (boundaries.numel() // length), length, sorter is not None, right
    kind = _INFINITIES.get(keys.dtype, 0), keys.dtype.is_signed
    search = getattr(_library(), f"search_{keys.itemsize}_{out.itemsize}")
    search(out, boundaries, keys, boundaries if sorter is None else sorter, *map(int, numbers + kind), threads=count)


@cache
def _library() -> Any:
    return torch.mps.compile_shader(files(__name__).joinpath("binary_search.metal").read_text(encoding="ascii"))


@cache
def _is_right(device: torch.device) -> bool:
    """The kernel is tested as C++, but not by Apple's compiler, so each process checks it once."""
    try:
        fault = (
            None
            if all(_agrees(device, dtype) for dtype in ("float32", "float16", "int64", "uint8"))
            else "wrong results"
        )
    except Exception as error:  # Whatever the compiler or the driver raises.
        fault = cause_of(error)
    if fault:
        warnings.warn(f"fewbits' Metal kernel failed its check ({fault}), so searches go through the CPU", stacklevel=2)
    return fault is None


def _agrees(device: torch.device, dtype: str) -> bool:
    awkward = [np.nan, -0.0, 1e-45, -np.inf] if "float" in dtype else []
    values = np.array([[*range(-90, 90, 7), *awkward], [*range(0, 130, 5), *awkward]]).astype(dtype)[:, ::-1].copy()
    keys, order = np.concatenate([values, values[::-1]], axis=1), np.argsort(values, kind="stable")
    given = [torch.from_numpy(array).to(device) for array in (values, keys, order)]
    for right, index in ((False, torch.int64), (True, torch.int32)):
        cpu.searchsorted(np.sort(values), keys, dtype, right, expected := np.empty(keys.shape, np.int64))
        searchsorted(given[0], given[1], given[2], right, found := torch.empty(keys.shape, dtype=index, device=device))
        if not np.array_equal(found.cpu().numpy(), expected):
            return False
    return True
