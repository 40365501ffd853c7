"""Writing one tensor's rows into the room that was left for them, and checking them there.

These are an executor's tasks. Each gets the tensor before quantizing, with its encoding: sending the view of all
quantized tensors with every task would take quadratic time.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array, as_floats_or_widened, dense, memory_order
from fewbits._checkpoints.files.mapping import map_array
from fewbits._checkpoints.quantizing import quantized
from fewbits._checkpoints.tensor import Encoding, Tensor, overlap
from fewbits._formats import Format
from fewbits._kernels.cpu import run_large
from fewbits._ops import Quantized, compare

#: A tensor scale is stored as its reciprocal, or applied after the block's, which moves values by a last place.
_ROUNDING_DECIBELS = 130
_ROUNDING_ERROR = 10 ** (-_ROUNDING_DECIBELS / 20)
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
    #: If `to_bytes` does arithmetic: how far the reader's values may be off, as a share of one plus their magnitude.
    tolerance: float = 0.0
    #: Whether the reader may give these codes and scales back as they are.
    keeps_codes: bool = False
    #: If the source has the very bytes that the one run needs: where. They are then copied.
    original: Stretch | None = None


class Checksum(NamedTuple):
    """All that decides what some rows decode to."""

    format: Format
    #: Of the codes, the scales and any zero points.
    crc: int
    tensor_scale: float

    def matches(self, other: "Checksum") -> bool:
        has_same_bytes = self.format == other.format and self.crc == other.crc
        return has_same_bytes and math.isclose(self.tensor_scale, other.tensor_scale, rel_tol=_ROUNDING_ERROR)


#: Each slab's, by its first row and the one after its last.
Checksums = dict[tuple[int, int], Checksum]


def write(tensor: Tensor, encoding: Encoding | None, slot: Slot) -> Checksums:
    """Returns checksums where the reader gives codes, as it does ggml's records, so that they are not made twice."""
    if slot.original is not None:
        _copy(slot.original, slot.runs[0])
        return {}
    tensor = quantized(tensor, encoding)
    is_summed = tensor.encoding is not None and (slot.keeps_codes or tensor.encoding.scheme.format._has_records)

    def write_slab(bounds: tuple[int, int]) -> Checksum | None:
        rows = (tensor.read_codes or tensor.rows)(*bounds)
        for run, array in zip(slot.runs, map(np.atleast_1d, slot.to_bytes(rows)), strict=True):
            skipped, own = overlap(run.rows or range(bounds[0] + len(array)), bounds[0], bounds[0] + len(array))
            order = array.dtype.newbyteorder("<") if array.itemsize > 1 else None
            little = np.ascontiguousarray(array[own.start : own.stop : own.step], order)
            with open(run.file, "r+b") as file:
                file.seek(run.offset + skipped * array[:1].nbytes)
                file.write(little.reshape(-1).view(np.uint8).data)
        return _checksum(rows) if is_summed else None

    bounds = tensor.slabs(slot.together).bounds
    checksums = run_large(write_slab, bounds)
    return {slab: checksum for slab, checksum in zip(bounds, checksums, strict=True) if checksum}


def _copy(original: Stretch, run: Run) -> None:
    with open(run.file, "r+b") as file:
        file.seek(run.offset)
        for start in range(0, original.size, _COPIED_AT_ONCE):
            size = min(_COPIED_AT_ONCE, original.size - start)
            file.write(map_array(original.path, original.offset + start, (size,), np.dtype(np.uint8)).data)


def verify(
    tensor: Tensor, written: Tensor | None, encoding: Encoding | None, checksums: Checksums, tolerance: float
) -> None:
    """`written` comes from the readers that `diff` uses, and `checksums` from `write`."""
    if written is None or written.shape != tensor.shape:
        raise VerificationError(f"{tensor.name} was not read back with its shape {tensor.shape}; nothing was written")

    def is_right(meant: Array, start: int) -> bool:
        found = written.rows_like(meant, start)
        if tolerance:
            return np.allclose(meant.widened(), found.widened(), tolerance, tolerance)
        if encoding is None and meant.dtype == found.dtype:
            return np.array_equal(_bits(meant.data), _bits(found.data))
        stats = compare(meant, found)
        has_tensor_scale = encoding is not None and encoding.tensor_scale is not None
        return stats.exact or (has_tensor_scale and stats.sqnr > _ROUNDING_DECIBELS)

    verdicts = _compare_codes(written, checksums) or quantized(tensor, encoding).slabs().each(is_right)
    if not all(verdicts):
        raise VerificationError(f"{tensor.name} reads back differently from what was meant; nothing was written")


def _compare_codes(written: Tensor, checksums: Checksums) -> list[bool] | None:
    """Say whether each slab has its checksum. Return None if the reader gives no codes, or in another format."""
    read_codes = written.read_codes
    if read_codes is None or not checksums:
        return None
    meant = list(checksums.values())
    found = run_large(lambda bounds: _checksum(read_codes(*bounds)), list(checksums))
    if found[0].format != meant[0].format:
        return None
    return list(map(Checksum.matches, meant, found))


def _checksum(rows: Any) -> Checksum:
    crc = 0
    for part in (rows.codes, rows.scales, rows.zero_points):
        if part is not None and part.size:
            crc = zlib.crc32(np.ascontiguousarray(part).data, crc)
    # How the scales were chosen does not change what they stand for.
    format = replace(rows.scheme.format, scales_fit_bfloat16=False)
    return Checksum(format, crc, float(rows.tensor_scale or 1))


def largest_magnitude(tensor: Tensor) -> float:
    """Refuses NaN and infinity."""
    if not tensor.dtype.startswith(("float", "bfloat")) or not math.prod(tensor.shape):
        return 0.0
    peaks = tensor.slabs().each(lambda slab, _: _peak(slab))
    if not all(map(math.isfinite, peaks)):
        raise ValueError(f"{tensor.name} holds NaN or infinity, so the model cannot be exported")
    return max(peaks)


def _peak(slab: Array) -> float:
    """Return the largest magnitude, which is not finite if any value is not.

    Magnitudes are ordered as their bits are, with infinity and NaN last, and NumPy's maximum of integers is the quick
    one. Read as signed, the largest word is that of the largest positive value; read as unsigned, of the most negative.
    """
    data, dtype, _ = as_floats_or_widened(slab)
    data = dense(data.transpose(memory_order(data)))
    signed = data.view(f"i{data.itemsize}")
    unsigned = data.view(f"u{data.itemsize}")
    all_but_sign = np.iinfo(signed.dtype).max
    largest = max(int(signed.max()), int(unsigned.max()) & all_but_sign)
    return float(Array(np.array(largest, signed.dtype).view(data.dtype), dtype).widened())


def _bits(data: NDArray[Any]) -> NDArray[Any]:
    return data.view(np.uint8) if data.itemsize == 1 else data
