"""The `@kernel` decorator. Each variant is compiled, or read from the cache, when it is first called."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any

from fewbits._kernels.cpu.simd import cache as disk
from fewbits._kernels.cpu.simd.entry import load_builtin
from fewbits._kernels.cpu.simd.processor import processor

_compiler_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child must not inherit LLVM halfway through another thread's compilation.
    os.register_at_fork(
        before=_compiler_lock.acquire, after_in_parent=_compiler_lock.release, after_in_child=_compiler_lock.release
    )


class Kernel(dict[Hashable, Callable[..., Any]]):
    """`kernel[variant](*arguments)` runs the machine code for that variant, without the GIL.

    The parameters after the variant are annotated `Pointer` (pass a NumPy array or an address), `int` or `float`.
    It returns None or a `float`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def assembly(self, variant: Hashable) -> str:
        """Return a variant's assembly code, to read when tuning."""
        return str(processor().machine().emit_assembly(self._module(variant)))

    def __missing__(self, variant: Hashable) -> Callable[..., Any]:
        with _compiler_lock:
            if variant not in self:
                self[variant] = load_builtin(self._machine_code(variant))
            return self[variant]

    def _machine_code(self, variant: Hashable) -> bytes:
        identity = f"{self.function.__module__}.{self.function.__qualname__} {variant!r}"
        # The cache watches this package's sources alone.
        is_cached = self.function.__module__.startswith("fewbits.")
        code = disk.read(identity) if is_cached else None
        if code is None:
            code = processor().machine().emit_object(self._module(variant))
            if is_cached:
                disk.write(identity, code)
        return code

    def _module(self, variant: Hashable) -> Any:
        from fewbits._kernels.cpu.simd.compiler import optimized_module

        return optimized_module(self.function, variant)


def kernel(function: Callable[..., Any]) -> Kernel:
    return Kernel(function)
