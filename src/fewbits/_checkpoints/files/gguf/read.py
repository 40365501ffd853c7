"""The tensors of GGUF files."""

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
    **{f"F{n}": f"float{n}" for n in (16, 32, 64)},
    **{f"I{n}": f"int{n}" for n in (8, 16, 32, 64)},
}


def read_gguf(path: Path, label: str, as_matrices: bool = False) -> Checkpoint:
    """With `as_matrices`, a stack is one matrix of all its rows, and a matrix in one of our formats has its codes."""
    metadata, _, places = read_header(path, label)
    scales = {name: scale_name(name) for name, place in places.items() if place.type_name == "NVFP4"}
    scales = {name: own for name, own in scales.items() if own in places and places[own].type_name in PLAIN_TYPES}
    dropped = {*scales.values(), *(name for name in places if name.endswith(".input_scale"))}
    tensors = [
        _tensor(name, place, _tensor(name, places[scales[name]]) if name in scales else None, as_matrices)
        for name, place in places.items()
        if name not in dropped
    ]
    is_quantized = any(place.type_name not in PLAIN_TYPES for place in places.values())
    reopen, files = (read_gguf, path.absolute(), label, as_matrices), [*map(path.with_name, split_names(path.name))]
    return Checkpoint(label, tensors, gguf=metadata, files=files, is_quantized=is_quantized, reopen=reopen)


def scale_name(weight: str) -> str:
    """The tensor that holds an NVFP4 weight's tensor scale."""
    return f"{weight.removesuffix('weight')}scale"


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
    """Along the last axis, and counted through all the others."""

    def __init__(self, name: str, place: Place, scale: Tensor | None) -> None:
        self.name, self.place, self.scale = name, place, scale
        self.format = blocks.FORMAT_OF_TYPE.get(place.type_name)

    def codes(self, start: int, stop: int) -> Quantized:
        return blocks.from_records(self._records(start, stop), str(self.format), (stop - start, self.place.shape[-1]))

    def values(self, start: int, stop: int) -> NDArray[Any]:
        import gguf

        (path, _, shape, type_name), records = self.place, self._records(start, stop)
        if not records.size:
            return np.empty((stop - start, shape[-1]), np.float32)
        try:
            with np.errstate(all="ignore"):
                kind = gguf.GGMLQuantizationType[type_name]
                values: Any = dequantize(self.codes(start, stop)) if self.format else gguf.dequantize(records, kind)
        except NotImplementedError:
            raise ValueError(f"{self.name} in {path} is {type_name}, which gguf-py cannot decode") from None
        if self.scale is not None:
            if math.prod(self.scale.shape) not in (1, shape[0]) or len(shape) < 2:
                raise ValueError(f"{path} is damaged: the tensor scale of {self.name} has the shape {self.scale.shape}")
            factors = self.scale.read().converted(np.float32).reshape(-1, 1)
            values *= factors[np.arange(start, stop) // (math.prod(shape[:-1]) // len(factors))]
        return values  # type: ignore[no-any-return]

    def _records(self, start: int, stop: int) -> NDArray[np.uint8]:
        path, offset, shape, type_name = self.place
        row = type_bytes(shape[-1:], type_name)
        return map_array(path, offset + start * row, (stop - start, row), np.dtype(np.uint8))
