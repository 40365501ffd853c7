"""Products of torch matrices for work that can do with about 13 bits: in int16 where that is faster, else in torch."""

import numpy as np
import torch
from numpy.typing import NDArray

from fewbits._kernels.cpu import processor
from fewbits._kernels.cpu.products import multiply, rounded_operand

#: With a shorter side, or less work in all, rounding the operands takes what the product saves. Measured on Zen 3.
_SHORTEST_SIDE = 64
_FEWEST_MULTIPLICATIONS = 1 << 22


def has_int16_products(device: torch.device) -> bool:
    return device.type == "cpu" and processor().gains_from_int16


def is_faster_in_int16(left: torch.Tensor, right: torch.Tensor) -> bool:
    if not left.ndim == right.ndim == 2 or not left.dtype == right.dtype == torch.float32:
        return False
    rows, depth = left.shape
    right_depth, columns = right.shape
    is_large = min(rows, depth, columns) >= _SHORTEST_SIDE and rows * depth * columns >= _FEWEST_MULTIPLICATIONS
    return is_large and depth == right_depth and has_int16_products(left.device) and right.is_cpu


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return `left @ right`, without a gradient."""
    if not is_faster_in_int16(left, right):
        return left @ right
    result = left.new_empty(len(left), right.shape[1])
    multiply(rounded_operand(_lines(left)), rounded_operand(_lines(right.T)), result.numpy(), 1.0, adds=False)
    return result


def add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor, factor: float = 1.0) -> None:
    if is_faster_in_int16(left, right) and _can_hold(total, len(left), right.shape[1]):
        multiply(rounded_operand(_lines(left)), rounded_operand(_lines(right.T)), total.numpy(), factor, adds=True)
    else:
        total.addmm_(left, right, alpha=factor)


def add_upper_gram(total: torch.Tensor, rows: torch.Tensor) -> None:
    """Add `rows.T @ rows` on and above the diagonal. What lies below it is then of no use.

    Both sides are rounded alike, so in int16 too the sum is a Gram matrix, with no negative eigenvalue.
    """
    width = rows.shape[1]
    if is_faster_in_int16(rows.T, rows) and _can_hold(total, width, width):
        columns = rounded_operand(_lines(rows.T))
        multiply(columns, columns, total.numpy(), 1.0, adds=True, is_symmetric=True)
        return
    band_rows = 256
    for start in range(0, width, band_rows):
        band = total[start : start + band_rows, start:]
        left = rows[:, start : start + band_rows].T
        right = rows[:, start:]
        if rows.dtype == band.dtype:
            band.addmm_(left, right)
        else:
            band.add_(left @ right)


def _can_hold(total: torch.Tensor, rows: int, columns: int) -> bool:
    """The kernel takes a bare address."""
    has_dense_rows = total.shape == (rows, columns) and total.stride(1) == 1 and total.stride(0) >= columns
    return has_dense_rows and total.dtype == torch.float32 and total.is_cpu


def _lines(matrix: torch.Tensor) -> NDArray[np.float32]:
    dense = matrix if 1 in matrix.stride() else matrix.contiguous()
    return dense.detach().numpy()
