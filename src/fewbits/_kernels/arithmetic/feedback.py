"""The arithmetic of GPTQ's inner loop, which rounds weights while feeding each column's error into the later columns.

A block is rounded once for each candidate scale, and the candidate with the least loss is kept. The loss of errors e is
e^T H e, where H = U U^T is the block's Hessian and U its upper triangular Cholesky factor. That is the sum over j of
(U[j, j] * (e[j] + sum over i < j of e[i] * U[i, j] / U[j, j]))^2.
"""

import numpy as np

from fewbits._kernels.arithmetic.elements import clamp, element_codes, nearest_element, unsigned_if_symmetric
from fewbits._kernels.arithmetic.recipe import Rules
from fewbits._kernels.arithmetic.scales import scale_values
from fewbits._kernels.arithmetic.vector import Vector, copysign, full, where

#: The most columns in one call.
PANEL = 128


def float32_scale(rules: Rules, codes: Vector) -> Vector:
    return scale_values(rules, codes).astype(np.float32)


def round_column(rules: Rules, values: Vector, scale: Vector) -> tuple[Vector, Vector]:
    """The decoded values, and their codes."""
    scaled, no_zero_point = values / where(scale == 0, 1.0, scale), full(1, 0, np.int32)
    clamped = clamp(rules, unsigned_if_symmetric(rules, scaled), no_zero_point)
    elements = nearest_element(rules, clamped)
    decoded = (copysign(elements, scaled) if rules.variant.is_minifloat else elements) * scale
    return decoded, element_codes(rules, scaled, clamped, no_zero_point)
