"""How torch multiplies matrices while a model runs. Measured on Zen 4, in GFLOP/s a core: MKL's float32 products 49,
oneDNN's 83, and bfloat16 ones 160."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from fewbits._engines.int16_autocast import int16_autocast
from fewbits._engines.memory import reuse_freed_memory, says_out_of_memory
from fewbits._ops.products import has_int16_products
from fewbits._ops.torch_threads import torchs_threads
from fewbits._words import cause_of

#: Its settings have no types.
_BACKENDS: Any = torch.backends


@contextmanager
def running(device: torch.device) -> Iterator[None]:
    """Compute in float32 without gradients, with new tensors on `device`, and our kernels on torch's threads."""
    reuse_freed_memory()
    with ExitStack() as stack:
        for context in (torch.inference_mode(False), torch.no_grad(), float32(device), torchs_threads()):
            stack.enter_context(context)
        if device != torch.get_default_device():
            stack.enter_context(device)
        if device.type != "cpu":
            stack.enter_context(_without_tf32())
            # torch keeps the memory of freed tensors, and llama.cpp may need it next.
            stack.callback(torch.cuda.empty_cache)
        # If bfloat16 is allowed, torch hands float32 products to oneDNN. Without AMX, that keeps all their bits.
        if _has_avx512_bfloat16() and not torch.cpu._is_amx_tile_supported():
            stack.enter_context(_fp32_precision(_BACKENDS.mkldnn.matmul, "bf16"))
        with memory_errors():
            yield


@contextmanager
def _without_tf32() -> Iterator[None]:
    """TF32 keeps 10 of float32's 23 bits: too few for a Hessian, or for the KL of an 8-bit model.

    torch has it on for convolutions, and a caller or a container may have it on for products.
    """
    with ExitStack() as stack:
        stack.enter_context(_fp32_precision(_BACKENDS.cudnn.conv, "ieee"))
        if _BACKENDS.cuda.matmul.fp32_precision == "tf32":
            # torch has an older and a newer setting, and raises if they disagree. So use the one that the caller did.
            try:
                older_setting = torch.get_float32_matmul_precision()
            except RuntimeError:
                stack.enter_context(_fp32_precision(_BACKENDS.cuda.matmul, "ieee"))
            else:
                # The older one also sets the CPU's.
                stack.enter_context(_fp32_precision(_BACKENDS.mkldnn.matmul, "ieee"))
                stack.callback(torch.set_float32_matmul_precision, older_setting)
                torch.set_float32_matmul_precision("highest")
        yield


@contextmanager
def _fp32_precision(settings: Any, precision: str) -> Iterator[None]:
    earlier = settings.fp32_precision
    settings.fp32_precision = precision
    try:
        yield
    finally:
        settings.fp32_precision = earlier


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


@contextmanager
def low_precision(device: torch.device, *, allowed: bool = True) -> Iterator[None]:
    """Multiply in bfloat16 or else in int16, where either is faster."""
    in_int16 = allowed and has_int16_products(device) and not gains_from_bfloat16(device)
    with bfloat16(device, allowed=allowed), int16_autocast(enabled=in_int16):
        yield


def float32(device: torch.device) -> AbstractContextManager[Any]:
    """Turn autocast off, so that torch's products of float32 tensors stay in float32."""
    return low_precision(device, allowed=False)


def _has_avx512_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.cpu._is_avx512_bf16_supported())
