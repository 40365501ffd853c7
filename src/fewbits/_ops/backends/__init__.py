"""Choosing the `Backend` that runs a call: by its tensors' device, unless `FEWBITS_BACKEND` overrides that."""

import os
import sys
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from fewbits._arrays import is_tensor
from fewbits._environment import getenv
from fewbits._formats import Scheme, one_of
from fewbits._ops.backends.cpu import CpuBackend
from fewbits._ops.backends.protocol import Backend
from fewbits._progress import LOG
from fewbits._words import cause_of

__all__ = [
    "CPU",
    "Backend",
    "able_to_run",
    "backend_for",
    "backend_on",
    "checked_device",
    "common_device",
    "device_for_files",
    "forces_triton",
    "needs_device_backend",
    "rounds_on",
    "uses_triton",
]

CPU: Backend = CpuBackend()

_VARIABLE = "FEWBITS_BACKEND"
_KEY = _VARIABLE.encode()
#: The type of torch's devices for CUDA, and for ROCm too.
_GPU = "cuda"


def backend_for(x: Any, *others: Any) -> Backend:
    """Return the backend for an op on `x`. If that is not the CPU's, tensors among `others` must share `x`'s device."""
    if type(x) is np.ndarray or not needs_device_backend(x):
        return CPU
    device = x.device
    for other in others:
        if other is not None and getattr(other, "device", None) != device:
            return backend_on(common_device([x, *others]))
    return backend_on(device)


def backend_on(device: Any) -> Backend:
    """Return the backend for a torch device, or for NumPy arrays if it is None. Each is imported on first use."""
    if device is None:
        return CPU
    if uses_triton(device):
        return _triton_backend(device)
    if device.type == "cpu":
        return CPU
    if device.type == "mps" and not _chosen():
        from fewbits._ops.backends.metal import MetalBackend

        return MetalBackend(device)
    from fewbits._ops.backends.copying import CopyingBackend

    return CopyingBackend(device)


def able_to_run(backend: Backend, *schemes: Scheme) -> Backend:
    """Return the backend, or one that goes through the CPU if `schemes` has one of ggml's or MLX's types."""
    if backend.kernel_device is None or not any(scheme.format._has_records for scheme in schemes):
        return backend
    from fewbits._ops.backends.copying import CopyingBackend

    return CopyingBackend(backend.device)


def rounds_on(device: Any, *schemes: Scheme) -> bool:
    """Whether these schemes are rounded on the torch device itself, and not on copies."""
    return bool(device.type == "cpu") or able_to_run(backend_on(device), *schemes).kernel_device is not None


def needs_device_backend(x: Any) -> bool:
    """Whether `x` is a tensor that is not on the CPU, or any tensor while Triton is forced."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor) and (not x.is_cpu or forces_triton())


def forces_triton() -> bool:
    return _parsed(getenv(_KEY)) == "triton"


def common_device(operands: Iterable[Any]) -> Any:
    """Return the device that the tensor operands share, or None if there are none. A `Quantized` is its parts."""
    tensors = (part for each in operands for part in getattr(each, "_parts", [each]) if is_tensor(part))
    devices = list(dict.fromkeys(tensor.device for tensor in tensors))
    if len(devices) > 1:
        raise ValueError(f"the operands are on different devices, {devices[0]} and {devices[1]}: move one with .to()")
    return devices[0] if devices else None


def uses_triton(device: Any) -> bool:
    if (kind := device.type) == "meta":
        raise ValueError("a tensor on meta has no values to work on: load it onto a real device")
    chosen = _chosen()
    if chosen is None:
        return kind == _GPU and _has_triton()
    if chosen == "cpu":
        return False
    is_interpreted = _triton_kernels().IS_INTERPRETED
    if kind != _GPU and not (is_interpreted and kind == "cpu"):
        raise ValueError(
            f"{_VARIABLE}=triton needs CUDA or ROCm tensors, not {device}. Move them, or unset it; for CPU tensors, "
            "set TRITON_INTERPRET=1 before starting Python."
        )
    return True


def checked_device(device: Any) -> Any:
    """Return the torch device, with its index, or raise if it does not work here."""
    try:
        import torch
    except ImportError:
        raise ImportError("a device needs torch: install fewbits with its [torch] extra") from None
    try:
        found = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = cause_of(error).partition(". ")[0]
        raise ValueError(f"{device!r} is not a torch device that works here: {cause}") from None
    uses_triton(found)
    return found


def device_for_files(device: Any) -> str | None:
    """Return the name of the device that runs a model and, if it has Triton, rounds. None stands for the CPU."""
    if device is None or (str(device) == "cpu" and not forces_triton()):
        return None
    found = checked_device(device)
    if found.type == _GPU or uses_triton(found):
        return str(found)
    if found.type != "cpu":
        raise ValueError(f"fewbits quantizes on CUDA and ROCm devices, not on {device}; leave the device out")
    return None


@cache
def _has_triton() -> bool:
    """torch's builds for Windows come without it."""
    try:
        import triton  # noqa: F401
    except ImportError as error:
        LOG.warning(
            f"The GPU kernels need Triton ({cause_of(error)}), so fewbits rounds on the CPU. "
            f"A model still runs on the GPU. Set {_VARIABLE}=cpu to hide this note."
        )
        return False
    return True


@cache
def _triton_backend(device: Any) -> Backend:
    _triton_kernels()
    from fewbits._ops.backends.triton import TritonBackend

    return TritonBackend(device)


def _triton_kernels() -> Any:
    try:
        from fewbits._kernels import triton
    except ImportError as error:
        raise ImportError(
            f"the GPU kernels need Triton ({error}): pip install triton, or set {_VARIABLE}=cpu to round on the CPU"
        ) from None
    return triton


def _chosen() -> str | None:
    return _parsed(getenv(_KEY))


@lru_cache(maxsize=8)
def _parsed(value: bytes | None) -> str | None:
    return one_of(os.fsdecode(value), ("cpu", "triton"), _VARIABLE) if value and value.strip() else None
