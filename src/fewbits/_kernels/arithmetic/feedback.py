"""The arithmetic of GPTQ's inner loop, which rounds weights while feeding each column's error into the later columns.

A block is rounded once for each candidate scale, and the candidate with the least loss is kept. The loss of errors e is
e^T H e, where H = U U^T is the block's Hessian and U its upper triangular Cholesky factor. That is the sum over j of
(U[j, j] * (e[j] + sum over i < j of e[i] * U[i, j] / U[j, j]))^2.
"""

from typing import NamedTuple

import numpy as np

from fewbits._kernels.arithmetic.elements import clamp, element_codes, nearest_element, unsigned_if_symmetric
from fewbits._kernels.arithmetic.recipe import Rules
from fewbits._kernels.arithmetic.scale_search import candidate_codes
from fewbits._kernels.arithmetic.scales import Extent, scale_values, with_signs, zero_points_for
from fewbits._kernels.arithmetic.vector import Vector, copysign, full, where

#: The most columns in one call.
PANEL = 128
#: In a panel's scale codes, a zero point lies this many bits up, above its float16 scale.
ZERO_POINT_SHIFT = 16


class BlockScale(NamedTuple):
    value: Vector
    zero_point: Vector


def candidate(rules: Rules, default: Vector, extent: Extent, attempt: Vector) -> Vector:
    """One of the search's scale codes, with its sign and zero point."""
    codes = with_signs(rules, extent, candidate_codes(rules, default, extent.largest, attempt))
    return codes | zero_points_for(rules, extent, codes) << ZERO_POINT_SHIFT if rules.variant.has_zero_points else codes


def float32_scale(rules: Rules, codes: Vector) -> BlockScale:
    zero_point = codes >> ZERO_POINT_SHIFT if rules.variant.has_zero_points else full(1, 0, np.int32)
    return BlockScale(scale_values(rules, codes).astype(np.float32), zero_point)


def round_column(rules: Rules, values: Vector, scale: BlockScale) -> tuple[Vector, Vector]:
    """The decoded values, and their codes."""
    scaled = values / where(scale.value == 0, 1.0, scale.value)
    clamped = clamp(rules, unsigned_if_symmetric(rules, scaled), scale.zero_point)
    elements = nearest_element(rules, clamped)
    decoded = (copysign(elements, scaled) if rules.variant.is_minifloat else elements) * scale.value
    return decoded, element_codes(rules, scaled, clamped, scale.zero_point)
