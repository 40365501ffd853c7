"""Torch modules. Importing this imports torch."""

from typing import Any

import torch
from torch.nn.utils import parametrize

from fewbits._checkpoints.selection import Globs, as_globs
from fewbits._export.training import NarrowedAsExported, RoundedAsExported, round_as_exported
from fewbits._formats import Scheme, as_scheme
from fewbits._ops import fake_quantize, huber_loss, smooth_l1_loss
from fewbits._targets.registry import target_named

__all__ = ["FakeQuantize", "HuberLoss", "SmoothL1Loss", "add_fake_quantize", "remove_fake_quantize"]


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

    Put it before a layer for activations, or register it as a parametrization of the layer's weight. For weights
    that are to be exported, use `add_fake_quantize`: an export shares some scales between layers.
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


def add_fake_quantize(
    model: torch.nn.Module,
    scheme: str | Scheme,
    *,
    target: str = "compressed-tensors",
    pure: bool = False,
    include: Globs = None,
    exclude: Globs = None,
) -> list[str]:
    """Make the model compute with the weights that `export`, given the same arguments, would write. Return their names.

    Gradients pass straight through to the unrounded weights. Call `remove_fake_quantize` before saving the model.
    """
    globs = as_globs(include, "include"), as_globs(exclude, "exclude")
    return round_as_exported(model, scheme, target_named(target), *globs, pure=pure)


def remove_fake_quantize(model: torch.nn.Module) -> None:
    """Give the model its unrounded weights back, under their usual names. An export rounds them as training did."""
    ours = (FakeQuantize, RoundedAsExported, NarrowedAsExported)
    for module in list(model.modules()):
        for attribute, steps in list(getattr(module, "parametrizations", {}).items()):
            if all(isinstance(step, ours) for step in steps):
                parametrize.remove_parametrizations(module, attribute, leave_parametrized=False)
