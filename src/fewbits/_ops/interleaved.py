"""One buffer for both parts: each block's packed elements, followed by its scale byte."""

from typing import Any

import numpy as np

from fewbits._arrays import Array, as_array, as_floats, empty, for_caller
from fewbits._formats import Scheme
from fewbits._kernels import cpu
from fewbits._ops.backends import elsewhere, needs_device_backend
from fewbits._ops.options import make_job


def quantize_interleaved(x: Any, scheme: Scheme) -> Any:
    if needs_device_backend(x):
        return elsewhere(quantize_interleaved)(x, scheme)
    array = as_floats(x, "tensor")
    shape, record = packed_shape(array.data.shape, scheme)
    packed = np.empty(shape, np.uint8)
    records = packed.reshape(-1, record)
    cpu.quantize(make_job(array, scheme, len(shape) - 1, None, None, None), cpu.Packed(records[:, :-1], records[:, -1]))
    return for_caller(packed, "uint8", array.is_torch)


def dequantize_interleaved(packed: Any, scheme: Scheme, dtype: str) -> Any:
    """The values, padding included: the layout does not say how long a row was."""
    if needs_device_backend(packed):
        return elsewhere(dequantize_interleaved)(packed, scheme, dtype)
    array = as_array(packed, "tensor")
    shape, record = unpacked_shape(array, scheme)
    result, records = empty(shape, dtype), np.ascontiguousarray(array.data).reshape(-1, record)
    cpu.dequantize(cpu.Packed(records[:, :-1], records[:, -1]), scheme, 1.0, result, dtype)
    return for_caller(result, dtype, array.is_torch)


def packed_shape(shape: tuple[int, ...], scheme: Scheme) -> tuple[tuple[int, ...], int]:
    """Also the bytes of one block with its scale."""
    (*rows, length), (block, record) = _shape(shape), _sizes(scheme)
    return (*rows, -(-length // block) * record), record


def unpacked_shape(packed: Array, scheme: Scheme) -> tuple[tuple[int, ...], int]:
    if packed.dtype != "uint8":
        raise TypeError(f"packed data must have dtype uint8, not {packed.dtype}")
    (*rows, length), (block, record) = _shape(packed.data.shape), _sizes(scheme)
    if length % record:
        raise ValueError(f"a row of {length} bytes is not whole groups: a group of {block} values takes {record}")
    return (*rows, length // record * block), record


def _sizes(scheme: Scheme) -> tuple[int, int]:
    """A block's values, and its bytes with the scale."""
    block = int(scheme.format.block)
    return block, block * scheme.format.element.bits // 8 + 1


def _shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    if not shape:
        raise ValueError("the tensor must have at least one dimension")
    return shape
