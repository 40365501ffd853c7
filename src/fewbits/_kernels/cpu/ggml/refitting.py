"""Refitting a block's two float16s by least squares, once its integers are chosen.

They are first set from the extremes, so an integer scale can be half a step from the one that was wanted. Where one
column's importance is nearly all, as at an attention sink, that half step is nearly all of the error.
"""

from typing import NamedTuple

import numpy as np

from fewbits._kernels.arithmetic.control import Variable
from fewbits._kernels.arithmetic.vector import LANES, Vector, full, where
from fewbits._kernels.cpu.ggml.fitting import SubBlock
from fewbits._kernels.cpu.ggml.levels import Stored, as_float16, inverse, nearest_element

#: Where one weight is nearly all, the two equations are one, up to rounding noise that must not be fitted.
_RIDGE = 1 + 2.0**-12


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
        """With the new float16s, where they lower the error after being rounded."""
        aa, ab, bb, a_miss, b_miss = (total.value for total in self)
        per_bb = inverse(bb * _RIDGE)
        d = as_float16(old.d + (a_miss - ab * b_miss * per_bb) * inverse(aa * _RIDGE - ab * ab * per_bb))
        d_step = d - old.d
        # This makes up for the rounding of d too.
        dmin = as_float16(old.dmin + (b_miss - ab * d_step) * per_bb)
        dmin_step = dmin - old.dmin
        gain = d_step * (2 * a_miss - aa * d_step - 2 * ab * dmin_step) + dmin_step * (2 * b_miss - bb * dmin_step)
        return old._replace(d=where(gain > 0, d, old.d), dmin=where(gain > 0, dmin, old.dmin))
