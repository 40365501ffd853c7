"""Feeding rounding error across a weight's rows, as GPTQ feeds it across columns.

The idea is that of YAQA, "Model-Preserving Adaptive Rounding" (Tseng and others, 2025). GPTQ treats a projection's
outputs as independent, but the model does not. With G the second moments of the gradient at the output, the loss of an
error E is the trace of E^T G E H. Rows are rounded in groups, those that matter most first, and later ones make up
for them.
"""

from collections.abc import Sequence

import torch

_GROUPS = 12
_DAMPING = 0.3


class RowFeedback:
    def __init__(self, blocks: Sequence[torch.Tensor], columns: int) -> None:
        """`blocks` lie along the diagonal of G, and cover the weight's rows in order. Elsewhere G is zero."""
        self._blocks = [_Block(block, columns) for block in blocks]
        firsts = [sum(map(len, blocks[:number])) for number in range(len(blocks))]
        self.groups = [
            torch.cat(
                [first + block.order[block.spans[number]] for first, block in zip(firsts, self._blocks, strict=True)]
            )
            for number in range(_GROUPS)
        ]
        self.groups = [group for group in self.groups if len(group)]

    def feedback(self, number: int) -> torch.Tensor:
        """How far this group's rows should move, to make up for the errors of the groups before it."""
        return torch.cat([block.feedback(block.spans[number]) for block in self._blocks])

    def record(self, number: int, errors: torch.Tensor) -> None:
        for block in self._blocks:
            room = block.errors[block.spans[number]]
            room.copy_(errors[: len(room)])
            errors = errors[len(room) :]


class _Block:
    def __init__(self, moments: torch.Tensor, columns: int) -> None:
        moments = moments / (float(moments.diagonal().mean()) or 1.0)
        diagonal, step = moments.diagonal(), -(-len(moments) // _GROUPS)
        self.order = diagonal.argsort(descending=True, stable=True)
        self.spans = [slice(min(number * step, len(moments)), (number + 1) * step) for number in range(_GROUPS)]
        diagonal += _DAMPING * (0.5 + 0.5 * diagonal)
        backwards = self.order.flip(0)
        factor, failed = torch.linalg.cholesky_ex(moments[backwards].index_select(1, backwards))
        self._lower = torch.eye(len(moments)) if failed else factor.T.flip(0, 1)
        self.errors = torch.zeros(len(moments), columns)

    def feedback(self, span: slice) -> torch.Tensor:
        feedback = torch.linalg.solve_triangular(self._lower[span, span], self._lower[span, : span.start], upper=False)
        return feedback @ self.errors[: span.start]  # type: ignore[no-any-return]
