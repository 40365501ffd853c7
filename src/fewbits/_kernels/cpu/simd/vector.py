"""A vector of numbers whose operators emit LLVM instructions. LLVM fits any length to the machine's registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

Operand: TypeAlias = "Vector | int | float"

#: Where instructions go while an `@inlined` function runs.
builder: ContextVar[Any] = ContextVar("builder")


def llvm_type(dtype: np.dtype[Any], lanes: int = 1) -> Any:
    if dtype.kind == "f":
        lane = {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    else:
        lane = ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return lane if lanes == 1 else ir.VectorType(lane, lanes)


def call_intrinsic(name: str, result: Any, *arguments: Any) -> Any:
    module = builder.get().module
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.get().call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


def _operator(reflected: bool = False, **instructions: str) -> Callable[[Vector, Operand], Vector]:
    """An operator from the instruction that each kind of dtype needs: float, signed (i), unsigned or boolean."""

    def method(self: Vector, other: Operand) -> Vector:
        left, right = _align(other, self) if reflected else _align(self, other)
        if left.dtype.kind not in instructions:
            raise TypeError(f"{left.dtype} vectors lack this operator")
        return left._with(getattr(builder.get(), instructions[left.dtype.kind])(left.value, right.value))

    return method


def _comparison(symbol: str) -> Callable[[Vector, Operand], Vector]:
    def method(self: Vector, other: Operand) -> Vector:
        left, right = _align(self, other)
        floats = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        compare = getattr(builder.get(), {"f": floats, "i": "icmp_signed"}.get(left.dtype.kind, "icmp_unsigned"))
        return Vector(compare(symbol, left.value, right.value), bool, left.lanes)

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

    __add__ = __radd__ = _operator(f="fadd", i="add", u="add")
    __mul__ = __rmul__ = _operator(f="fmul", i="mul", u="mul")
    __sub__ = _operator(f="fsub", i="sub", u="sub")
    __rsub__ = _operator(reflected=True, f="fsub", i="sub", u="sub")
    __truediv__ = _operator(f="fdiv")
    __rtruediv__ = _operator(reflected=True, f="fdiv")
    __and__ = __rand__ = _operator(i="and_", u="and_", b="and_")
    __or__ = __ror__ = _operator(i="or_", u="or_", b="or_")
    __xor__ = __rxor__ = _operator(i="xor", u="xor", b="xor")
    __lshift__ = _operator(i="shl", u="shl")
    __rshift__ = _operator(i="ashr", u="lshr")
    __rlshift__ = _operator(reflected=True, i="shl", u="shl")
    __rrshift__ = _operator(reflected=True, i="ashr", u="lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    __eq__ = _comparison("==")  # type: ignore[assignment]
    __ne__ = _comparison("!=")  # type: ignore[assignment]

    def __invert__(self) -> Vector:
        return self ^ (1 if self.dtype.kind == "b" else -1)

    def __neg__(self) -> Vector:
        return self._with(builder.get().fneg(self.value)) if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Vector:
        return self._intrinsic("fabs") if self.dtype.kind == "f" else maximum(self, -self)

    def __bool__(self) -> bool:
        raise TypeError("a Vector has no value at compile time: use where(), or branch in a @routine")

    def __getitem__(self, lanes: int | slice | Sequence[int]) -> Vector:
        """One lane, or the given lanes in the given order."""
        if isinstance(lanes, slice):
            lanes = range(self.lanes)[lanes]
        return _shuffle(self, self, [lanes] if isinstance(lanes, int) else lanes)

    def astype(self, dtype: DTypeLike) -> Vector:
        """Convert the values. Floats that become integers are truncated, and must fit."""
        old, new = self.dtype, np.dtype(dtype)
        if old.kind == "f" and new.kind == "f":
            name = "fpext" if new.itemsize > old.itemsize else "fptrunc"
        elif old.kind == "f":
            name = "fptosi" if new.kind == "i" else "fptoui"
        elif new.kind == "f":
            name = "sitofp" if old.kind == "i" else "uitofp"
        elif new.itemsize < old.itemsize:
            name = "trunc"
        else:
            name = "sext" if old.kind == "i" else "zext"
        # llvmlite returns a value as it is when it already has the type.
        return Vector(getattr(builder.get(), name)(self.value, llvm_type(new, self.lanes)), new, self.lanes)

    def view(self, dtype: DTypeLike) -> Vector:
        """The same bits as another dtype, in more or fewer lanes if its size differs."""
        new = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // new.itemsize
        return Vector(builder.get().bitcast(self.value, llvm_type(new, lanes)), new, lanes)

    @property
    def bits(self) -> Vector:
        """The lanes as signed integers, which order non-negative floats and put NaN last."""
        return self.view(f"i{self.dtype.itemsize}")

    def split(self, lanes: int) -> list[Vector]:
        return [self[start : start + lanes] for start in range(0, self.lanes, lanes)]

    def _with(self, value: Any) -> Vector:
        return Vector(value, self.dtype, self.lanes)

    def _intrinsic(self, name: str, *others: Vector) -> Vector:
        suffix = f"{f'v{self.lanes}' if self.lanes > 1 else ''}f{8 * self.dtype.itemsize}"
        arguments = [vector.value for vector in (self, *others)]
        return self._with(call_intrinsic(f"llvm.{name}.{suffix}", self.value.type, *arguments))


def constant(numbers: Sequence[int | float], dtype: DTypeLike) -> Vector:
    dtype = np.dtype(dtype)
    if dtype.kind != "f" and any(number != int(number) for number in numbers):
        raise TypeError(f"{numbers[0]} is not an {dtype}")
    lanes = [ir.Constant(llvm_type(dtype), float(number) if dtype.kind == "f" else int(number)) for number in numbers]
    value = lanes[0] if len(lanes) == 1 else ir.Constant(llvm_type(dtype, len(lanes)), lanes)
    return Vector(value, dtype, len(lanes))


def full(lanes: int, number: Operand, dtype: DTypeLike) -> Vector:
    """`number`, a scalar, in every lane."""
    if not isinstance(number, Vector):
        return constant([number] * lanes, dtype)
    scalar = number.astype(dtype)
    if lanes == 1:
        return scalar
    empty = ir.Constant(llvm_type(scalar.dtype, lanes), ir.Undefined)
    return Vector(builder.get().insert_element(empty, scalar.value, ir.IntType(32)(0)), dtype, lanes)[[0] * lanes]


def concat(first: Vector, second: Vector) -> Vector:
    return _shuffle(first, second, range(2 * first.lanes))


def where(condition: Vector, chosen: Operand, otherwise: Operand) -> Vector:
    pair = _align(chosen, otherwise)
    if pair[0].lanes == 1:
        pair = [full(condition.lanes, scalar, scalar.dtype) for scalar in pair]
    return pair[0]._with(builder.get().select(condition.value, pair[0].value, pair[1].value))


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


def trailing_zeros(word: Vector) -> Vector:
    """Of a scalar that is not zero."""
    return word._with(builder.get().cttz(word.value, ir.IntType(1)(1)))


def multiply_add(first: Operand, second: Operand, addend: Operand) -> Vector:
    """`first * second + addend`, fused where the machine can. The last bit may differ between machines."""
    left, *others = _align(first, second, addend)
    return left._intrinsic("fmuladd", *others)


def fold(vector: Vector, combine: Callable[[Vector, Vector], Vector], lanes: int = 1) -> Vector:
    """Combine the lower half with the upper half until `lanes` are left."""
    while vector.lanes > lanes:
        vector = combine(*vector.split(vector.lanes // 2))
    return vector


def fold_each(vectors: Sequence[Vector], combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """Lane i is `fold(vectors[i], combine)`, for as many vectors as each has lanes.

    Two half-folded vectors share one register, so all the folds together cost about two shuffles a vector.
    """
    lanes = len(vectors)
    owners = [[index] * lanes for index in range(lanes)]
    half = lanes // 2
    while half:
        # Stay inside 128-bit groups where possible: shuffles across them are slower.
        group = max(2 * half, 16 // vectors[0].dtype.itemsize)
        lower = [
            side + lane
            for start in range(0, lanes, group)
            for side in (0, lanes)
            for lane in range(start, start + group)
            if not lane & half
        ]
        upper = [lane + half for lane in lower]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(_shuffle(*pair, lower), _shuffle(*pair, upper)) for pair in pairs]
        owners = [[(a + b)[lane] for lane in lower] for a, b in zip(owners[::2], owners[1::2], strict=True)]
        half //= 2
    return vectors[0][[owners[0].index(index) for index in range(lanes)]]


def _shuffle(first: Vector, second: Vector, lanes: Sequence[int]) -> Vector:
    if first.lanes == 1 and len(lanes) == 1:
        return first
    indices = constant(lanes, np.int32).value
    if len(lanes) == 1:
        return Vector(builder.get().extract_element(first.value, indices), first.dtype, 1)
    return Vector(builder.get().shuffle_vector(first.value, second.value, indices), first.dtype, len(lanes))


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
