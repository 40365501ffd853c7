"""Straight-through and reparametrization gradients. Imported only when a tensor requires a gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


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
