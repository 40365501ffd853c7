"""A vector of numbers whose operators emit instructions, for whichever backend is tracing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from fewbits._kernels.arithmetic.emitter import emitter

Operand: TypeAlias = "Vector | int | float"

#: Values that a CPU works on at a time: one AVX-512 register of float32, two of AVX2, four of NEON. It is the same on
#: every machine because it fixes the order in which the scale search adds. On a GPU it stands for a whole tile.
LANES = 16


def _operator(symbol: str, kinds: str, *, reflected: bool = False) -> Callable[[Vector, Operand], Vector]:
    """`kinds` are the kinds of dtype that support the operator: float, signed (i), unsigned or boolean."""

    def method(self: Vector, other: Operand) -> Vector:
        left, right = _align(other, self) if reflected else _align(self, other)
        if left.dtype.kind not in kinds:
            raise TypeError(f"{left.dtype} vectors lack {symbol}")
        return left._with(emitter.get().operate(symbol, left, right))

    return method


def _comparison(symbol: str) -> Callable[[Vector, Operand], Vector]:
    def method(self: Vector, other: Operand) -> Vector:
        left, right = _align(self, other)
        return Vector(emitter.get().compare(symbol, left, right), bool, left.lanes)

    return method


class Vector:
    """`lanes` numbers of one dtype. One lane is a plain scalar.

    Nothing is promoted: integers wrap, floats follow IEEE 754 with no fast-math, and a scalar or a Python number
    takes the dtype of the vector that it meets. Two vectors must agree in dtype and length.
    """

    def __init__(self, value: Any, dtype: DTypeLike, lanes: int) -> None:
        self.value = value
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.lanes = lanes

    __add__ = __radd__ = _operator("+", "fiu")
    __mul__ = __rmul__ = _operator("*", "fiu")
    __sub__ = _operator("-", "fiu")
    __rsub__ = _operator("-", "fiu", reflected=True)
    __truediv__ = _operator("/", "f")
    __rtruediv__ = _operator("/", "f", reflected=True)
    __and__ = __rand__ = _operator("&", "iub")
    __or__ = __ror__ = _operator("|", "iub")
    __xor__ = __rxor__ = _operator("^", "iub")
    __lshift__ = _operator("<<", "iu")
    __rshift__ = _operator(">>", "iu")
    __rlshift__ = _operator("<<", "iu", reflected=True)
    __rrshift__ = _operator(">>", "iu", reflected=True)
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    __eq__ = _comparison("==")  # type: ignore[assignment]
    __ne__ = _comparison("!=")  # type: ignore[assignment]

    def __invert__(self) -> Vector:
        return self ^ (1 if self.dtype.kind == "b" else -1)

    def __neg__(self) -> Vector:
        return self._intrinsic("fneg") if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Vector:
        return self._intrinsic("fabs") if self.dtype.kind == "f" else maximum(self, -self)

    def __bool__(self) -> bool:
        raise TypeError("a Vector has no value at compile time: use where() or when()")

    def __getitem__(self, lanes: int | slice | Sequence[int]) -> Vector:
        """One lane, or the given lanes in the given order."""
        if isinstance(lanes, slice):
            lanes = range(self.lanes)[lanes]
        chosen = [lanes] if isinstance(lanes, int) else lanes
        return Vector(emitter.get().shuffle(self, self, chosen), self.dtype, len(chosen))

    def astype(self, dtype: DTypeLike) -> Vector:
        """Convert the values. Floats that become integers are truncated, and must fit."""
        return Vector(emitter.get().convert(self, np.dtype(dtype)), dtype, self.lanes)

    def view(self, dtype: DTypeLike) -> Vector:
        """The same bits as another dtype, in more or fewer lanes if its size differs."""
        new = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // new.itemsize
        return Vector(emitter.get().reinterpret(self, new, lanes), new, lanes)

    @property
    def bits(self) -> Vector:
        """The lanes as signed integers, which order non-negative floats and put NaN last."""
        return self.view(f"i{self.dtype.itemsize}")

    def split(self, lanes: int) -> list[Vector]:
        return [self[start : start + lanes] for start in range(0, self.lanes, lanes)]

    def _with(self, value: Any) -> Vector:
        return Vector(value, self.dtype, self.lanes)

    def _intrinsic(self, name: str, *others: Vector) -> Vector:
        return self._with(emitter.get().function(name, self, *others))


def constant(numbers: Sequence[int | float], dtype: DTypeLike) -> Vector:
    dtype = np.dtype(dtype)
    if dtype.kind != "f" and any(number != int(number) for number in numbers):
        raise TypeError(f"{numbers[0]} is not an {dtype}")
    return Vector(emitter.get().constant(numbers, dtype), dtype, len(numbers))


def full(lanes: int, number: Operand, dtype: DTypeLike) -> Vector:
    """`number`, a scalar, in every lane."""
    if not isinstance(number, Vector):
        return constant([number] * lanes, dtype)
    scalar = number.astype(dtype)
    return scalar if lanes == 1 else Vector(emitter.get().broadcast(scalar, lanes), dtype, lanes)


def where(condition: Vector, chosen: Operand, otherwise: Operand) -> Vector:
    pair = _align(chosen, otherwise)
    if pair[0].lanes == 1:
        pair = [full(condition.lanes, scalar, scalar.dtype) for scalar in pair]
    return pair[0]._with(emitter.get().select(condition, *pair))


def minimum(first: Operand, second: Operand) -> Vector:
    """The smaller, or `second` if either is NaN: one instruction on x86."""
    left, right = _align(first, second)
    return where(left < right, left, right)


def maximum(first: Operand, second: Operand) -> Vector:
    """The larger, or `second` if either is NaN: one instruction on x86."""
    left, right = _align(first, second)
    return where(left > right, left, right)


def copysign(magnitude: Operand, sign: Vector) -> Vector:
    left, right = _align(magnitude, sign)
    return left._intrinsic("copysign", right)


def sqrt(vector: Vector) -> Vector:
    return vector._intrinsic("sqrt")


def multiply_add(first: Operand, second: Operand, addend: Operand) -> Vector:
    """`first * second + addend`, fused where the machine can. The last bit may differ between machines."""
    left, *others = _align(first, second, addend)
    return left._intrinsic("fmuladd", *others)


def _align(*operands: Operand) -> list[Vector]:
    vectors = [operand for operand in operands if isinstance(operand, Vector)]
    model = max(vectors, key=lambda vector: vector.lanes)
    for vector in vectors:
        is_weak = vector.lanes == 1 < model.lanes
        if not is_weak and (vector.dtype, vector.lanes) != (model.dtype, model.lanes):
            raise TypeError(f"cannot mix {vector.lanes} x {vector.dtype} with {model.lanes} x {model.dtype}")
    return [
        operand if isinstance(operand, Vector) and operand.lanes > 1 else full(model.lanes, operand, model.dtype)
        for operand in operands
    ]
