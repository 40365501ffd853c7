"""Torch modules. Importing this imports torch."""

from typing import Any

import torch

from fewbits._formats import Scheme, as_scheme
from fewbits._ops import fake_quantize, huber_loss, smooth_l1_loss

__all__ = ["FakeQuantize", "HuberLoss", "SmoothL1Loss"]


class SmoothL1Loss(torch.nn.SmoothL1Loss):
    """`torch.nn.SmoothL1Loss`, computed by `fewbits.smooth_l1_loss`."""

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> Any:
        return smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class HuberLoss(torch.nn.HuberLoss):
    """`torch.nn.HuberLoss`, computed by `fewbits.huber_loss`."""

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> Any:
        return huber_loss(input, target, reduction=self.reduction, delta=self.delta)


class FakeQuantize(torch.nn.Module):
    """Rounds its input to a scheme, with a straight-through gradient, for quantization-aware training.

    Put it before a layer for activations, or register it as a parametrization of the layer's weight.
    """

    def __init__(self, scheme: str | Scheme, *, axis: int = -1) -> None:
        super().__init__()
        self._spelling, self.axis = str(as_scheme(scheme)), axis

    @property
    def scheme(self) -> Scheme:
        return as_scheme(self._spelling)

    def forward(self, x: torch.Tensor) -> Any:
        return fake_quantize(x, self._spelling, axis=self.axis)

    def extra_repr(self) -> str:
        return f"{self._spelling!r}, axis={self.axis}"
