"""Explicit SIMD on Numba. Nothing outside this package touches Numba or llvmlite.

A kernel is made of three kinds of function:

- `@kernel` is an entry point and `@routine` a part of one. Numba compiles them, so they hold the loops and branches.
- `@inlined` is arithmetic on `Vector`s. It runs once, as ordinary Python, while its caller is being
  compiled, and each operator emits an LLVM instruction. Its `if`s and `for`s are therefore settled at compile time,
  and it may call any plain function. For branches and loops at run time it has `when`, `counting` and `as_long_as`.

A kernel's first argument is its variant: a compile-time value that selects the shape of the instructions.
"""

from fewbits._kernels.cpu.simd.cache import cache_folder
from fewbits._kernels.cpu.simd.jit import kernel
from fewbits._kernels.cpu.simd.lanes import (
    concat,
    fold,
    fold_each,
    for_each_vector,
    pair_products,
    trailing_zeros,
    transposed,
)
from fewbits._kernels.cpu.simd.markers import inlined, routine
from fewbits._kernels.cpu.simd.memory import Pointer, gather, load, scratch, spill, store
from fewbits._kernels.cpu.simd.processor import processor

__all__ = [
    "Pointer",
    "cache_folder",
    "concat",
    "fold",
    "fold_each",
    "for_each_vector",
    "gather",
    "inlined",
    "kernel",
    "load",
    "pair_products",
    "processor",
    "routine",
    "scratch",
    "spill",
    "store",
    "trailing_zeros",
    "transposed",
]
