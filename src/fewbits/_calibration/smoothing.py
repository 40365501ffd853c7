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
    """Return what each channel's inputs should be divided by.

    `weights` is [rows, columns], each row times what it counts for. `costs` is what a squared error in each column of
    the inputs costs. `channels` has each column's channel.
    """
    inputs = seen.inputs.float()
    if seen.token_weights is not None:
        inputs = inputs * seen.token_weights
    # Under a static scale, every token's noise goes with the largest value of all.
    input_rows = seen.inputs.abs().amax(0, keepdim=True).float() if is_static else inputs
    powered_inputs = _powered(input_rows, inputs.square().mean())
    powered_weights = _powered(weights, weights.square().mean())
    input_costs = _relative(costs)
    weight_costs = _relative(inputs.square().mean(0))

    log_scales = torch.zeros(int(channels.max()) + 1).double()
    for _ in range(_STEPS):
        with torch.enable_grad():
            # Two variables, so that the gradients tell what lowers a scale from what raises it.
            log_up = log_scales.clone().requires_grad_()
            log_down = log_scales.neg().requires_grad_()
            up = log_up.exp()[channels]
            down = log_down.exp()[channels]
            input_loss = _noise(powered_inputs, down) * (input_costs @ up**2)
            weight_loss = _WEIGHTS_SHARE * _noise(powered_weights, up) * (weight_costs @ down**2)
            lowering, raising = torch.autograd.grad(input_loss + weight_loss, (log_up, log_down))
        log_scales = log_scales + (raising / lowering).log().nan_to_num(0, 0, 0) / (_NORM + 2)
        log_scales = (log_scales - log_scales.mean()).clamp(-5, 5)
    return log_scales.exp().float()


def _powered(rows: torch.Tensor, mean_square: torch.Tensor) -> torch.Tensor:
    """Raise each value to the norm's power, in float64, which holds that of a massive activation."""
    return _floored(rows.square(), mean_square).double().pow_(_NORM // 2)


def _relative(costs: torch.Tensor) -> torch.Tensor:
    return _floored(costs[None], costs.mean())[0].double()


def _floored(squares: torch.Tensor, unit: torch.Tensor) -> torch.Tensor:
    squares = squares / unit.clamp(min=1e-30)
    floor = _FLOOR * squares.mean(0).median()
    return squares.add_(floor.clamp(min=1e-12))


def _noise(powered: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """Estimate the rows' mean rounding noise, once their columns are multiplied by `factors`."""
    return (powered @ factors.pow(_NORM)).pow(2 / _NORM).mean()
