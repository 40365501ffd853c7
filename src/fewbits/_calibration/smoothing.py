"""Channel scales that move outliers out of a projection's inputs, where the runtime rounds those to integers.

The idea is that of "SmoothQuant" (Xiao and others, 2023). In place of its formula, the scales minimize an estimate of
the output's error. A row's rounding noise goes with the square of its largest value, and reaches the output through
what the row is multiplied by. That holds for inputs and weights alike, and is convex in the scales' logarithms.
"""

import torch

from fewbits._calibration.repair import Observation

_STEPS = 24
#: The norm that stands in for a row's largest value.
_NORM = 8
#: What the weights' noise counts for beside the inputs', since GPTQ makes up for much of it.
_WEIGHTS_SHARE = 0.4
#: Added to every square, as a share of the median column's, since other text may wake a quiet channel.
_FLOOR = 0.09


def smoothing_scales(
    seen: Observation, weights: torch.Tensor, costs: torch.Tensor, channels: torch.Tensor, *, is_static: bool
) -> torch.Tensor:
    """What each channel's inputs should be divided by.

    `weights` is [rows, columns], each row times what it counts for. `costs` is what a squared error in each column of
    the inputs costs. `channels` has each column's channel.
    """
    inputs = seen.inputs.float() * (1 if seen.weights is None else seen.weights)
    # Under a static scale, every token's noise goes with the largest value of all.
    rounded = seen.inputs.abs().amax(0, keepdim=True).float() if is_static else inputs
    # Float64 holds the powers of massive activations.
    of_inputs, of_weights = (
        _floored(rows.square(), whole.square().mean()).double().pow_(_NORM // 2)
        for rows, whole in ((rounded, inputs), (weights, weights))
    )
    powers, costs = (_floored(each[None], each.mean())[0].double() for each in (inputs.square().mean(0), costs))

    logs = torch.zeros(int(channels.max()) + 1).double()
    for _ in range(_STEPS):
        with torch.enable_grad():
            # Apart, so that the gradients tell what pulls a scale down from what pulls it up.
            ends = logs.clone().requires_grad_(), logs.neg().requires_grad_()
            up, down = (each.exp()[channels] for each in ends)
            loss = _noise(of_inputs, down) * (costs @ up**2)
            loss = loss + _WEIGHTS_SHARE * _noise(of_weights, up) * (powers @ down**2)
            lowering, raising = torch.autograd.grad(loss, ends)
        logs = logs + (raising / lowering).log().nan_to_num(0, 0, 0) / (_NORM + 2)
        logs = (logs - logs.mean()).clamp(-5, 5)
    return logs.exp().float()


def _floored(squares: torch.Tensor, unit: torch.Tensor) -> torch.Tensor:
    squares = squares / unit.clamp(min=1e-30)
    return squares.add_((_FLOOR * squares.mean(0).median()).clamp(min=1e-12))


def _noise(powered: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """Of the rows, once their columns are multiplied by `factors`."""
    return (powered @ factors.pow(_NORM)).pow(2 / _NORM).mean()
