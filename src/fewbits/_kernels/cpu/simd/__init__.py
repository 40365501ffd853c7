"""Explicit SIMD on Numba. Nothing outside this package touches Numba or llvmlite.

A kernel is made of three kinds of function:

- `@kernel` is an entry point and `@routine` a part of one. Numba compiles them, so they hold the loops and branches.
- `@inlined` is arithmetic on `Vector`s. It runs once, as ordinary Python, while its caller is being
  compiled, and each operator emits an LLVM instruction. Its `if`s and `for`s are therefore settled at compile time,
  and it may call any plain function. For branches and loops at run time it has `when`, `counting` and `as_long_as`.

A kernel's first argument is its variant: a compile-time value that selects the shape of the instructions.
"""

from fewbits._kernels.cpu.simd.cache import cache_folder
from fewbits._kernels.cpu.simd.control import Variable, as_long_as, counting, for_each_vector, lane_mask, rarely, when
from fewbits._kernels.cpu.simd.functions import inlined, kernel, routine
from fewbits._kernels.cpu.simd.memory import Pointer, gather, load, scratch, spill, store
from fewbits._kernels.cpu.simd.target import target
from fewbits._kernels.cpu.simd.vector import (
    Operand,
    Vector,
    concat,
    constant,
    copysign,
    fold,
    fold_each,
    full,
    maximum,
    minimum,
    multiply_add,
    sqrt,
    trailing_zeros,
    where,
)

__all__ = [
    "Operand",
    "Pointer",
    "Variable",
    "Vector",
    "as_long_as",
    "cache_folder",
    "concat",
    "constant",
    "copysign",
    "counting",
    "fold",
    "fold_each",
    "for_each_vector",
    "full",
    "gather",
    "inlined",
    "kernel",
    "lane_mask",
    "load",
    "maximum",
    "minimum",
    "multiply_add",
    "rarely",
    "routine",
    "scratch",
    "spill",
    "sqrt",
    "store",
    "target",
    "trailing_zeros",
    "when",
    "where",
]
