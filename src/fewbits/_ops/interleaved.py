"""Quantizing to and from FBGEMM's interleaved layout: each block's packed elements, followed by its scale byte."""

from typing import Any

from fewbits._arrays import Array, as_floats
from fewbits._formats import Scheme
from fewbits._kernels.jobs import Packed
from fewbits._ops.backends import Backend, backend_for
from fewbits._ops.jobs import checked_job, is_repeatable


def quantize_interleaved(x: Any, scheme: Scheme) -> Any:
    if (backend := backend_for(x)).repeated and is_repeatable(scheme):
        return backend.repeated(_quantize, (x,), backend, scheme)
    return _quantize(x, backend, scheme)


def _quantize(x: Any, backend: Backend, scheme: Scheme) -> Any:
    array = as_floats(x, "tensor", backend.view)
    shape, record = _packed_shape(array.data.shape, scheme)
    job, packed = checked_job(backend, array, scheme, len(shape) - 1, None, None, None), backend.empty(shape, "uint8")
    backend.quantize(job, _split_records(packed, record))
    return backend.for_caller(packed, "uint8", array.is_torch)


def dequantize_interleaved(packed: Any, scheme: Scheme, dtype: str) -> Any:
    """Return the values, padding included: the layout does not say how long a row was."""
    if (backend := backend_for(packed)).repeated:
        return backend.repeated(_dequantize, (packed,), backend, scheme, dtype)
    return _dequantize(packed, backend, scheme, dtype)


def _dequantize(packed: Any, backend: Backend, scheme: Scheme, dtype: str) -> Any:
    array = backend.view(packed, "tensor")
    shape, record = _unpacked_shape(array, scheme)
    result = backend.empty(shape, dtype)
    backend.dequantize(_split_records(backend.dense(array.data), record), scheme, 1.0, result, dtype, False)
    return backend.for_caller(result, dtype, array.is_torch)


def _split_records(buffer: Any, record: int) -> Packed:
    records = buffer.reshape(-1, record)
    return Packed(records[:, :-1], records[:, -1])


def _packed_shape(shape: tuple[int, ...], scheme: Scheme) -> tuple[tuple[int, ...], int]:
    """Return the shape of the packed bytes, and the size in bytes of one block with its scale."""
    (*rows, length), (block, record) = _shape(shape), _sizes(scheme)
    return (*rows, -(-length // block) * record), record


def _unpacked_shape(packed: Array, scheme: Scheme) -> tuple[tuple[int, ...], int]:
    if packed.dtype != "uint8":
        raise TypeError(f"packed data must have dtype uint8, not {packed.dtype}")
    (*rows, length), (block, record) = _shape(packed.data.shape), _sizes(scheme)
    if length % record:
        raise ValueError(f"a row of {length} bytes is not whole groups: a group of {block} values takes {record}")
    return (*rows, length // record * block), record


def _sizes(scheme: Scheme) -> tuple[int, int]:
    """Return the number of values in a block, and its size in bytes with the scale."""
    block = int(scheme.format.block)
    return block, block * scheme.format.element.bits // 8 + 1


def _shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    if not shape:
        raise ValueError("the tensor must have at least one dimension")
    return shape
