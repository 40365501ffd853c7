"""Loads and stores. Nothing is bounds-checked, and no alignment is assumed."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from fewbits._kernels.arithmetic.vector import Operand, Vector, full
from fewbits._kernels.cpu.simd.llvm import builder, call_intrinsic, llvm_type, on_stack
from fewbits._kernels.cpu.simd.markers import inlined


class Pointer:
    """An address and the dtype found there. A kernel receives each array as a pointer to bytes."""

    def __init__(self, value: Any, dtype: DTypeLike) -> None:
        self.value = value
        self.dtype: np.dtype[Any] = np.dtype(dtype)

    def of(self, dtype: DTypeLike) -> Pointer:
        return Pointer(builder.get().bitcast(self.value, llvm_type(np.dtype(dtype)).as_pointer()), dtype)

    def __add__(self, items: Operand) -> Pointer:
        return Pointer(builder.get().gep(self.value, [full(1, items, np.int64).value]), self.dtype)

    def __getitem__(self, index: Operand) -> Vector:
        return load(self, index, 1)

    def __setitem__(self, index: Operand, value: Vector) -> None:
        store(self, index, value)

    def prefetch(self, bytes_ahead: int) -> None:
        """Start fetching a cache line. Any address will do: a prefetch never faults."""
        address = self.of(np.uint8) + bytes_ahead
        for_reading, into_all_caches, as_data = (ir.IntType(32)(flag) for flag in (0, 3, 1))
        call_intrinsic("llvm.prefetch.p0", ir.VoidType(), address.value, for_reading, into_all_caches, as_data)


def load(pointer: Pointer, index: Operand, lanes: int) -> Vector:
    address = builder.get().bitcast((pointer + index).value, llvm_type(pointer.dtype, lanes).as_pointer())
    return Vector(builder.get().load(address, align=1), pointer.dtype, lanes)


def gather(pointer: Pointer, indices: Vector) -> Vector:
    """`pointer[index]` for each lane's index, which must not be negative."""
    if indices.lanes == 1:
        return pointer[indices]
    # Plain loads: x86's own gather is slower than these on AMD, and on Intel since the Downfall microcode.
    spilled, result = spill(indices.view(f"u{indices.dtype.itemsize}")), full(indices.lanes, 0, pointer.dtype).value
    for lane in range(indices.lanes):
        # An atomic load stays a load, where LLVM would extract the lane from a register, on a busier unit.
        index = builder.get().load_atomic((spilled + lane).value, "monotonic", spilled.dtype.itemsize)
        result = builder.get().insert_element(
            result, pointer[Vector(index, spilled.dtype, 1)].value, ir.IntType(32)(lane)
        )
    return Vector(result, pointer.dtype, indices.lanes)


@inlined
def store(pointer: Pointer, index: Operand, vector: Vector) -> None:
    if vector.dtype != pointer.dtype:
        raise TypeError(f"cannot store {vector.dtype} through a pointer to {pointer.dtype}")
    address = builder.get().bitcast((pointer + index).value, vector.value.type.as_pointer())
    builder.get().store(vector.value, address, align=1)


def scratch(dtype: DTypeLike, items: int) -> Pointer:
    """Uninitialized memory on the kernel's stack. Every iteration of a loop gets the same memory."""
    return Pointer(on_stack(ir.ArrayType(llvm_type(np.dtype(dtype)), items)), dtype).of(dtype)


def spill(vector: Vector) -> Pointer:
    """The vector in memory, where a loop can pick its lanes by a run-time index."""
    room = scratch(vector.dtype, vector.lanes)
    store(room, 0, vector)
    return room
