"""The tensors in which compressed-tensors stores one weight, and their bytes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array
from fewbits._checkpoints.files.safetensors_file import DTYPE_CODES
from fewbits._checkpoints.tensor import Tensor
from fewbits._formats import ActivationScheme, Integer
from fewbits._ops import Quantized
from fewbits._ops.quantized import layout_of
from fewbits._targets.compressed_tensors.config import is_unpacked
from fewbits._targets.contents import Run, Slot
from fewbits._targets.safetensors_header import Entry

_ZERO_POINTS_IN_WORD = 8


def entries_of(tensor: Tensor, inputs: ActivationScheme | None) -> list[Entry]:
    """What stands in the file for one tensor."""
    name = tensor.name
    encoding = tensor.encoding
    if encoding is None:
        return [Entry(name, DTYPE_CODES[tensor.dtype], tensor.shape)]
    format = encoding.scheme.format
    layout = layout_of(tensor.shape, 1, encoding.scheme._by_rows)
    if format.has_tensor_scale:
        scale_code = "F8_E4M3"
    elif encoding.exponent:
        scale_code = "F32"
    else:
        scale_code = DTYPE_CODES[layout.scales_dtype]
    scales_shape = (1,) if format.block == "tensor" else (len(_rows_with_scales(tensor)), layout.scales_shape[1])
    scales = Entry(f"{name}_scale", scale_code, scales_shape)

    if is_unpacked(format, inputs):
        return [Entry(name, "I8", tensor.shape), scales]
    if isinstance(format.element, Integer):
        rows, row_bytes = layout.codes_shape
        entries = [Entry(f"{name}_packed", "I32", (rows, row_bytes // 4)), scales]
        if format.has_zero_points:
            words = math.ceil(rows / _ZERO_POINTS_IN_WORD)
            entries.append(Entry(f"{name}_zero_point", "I32", (words, scales.shape[1])))
        return [*entries, Entry(f"{name}_shape", "I64", (2,), np.array(tensor.shape, "<i8").tobytes())]
    if format.element.bits == 8:
        return [Entry(name, "F8_E4M3", tensor.shape), scales]
    entries = [Entry(f"{name}_packed", "U8", layout.codes_shape), scales]
    if encoding.tensor_scale is not None:
        divisor = np.array(1 / encoding.tensor_scale, "<f4").tobytes()
        entries.append(Entry(f"{name}_global_scale", "F32", (1,), divisor))
    return entries


def _rows_with_scales(tensor: Tensor) -> range:
    """The other rows hold copies of these rows' scales."""
    assert tensor.encoding is not None
    is_one = tensor.encoding.scheme.format.block == "tensor"
    return range(0, 1 if is_one else tensor.shape[0], tensor.encoding.rows_together)


def slot_of(tensor: Tensor, inputs: ActivationScheme | None, file: str, offsets: Sequence[int]) -> Slot:
    """`offsets` are those of its entries."""
    if tensor.encoding is None:
        return Slot([Run(file, offsets[0])], partial(_to_bytes, 0, None))
    runs = [Run(file, offsets[0]), Run(file, offsets[1], _rows_with_scales(tensor))]
    to_bytes = partial(_to_bytes, tensor.encoding.exponent, inputs)
    # Widened scales are no longer of the format's own type.
    keeps_codes = not tensor.encoding.exponent
    if tensor.encoding.scheme.format.has_zero_points:
        zero_points = Run(file, offsets[2], range(0, tensor.shape[0], _ZERO_POINTS_IN_WORD))
        return Slot([*runs, zero_points], to_bytes, _ZERO_POINTS_IN_WORD, keeps_codes=keeps_codes)
    return Slot(runs, to_bytes, keeps_codes=keeps_codes)


def _to_bytes(exponent: int, inputs: ActivationScheme | None, rows: Array | Quantized) -> list[NDArray[Any]]:
    if isinstance(rows, Array):
        return [rows.data]
    element = rows.scheme.format.element
    # Their packed integers count up from the most negative.
    is_signed = isinstance(element, Integer) and element.is_signed and not is_unpacked(rows.scheme.format, inputs)
    codes = rows.codes ^ (0x88 if element.bits == 4 else 0x80) if is_signed else rows.codes
    arrays = [codes, np.ldexp(rows.scales.astype(np.float32), exponent) if exponent else rows.scales]
    return arrays if rows.zero_points is None else [*arrays, _packed_down_columns(rows.zero_points)]


def _packed_down_columns(zero_points: NDArray[np.uint8]) -> NDArray[Any]:
    """Each row gets the words that hold its zero points, so that every eighth is to be stored."""
    count = _ZERO_POINTS_IN_WORD
    padded = np.pad(zero_points.astype(np.uint32), [(0, -len(zero_points) % count), (0, 0)])
    shifted = padded.reshape(-1, count, padded.shape[1]) << np.arange(0, 32, 4, dtype=np.uint32)[:, None]
    words: NDArray[Any] = np.bitwise_or.reduce(shifted, axis=1)
    return words.repeat(count, 0)[: len(zero_points)]
