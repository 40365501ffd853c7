"""The public smooth-L1 and Huber losses: their checks, broadcasting and type promotion."""

from __future__ import annotations

import math
import sys
import warnings
from functools import cache
from typing import Any

import numpy as np

from fewbits._arrays import (
    FLOATS,
    as_reals,
    is_compiling,
    is_tensor,
    numpy_dtype,
)
from fewbits._ops.backends.shortcuts import small_loss
from fewbits._ops.eager.losses import plain_loss

_REDUCTIONS = ("none", "mean", "sum")


def smooth_l1_loss(input: Any, target: Any, *, reduction: str = "mean", beta: float = 1.0) -> Any:
    """With z = |input - target|: z^2 / (2 beta) where z < beta, else z - beta / 2. As torch's, in one pass.

    `reduction` is "mean", "sum" or "none". Shapes broadcast. A `beta` of 0 gives the L1 loss.
    """
    if not beta >= 0:
        raise ValueError(f"beta must not be negative or NaN, but is {beta}")
    return _loss(input, target, reduction, float(beta), False)


def huber_loss(input: Any, target: Any, *, reduction: str = "mean", delta: float = 1.0, weight: Any = None) -> Any:
    """`delta` times `smooth_l1_loss` with that `beta`, in `input`'s dtype. As torch's, in one pass.

    `weight`, of `input`'s shape, multiplies each loss; the mean still divides by their number.
    """
    if not delta > 0:
        raise ValueError(f"delta must be positive, but is {delta}")
    if weight is None:
        loss = _loss(input, target, reduction, float(delta), True)
        return _narrowed(loss, input.dtype) if input.dtype != target.dtype and _is_floating(input) else loss
    _check_reduction(reduction)
    if weight.shape != input.shape:
        raise ValueError(f"weight has shape {tuple(weight.shape)}, but input has {tuple(input.shape)}")
    if not _is_all_16_bit(input, target, weight):
        return _reduced(_loss(input, target, "none", float(delta), True) * weight, reduction)
    # In 16 bits a loss could overflow before its weight brings it back into range.
    wide = input.float() if is_tensor(input) else input.astype(np.float32)
    return _narrowed(_reduced(_loss(wide, target, "none", float(delta), True) * weight, reduction), input.dtype)


def _is_floating(operand: Any) -> bool:
    return "float" in str(operand.dtype)


def _is_all_16_bit(input: Any, *others: Any) -> bool:
    """Whether `input` is of a 16-bit float dtype, and no other operand of another float dtype."""
    is_narrow = _is_floating(input) and input.dtype.itemsize == 2
    return is_narrow and all(other.dtype == input.dtype for other in others if _is_floating(other))


def _reduced(losses: Any, reduction: str) -> Any:
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def _narrowed(loss: Any, dtype: Any) -> Any:
    if is_tensor(loss):
        return loss if _is_autocast(loss) else loss.to(dtype)
    with np.errstate(over="ignore"):
        return loss.astype(dtype)


def _loss(input: Any, target: Any, reduction: str, knee: float, is_huber: bool) -> Any:
    is_compiled = is_compiling()
    if not is_compiled and (quick := small_loss(input, target, reduction, knee, is_huber)) is not None:
        if (input.requires_grad or target.requires_grad) and sys.modules["torch"].is_grad_enabled():
            return _autograd().record(input, target, (reduction, knee, is_huber), [quick])
        return quick
    _check_reduction(reduction)
    if not (is_tensor(input) and is_tensor(target)):
        return plain_loss(*_aligned_arrays(input, target), reduction, knee, is_huber)
    torch, dtype = sys.modules["torch"], input.dtype
    is_wide = dtype is torch.float32 or dtype is torch.float64
    is_ready = is_wide or ((dtype is torch.bfloat16 or dtype is torch.float16) and not _is_autocast(input))
    if not is_ready or dtype is not target.dtype or input.shape != target.shape:
        input, target = _aligned_tensors(torch, input, target)
    if is_compiled:
        from fewbits._ops import custom_ops

        return custom_ops.loss(input, target, reduction, knee, is_huber)
    if (input.requires_grad or target.requires_grad) and torch.is_grad_enabled():
        return _autograd().Loss.apply(input, target, (reduction, knee, is_huber), [])
    return plain_loss(input, target, reduction, knee, is_huber)


@cache
def _autograd() -> Any:
    from fewbits._ops import loss_autograd

    return loss_autograd


def _is_autocast(tensor: Any) -> bool:
    device = "cpu" if tensor.is_cpu else tensor.device.type
    return device != "meta" and sys.modules["torch"].is_autocast_enabled(device)


def _check_reduction(reduction: str) -> None:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"unknown reduction {reduction!r}; valid ones: {', '.join(_REDUCTIONS)}")


def _aligned_tensors(torch: Any, input: Any, target: Any) -> tuple[Any, Any]:
    dtype = torch.promote_types(input.dtype, target.dtype)
    if dtype not in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"a loss needs floating values, not {input.dtype} and {target.dtype}")
    if dtype is not torch.float64 and _is_autocast(input):  # As torch's own losses do.
        dtype = torch.float32
    input, target = input.to(dtype), target.to(dtype)
    if input.shape == target.shape:
        return input, target
    if not is_compiling():
        _check_broadcast(tuple(input.shape), tuple(target.shape))
    return tuple(torch.broadcast_tensors(input, target))


def _aligned_arrays(input: Any, target: Any) -> tuple[Any, Any]:
    arrays = as_reals(input, "input"), as_reals(target, "target")
    if arrays[0].is_torch or arrays[1].is_torch:
        raise TypeError("input and target must both be NumPy arrays, or both torch tensors")
    floats = {array.dtype for array in arrays if array.is_floating}
    if not floats or not floats <= {*FLOATS}:
        raise TypeError(f"a loss needs one of {', '.join(FLOATS)}, not {arrays[0].dtype} and {arrays[1].dtype}")
    if arrays[0].dtype != arrays[1].dtype:
        dtype = numpy_dtype(min(floats) if len(floats) == 1 else "float64" if "float64" in floats else "float32")
        input, target = input.astype(dtype, copy=False), target.astype(dtype, copy=False)
    if input.shape == target.shape:
        return input, target
    shape = _check_broadcast(input.shape, target.shape)
    return np.broadcast_to(input, shape), np.broadcast_to(target, shape)


def _check_broadcast(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    try:
        shape = np.broadcast_shapes(first, second)
    except ValueError:
        raise ValueError(f"input of shape {first} and target of shape {second} do not broadcast") from None
    # Both growing, as a column against a row, is nearly always a mistake.
    if math.prod(shape) > max(math.prod(first), math.prod(second)):
        warnings.warn(f"input of shape {first} and target of shape {second} broadcast to {shape}", stacklevel=5)
    return shape
