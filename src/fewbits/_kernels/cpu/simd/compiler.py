"""Compiling a kernel's Python source to a self-contained LLVM module."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any

import numba
from llvmlite import binding
from numba import types

from fewbits._kernels.cpu.simd.bridge import OPTIONS, StaticType, for_numba
from fewbits._kernels.cpu.simd.entry import entry_module

_NUMBA_TYPES = {"Pointer": types.CPointer(types.uint8), "int": types.int64, "float": types.float64}


def optimized_module(function: Callable[..., Any], variant: Hashable) -> Any:
    declared = inspect.signature(function, eval_str=True)
    parameters = [parameter.annotation.__name__ for parameter in list(declared.parameters.values())[1:]]
    returns_float = declared.return_annotation is float
    signature = (StaticType(variant), *(_NUMBA_TYPES[kind] for kind in parameters))
    dispatcher = numba.njit((types.float64 if returns_float else types.none)(*signature), **OPTIONS)(
        for_numba(function)
    )
    module = binding.parse_assembly(dispatcher.inspect_llvm(signature))
    for called in module.functions:
        if called.is_declaration and not called.name.startswith("llvm."):
            raise RuntimeError(f"the kernel {function.__name__} calls {called.name}, which a later process would lack")
    module.link_in(entry_module(parameters, returns_float, dispatcher.overloads[signature].fndesc.mangled_name))
    module.verify()
    return module
