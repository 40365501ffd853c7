"""The tensors in which MLX stores one weight, and their bytes."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._architectures.mlx.placement import Placement
from fewbits._arrays import Array
from fewbits._checkpoints.decoders.mlx.gathering import plus
from fewbits._checkpoints.files.safetensors_file import DTYPE_CODES
from fewbits._checkpoints.tensor import Tensor
from fewbits._formats import FLOAT_TYPES, Scheme
from fewbits._kernels.cpu.affine.records import parts_of
from fewbits._ops import Quantized
from fewbits._targets.contents import Run, Slot
from fewbits._targets.safetensors_header import Entry


def module_entries(name: str, shape: tuple[int, ...], scheme: Scheme, dtype: str) -> list[Entry]:
    """Return the codes, the scales and any biases of a matrix or a stack. `dtype` is the model's."""
    format = scheme.format
    *outer, length = shape
    module = name.removesuffix("weight")
    codes = Entry(name, "U32", (*outer, length * format.element.bits // 32))
    groups = (*outer, length // int(format.block))
    if not format.has_biases:
        return [codes, Entry(f"{module}scales", "U8", groups)]
    return [codes, *(Entry(module + part, DTYPE_CODES[dtype], groups) for part in ("scales", "biases"))]


def entries_of(name: str, shape: tuple[int, ...], weight: Tensor, dtype: str) -> list[Entry]:
    """Return what stands in the files for one of mlx-lm's tensors, of which `weight` is a part."""
    if weight.encoding is None:
        return [Entry(name, DTYPE_CODES[weight.dtype], shape)]
    return module_entries(name, shape, weight.encoding.scheme, dtype)


def slot_of(weight: Tensor, placement: Placement, starts: Mapping[str, Run], dtype: str) -> Slot:
    """`starts` has the place of each entry in the files."""
    is_cut = len(placement.pieces) > 1
    runs = []
    for piece in placement.pieces:
        # A row's size does not depend on how many there are, so these entries are as large as what comes before.
        for before in entries_of(piece.name, (piece.first, *placement.shape[1:]), weight, dtype):
            start = starts[before.name]
            offset = start.offset + before.size if piece.first else start.offset
            runs.append(Run(start.file, offset, piece.rows if is_cut else None))
    return Slot(
        runs,
        to_bytes=partial(_to_bytes, placement, dtype),
        together=None if placement.is_flat else 1,
        tolerance=2.0 ** -FLOAT_TYPES[weight.dtype].mantissa_bits if placement.is_shifted else 0.0,
        keeps_codes=True,
    )


def _to_bytes(placement: Placement, dtype: str, rows: Array | Quantized) -> list[NDArray[Any]]:
    if isinstance(rows, Quantized):
        arrays = _parts(rows, dtype)
    else:
        data = plus(rows, 1).data if placement.is_shifted else rows.data
        arrays = [data.reshape(-1) if placement.is_flat else data]
    return arrays * len(placement.pieces)


def _parts(rows: Quantized, dtype: str) -> list[NDArray[Any]]:
    format = rows.scheme.format
    if not format.has_biases:
        return [rows.codes, rows.scales]
    stream, scales, biases = parts_of(format, rows.codes)
    if dtype != "float32":
        return [stream, scales, biases]
    return [stream, *(Array(words, "bfloat16").converted(np.float32) for words in (scales, biases))]
