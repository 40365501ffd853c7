"""The quantized weight that best keeps a layer's output, given its inputs' second moments H.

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


class Moments:
    """A damped H, factored for rounding blocks of `block` columns."""

    def __init__(self, moments: torch.Tensor, block: int) -> None:
        diagonal, self.block = moments.diagonal().view(-1, block), block
        # Columns that matter most go first, while there are still others to make up for their error.
        self.block_order = (diagonal.log().mean(1) + diagonal.mean(1).log()).argsort(descending=True, stable=True)
        inside = diagonal.argsort(dim=1, descending=True, stable=True)
        self.order = (inside + torch.arange(0, len(moments), block)[:, None])[self.block_order].flatten()
        self.ordered = moments[self.order][:, self.order]
        self.root = _upper_root(self.ordered)

    def solve(self, right: torch.Tensor) -> torch.Tensor:
        """H^-1 right."""
        half = torch.linalg.solve_triangular(self.root, right[self.order], upper=True)
        return torch.linalg.solve_triangular(self.root.T, half, upper=False)[self.order.argsort()]  # type: ignore[no-any-return]

    @cached_property
    def first_sweep(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The pulls and factors of `cpu.Panel`, for when later blocks are still free to move."""
        own = self._own_blocks(self.root)
        return self._terms(torch.linalg.solve_triangular(own.mT, self._stacked(self.root.T), upper=False), own)

    @cached_property
    def later_sweep(self) -> tuple[torch.Tensor, torch.Tensor]:
        own = self._own_blocks(self.ordered)
        return self._terms(torch.linalg.solve(own, self._stacked(self.ordered)), _upper_root(own))

    def _terms(self, pulls: torch.Tensor, roots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        pulls = pulls.reshape(self.root.shape).contiguous()
        self._own_blocks(pulls).zero_()
        weights = roots.diagonal(dim1=1, dim2=2)
        return pulls, ((roots / weights[:, None, :]).triu(1) + weights.diag_embed()).contiguous()

    def _stacked(self, matrix: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(matrix, 0, (-1, self.block))

    def _own_blocks(self, matrix: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(self._stacked(matrix), 2, (-1, self.block)).diagonal(dim1=0, dim2=2).permute(2, 0, 1)


def rounding_block(scheme: Scheme, columns: int) -> int:
    """The scheme's own block if a panel holds it. Otherwise scales are chosen beforehand, and this divides it."""
    length = scheme.format._block_in(columns)
    return length if length <= cpu.PANEL else next(size for size in range(32, 0, -1) if not length % size)


def round_weight(weight: torch.Tensor, moments: Moments, scheme: Scheme, tensor_scale: float | None) -> Quantized:
    (rows, columns), block, format = weight.shape, moments.block, scheme.format
    length, searching = format._block_in(columns), Scheme(format, scale="search")
    padded = -rows % cpu.LANES + rows
    weights, errors = torch.zeros(columns, padded), torch.zeros(columns, padded)
    weights[:, :rows] = weight.T[moments.order]
    codes, scales = np.zeros((columns, padded), np.uint8), np.zeros((columns // block, padded), np.int32)
    layout = layout_of((rows, columns), 1, scheme)
    scale_words = f"u{format.scale_type.bits // 8}"
    if length != block:
        importance = moments.root.diagonal().square()[moments.order.argsort()]
        chosen = quantize(weight.numpy(), searching, importance=importance.numpy(), tensor_scale=tensor_scale).scales
        scales[:, :rows] = chosen.view(scale_words).T[moments.block_order.numpy() // (length // block)]

    step = cpu.PANEL // block * block
    for sweep in range(1 + _REFINEMENTS):
        pulls, factors = moments.later_sweep if sweep else moments.first_sweep
        for start in range(0, columns, step):
            part, blocks = slice(start, start + step), slice(start // block, (start + step) // block)
            known = columns if sweep else start
            targets = torch.addmm(weights[part], pulls[part, :known], errors[:known])
            tensors = weights[part], targets, pulls[part, part].contiguous(), factors[blocks], errors[part]
            panel = cpu.Panel(*(tensor.numpy() for tensor in tensors), codes[part], scales[blocks])  # type: ignore[call-arg]
            cpu.round_panel(
                panel, searching if length == block else Scheme(format), tensor_scale or 1.0, is_first=not sweep
            )

    stored = scales[moments.block_order.argsort().numpy()][:: length // block, :rows].T
    return Quantized(
        cpu.packed_codes(codes[moments.order.argsort().numpy(), :rows].T, format.element.bits),
        stored.astype(scale_words, order="C").view(layout.scales_dtype),
        shape=(rows, columns),
        scheme=scheme,
        tensor_scale=tensor_scale,
    )


def _upper_root(matrix: torch.Tensor) -> torch.Tensor:
    """The upper triangular R with R R^T = matrix."""
    return torch.linalg.cholesky(matrix.flip(-2, -1)).flip(-2, -1)  # type: ignore[no-any-return]
