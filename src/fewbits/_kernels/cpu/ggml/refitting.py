"""Refitting a block's two float16s by least squares, once its integers are chosen.

They are first set from the extremes, so an integer scale can be half a step from the one that was wanted. Where one
column has nearly all the importance, as at an attention sink, that half step causes most of the error.
"""

from typing import NamedTuple

import numpy as np

from fewbits._kernels.arithmetic.control import Variable
from fewbits._kernels.arithmetic.vector import LANES, Vector, full, where
from fewbits._kernels.cpu.ggml.fitting import RIDGE, SubBlock
from fewbits._kernels.cpu.ggml.levels import Stored, as_float16, inverse, nearest_element


class NormalEquations(NamedTuple):
    """Weighted sums of products. A value is `d * a + dmin * b + miss`: a is `scale * element`, and b is `-minimum`."""

    aa: Variable
    ab: Variable
    bb: Variable
    a_miss: Variable
    b_miss: Variable

    @classmethod
    def empty(cls) -> "NormalEquations":
        return cls(*(Variable(full(LANES, 0, np.float32)) for _ in cls._fields))

    def add(self, sub_block: SubBlock, stored: Stored) -> None:
        line, factor = stored.line, inverse(stored.line.scale)

        def terms(value: Vector, weight: Vector) -> list[Vector]:
            element = nearest_element(sub_block.format, (value - line.offset) * factor)
            a, b, miss = stored.scale * element, -stored.minimum, value - (element * line.scale + line.offset)
            b = b if sub_block.format._is_unsigned else full(LANES, 0, np.float32)
            return [weight * a * a, weight * a * b, weight * b * b, weight * a * miss, weight * b * miss]

        for total, term in zip(self, sub_block.sums(terms, len(self)), strict=True):
            total.value += term

    def solved(self, old: Stored) -> Stored:
        """`old` with `d` and `dmin` refitted, in the lanes where that still lowers the error once they are float16."""
        aa, ab, bb, a_miss, b_miss = (total.value for total in self)
        per_bb = inverse(bb * RIDGE)
        d = as_float16(old.d + (a_miss - ab * b_miss * per_bb) * inverse(aa * RIDGE - ab * ab * per_bb))
        d_step = d - old.d
        # This makes up for the rounding of d too.
        dmin = as_float16(old.dmin + (b_miss - ab * d_step) * per_bb)
        dmin_step = dmin - old.dmin
        gain = d_step * (2 * a_miss - aa * d_step - 2 * ab * dmin_step) + dmin_step * (2 * b_miss - bb * dmin_step)
        return old._replace(d=where(gain > 0, d, old.d), dmin=where(gain > 0, dmin, old.dmin))
