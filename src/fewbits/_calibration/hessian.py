"""The second moments of a projection's inputs, which GPTQ calls the Hessian."""

import torch

#: Added to the diagonal, as a share of its mean. It keeps what is learnt from a few thousand tokens true of other
#: text, and the matrix invertible.
DAMPING = 0.4
_BAND = 256


class Hessian:
    def __init__(self, width: int) -> None:
        #: Only the part on and above the diagonal is summed, which halves the work.
        self._upper = torch.zeros(width, width)

    def add(self, rows: torch.Tensor) -> None:
        for start in range(0, len(self._upper), _BAND):
            self._upper[start : start + _BAND, start:].addmm_(rows[:, start : start + _BAND].T, rows[:, start:])

    def damped(self) -> tuple[torch.Tensor, float]:
        """The matrix in the unit in which its mean diagonal was 1, and that unit. It uses up the sums."""
        matrix, unit = self._upper, float(self._upper.diagonal().mean()) or 1.0
        for start in range(0, len(matrix), _BAND):
            matrix[start + _BAND :, start : start + _BAND] = matrix[start : start + _BAND, start + _BAND :].T
        if not matrix.div_(unit).sum().isfinite():
            raise ValueError("the model gives NaN or infinity on this text, so it cannot be calibrated")
        matrix.diagonal().add_(DAMPING)
        return matrix, unit
