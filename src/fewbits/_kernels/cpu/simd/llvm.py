"""The LLVM emitter: traced arithmetic becomes generic vectors, which LLVM fits to the machine's registers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from llvmlite import ir

from fewbits._kernels.arithmetic.control import lane_mask
from fewbits._kernels.arithmetic.vector import Vector
from fewbits._kernels.cpu.simd.processor import processor

_CACHE_LINE = 64
#: For floats, signed integers, and the others.
_INSTRUCTIONS = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "", ""),
    "&": ("", "and_", "and_"),
    "|": ("", "or_", "or_"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
}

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


def on_stack(kind: Any) -> Any:
    entry = ir.IRBuilder()
    entry.position_at_start(builder.get().function.entry_basic_block)
    room = entry.alloca(kind)
    room.align = _CACHE_LINE
    builder.get().position_at_end(builder.get().block)
    return room


class Llvm:
    """The `Emitter` for `builder`."""

    is_tiled = False

    @property
    def converts_float16(self) -> bool:
        return processor().converts_float16

    def constant(self, numbers: Sequence[int | float], dtype: np.dtype[Any]) -> Any:
        lanes = [ir.Constant(llvm_type(dtype), float(n) if dtype.kind == "f" else int(n)) for n in numbers]
        return lanes[0] if len(lanes) == 1 else ir.Constant(llvm_type(dtype, len(lanes)), lanes)

    def broadcast(self, scalar: Vector, lanes: int) -> Any:
        empty = ir.Constant(llvm_type(scalar.dtype, lanes), ir.Undefined)
        first = Vector(builder.get().insert_element(empty, scalar.value, ir.IntType(32)(0)), scalar.dtype, lanes)
        return self.shuffle(first, first, [0] * lanes)

    def operate(self, symbol: str, left: Vector, right: Vector) -> Any:
        name = _INSTRUCTIONS[symbol][{"f": 0, "i": 1}.get(left.dtype.kind, 2)]
        return getattr(builder.get(), name)(left.value, right.value)

    def compare(self, symbol: str, left: Vector, right: Vector) -> Any:
        floats = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"f": floats, "i": "icmp_signed"}.get(left.dtype.kind, "icmp_unsigned")
        return getattr(builder.get(), name)(symbol, left.value, right.value)

    def function(self, name: str, *operands: Vector) -> Any:
        first = operands[0]
        if name == "fneg":
            return builder.get().fneg(first.value)
        suffix = f"{f'v{first.lanes}' if first.lanes > 1 else ''}f{8 * first.dtype.itemsize}"
        return call_intrinsic(f"llvm.{name}.{suffix}", first.value.type, *(operand.value for operand in operands))

    def select(self, condition: Vector, chosen: Vector, otherwise: Vector) -> Any:
        return builder.get().select(condition.value, chosen.value, otherwise.value)

    def convert(self, vector: Vector, dtype: np.dtype[Any]) -> Any:
        old, new = vector.dtype, dtype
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
        return getattr(builder.get(), name)(vector.value, llvm_type(new, vector.lanes))

    def reinterpret(self, vector: Vector, dtype: np.dtype[Any], lanes: int) -> Any:
        return builder.get().bitcast(vector.value, llvm_type(dtype, lanes))

    def shuffle(self, first: Vector, second: Vector, lanes: Sequence[int]) -> Any:
        indices = self.constant(lanes, np.dtype(np.int32))
        if len(lanes) > 1:
            return builder.get().shuffle_vector(first.value, second.value, indices)
        return first.value if first.lanes == 1 else builder.get().extract_element(first.value, indices)

    def lane_mask(self, condition: Vector) -> Any:
        return builder.get().zext(builder.get().bitcast(condition.value, ir.IntType(condition.lanes)), ir.IntType(64))

    def variable(self, initial: Vector) -> Any:
        self.write(place := on_stack(initial.value.type), initial)
        return place

    def read(self, place: Any, lanes: int) -> Any:
        return builder.get().load(place, align=1)

    def write(self, place: Any, vector: Vector) -> None:
        builder.get().store(vector.value, place, align=1)

    @contextmanager
    def when(self, condition: Vector, likely: bool | None) -> Iterator[None]:
        with builder.get().if_then((lane_mask(condition) != 0).value, likely=likely):
            yield

    @contextmanager
    def as_long_as(self, condition: Callable[[], Vector]) -> Iterator[None]:
        test = builder.get().append_basic_block()
        builder.get().branch(test)
        builder.get().position_at_end(test)
        with self.when(condition(), None):
            yield
            builder.get().branch(test)
