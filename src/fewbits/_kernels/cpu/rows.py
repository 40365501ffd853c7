"""Vectors that lie in memory one after another, as the rows of a matrix."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fewbits._kernels.arithmetic.vector import LANES, Operand, Vector, full
from fewbits._kernels.cpu.simd import Pointer, load, scratch, store


class Rows(NamedTuple):
    start: Pointer
    #: In items, from one vector to the next.
    stride: Operand = LANES

    @classmethod
    def on_stack(cls, count: int, dtype: type[np.number] = np.float32) -> Rows:
        return cls(scratch(dtype, count * LANES))

    def read(self, index: Operand) -> Vector:
        return load(self.after(index).start, 0, LANES)

    def write(self, index: Operand, vector: Vector) -> None:
        store(self.after(index).start, 0, vector)

    def after(self, count: Operand) -> Rows:
        return Rows(self.start + full(1, count, np.int64) * self.stride, self.stride)
