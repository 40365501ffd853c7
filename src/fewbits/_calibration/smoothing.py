"""Channel scales that move outliers out of a projection's inputs, where the runtime rounds those too.

The idea is that of "SmoothQuant" (Xiao and others, 2023). In place of its formula, the scales minimize an estimate of
the output's error. A block's rounding noise goes with the square of its largest value, and reaches the output through
what those values are multiplied by. That holds for inputs and weights alike, and is convex in the scales' logarithms.
"""

from typing import NamedTuple

import torch

from fewbits._calibration.repair import Observation
from fewbits._formats import E4M3, ActivationScheme, Integer

_STEPS = 24
#: What the weights' noise counts for beside the inputs', since GPTQ makes up for much of it.
_WEIGHTS_SHARE = 0.4
#: Every column is taken to reach this share of its matrix's usual size, since other text may wake a quiet channel.
_FLOOR = 0.3


class _Operand(NamedTuple):
    """The inputs or the weights, as [blocks, rows, columns of a block]."""

    powered: torch.Tensor
    exponent: int

    @classmethod
    def of(cls, matrix: torch.Tensor, block: int, exponent: int) -> "_Operand":
        # Float64 holds the powers of massive activations.
        powered = _floored(matrix.square()).double().pow_(exponent // 2)
        return cls(powered.unflatten(1, (-1, block)).transpose(0, 1).contiguous(), exponent)

    def noise(self, factors: torch.Tensor) -> torch.Tensor:
        """For each block of columns, once they are multiplied by `factors`. A norm stands in for the largest value."""
        sums = self.powered @ factors.double().pow(self.exponent).view(len(self.powered), -1, 1)
        return sums.pow(2 / self.exponent).mean((1, 2)).float()


def _floored(squares: torch.Tensor) -> torch.Tensor:
    usual = squares.view(-1, squares.shape[-1]).mean(0).median()
    return squares + (_FLOOR**2 * usual).clamp(min=1e-12)


def _unit(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.square().mean().sqrt().clamp(min=1e-30)


def has_shared_noise(scheme: ActivationScheme) -> bool:
    """In FP8, a value's error goes with its own size, whatever its neighbours are."""
    return scheme.rounding.format.element != E4M3


def smoothing_scales(
    scheme: ActivationScheme, seen: Observation, weights: torch.Tensor, reach: torch.Tensor, channels: torch.Tensor
) -> torch.Tensor:
    """What each channel's inputs should be divided by.

    `weights` is [rows, columns], each row times what it counts for. `reach` is what a squared error in each column of
    the inputs costs. `channels` has each column's channel.
    """
    format, inputs = scheme.rounding.format, seen.inputs.float() * (1 if seen.weights is None else seen.weights)
    # The noise of a float's small values is smaller too, so its largest value matters less than an integer's.
    block, exponent = format._block_in(inputs.shape[1]), 8 if isinstance(format.element, Integer) else 4
    power, reach = (_floored((each / each.mean()).nan_to_num(1)) for each in (inputs.square().mean(0), reach))
    # Under a static scale, every token's noise goes with the largest value of all.
    rounded = seen.inputs.abs().amax(0, keepdim=True).float() if format.block == "tensor" else inputs
    of_inputs, of_weights = (
        _Operand.of(each, block, exponent) for each in (rounded / _unit(inputs), weights / _unit(weights))
    )

    def in_blocks(costs: torch.Tensor) -> torch.Tensor:
        return costs.view(-1, block).sum(1)

    logs = torch.zeros(int(channels.max()) + 1)
    for _ in range(_STEPS):
        with torch.enable_grad():
            # Apart, so that the gradients tell what pulls a scale down from what pulls it up.
            ends = logs.clone().requires_grad_(), logs.neg().requires_grad_()
            up, down = (each.exp()[channels] for each in ends)
            loss = of_inputs.noise(down) @ in_blocks(reach * up**2)
            loss = loss + _WEIGHTS_SHARE * of_weights.noise(up) @ in_blocks(power * down**2)
            lowering, raising = torch.autograd.grad(loss, ends)
        logs = logs + (raising / lowering).log().nan_to_num(0, 0, 0) / (exponent + 2)
        logs = (logs - logs.mean()).clamp(-5, 5)
    return logs.exp()
