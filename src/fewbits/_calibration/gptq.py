"""The quantized weight that best keeps a layer's output, given its inputs' Hessian H.

The loss of a row's error e is e H e. A first sweep is GPTQ, a block at a time. Later sweeps choose each block again
with all the others fixed, which can only lower the loss.
"""

from functools import cached_property

import numpy as np
import torch

from fewbits._formats import Scheme
from fewbits._kernels import cpu
from fewbits._ops import Quantized, quantize
from fewbits._ops.quantized import layout_of

_REFINEMENTS = 2


class Factored:
    """A damped H, factored for rounding blocks of `block` columns."""

    def __init__(self, hessian: torch.Tensor, block: int) -> None:
        diagonal, self.block = hessian.diagonal().view(-1, block), block
        # Columns that matter most go first, while there are still others to make up for their error.
        self.block_order = (diagonal.log().mean(1) + diagonal.mean(1).log()).argsort(descending=True, stable=True)
        inside = diagonal.argsort(dim=1, descending=True, stable=True)
        self.order = (inside + torch.arange(0, len(hessian), block)[:, None])[self.block_order].flatten()
        self.ordered = hessian[self.order][:, self.order]
        self.cholesky = _upper_cholesky(self.ordered)

    def solve(self, right: torch.Tensor) -> torch.Tensor:
        """H^-1 right."""
        half = torch.linalg.solve_triangular(self.cholesky, right[self.order], upper=True)
        return torch.linalg.solve_triangular(self.cholesky.T, half, upper=False)[self.order.argsort()]  # type: ignore[no-any-return]

    @cached_property
    def first_sweep(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The feedback and factors of `cpu.Panel`, for when later blocks are still free to move."""
        own = self._own_blocks(self.cholesky)
        return self._terms(torch.linalg.solve_triangular(own.mT, self._stacked(self.cholesky.T), upper=False), own)

    @cached_property
    def later_sweep(self) -> tuple[torch.Tensor, torch.Tensor]:
        own = self._own_blocks(self.ordered)
        return self._terms(torch.linalg.solve(own, self._stacked(self.ordered)), _upper_cholesky(own))

    def _terms(self, feedback: torch.Tensor, factors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        feedback = feedback.reshape(self.cholesky.shape).contiguous()
        self._own_blocks(feedback).zero_()
        weights = factors.diagonal(dim1=1, dim2=2)
        return feedback, ((factors / weights[:, None, :]).triu(1) + weights.diag_embed()).contiguous()

    def _stacked(self, matrix: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(matrix, 0, (-1, self.block))

    def _own_blocks(self, matrix: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(self._stacked(matrix), 2, (-1, self.block)).diagonal(dim1=0, dim2=2).permute(2, 0, 1)


def rounding_block(scheme: Scheme, columns: int) -> int:
    """The scheme's own block if a panel holds it. Otherwise scales are chosen beforehand, and this divides it."""
    length = scheme.format._block_in(columns)
    return length if length <= cpu.PANEL else next(size for size in range(32, 0, -1) if not length % size)


def round_weight(weight: torch.Tensor, hessian: Factored, scheme: Scheme, tensor_scale: float | None) -> Quantized:
    (rows, columns), block, format = weight.shape, hessian.block, scheme.format
    length, searching = format._block_in(columns), Scheme(format, scale="search")
    padded = -rows % cpu.LANES + rows
    weights, errors = torch.zeros(columns, padded), torch.zeros(columns, padded)
    weights[:, :rows] = weight.T[hessian.order]
    codes, scales = np.zeros((columns, padded), np.uint8), np.zeros((columns // block, padded), np.int32)
    layout = layout_of((rows, columns), 1, scheme)
    scale_words = f"u{format.scale_type.bits // 8}"
    if length != block:
        importance = hessian.cholesky.diagonal().square()[hessian.order.argsort()]
        chosen = quantize(weight.numpy(), searching, importance=importance.numpy(), tensor_scale=tensor_scale).scales
        scales[:, :rows] = chosen.view(scale_words).T[hessian.block_order.numpy() // (length // block)]

    step = cpu.PANEL // block * block
    for sweep in range(1 + _REFINEMENTS):
        feedback, factors = hessian.later_sweep if sweep else hessian.first_sweep
        for start in range(0, columns, step):
            part, blocks = slice(start, start + step), slice(start // block, (start + step) // block)
            known = columns if sweep else start
            targets = torch.addmm(weights[part], feedback[part, :known], errors[:known])
            tensors = weights[part], targets, feedback[part, part].contiguous(), factors[blocks], errors[part]
            panel = cpu.Panel(*(tensor.numpy() for tensor in tensors), codes[part], scales[blocks])  # type: ignore[call-arg]
            cpu.round_panel(
                panel, searching if length == block else Scheme(format), tensor_scale or 1.0, is_first=not sweep
            )

    stored = scales[hessian.block_order.argsort().numpy()][:: length // block, :rows].T
    return Quantized(
        cpu.packed_codes(codes[hessian.order.argsort().numpy(), :rows].T, format.element.bits),
        stored.astype(scale_words, order="C").view(layout.scales_dtype),
        shape=(rows, columns),
        scheme=scheme,
        tensor_scale=tensor_scale,
    )


def _upper_cholesky(matrix: torch.Tensor) -> torch.Tensor:
    """The upper triangular R with R R^T = matrix."""
    return torch.linalg.cholesky(matrix.flip(-2, -1)).flip(-2, -1)  # type: ignore[no-any-return]
