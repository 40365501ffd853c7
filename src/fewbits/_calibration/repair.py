"""Moving a weight so that it makes up for the error of the layers before it.

The method is that of "Quantization Error Propagation" (Arai and Ichikawa, 2025): a step toward the least-squares fit
of the original model's outputs, from the quantized model's inputs.
"""

from typing import NamedTuple

import torch

from fewbits._calibration.hessian import HessianCholesky
from fewbits._ops.products import product

#: How far a weight moves toward that fit.
_STEP = 0.5


class Observation(NamedTuple):
    """Some tokens at one group of projections, as [tokens, width]."""

    #: What the group gets in the quantized model.
    inputs: torch.Tensor
    #: What each token counts for, as [tokens, 1].
    token_weights: torch.Tensor | None = None
    #: What the group got in the original model, if it got the same tokens there.
    original_inputs: torch.Tensor | None = None
    #: Instead, for a projection that ends a branch: the output, without bias, that would restore the residual stream.
    wanted_outputs: torch.Tensor | None = None


class Repair:
    """Sums a group's inputs times their shortfall: what the quantized model lacks there, beside the original.

    The shortfall is that of the inputs, or that of the outputs where those are given or are narrower.
    """

    def __init__(self, weights: list[torch.Tensor], *, may_be_of_outputs: bool = True) -> None:
        self._weight = weights[0]
        outputs, inputs = self._weight.shape
        self._is_of_outputs = may_be_of_outputs and len(weights) == 1 and outputs <= inputs
        self._sum: torch.Tensor | None = None

    def add(self, seen: Observation, weighted_inputs: torch.Tensor) -> None:
        # Products are in low precision wherever the layer's are, so each difference is taken before them.
        if seen.wanted_outputs is not None:
            self._is_of_outputs = True
            shortfall = seen.wanted_outputs - seen.inputs @ self._weight.T
        elif seen.original_inputs is not None:
            shortfall = seen.original_inputs - seen.inputs
            if self._is_of_outputs:
                shortfall = shortfall @ self._weight.T
        else:
            return
        if seen.token_weights is not None:
            shortfall.mul_(seen.token_weights)
        of_batch = weighted_inputs.T @ shortfall
        if self._sum is None:
            self._sum = of_batch.float()
        else:
            self._sum.add_(of_batch)

    def applied(
        self, weights: list[torch.Tensor], hessian: HessianCholesky, mean_diagonal: float
    ) -> list[torch.Tensor]:
        """Return the repaired weights. `mean_diagonal` is what the Hessian was divided by."""
        step = self.step(hessian, mean_diagonal)
        if step is None:
            return weights
        if self._is_of_outputs:
            return [step.add_(weight) if weight is self._weight else weight for weight in weights]
        return [product(weight, step).add_(weight) for weight in weights]

    def step(self, hessian: HessianCholesky, mean_diagonal: float) -> torch.Tensor | None:
        if self._sum is None:
            return None
        return hessian.solve(self._sum).T.mul_(_STEP / mean_diagonal)
