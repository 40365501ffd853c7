"""Cholesky's factor and triangular solves, cut up so that nearly all their work is large products.

On a CPU, LAPACK's own routines reach half or less of the rate of those.
"""

import torch

from fewbits._ops.products import add_product

#: Triangles up to this size are left to LAPACK.
_SMALL = 256


def backward_cholesky(matrix: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Return the lower triangular L with L^T L = matrix, which is Cholesky's factor of the matrix read backwards.

    All of it is in float32: with fewer bits, what is left to factor may no longer be positive definite.
    """
    for start in reversed(range(0, len(matrix), _SMALL)):
        stop = start + _SMALL
        finished = out[stop:, :stop]
        band = torch.addmm(matrix[start:stop, :stop], finished[:, start:].T, finished, alpha=-1)
        upper = torch.linalg.cholesky(band[:, start:].flip(0, 1)).flip(0, 1)
        out[start:stop, :start] = torch.linalg.solve_triangular(upper, band[:, :start], upper=True)
        out[start:stop, start:stop] = upper.T
        out[start:stop, stop:] = 0
    return out


def solve_in_place(triangle: torch.Tensor, right: torch.Tensor, *, is_upper: bool) -> None:
    """Replace `right` with triangle^-1 right."""
    if len(triangle) <= _SMALL:
        inverse = torch.linalg.solve_triangular(triangle, torch.eye(len(triangle)), upper=is_upper)
        right.copy_(inverse @ right)
        return
    middle = len(triangle) // 2
    top = slice(None, middle)
    bottom = slice(middle, None)
    first, second = (bottom, top) if is_upper else (top, bottom)
    solve_in_place(triangle[first, first], right[first], is_upper=is_upper)
    add_product(right[second], triangle[second, first], right[first], -1)
    solve_in_place(triangle[second, second], right[second], is_upper=is_upper)
