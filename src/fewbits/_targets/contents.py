"""Writing one tensor's rows into the room that was left for them, and checking them there.

These are an executor's tasks. Each gets the tensor before quantizing, with its encoding: sending the view of all
quantized tensors with every task would take quadratic time.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array
from fewbits._checkpoints.files.mapping import map_array
from fewbits._checkpoints.quantizing import quantized
from fewbits._checkpoints.tensor import Encoding, Tensor, overlap
from fewbits._kernels.cpu import run_large
from fewbits._ops import Quantized, compare

#: A tensor scale is stored as its reciprocal, or applied after the block's, which moves values by a last place.
_ROUNDING_DECIBELS = 130
_COPIED_AT_ONCE = 1 << 24


class VerificationError(OSError):
    """What was written is not what was meant."""


class Run(NamedTuple):
    """A stretch of a file that holds rows of a tensor one after another."""

    file: str
    offset: int
    #: Which rows, if not all.
    rows: range | None = None


class Stretch(NamedTuple):
    """Some bytes of a file."""

    path: Path
    offset: int
    size: int


class Slot(NamedTuple):
    """Where a tensor's bytes go. It can be sent to another machine."""

    #: `to_bytes` gives an array of whole rows for each of these.
    runs: Sequence[Run]
    to_bytes: Callable[[Array | Quantized], Sequence[NDArray[Any]]]
    #: Rows that `to_bytes` must be given together. None means all.
    together: int | None = 1
    #: False if `to_bytes` does arithmetic, which the reader can undo only to within rounding.
    is_exact: bool = True
    #: Whether the reader gives these codes and scales back as they are.
    keeps_codes: bool = False
    #: If the source has the very bytes that the one run needs: where. They are then copied.
    original: Stretch | None = None


#: The CRC of each slab's codes, by its first row and the one after its last.
Checksums = dict[tuple[int, int], int]


def write(tensor: Tensor, encoding: Encoding | None, slot: Slot) -> Checksums | None:
    """Returns checksums where the reader gives codes, as it does ggml's records, so that they are not made twice."""
    if slot.original is not None:
        _copy(slot.original, slot.runs[0])
        return None
    tensor = quantized(tensor, encoding)
    is_summed = tensor.encoding is not None and (slot.keeps_codes or tensor.encoding.scheme.format._is_ggml)

    def write_slab(bounds: tuple[int, int]) -> int:
        rows = (tensor.read_codes or tensor.rows)(*bounds)
        for run, array in zip(slot.runs, map(np.atleast_1d, slot.to_bytes(rows)), strict=True):
            skipped, own = overlap(run.rows or range(bounds[0] + len(array)), bounds[0], bounds[0] + len(array))
            order = array.dtype.newbyteorder("<") if array.itemsize > 1 else None
            little = np.ascontiguousarray(array[own.start : own.stop : own.step], order)
            with open(run.file, "r+b") as file:
                file.seek(run.offset + skipped * array[:1].nbytes)
                file.write(little.reshape(-1).view(np.uint8).data)
        return _checksum(rows) if is_summed else 0

    bounds = tensor.slabs(slot.together).bounds
    checksums = run_large(write_slab, bounds)
    return dict(zip(bounds, checksums, strict=True)) if is_summed else None


def _copy(original: Stretch, run: Run) -> None:
    with open(run.file, "r+b") as file:
        file.seek(run.offset)
        for start in range(0, original.size, _COPIED_AT_ONCE):
            size = min(_COPIED_AT_ONCE, original.size - start)
            file.write(map_array(original.path, original.offset + start, (size,), np.dtype(np.uint8)).data)


def verify(
    tensor: Tensor, written: Tensor | None, encoding: Encoding | None, checksums: Checksums | None, is_exact: bool
) -> None:
    """`written` comes from the readers that `diff` uses, and `checksums` from `write`."""
    if written is None or written.shape != tensor.shape:
        raise VerificationError(f"{tensor.name} was not read back with its shape {tensor.shape}; nothing was written")

    def is_right(meant: Array, start: int) -> bool:
        found = written.rows_like(meant, start)
        if not is_exact:
            return np.allclose(meant.widened(), found.widened(), 2.0**-21, 2.0**-21)
        if encoding is None and meant.dtype == found.dtype:
            return np.array_equal(_bits(meant.data), _bits(found.data))
        stats = compare(meant, found)
        has_tensor_scale = encoding is not None and encoding.tensor_scale is not None
        return stats.exact or (has_tensor_scale and stats.sqnr > _ROUNDING_DECIBELS)

    def has_its_codes(bounds: tuple[int, int]) -> bool:
        assert checksums is not None and encoding is not None
        found = written.read_codes and written.read_codes(*bounds)
        return found is not None and (found.scheme.format, _checksum(found)) == (
            encoding.scheme.format,
            checksums[bounds],
        )

    if not all(
        run_large(has_its_codes, [*checksums]) if checksums else quantized(tensor, encoding).slabs().each(is_right)
    ):
        raise VerificationError(f"{tensor.name} reads back differently from what was meant; nothing was written")


def _checksum(rows: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(rows.codes).data, zlib.crc32(rows.scales.tobytes()))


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
