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
    "uses_triton",
]

CPU: Backend = CpuBackend()

_VARIABLE = "FEWBITS_BACKEND"
_KEY = _VARIABLE.encode()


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
    """Return the backend, or one that goes through the CPU if it has no kernels for ggml's types among `schemes`."""
    if backend.kernel_device is None or not any(scheme.format._is_ggml for scheme in schemes):
        return backend
    from fewbits._ops.backends.copying import CopyingBackend

    return CopyingBackend(backend.device)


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
    if (chosen := _chosen()) != "triton" or kind == "cuda":
        return kind == "cuda" and chosen != "cpu"
    if not _triton_kernels().IS_INTERPRETED or device.type != "cpu":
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
    """Return the name of the device on which Triton should work on a checkpoint, or None for the CPU's kernels."""
    if device is None or (str(device) == "cpu" and not forces_triton()):
        return None
    if not uses_triton(found := checked_device(device)):
        if found.type != "cpu" and not _chosen():
            raise ValueError(f"fewbits quantizes on CUDA and ROCm devices, not on {device}; leave the device out")
        return None
    _triton_kernels()
    return str(found)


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
            f"the GPU kernels need Triton ({error}): pip install triton, or set {_VARIABLE}=cpu to go through the CPU"
        ) from None
    return triton


def _chosen() -> str | None:
    return _parsed(getenv(_KEY))


@lru_cache(maxsize=8)
def _parsed(value: bytes | None) -> str | None:
    return one_of(os.fsdecode(value), ("cpu", "triton"), _VARIABLE) if value and value.strip() else None
