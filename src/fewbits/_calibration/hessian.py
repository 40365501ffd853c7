"""The second moments of a projection's inputs, which GPTQ calls the Hessian, and their Cholesky factor.

A 70B model's widest Hessian has 3.3 GB, so everything here works in place, and no more than two are ever held.
"""

import copy
from typing import NamedTuple

import torch

from fewbits._calibration.triangular import backward_cholesky, solve_in_place
from fewbits._ops.products import add_upper_gram

#: Rows of a Hessian that are worked on at a time.
_BAND = 256


class HessianSum:
    """Sums each row's outer product with itself, in float32."""

    def __init__(self, width: int) -> None:
        #: Only the part on and above the diagonal is summed, which halves the work.
        self._upper = torch.zeros(width, width)
        self.tokens = 0

    def add(self, rows: torch.Tensor) -> None:
        self.tokens += len(rows)
        add_upper_gram(self._upper, rows)

    def normalized(self) -> tuple[torch.Tensor, float]:
        """Return the Hessian divided by its mean diagonal, and that mean. This uses up the sum."""
        hessian = self._upper
        mean_diagonal = float(hessian.diagonal().mean()) or 1.0
        for start in range(0, len(hessian), _BAND):
            stop = start + _BAND
            hessian[stop:, start:stop] = hessian[start:stop, stop:].T
            square = hessian[start:stop, start:stop]
            square.copy_(square.triu() + square.triu(1).T)
        hessian.div_(mean_diagonal)
        if not hessian.sum().isfinite():
            raise ValueError("the model gives NaN or infinity on this text, so it cannot be calibrated")
        return hessian, mean_diagonal


def damping(width: int, tokens: int) -> float:
    """Return what to add to a normalized Hessian's diagonal, so that what it learnt holds on other text.

    It grows as tokens get fewer, so an expert that sees next to none is rounded almost plainly.
    """
    return max(0.1, 3.5 * min(width, 1024) / max(tokens, 1))


class Sweep(NamedTuple):
    """The `feedback` and `factors` of a `Panel`, for all columns."""

    feedback: torch.Tensor
    factors: torch.Tensor

    def cpu(self) -> "Sweep":
        return Sweep(self.feedback.cpu(), self.factors.cpu())


class Blocking(NamedTuple):
    """How a weight's columns are rounded."""

    #: How many go together.
    size: int
    #: Whether a block's columns must stay in their order, as a lattice's groups need.
    keeps_order: bool = False


class HessianCholesky:
    """Factors a damped Hessian H, in the order in which its columns are rounded.

    It uses up the given matrix.
    """

    def __init__(self, hessian: torch.Tensor, blocking: Blocking) -> None:
        self.block = blocking.size
        self.block_order, self.order = _activation_order(hessian, blocking)

        self._ordered = torch.empty_like(hessian)
        for rows, band in zip(self.order.split(_BAND), self._ordered.split(_BAND), strict=True):
            torch.index_select(hessian[rows], 1, self.order, out=band)
        #: The lower triangular L with L^T L = H.
        self._lower = backward_cholesky(self._ordered, out=hessian)

        #: What an error in each column costs, once the later columns have made up for it. In the weight's own order.
        self.importance = self._lower.diagonal().square()[self.order.argsort()]
        self._first_sweep: Sweep | None = None
        self._later_sweep: Sweep | None = None
        self._on_cpu: HessianCholesky | None = None

    def solve(self, right: torch.Tensor) -> torch.Tensor:
        """Return H^-1 right. Call it before any `sweep`, which overwrites the factor."""
        assert self._first_sweep is None
        solution = right[self.order]
        solve_in_place(self._lower.T, solution, is_upper=True)
        solve_in_place(self._lower, solution, is_upper=False)
        return solution[self.order.argsort()]

    def sweep(self, number: int) -> Sweep:
        """In the first sweep, later blocks are still free to move. In the others, all blocks but one are fixed."""
        if self._first_sweep is None:
            upper = self._diagonal_blocks(self._lower).mT
            self._first_sweep = self._into_sweep(self._lower, upper)
        if number == 0:
            return self._first_sweep
        if self._later_sweep is None:
            backwards = self._diagonal_blocks(self._ordered).flip(1, 2)
            upper = torch.linalg.cholesky(backwards).flip(1, 2)
            self._later_sweep = self._into_sweep(self._ordered, upper)
        return self._later_sweep

    def on_cpu(self, refinements: int) -> "HessianCholesky":
        """Return a copy with which the CPU can sweep. It is made once, for all the weights that share this Hessian."""
        if self._on_cpu is None:
            moved = copy.copy(self)
            moved.block_order = self.block_order.cpu()
            moved.order = self.order.cpu()
            moved.importance = self.importance.cpu()
            moved._first_sweep = self.sweep(0).cpu()
            moved._later_sweep = self.sweep(1).cpu() if refinements else None
            self._on_cpu = moved
        return self._on_cpu

    def _into_sweep(self, matrix: torch.Tensor, upper: torch.Tensor) -> Sweep:
        """Divide each block's rows by its diagonal block, in place. `upper` has the factors of those blocks."""
        diagonals = upper.diagonal(dim1=1, dim2=2)
        above_diagonal = (upper / diagonals[:, None, :]).triu(1)
        factors = (above_diagonal + diagonals.diag_embed()).contiguous()

        inverses = torch.linalg.inv(self._diagonal_blocks(matrix))
        rows_by_block = torch.unflatten(matrix, 0, (-1, self.block))
        blocks_in_band = max(1, _BAND // self.block)
        for inverse, rows in zip(inverses.split(blocks_in_band), rows_by_block.split(blocks_in_band), strict=True):
            rows.copy_(inverse @ rows)
        self._diagonal_blocks(matrix).zero_()
        return Sweep(matrix, factors)

    def _diagonal_blocks(self, matrix: torch.Tensor) -> torch.Tensor:
        """Return a view of them, as [blocks, block, block]."""
        count = len(matrix) // self.block
        tiles = matrix.view(count, self.block, count, self.block)
        return tiles.diagonal(dim1=0, dim2=2).permute(2, 0, 1)


def _activation_order(hessian: torch.Tensor, blocking: Blocking) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the order of the blocks, and that of the columns. This is GPTQ's act-order, with blocks kept whole.

    Columns that matter most go first, while there are still others to make up for their error.
    """
    block = blocking.size
    diagonal = hessian.diagonal().view(-1, block)
    activity = diagonal.log().mean(1) + diagonal.mean(1).log()
    block_order = activity.argsort(descending=True, stable=True)
    if blocking.keeps_order:
        within_blocks = torch.arange(block)
    else:
        within_blocks = diagonal.argsort(dim=1, descending=True, stable=True)
    first_columns = torch.arange(0, len(hessian), block)[:, None]
    return block_order, (within_blocks + first_columns)[block_order].flatten()
