"""Autograd rules. Imported only once a tensor that requires a gradient turns up."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fewbits._ops.losses import plain_gradients, plain_loss


class StraightThrough(torch.autograd.Function):
    """The value of `result()`, with the gradient of `x` itself."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, result: Callable[[], torch.Tensor]) -> torch.Tensor:
        # A tensor passed as an argument would come back as a view, which may not be changed in place.
        return result()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def reparametrized(law: str, parameters: Sequence[Any], samples: torch.Tensor, generator: Any) -> Any:
    """Return `samples`, with the gradient that they have at fixed random bits. `generator` is at those bits again.

    The float64 arithmetic runs on the generator's device, since that of the samples may lack float64.
    """
    redraw, device = getattr(generator, law), generator.device
    first, *others = (
        each.to(device).double() if torch.is_tensor(each) else torch.tensor(each, dtype=torch.float64, device=device)
        for each in parameters
    )
    options = {"size": samples.shape, "dtype": torch.promote_types(samples.dtype, torch.float32)}
    if law == "gamma":
        values = _StandardGamma.apply(first.expand(samples.shape), redraw(first.detach(), **options)) * others[0]  # type: ignore[no-untyped-call]
    elif law == "uniform":
        values = torch.lerp(first, others[0], redraw(**options).double())
    else:
        values = redraw(**options) * first if law == "exponential" else redraw(**options) * others[0] + first
    if values.device != samples.device:
        values = values.to(samples.dtype).to(samples.device)
    return StraightThrough.apply(values, lambda: samples)  # type: ignore[no-untyped-call]


class _StandardGamma(torch.autograd.Function):
    """Implicit reparametrization: a sample moves with the shape so that its quantile stays."""

    @staticmethod
    def forward(context: Any, shape: torch.Tensor, samples: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(shape, samples)
        return samples.to(torch.float64, copy=True)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, None]:
        shape, samples = context.saved_tensors
        return upstream * torch._standard_gamma_grad(shape, samples.double()).where(samples > 0, 0), None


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
