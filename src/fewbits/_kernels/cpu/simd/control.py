"""Branches and loops inside `@inlined` code. The body of each `with` is traced once, and runs as often as it says."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from llvmlite import ir

from fewbits._kernels.cpu.simd.memory import load, spill, store
from fewbits._kernels.cpu.simd.vector import Operand, Vector, builder, full


class Variable:
    """A vector that outlives the branch or the turn of a loop that sets it. LLVM keeps it in registers."""

    def __init__(self, initial: Vector) -> None:
        self._room, self._lanes = spill(initial), initial.lanes

    @property
    def value(self) -> Vector:
        return load(self._room, 0, self._lanes)

    @value.setter
    def value(self, vector: Vector) -> None:
        if vector.lanes != self._lanes:
            raise TypeError(f"a variable of {self._lanes} lanes cannot hold {vector.lanes}")
        store(self._room, 0, vector)


def lane_mask(condition: Vector) -> Vector:
    """A uint64 whose bit i is lane i."""
    emit = builder.get()
    return Vector(emit.zext(emit.bitcast(condition.value, ir.IntType(condition.lanes)), ir.IntType(64)), np.uint64, 1)


@contextmanager
def when(condition: Vector, *, likely: bool | None = None) -> Iterator[None]:
    """If `condition` holds in any lane."""
    with builder.get().if_then((lane_mask(condition) != 0).value, likely=likely):
        yield


def rarely(condition: Vector, compute: Callable[[], Vector], otherwise: Vector) -> Vector:
    """`compute()` if `condition` holds in any lane, else `otherwise`. This is a real branch, expected not taken."""
    result = Variable(otherwise)
    with when(condition, likely=False):
        result.value = compute()
    return result.value


@contextmanager
def as_long_as(condition: Callable[[], Vector]) -> Iterator[None]:
    """While `condition()` holds in any lane."""
    emit = builder.get()
    test = emit.append_basic_block()
    emit.branch(test)
    emit.position_at_end(test)
    with when(condition()):
        yield
        emit.branch(test)


@contextmanager
def counting(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Vector]:
    """For each int64 in `range(start, stop, step)`."""
    index = Variable(full(1, start, np.int64))
    with as_long_as(lambda: index.value < stop):
        yield index.value
        index.value += step


def for_each_vector(count: Vector, lanes: int, body: Callable[[Vector, int], None]) -> None:
    """`body(index, lanes)` over `count` items: in whole vectors, and then one at a time."""
    whole = count & -lanes
    with counting(0, whole, lanes) as index:
        body(index, lanes)
    with counting(whole, count) as index:
        body(index, 1)
