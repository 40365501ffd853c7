"""The second moments of a projection's inputs, which GPTQ calls the Hessian, and their factors.

A 70B model's widest has 3.3 GB, so everything here works in place, and no more than two are ever held.
"""

from typing import NamedTuple

import torch

_BAND = 256


class HessianSum:
    """The sum of each row's outer product with itself, in float32."""

    def __init__(self, width: int) -> None:
        #: Only the part on and above the diagonal is summed, which halves the work.
        self._upper, self.count = torch.zeros(width, width), 0

    def add(self, rows: torch.Tensor) -> None:
        self.count += len(rows)
        for start in range(0, len(self._upper), _BAND):
            band, left, right = (
                self._upper[start : start + _BAND, start:],
                rows[:, start : start + _BAND].T,
                rows[:, start:],
            )
            band.addmm_(left, right) if rows.dtype == band.dtype else band.add_(left @ right)

    def normalized(self) -> tuple[torch.Tensor, float]:
        """The matrix in the unit in which its mean diagonal is 1, and that unit. This uses up the sums."""
        matrix, unit = self._upper, float(self._upper.diagonal().mean()) or 1.0
        for start in range(0, len(matrix), _BAND):
            matrix[start + _BAND :, start : start + _BAND] = matrix[start : start + _BAND, start + _BAND :].T
        if not matrix.div_(unit).sum().isfinite():
            raise ValueError("the model gives NaN or infinity on this text, so it cannot be calibrated")
        return matrix, unit


def damping(width: int, tokens: int) -> float:
    """What is added to a normalized Hessian's diagonal, so that what it learnt holds on other text.

    It grows as tokens get fewer, so an expert that sees next to none is rounded almost plainly.
    """
    return max(0.1, 3.5 * min(width, 1024) / max(tokens, 1))


class Sweep(NamedTuple):
    """The `feedback` and `factors` of a `Panel`, for all columns."""

    feedback: torch.Tensor
    factors: torch.Tensor


class HessianCholesky:
    """A damped Hessian H, in the order in which blocks of `block` columns are rounded. It uses up the given matrix."""

    def __init__(self, hessian: torch.Tensor, block: int) -> None:
        diagonal, self.block = hessian.diagonal().view(-1, block), block
        # Columns that matter most go first, while there are still others to make up for their error.
        self.block_order = (diagonal.log().mean(1) + diagonal.mean(1).log()).argsort(descending=True, stable=True)
        inside = diagonal.argsort(dim=1, descending=True, stable=True)
        self.order = (inside + torch.arange(0, len(hessian), block)[:, None])[self.block_order].flatten()
        backwards, self._ordered = self.order.flip(0), torch.empty_like(hessian)
        for rows, room in zip(backwards.split(_BAND), self._ordered.split(_BAND), strict=True):
            torch.index_select(hessian[rows], 1, backwards, out=room)
        torch.linalg.cholesky(self._ordered.T, out=hessian.T)
        #: The lower triangular L with L^T L = H, which is Cholesky's factor of the matrix read backwards.
        self._lower = _reversed_in_place(hessian)
        _reversed_in_place(self._ordered)
        #: What an error in each column costs, once the later columns have made up for it. In the weight's own order.
        self.importance = self._lower.diagonal().square()[self.order.argsort()]
        self._sweeps: list[Sweep] = []

    def solve(self, right: torch.Tensor) -> torch.Tensor:
        """H^-1 right. It must come before any `sweep`, which overwrites the factor."""
        assert not self._sweeps
        half = torch.linalg.solve_triangular(self._lower.T, right[self.order], upper=True)
        return torch.linalg.solve_triangular(self._lower, half, upper=False)[self.order.argsort()]  # type: ignore[no-any-return]

    def sweep(self, number: int) -> Sweep:
        """In the first, later blocks are still free to move. In the others, all but the one block are fixed."""
        if not self._sweeps:
            self._sweeps.append(self._into_sweep(self._lower, self._own_blocks(self._lower).mT))
        if number and len(self._sweeps) < 2:
            upper = torch.linalg.cholesky(self._own_blocks(self._ordered).flip(1, 2)).flip(1, 2)
            self._sweeps.append(self._into_sweep(self._ordered, upper))
        return self._sweeps[min(number, 1)]

    def _into_sweep(self, matrix: torch.Tensor, upper: torch.Tensor) -> Sweep:
        """Each block's rows are divided by its own part of the matrix. `upper` has the blocks' own factors."""
        weights = upper.diagonal(dim1=1, dim2=2)
        factors = ((upper / weights[:, None, :]).triu(1) + weights.diag_embed()).contiguous()
        inverses, stacked = torch.linalg.inv(self._own_blocks(matrix)), torch.unflatten(matrix, 0, (-1, self.block))
        step = max(1, _BAND // self.block)
        for inverse, rows in zip(inverses.split(step), stacked.split(step), strict=True):
            rows.copy_(inverse @ rows)
        self._own_blocks(matrix).zero_()
        return Sweep(matrix, factors)

    def _own_blocks(self, matrix: torch.Tensor) -> torch.Tensor:
        count = len(matrix) // self.block
        return matrix.view(count, self.block, count, self.block).diagonal(dim1=0, dim2=2).permute(2, 0, 1)


def _reversed_in_place(matrix: torch.Tensor) -> torch.Tensor:
    """Both its rows and its columns."""
    flat, step = matrix.view(-1), 1 << 18
    for start in range(0, len(flat) // 2, step):
        stop = min(start + step, len(flat) // 2)
        front, back = flat[start:stop], flat[len(flat) - stop : len(flat) - start]
        kept = front.flip(0)
        front.copy_(back.flip(0))
        back.copy_(kept)
    return matrix
