"""How torch multiplies matrices while a model runs. Measured on Zen 4, in GFLOP/s a core: MKL's float32 products 49,
oneDNN's 83, and bfloat16 ones 160."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from fewbits._engines.memory import says_out_of_memory
from fewbits._ops.torch_threads import torchs_threads
from fewbits._words import cause_of


@contextmanager
def running(device: torch.device) -> Iterator[None]:
    """Compute in float32 without gradients, with new tensors on `device`, and our kernels on torch's threads."""
    with ExitStack() as stack:
        for context in (torch.inference_mode(False), torch.no_grad(), float32(device), torchs_threads()):
            stack.enter_context(context)
        if device != torch.get_default_device():
            stack.enter_context(device)
        # If bfloat16 is allowed, torch hands float32 products to oneDNN. Without AMX, that keeps all their bits.
        if _has_avx512_bfloat16() and not torch.cpu._is_amx_tile_supported():
            settings: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
            stack.callback(setattr, settings, "fp32_precision", settings.fp32_precision)
            settings.fp32_precision = "bf16"
        with memory_errors():
            yield


@contextmanager
def memory_errors() -> Iterator[None]:
    """Raise MemoryError where torch runs out of memory, so that it is not taken for a fault of the model or of ours."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or says_out_of_memory(str(error)):
            raise MemoryError(cause_of(error)) from error
        raise


def gains_from_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return _has_avx512_bfloat16()


def bfloat16(device: torch.device, *, allowed: bool = True) -> AbstractContextManager[Any]:
    """Multiply in bfloat16, where that is faster."""
    is_on = allowed and gains_from_bfloat16(device)
    return torch.autocast(device.type, torch.bfloat16, enabled=is_on, cache_enabled=False)


def float32(device: torch.device) -> AbstractContextManager[Any]:
    """Turn autocast off, so that products of float32 tensors stay in float32."""
    return torch.autocast(device.type, enabled=False)


def _has_avx512_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.cpu._is_avx512_bf16_supported())
