"""Moving a weight so that it makes up for the error of the layers before it.

The method is that of "Quantization Error Propagation" (Arai and Ichikawa, 2025): a step toward the least-squares fit
of the original model's outputs, from the quantized model's inputs.
"""

from typing import NamedTuple

import torch

from fewbits._calibration.hessian import HessianCholesky

#: How far a weight moves toward that fit.
_STEP = 0.5


class Observation(NamedTuple):
    """Some tokens at one group of projections, as [tokens, width]."""

    #: What the group gets in the quantized model.
    inputs: torch.Tensor
    #: What each token counts for, as [tokens, 1].
    weights: torch.Tensor | None = None
    #: What the group got in the original model, if it got the same tokens there.
    original_inputs: torch.Tensor | None = None
    #: Instead, for a projection that ends a branch: the output, without bias, that would restore the residual stream.
    wanted_outputs: torch.Tensor | None = None


class Repair:
    """For one group, the sum of its inputs times what they lack: in its inputs, or if that is narrower its outputs."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        is_narrowing = len(weights) == 1 and len(weights[0]) <= weights[0].shape[1]
        self._weight, self._is_of_outputs = weights[0], is_narrowing
        self._sum: torch.Tensor | None = None

    def add(self, seen: Observation, weighted_inputs: torch.Tensor) -> None:
        """Its products are in bfloat16 wherever the layer's are, so each difference is taken before them."""
        if seen.wanted_outputs is not None:
            shortfall, self._is_of_outputs = seen.wanted_outputs - seen.inputs @ self._weight.T, True
        elif seen.original_inputs is not None:
            shortfall = seen.original_inputs - seen.inputs
            shortfall = shortfall @ self._weight.T if self._is_of_outputs else shortfall
        else:
            return
        product = weighted_inputs.T @ (shortfall if seen.weights is None else shortfall.mul_(seen.weights))
        self._sum = product.float() if self._sum is None else self._sum.add_(product)

    def applied(self, weights: list[torch.Tensor], hessian: HessianCholesky, unit: float) -> list[torch.Tensor]:
        if self._sum is None:
            return weights
        step = hessian.solve(self._sum).T.mul_(_STEP / unit)
        if self._is_of_outputs:
            return [step.add_(weight) if weight is self._weight else weight for weight in weights]
        return [torch.addmm(weight, weight, step) for weight in weights]
