"""The Numba extension types and intrinsics for vectors, variants and `@inlined` functions."""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model
from numba.np.numpy_support import as_dtype

from fewbits._kernels.arithmetic.emitter import emitter
from fewbits._kernels.arithmetic.vector import Vector
from fewbits._kernels.cpu.simd.llvm import Llvm, builder, llvm_type
from fewbits._kernels.cpu.simd.memory import Pointer

#: No exceptions and no allocation, so the machine code needs nothing of Numba's run time.
OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: np.dtype[Any], lanes: int) -> None:
        self.lane_dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({lanes} x {dtype})")


class StaticType(types.Type):  # type: ignore[misc]
    """The type of one Python value, which therefore needs no bits at run time."""

    def __init__(self, value: Hashable) -> None:
        self.value = value
        super().__init__(f"Static({type(value).__module__}.{value!r})")


register_model(StaticType)(models.OpaqueModel)
register_model(VectorType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, llvm_type(kind.lane_dtype, kind.lanes))
)


def for_numba(function: Any) -> Any:
    """A copy of a kernel or routine that sees Numba's versions of the marked functions that it calls."""
    scope = dict(function.__globals__)
    for name in function.__code__.co_names:
        if role := getattr(scope.get(name), "role", None):
            scope[name] = _as_intrinsic(scope[name]) if role == "inlined" else _as_routine(scope[name])
    return FunctionType(function.__code__, scope, function.__name__, None, function.__closure__)


@cache
def _as_routine(function: Callable[..., Any]) -> Any:
    return numba.njit(inline="always", **OPTIONS)(for_numba(function))


@cache
def _as_intrinsic(function: Callable[..., Any]) -> Any:
    def definition(typing_context: Any, *kinds: Any) -> Any:
        def generate(context: Any, into: Any, signature: Any, values: Sequence[Any]) -> Any:
            result = _trace(function, into, signature.args[0], values[0])
            return _to_llvm(result, context, into)

        # The result's type is whatever the function returns, so it is run once on a throwaway function.
        arguments = types.StarArgTuple.from_types([types.unliteral(kind) for kind in kinds])
        parameter = numba.core.registry.cpu_target.target_context.get_value_type(arguments)
        throwaway = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [parameter]), "throwaway")
        result = _trace(function, ir.IRBuilder(throwaway.append_basic_block()), arguments, throwaway.args[0])
        return _numba_type(result)(arguments), generate

    definition.__name__ = function.__name__
    return intrinsic(definition)


def _trace(function: Callable[..., Any], into: Any, kinds: Any, values: Any) -> Any:
    tokens = builder.set(into), emitter.set(Llvm())
    try:
        return function(*_from_llvm(kinds, values))
    finally:
        builder.reset(tokens[0])
        emitter.reset(tokens[1])


def _from_llvm(kind: Any, value: Any) -> Any:
    if isinstance(kind, StaticType):
        return kind.value
    if isinstance(kind, VectorType):
        return Vector(value, kind.lane_dtype, kind.lanes)
    if isinstance(kind, types.CPointer):
        return Pointer(value, as_dtype(kind.dtype))
    if isinstance(kind, types.BaseTuple):
        items = [_from_llvm(item, builder.get().extract_value(value, index)) for index, item in enumerate(kind)]
        return kind.instance_class(*items) if isinstance(kind, types.BaseNamedTuple) else tuple(items)
    return Vector(value, as_dtype(kind), 1)


def _is_static(result: object) -> bool:
    return all(map(_is_static, result)) if isinstance(result, tuple) else not isinstance(result, Vector | Pointer)


def _numba_type(result: Any) -> Any:
    if _is_static(result):
        return types.none if result is None else StaticType(result)
    if isinstance(result, Pointer):
        return types.CPointer(numba.from_dtype(result.dtype))
    if isinstance(result, Vector):
        return numba.from_dtype(result.dtype) if result.lanes == 1 else VectorType(result.dtype, result.lanes)
    return types.BaseTuple.from_types([_numba_type(item) for item in result], type(result))


def _to_llvm(result: Any, context: Any, into: Any) -> Any:
    if _is_static(result):
        return context.get_dummy_value()
    if isinstance(result, tuple):
        return context.make_tuple(into, _numba_type(result), [_to_llvm(item, context, into) for item in result])
    return result.value


def _lend_operators() -> None:
    """Let kernels and routines use a vector's operators too."""

    def lend_unary(operation: Callable[..., Any]) -> None:
        traced = _as_intrinsic(operation)
        overload(operation, inline="always")(lambda a: (lambda a: traced(a)) if isinstance(a, VectorType) else None)

    def lend_binary(spelled: Callable[..., Any], operation: Callable[..., Any]) -> None:
        traced = _as_intrinsic(operation)

        def implementation(a, b):  # type: ignore[no-untyped-def]  # Numba wants both signatures alike.
            return (lambda a, b: traced(a, b)) if VectorType in (type(a), type(b)) else None

        overload(spelled, inline="always")(implementation)

    for unary in (abs, operator.neg, operator.invert):
        lend_unary(unary)
    for name in ("add", "sub", "mul", "truediv", "and", "or", "xor", "lshift", "rshift"):
        for spelling in (f"__{name}__", f"__i{name}__"):
            lend_binary(getattr(operator, spelling), getattr(operator, f"__{name}__"))
    for comparison in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne):
        lend_binary(comparison, comparison)


_lend_operators()
