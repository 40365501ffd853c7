"""Feeding rounding error across a weight's rows, as GPTQ feeds it across columns.

The idea is that of YAQA, "Model-Preserving Adaptive Rounding" (Tseng and others, 2025). GPTQ treats a projection's
outputs as independent, but the model does not. With G the second moments of the gradient at the output, the loss of an
error E is the trace of E^T G E H. Rows are rounded in groups, those that matter most first, and later ones make up
for them.
"""

import math
from collections.abc import Sequence

import torch

from fewbits._ops.products import product

_GROUPS = 12
_DAMPING = 0.3


class RowFeedback:
    def __init__(self, blocks: Sequence[torch.Tensor], columns: int) -> None:
        """`blocks` lie along the diagonal of G, and cover the weight's rows in order. Elsewhere G is zero."""
        self._blocks: list[_Block] = []
        first_row = 0
        for moments in blocks:
            self._blocks.append(_Block(moments, first_row, columns))
            first_row += len(moments)

        #: The rows that are rounded together. Each group has some rows of every block.
        self.groups: list[torch.Tensor] = []
        for number in range(_GROUPS):
            rows = torch.cat([block.rows(number) for block in self._blocks])
            if len(rows):
                self.groups.append(rows)

    def feedback(self, group: int) -> torch.Tensor:
        """Return how far this group's rows should move, to make up for the errors of the groups before it."""
        return torch.cat([block.feedback(group) for block in self._blocks])

    def record(self, group: int, errors: torch.Tensor) -> None:
        """Keep the errors of a group that has been rounded."""
        for block in self._blocks:
            kept = block.errors[block.span(group)]
            kept.copy_(errors[: len(kept)])
            errors = errors[len(kept) :]


class _Block:
    """One of G's diagonal blocks, with its rows in the order in which they are rounded."""

    def __init__(self, moments: torch.Tensor, first_row: int, columns: int) -> None:
        mean_diagonal = float(moments.diagonal().mean()) or 1.0
        moments = moments / mean_diagonal
        diagonal = moments.diagonal()
        self._first_row = first_row
        self._order = diagonal.argsort(descending=True, stable=True)
        diagonal += _DAMPING * (0.5 + 0.5 * diagonal)

        backwards = self._order.flip(0)
        factor, failed = torch.linalg.cholesky_ex(moments[backwards].index_select(1, backwards))
        # The identity feeds nothing back, which leaves plain GPTQ.
        self._lower = torch.eye(len(moments)) if failed else factor.T.flip(0, 1)
        self.errors = torch.zeros(len(moments), columns)

    def span(self, group: int) -> slice:
        size = len(self._order)
        step = math.ceil(size / _GROUPS)
        return slice(min(group * step, size), (group + 1) * step)

    def rows(self, group: int) -> torch.Tensor:
        return self._first_row + self._order[self.span(group)]

    def feedback(self, group: int) -> torch.Tensor:
        span = self.span(group)
        own = self._lower[span, span]
        earlier = self._lower[span, : span.start]
        shares: torch.Tensor = torch.linalg.solve_triangular(own, earlier, upper=False)
        return product(shares, self.errors[: span.start])
