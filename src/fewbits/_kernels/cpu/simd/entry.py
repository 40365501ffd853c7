"""A kernel's entry point: a CPython builtin function written in LLVM IR.

It unpacks the arguments, releases the GIL and calls the body in Numba's calling convention. A call costs a tenth of
one through ctypes, and needs nothing of Numba at run time.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from llvmlite import binding, ir

from fewbits._kernels.cpu.simd.processor import processor

_NAME = "fewbits_entry"
_ADDRESS, _WORD, _LONG = ir.IntType(8).as_pointer(), ir.IntType(32), ir.IntType(64)
_PYTHON_API = {
    "PyErr_BadArgument": ir.FunctionType(_WORD, []),
    "PyErr_Occurred": ir.FunctionType(_ADDRESS, []),
    "PyEval_RestoreThread": ir.FunctionType(ir.VoidType(), [_ADDRESS]),
    "PyEval_SaveThread": ir.FunctionType(_ADDRESS, []),
    "PyFloat_AsDouble": ir.FunctionType(ir.DoubleType(), [_ADDRESS]),
    "PyFloat_FromDouble": ir.FunctionType(_ADDRESS, [ir.DoubleType()]),
    # Only its address is used.
    "PyLong_Type": ir.FunctionType(ir.VoidType(), []),
    "PyLong_AsUnsignedLongLongMask": ir.FunctionType(_LONG, [_ADDRESS]),
    "Py_IncRef": ir.FunctionType(ir.VoidType(), [_ADDRESS]),
}
_METH_FASTCALL = 0x80
#: Ties to even, subnormals kept, exceptions masked.
_DEFAULT_MXCSR, _DEFAULT_FPCR = 0x1F80, 0


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


#: A builtin points to its definition without owning it.
_definitions: list[_MethodDef] = []


def entry_module(parameters: Sequence[str], returns_float: bool, body_name: str) -> Any:
    """`PyObject *entry(PyObject *none, PyObject **arguments, Py_ssize_t count)`."""
    module = ir.Module()
    module.triple = processor().triple
    api = {name: ir.Function(module, signature, name) for name, signature in _PYTHON_API.items()}
    entry = ir.Function(module, ir.FunctionType(_ADDRESS, [_ADDRESS, _ADDRESS.as_pointer(), _LONG]), _NAME)
    none, objects, count = entry.args
    emit = ir.IRBuilder(entry.append_basic_block())
    result, exception, callers_mode, our_mode = (emit.bitcast(emit.alloca(_ADDRESS), _ADDRESS) for _ in range(4))

    def unpack(index: int, kind: str) -> Any:
        given = emit.load(emit.gep(objects, [_LONG(index)]))
        if kind != "Pointer":
            return emit.call(api["PyFloat_AsDouble" if kind == "float" else "PyLong_AsUnsignedLongLongMask"], [given])
        # An object's header ends with its type, and NumPy's ABI puts an array's data pointer right after it.
        after_header = emit.bitcast(emit.gep(given, [_LONG(object.__basicsize__)]), _ADDRESS.as_pointer())
        its_type, data, array_block = (
            emit.load(emit.gep(after_header, [_LONG(-1)])),
            emit.load(after_header),
            emit.block,
        )
        with emit.if_then(emit.icmp_unsigned("==", its_type, emit.bitcast(api["PyLong_Type"], _ADDRESS))):
            address, int_block = emit.inttoptr(unpack(index, "int"), _ADDRESS), emit.block
        pointer = emit.phi(_ADDRESS)
        pointer.add_incoming(data, array_block)
        pointer.add_incoming(address, int_block)
        return pointer

    with emit.if_then(emit.icmp_signed("!=", count, _LONG(len(parameters)))):
        emit.call(api["PyErr_BadArgument"], [])
        emit.ret(_ADDRESS(None))
    arguments = [result, exception, _ADDRESS(None), *(unpack(*parameter) for parameter in enumerate(parameters))]
    with emit.if_then(emit.icmp_unsigned("!=", emit.call(api["PyErr_Occurred"], []), _ADDRESS(None))):
        emit.ret(_ADDRESS(None))

    thread = emit.call(api["PyEval_SaveThread"], [])
    # Other libraries, and torch.set_flush_denormal, may leave the thread treating subnormals as zero.
    restore_mode = _set_default_mode(emit, callers_mode, our_mode)
    emit.call(ir.Function(module, ir.FunctionType(_WORD, [value.type for value in arguments]), body_name), arguments)
    restore_mode()
    emit.call(api["PyEval_RestoreThread"], [thread])
    if returns_float:
        emit.ret(emit.call(api["PyFloat_FromDouble"], [emit.load(emit.bitcast(result, ir.DoubleType().as_pointer()))]))
    else:
        emit.call(api["Py_IncRef"], [none])
        emit.ret(none)
    return binding.parse_assembly(str(module))


def _set_default_mode(emit: Any, callers_mode: Any, our_mode: Any) -> Callable[[], object]:
    """Emit a switch to IEEE arithmetic, given two places on the stack. The result emits the switch back."""
    if processor().is_x86:
        accessor = ir.FunctionType(ir.VoidType(), [_ADDRESS])
        save, change = (ir.Function(emit.module, accessor, f"llvm.x86.sse.{name}mxcsr") for name in ("st", "ld"))
        emit.store(_WORD(_DEFAULT_MXCSR), emit.bitcast(our_mode, _WORD.as_pointer()))
        emit.call(save, [callers_mode])
        emit.call(change, [our_mode])
        return lambda: emit.call(change, [callers_mode])
    if processor().is_arm:
        saved = emit.call(ir.Function(emit.module, ir.FunctionType(_LONG, []), "llvm.aarch64.get.fpcr"), [])
        change = ir.Function(emit.module, ir.FunctionType(ir.VoidType(), [_LONG]), "llvm.aarch64.set.fpcr")
        emit.call(change, [_LONG(_DEFAULT_FPCR)])
        return lambda: emit.call(change, [saved])
    return lambda: None


def load_builtin(code: bytes) -> Callable[..., Any]:
    """The entry point of an object file, as a function."""
    _offer_python_api()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), processor().machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _definitions.append(_MethodDef(b"kernel", engine.get_function_address(_NAME), _METH_FASTCALL, None))
    # The engine owns the code. It is never freed, since another thread may be in it as the interpreter exits.
    engine.detach()
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    make = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    builtin: Callable[..., Any] = make(ctypes.addressof(_definitions[-1]), None, None)
    return builtin


@cache
def _offer_python_api() -> None:
    for name in _PYTHON_API:
        binding.add_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
    if sys.platform == "win32":
        # A function whose frame is larger than a page calls this first. LLVM looks only among what it was told of.
        binding.add_symbol("__chkstk", ctypes.cast(ctypes.WinDLL("ntdll")["__chkstk"], ctypes.c_void_p).value)
