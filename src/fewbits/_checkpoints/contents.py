"""What each tensor of an export is meant to be, putting it in its place, and checking it there."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array
from fewbits._checkpoints.tensor import Tensor
from fewbits._formats import Scheme
from fewbits._ops import Quantized, compare, dequantize
from fewbits._ops.slabs import quantize_slab

#: A tensor scale is stored as its reciprocal, or applied after the block's, which moves values by a last place.
_ROUNDING_DECIBELS = 130


class VerificationError(OSError):
    """What was read back is not what was meant."""


class Entry(NamedTuple):
    """One of the source's tensors. Without a scheme it is kept as it is."""

    name: str
    scheme: Scheme | None = None
    tensor_scale: float | None = None
    seed: int = 0
    device: str | None = None
    #: With calibration, the result itself.
    calibrated: Quantized | None = None

    def meant(self, slab: Array, start: int) -> Array | Quantized:
        if self.scheme is None:
            return slab
        if (whole := self.calibrated) is None:
            return quantize_slab(slab, start, self.scheme, self.tensor_scale, self.seed, self.device)
        parts = (part[start : start + len(slab.data)] for part in (whole.codes, whole.scales))
        return Quantized(*parts, shape=slab.data.shape, scheme=self.scheme, tensor_scale=self.tensor_scale)


class Place(NamedTuple):
    """Where a tensor's bytes go. It can be sent to another machine."""

    file: str
    #: `encode` gives an array of whole rows for each of these.
    offsets: Sequence[int]
    encode: Callable[[Array | Quantized], Sequence[NDArray[Any]]]
    #: Rows that `encode` must be given together.
    together: int = 1


def write(tensor: Tensor, entry: Entry, place: Place) -> None:
    def write_slab(slab: Array, start: int) -> None:
        with open(place.file, "r+b") as file:
            for offset, array in zip(place.offsets, place.encode(entry.meant(slab, start)), strict=True):
                little = np.ascontiguousarray(array, array.dtype.newbyteorder("<") if array.itemsize > 1 else None)
                file.seek(offset + start * little[:1].nbytes)
                file.write(little.reshape(-1).view(np.uint8).data)

    tensor.slabs(place.together).each(write_slab)


def verify(tensor: Tensor, written: Tensor | None, entry: Entry) -> None:
    """`written` comes from the readers that `diff` uses."""
    if written is None or written.shape != tensor.shape:
        raise VerificationError(f"{entry.name} was not read back with its shape {tensor.shape}; nothing was written")

    def is_right(slab: Array, start: int) -> bool:
        meant, found = entry.meant(slab, start), written.rows_like(slab, start)
        if isinstance(meant, Array) and meant.dtype == found.dtype:
            return np.array_equal(_bits(meant.data), _bits(found.data))
        stats = compare(dequantize(meant, dtype="float32") if isinstance(meant, Quantized) else meant, found)
        return stats.exact or (entry.tensor_scale is not None and stats.sqnr > _ROUNDING_DECIBELS)

    if not all(tensor.slabs().each(is_right)):
        raise VerificationError(f"{entry.name} reads back differently from what was meant; nothing was written")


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
