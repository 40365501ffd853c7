"""Read the tensors of GGUF files."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.files.gguf import blocks
from fewbits._checkpoints.files.gguf.header import Place, read_header, split_names, type_bytes
from fewbits._checkpoints.files.mapping import map_array, stored_tensor
from fewbits._checkpoints.tensor import Encoding, Tensor, tensor_by_rows
from fewbits._formats import Scheme
from fewbits._ops import Quantized, dequantize

PLAIN_TYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
}


def read_gguf(path: Path, label: str, as_matrices: bool = False) -> Checkpoint:
    """With `as_matrices`, a stack is one matrix of all its rows, and a matrix in one of our formats has its codes."""
    metadata, _, places = read_header(path, label)
    scales = _tensor_scales(places)
    scale_names = {scale.name for scale in scales.values()}
    tensors = []
    for name, place in places.items():
        if name not in scale_names and not name.endswith(".input_scale"):
            tensors.append(_tensor(name, place, scales.get(name), as_matrices))
    return Checkpoint(
        label,
        tensors,
        gguf=metadata,
        gguf_types={name: place.type_name for name, place in places.items()},
        files=[path.with_name(name) for name in split_names(path.name)],
        is_quantized=any(place.type_name not in PLAIN_TYPES for place in places.values()),
        reopen=(read_gguf, path.absolute(), label, as_matrices),
    )


def scale_name(weight: str) -> str:
    """Name the tensor that holds an NVFP4 weight's tensor scale."""
    return f"{weight.removesuffix('weight')}scale"


def _tensor_scales(places: dict[str, Place]) -> dict[str, Tensor]:
    """Map each NVFP4 weight that has a tensor scale to that scale."""
    scales = {}
    for name, place in places.items():
        if place.type_name != "NVFP4":
            continue
        scale = scale_name(name)
        if scale in places and places[scale].type_name in PLAIN_TYPES:
            scales[name] = _tensor(scale, places[scale])
    return scales


def _tensor(name: str, place: Place, scale: Tensor | None = None, as_matrix: bool = False) -> Tensor:
    shape = place.shape
    if as_matrix and len(shape) > 2:
        shape = math.prod(shape[:-1]), shape[-1]
    if place.type_name in PLAIN_TYPES:
        return stored_tensor(name, place.path, place.offset, shape, PLAIN_TYPES[place.type_name])
    rows = _QuantizedRows(name, place, scale)

    def decode(start: int, stop: int) -> Array:
        if len(shape) == 1:
            return Array(rows.values(0, 1)[0, start:stop], "float32")
        inner = math.prod(shape[1:-1])
        return Array(rows.values(start * inner, stop * inner).reshape(stop - start, *shape[1:]), "float32")

    tensor = tensor_by_rows(name, shape, "float32", decode)
    if as_matrix and len(shape) == 2 and rows.format:
        # Codes can have only one tensor scale, and a stack has one for each expert.
        read_codes = rows.codes if scale is None else None
        return tensor._replace(encoding=Encoding(Scheme(rows.format)), read_codes=read_codes)
    return tensor


class _QuantizedRows:
    """The rows of a quantized tensor. They run along its last axis, and are counted through all the others."""

    def __init__(self, name: str, place: Place, scale: Tensor | None) -> None:
        self.name = name
        self.place = place
        self.scale = scale
        self.format = blocks.FORMAT_OF_TYPE.get(place.type_name)

    def codes(self, start: int, stop: int) -> Quantized:
        return blocks.from_records(self._records(start, stop), str(self.format), (stop - start, self.place.shape[-1]))

    def values(self, start: int, stop: int) -> NDArray[Any]:
        import gguf

        path, _, shape, type_name = self.place
        records = self._records(start, stop)
        if not records.size:
            return np.empty((stop - start, shape[-1]), np.float32)
        try:
            with np.errstate(all="ignore"):
                values: Any
                if self.format:
                    values = dequantize(self.codes(start, stop))
                else:
                    values = gguf.dequantize(records, gguf.GGMLQuantizationType[type_name])
        except NotImplementedError:
            raise ValueError(f"{self.name} in {path} is {type_name}, which gguf-py cannot decode") from None
        if self.scale is not None:
            if math.prod(self.scale.shape) not in (1, shape[0]) or len(shape) < 2:
                raise ValueError(f"{path} is damaged: the tensor scale of {self.name} has the shape {self.scale.shape}")
            factors = self.scale.read().converted(np.float32).reshape(-1, 1)
            rows_per_factor = math.prod(shape[:-1]) // len(factors)
            values *= factors[np.arange(start, stop) // rows_per_factor]
        return values  # type: ignore[no-any-return]

    def _records(self, start: int, stop: int) -> NDArray[np.uint8]:
        path, offset, shape, type_name = self.place
        row_bytes = type_bytes(shape[-1:], type_name)
        return map_array(path, offset + start * row_bytes, (stop - start, row_bytes), np.dtype(np.uint8))
