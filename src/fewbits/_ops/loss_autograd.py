"""The autograd rule of the smooth-L1 and Huber losses. Imported only when a tensor requires a gradient."""

from collections.abc import Callable
from typing import Any

import torch

from fewbits._ops.backends.shortcuts import small_loss_gradients
from fewbits._ops.eager.losses import plain_gradients, plain_loss


class Loss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Any, target: Any, options: tuple[str, float, bool], known: list[Any]) -> Any:
        """`known` may hold the loss already. In a list, autograd does not take it for an input."""
        context.save_for_backward(input, target)
        context.options = options
        return known.pop() if known else plain_loss(input, target, *options)

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor) -> tuple[Any, ...]:
        saved, options, wanted = context.saved_tensors, context.options, context.needs_input_grad[:2]
        quick = small_loss_gradients(upstream, saved[0], saved[1], options, wanted)
        return *(quick or _gradients(plain_gradients, upstream, saved, options, wanted)), None, None


#: `Loss.apply` without its Python wrapper, which unwraps functorch's tensors and takes longer than a small loss.
record: Callable[..., Any] = super(torch.autograd.Function, Loss).apply


def remember_loss(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def loss_backward(fused: Callable[..., Any], context: Any, upstream: torch.Tensor) -> tuple[Any, ...]:
    saved, wanted = context.saved_tensors, context.needs_input_grad[:2]
    return *_gradients(fused, upstream, saved, context.options, wanted), None, None, None


def _gradients(fused: Callable[..., Any], upstream: Any, saved: Any, options: Any, wanted: Any) -> list[Any]:
    # A gradient that will be differentiated in turn has to be made of torch's own operations.
    compute: Callable[..., Any] = _differentiable_gradients if torch.is_grad_enabled() else fused
    gradients = iter(compute(upstream, *saved, *options, list(wanted)))
    return [next(gradients) if is_wanted else None for is_wanted in wanted]


def _differentiable_gradients(
    upstream: Any, input: Any, target: Any, reduction: str, knee: float, is_huber: bool, wanted: list[bool]
) -> list[torch.Tensor]:
    difference = input.double() - target.double()
    slope = difference.clamp(-knee, knee) / (1 if is_huber else knee) if knee else difference.sign()
    gradient = (slope * upstream / (input.numel() if reduction == "mean" else 1)).to(input.dtype)
    return [result for result, is_wanted in zip((gradient, -gradient), wanted, strict=True) if is_wanted]
