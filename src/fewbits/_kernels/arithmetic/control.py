"""Branches and loops in traced code. The body of each `with` is traced once, and runs as often as it says."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from fewbits._kernels.arithmetic.emitter import emitter
from fewbits._kernels.arithmetic.vector import Operand, Vector, full


class Variable:
    """A vector that outlives the branch or loop iteration that sets it. The compiler keeps it in registers."""

    def __init__(self, initial: Vector) -> None:
        self._place, self._kind = emitter.get().variable(initial), (initial.dtype, initial.lanes)

    @property
    def value(self) -> Vector:
        return Vector(emitter.get().read(self._place, self._kind[1]), *self._kind)

    @value.setter
    def value(self, vector: Vector) -> None:
        if (vector.dtype, vector.lanes) != self._kind:
            raise TypeError(
                f"a variable of {self._kind[1]} x {self._kind[0]} cannot hold {vector.lanes} x {vector.dtype}"
            )
        emitter.get().write(self._place, vector)


def lane_mask(condition: Vector) -> Vector:
    """A uint64 scalar with a bit for each lane. On a GPU, every lane sees only its own."""
    return Vector(emitter.get().lane_mask(condition), np.uint64, 1)


def when(condition: Vector, *, likely: bool | None = None) -> AbstractContextManager[None]:
    """Run the body if `condition` holds in any lane."""
    return emitter.get().when(condition, likely)


def as_long_as(condition: Callable[[], Vector]) -> AbstractContextManager[None]:
    """Repeat the body while `condition()` holds in any lane."""
    return emitter.get().as_long_as(condition)


def rarely(condition: Vector, compute: Callable[[], Vector], otherwise: Vector) -> Vector:
    """`compute()` if `condition` holds in any lane, else `otherwise`. This is a real branch, expected not taken."""
    result = Variable(otherwise)
    with when(condition, likely=False):
        result.value = compute()
    return result.value


@contextmanager
def counting(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Vector]:
    """Run the body for each int64 in `range(start, stop, step)`."""
    index = Variable(full(1, start, np.int64))
    with as_long_as(lambda: index.value < stop):
        yield index.value
        index.value += step
