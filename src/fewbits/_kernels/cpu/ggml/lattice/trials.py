"""What a sub-block tries, and keeping the best of that: integer scales, and the flag of a shift."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from fewbits._formats import Format, Lattice
from fewbits._kernels.arithmetic.control import Variable, counting
from fewbits._kernels.arithmetic.vector import LANES, Vector, full, where
from fewbits._kernels.cpu.ggml.levels import nearest_integer
from fewbits._kernels.cpu.rows import Rows


class BestCodes(NamedTuple):
    """The `size` codes with the least loss so far, lane by lane, and the numbers that go with them."""

    least: Variable
    codes: Rows
    size: int
    numbers: list[Variable]

    @classmethod
    def into(cls, codes: Rows, size: int, *numbers: Vector, least: Variable | None = None) -> BestCodes:
        """The codes start as zeros, which every grid holds."""
        with counting(0, size) as place:
            codes.write(place, full(LANES, 0, np.int32))
        least = least or Variable(full(LANES, np.inf, np.float32))
        return cls(least, codes, size, [Variable(number) for number in numbers])

    def offer(self, loss: Vector, codes: Rows, *numbers: Vector) -> None:
        is_better = loss < self.least.value
        for variable, new in zip((self.least, *self.numbers), (loss, *numbers), strict=True):
            variable.value = where(is_better, new, variable.value)
        with counting(0, self.size) as place:
            self.codes.write(place, where(is_better, codes.read(place), self.codes.read(place)))


def largest_integer(format: Format) -> float:
    assert format.sub_scale_type is not None
    return 2 * format.sub_scale_type.max + 1


@contextmanager
def each_integer_near(format: Format, wanted: Vector, count: int, kept: Vector | None = None) -> Iterator[Vector]:
    """Run the body for the `count` odd integers that a sub-block can store and that are nearest to `wanted`.

    If `kept` is not among them, it takes the place of the highest.
    """
    assert format.sub_scale_type is not None
    lowest = 2 * nearest_integer((wanted - count) * 0.5, 0, format.sub_scale_type.max + 1 - count) + 1
    highest = lowest + 2 * (count - 1)
    with counting(0, count) as step:
        integer = lowest + 2 * step.astype(np.float32)
        if kept is not None:
            is_left_out = (kept < lowest) | (kept > highest)
            integer = where(is_left_out & (integer == highest), kept, integer)
        yield integer


@contextmanager
def each_shift(lattice: Lattice, span: int, given: Vector | None = None) -> Iterator[Vector]:
    """Run the body for both flags, if it is `span` values that share a shift. Otherwise once, with the `given` one."""
    if lattice.values_per_flag != span:
        yield full(LANES, 0, np.int32) if given is None else given
        return
    with counting(0, 2) as flag:
        yield full(LANES, flag, np.int32)
