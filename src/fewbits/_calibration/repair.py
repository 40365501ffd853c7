"""Moving a weight so that it makes up for the error of the layers before it.

The method is that of "Quantization Error Propagation" (Arai and Ichikawa, 2025): a step toward the least-squares fit
of the original model's outputs, from the quantized model's inputs.
"""

import torch

from fewbits._calibration.gptq import Factored
from fewbits._calibration.observing import Observation

#: How far a weight moves toward that fit.
_STEP = 0.5


class Repair:
    """For one group of projections, the sums of their inputs times the shortfall in their inputs or outputs."""

    def __init__(self, first_weight: torch.Tensor) -> None:
        self._weight = first_weight
        self._of_inputs: torch.Tensor | None = None
        self._of_outputs: torch.Tensor | None = None

    def add(self, seen: Observation) -> None:
        if seen.original_inputs is not None:
            self._of_inputs = _added(self._of_inputs, seen.inputs, seen.original_inputs.sub_(seen.inputs))
        elif seen.wanted_outputs is not None:
            shortfall = seen.wanted_outputs.addmm_(seen.inputs, self._weight.T, alpha=-1)
            self._of_outputs = _added(self._of_outputs, seen.inputs, shortfall)

    def applied(self, weight: torch.Tensor, hessian: Factored, unit: float) -> torch.Tensor:
        if self._of_inputs is not None:
            return weight + hessian.solve(self._of_inputs @ weight.T).T * (_STEP / unit)
        if self._of_outputs is not None and weight is self._weight:
            return weight + hessian.solve(self._of_outputs).T * (_STEP / unit)
        return weight


def _added(total: torch.Tensor | None, inputs: torch.Tensor, shortfall: torch.Tensor) -> torch.Tensor:
    return inputs.T @ shortfall if total is None else total.addmm_(inputs.T, shortfall)
