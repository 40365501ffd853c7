"""Tracing a function into a Triton kernel, and launching it on its tensors' device and current stream."""

import hashlib
import linecache
import struct
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from fewbits._kernels.arithmetic.emitter import emitter
from fewbits._kernels.arithmetic.vector import Vector
from fewbits._kernels.triton.recording import Loaded, recorder
from fewbits._kernels.triton.source import Source
from fewbits._kernels.triton.tiles import Buffer

#: Triton's own functions were settled when it was imported, whatever the variable says now.
IS_INTERPRETED = not isinstance(tl.philox, triton.JITFunction)
#: The dtypes that kernels take as they are. Others travel as words, which the interpreter cannot get wrong.
_NATIVE = {
    getattr(torch, name): np.dtype(name) for name in ("float32", "float64", "uint8", "int8", "int16", "int32", "int64")
}
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
#: Neither Triton's compiler nor its interpreter may be in two threads at once.
_lock = threading.Lock()
_compiled: dict[tuple[Any, ...], Loaded | None] = {}


class Word(int):
    """An argument of 64 bits that no kernel is specialized on, such as a seed."""


class Kernel:
    """`function(variant, *arguments)` is traced once for each variant and each choice of the arguments' types.

    It gets a `Buffer` for a tensor, an int64 for an int, a float64 for a float, and None for None.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function, self._traced = function, dict[Hashable, Any]()

    def __call__(self, variant: Hashable, programs: int, *arguments: Any, warps: int = 4) -> None:
        """Triton's own launch would find the compiled kernel again each time, which is most of its cost."""
        if not programs:
            return
        # The key holds all that Triton specializes a CUDA kernel on.
        key, words = list[Any]((self, variant, warps)), []
        for argument in arguments:
            if argument is None:
                key.append(None)
            elif (kind := type(argument)) is int:
                key.append(argument & 15 and 1 + (argument == 1))
                words.append(argument)
            elif kind is Word and argument < 1 << 63:
                key.append(Word)
                words.append(argument)
            elif kind is Word or isinstance(argument, float):
                key.append(kind)
                words.append(_as_word(argument))
            else:
                words.append(address := (tensor := argument).data_ptr())
                key += argument.dtype, not address & 15
        key.append(device := tensor.get_device())
        loaded = _compiled.get(known := tuple(key))
        if loaded is not None and (driver := triton.runtime.driver.active).get_current_device() == device:
            loaded.launch(programs, driver.get_current_stream(device), words)
        else:
            with _lock:
                compiled = self._through_triton(variant, programs, arguments, warps)
            is_cuda = compiled is not None and compiled.metadata.target.backend == "cuda"
            loaded = _compiled[known] = Loaded.of(compiled) if is_cuda else None
        if (active := recorder.get()) is not None:
            active.launched(loaded, programs, [each for each in arguments if each is not None], words)

    def _through_triton(self, variant: Hashable, programs: int, arguments: tuple[Any, ...], warps: int) -> Any:
        passed = [_as_passed(argument) for argument in arguments]
        kinds = tuple(
            _NATIVE[each.dtype] if torch.is_tensor(each) else type(given)
            for each, given in zip(passed, arguments, strict=True)
        )
        if (variant, key := tuple(map(str, kinds))) not in self._traced:
            self._traced[variant, key] = _jitted(*self.source(variant, kinds))
        return launch(self._traced[variant, key], programs, [each for each in passed if each is not None], warps)

    def source(self, variant: Hashable, kinds: tuple[Any, ...]) -> tuple[str, str, list[str]]:
        """The kernel's name and text, and the parameters that it must not be specialized on."""
        source, parameters, plain, given = Source(), [], [], list[Any]()
        token = emitter.set(source)
        try:
            for number, kind in enumerate(kinds):
                name = f"argument{number}"
                if isinstance(kind, np.dtype):
                    parameters.append(name)
                    given.append(Buffer(name, kind))
                elif kind is type(None):
                    given.append(None)
                else:
                    parameters.append(f"{name}: tl.int64")
                    plain += [name] * (kind is not int)
                    word = Vector(source.pure(f"tl.cast({name}, tl.int64)"), np.int64, 1)
                    given.append(word.view(np.float64) if kind is float else word)
            self.function(variant, *given)
        finally:
            emitter.reset(token)
        name = f"fewbits_{self.function.__name__.lstrip('_')}"
        return name, f"def {name}({', '.join(parameters)}):\n{source.text()}\n", plain


def launch(kernel: Any, programs: int, arguments: list[Any], warps: int) -> Any:
    """Returns the compiled kernel, if there is one."""
    if IS_INTERPRETED:
        # The interpreter computes in NumPy, which warns of the NaNs and infinities that a GPU takes in silence.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning), np.errstate(all="ignore"):
            kernel[(programs,)](*arguments)
        return None
    with torch.cuda.device(next(each.get_device() for each in arguments if torch.is_tensor(each))):
        return kernel[(programs,)](*arguments, num_warps=warps, enable_fp_fusion=False)


def tile_size(on_a_gpu: int) -> int:
    """The interpreter's time goes by the number of programs, so there they are larger. No result depends on it."""
    return max(on_a_gpu, 8192) if IS_INTERPRETED else on_a_gpu


def programs_for(count: int, size: int) -> int:
    return -(-count // size)


def _as_passed(argument: Any) -> Any:
    if torch.is_tensor(argument):
        return argument if argument.dtype in _NATIVE else argument.view(_WORDS[argument.itemsize])
    return argument if argument is None else _as_word(argument)


def _as_word(number: float) -> int:
    """The int64 with the same bits."""
    if isinstance(number, float):
        return struct.unpack("q", struct.pack("d", number))[0]  # type: ignore[no-any-return]
    return number - (1 << 64) if number >= 1 << 63 else int(number)


def _jitted(name: str, text: str, plain: list[str]) -> Any:
    # Triton reads a kernel's source through `inspect`, which looks in this cache.
    file = f"fewbits-traced-{hashlib.sha256(text.encode()).hexdigest()[:16]}.py"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(text, file, "exec"), scope)
    if IS_INTERPRETED:
        from triton.runtime.interpreter import InterpretedFunction

        return InterpretedFunction(scope[name])
    return triton.JITFunction(scope[name], do_not_specialize=plain)
