"""The autograd rule of the smooth-L1 and Huber losses. Imported only when a tensor requires a gradient."""

from collections.abc import Callable
from typing import Any

import torch

from fewbits._ops.eager.losses import plain_gradients, plain_loss


class Loss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> Any:
        remember_loss(context, arguments, None)
        return plain_loss(*arguments)

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor) -> tuple[Any, ...]:
        return loss_backward(plain_gradients, context, upstream)


def remember_loss(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def loss_backward(fused: Callable[..., Any], context: Any, upstream: torch.Tensor) -> tuple[Any, ...]:
    wanted = list(context.needs_input_grad[:2])
    # A gradient that will be differentiated in turn has to be made of torch's own operations.
    compute: Callable[..., Any] = _differentiable_gradients if torch.is_grad_enabled() else fused
    gradients = iter(compute(upstream, *context.saved_tensors, *context.options, wanted))
    return *(next(gradients) if is_wanted else None for is_wanted in wanted), None, None, None


def _differentiable_gradients(
    upstream: Any, input: Any, target: Any, reduction: str, knee: float, is_huber: bool, wanted: list[bool]
) -> list[torch.Tensor]:
    difference = input.double() - target.double()
    slope = difference.clamp(-knee, knee) / (1 if is_huber else knee) if knee else difference.sign()
    gradient = (slope * upstream / (input.numel() if reduction == "mean" else 1)).to(input.dtype)
    return [result for result, is_wanted in zip((gradient, -gradient), wanted, strict=True) if is_wanted]
