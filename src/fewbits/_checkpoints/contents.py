"""Writing one tensor's rows into the room that was left for them, and checking them there.

These are an executor's tasks. Each gets the tensor before quantizing, with its encoding: sending the view of all
quantized tensors with every task would take quadratic time.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array
from fewbits._checkpoints.quantizing import quantized
from fewbits._checkpoints.tensor import Encoding, Tensor
from fewbits._kernels.cpu import run_large
from fewbits._ops import Quantized, compare

#: A tensor scale is stored as its reciprocal, or applied after the block's, which moves values by a last place.
_ROUNDING_DECIBELS = 130


class VerificationError(OSError):
    """What was written is not what was meant."""


class Slot(NamedTuple):
    """Where a tensor's bytes go. It can be sent to another machine."""

    file: str
    #: `to_bytes` gives an array of whole rows for each of these.
    offsets: Sequence[int]
    to_bytes: Callable[[Array | Quantized], Sequence[NDArray[Any]]]
    #: Rows that `to_bytes` must be given together.
    together: int = 1


def write(tensor: Tensor, encoding: Encoding | None, slot: Slot) -> None:
    tensor = quantized(tensor, encoding)

    def write_slab(bounds: tuple[int, int]) -> None:
        arrays = slot.to_bytes((tensor.read_codes or tensor.rows)(*bounds))
        with open(slot.file, "r+b") as file:
            for offset, array in zip(slot.offsets, arrays, strict=True):
                little = np.ascontiguousarray(array, array.dtype.newbyteorder("<") if array.itemsize > 1 else None)
                file.seek(offset + bounds[0] * little[:1].nbytes)
                file.write(little.reshape(-1).view(np.uint8).data)

    run_large(write_slab, tensor.slabs(slot.together).bounds)


def verify(tensor: Tensor, written: Tensor | None, encoding: Encoding | None) -> None:
    """`written` comes from the readers that `diff` uses."""
    if written is None or written.shape != tensor.shape:
        raise VerificationError(f"{tensor.name} was not read back with its shape {tensor.shape}; nothing was written")

    def is_right(meant: Array, start: int) -> bool:
        found = written.rows_like(meant, start)
        if encoding is None and meant.dtype == found.dtype:
            return np.array_equal(_bits(meant.data), _bits(found.data))
        stats = compare(meant, found)
        has_tensor_scale = encoding is not None and encoding.tensor_scale is not None
        return stats.exact or (has_tensor_scale and stats.sqnr > _ROUNDING_DECIBELS)

    if not all(quantized(tensor, encoding).slabs().each(is_right)):
        raise VerificationError(f"{tensor.name} reads back differently from what was meant; nothing was written")


def largest_magnitude(tensor: Tensor) -> float:
    """Refuses NaN and infinity."""
    if not tensor.dtype.startswith(("float", "bfloat")) or not math.prod(tensor.shape):
        return 0.0
    stats = tensor.slabs().extent()
    if stats.nonfinite:
        raise ValueError(f"{tensor.name} holds NaN or infinity, so the model cannot be exported")
    return max(stats._sums.highest, -stats._sums.lowest)


def _bits(data: NDArray[Any]) -> NDArray[Any]:
    return data.view(np.uint8) if data.itemsize == 1 else data
