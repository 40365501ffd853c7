"""Which backend a call runs on. Its tensors' device decides, unless `FEWBITS_BACKEND` does."""

import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from fewbits._arrays import is_tensor
from fewbits._formats import one_of
from fewbits._words import cause_of

_VARIABLE = "FEWBITS_BACKEND"
_KEY = _VARIABLE if os.name == "nt" else _VARIABLE.encode()


def needs_device_backend(x: Any) -> bool:
    """Whether `x` is a tensor that the CPU's kernels cannot, or should not, work on where it is."""
    if type(x) is np.ndarray or not isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ())):
        return False
    return not x.is_cpu or forces_triton()  # type: ignore[union-attr]


def forces_triton() -> bool:
    try:
        # `os.environ.get` raises and catches twice for an unset name, which costs as much as a small call's kernel.
        if _KEY not in os.environ._data:  # type: ignore[attr-defined]
            return False
    except AttributeError:
        pass
    return _chosen() == "triton"


def elsewhere(function: Callable[..., Any]) -> Callable[..., Any]:
    """An array function, for tensors of which `needs_device_backend` is true."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        from fewbits._ops import device as ops

        # A tensor scale or a seed is one number, wherever it is kept.
        device = common_device([*arguments, *(value for key, value in keywords.items() if key != "tensor_scale")])
        own = partial(getattr(ops, function.__name__), *arguments, **keywords)
        if uses_triton(device):
            return own(kernels=triton_kernels())
        if function.__name__ == "searchsorted" and device.type == "mps" and not _chosen():
            from fewbits._kernels import metal

            if is_tensor(arguments[1]) and metal.can_search(*arguments):
                return own(kernels=metal)
        return ops.through_cpu(device, function, arguments, keywords)

    return call


def common_device(operands: Iterable[Any]) -> Any:
    """That of the tensors among them, or None. A `Quantized` counts as its parts."""
    tensors = (part for each in operands for part in getattr(each, "_parts", [each]) if is_tensor(part))
    devices = list(dict.fromkeys(tensor.device for tensor in tensors))
    if len(devices) > 1:
        raise ValueError(f"the operands are on different devices, {devices[0]} and {devices[1]}: move one with .to()")
    return devices[0] if devices else None


def uses_triton(device: Any) -> bool:
    if device.type == "meta":
        raise ValueError("a tensor on meta has no values to work on: load it onto a real device")
    if (chosen := _chosen()) != "triton" or device.type == "cuda":
        return device.type == "cuda" and chosen != "cpu"
    if not triton_kernels().IS_INTERPRETED or device.type != "cpu":
        raise ValueError(
            f"{_VARIABLE}=triton needs CUDA or ROCm tensors, not {device}. Move them, or unset it; for CPU tensors, "
            "set TRITON_INTERPRET=1 before starting Python."
        )
    return True


def triton_kernels() -> Any:
    try:
        from fewbits._kernels import triton
    except ImportError as error:
        raise ImportError(
            f"the GPU kernels need Triton ({error}): pip install triton, or set {_VARIABLE}=cpu to go through the CPU"
        ) from None
    return triton


def checked_device(device: Any) -> Any:
    """A torch device that exists here, with its index."""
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
    """The name of the device on which Triton should work on a checkpoint, or None for the CPU's kernels."""
    if device is None or (str(device) == "cpu" and not forces_triton()):
        return None
    if not uses_triton(found := checked_device(device)):
        if found.type != "cpu" and not _chosen():
            raise ValueError(f"fewbits quantizes on CUDA and ROCm devices, not on {device}; leave the device out")
        return None
    triton_kernels()
    return str(found)


def _chosen() -> str | None:
    value = os.environ.get(_VARIABLE, "")
    return one_of(value, ("cpu", "triton"), _VARIABLE) if value.strip() else None
