"""GGUF files. gguf-py's reader takes seconds over a vocabulary, and trusts the counts that it reads."""

import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from fewbits._arrays import Array
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.gguf import blocks
from fewbits._checkpoints.mapping import LARGEST_HEADER, check_count, check_length, map_array, stored_tensor
from fewbits._checkpoints.tensor import Tensor, tensor_by_rows
from fewbits._ops import dequantize

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MOST_KEYS, _MOST_STRINGS = 100_000, 4_000_000
_PLAIN = {
    "BF16": "bfloat16",
    **{f"F{n}": f"float{n}" for n in (16, 32, 64)},
    **{f"I{n}": f"int{n}" for n in (8, 16, 32, 64)},
}
_OURS = {layout.type_name: format for format, layout in blocks.BLOCK_TYPES.items()}
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def read_gguf(path: Path, label: str) -> Checkpoint:
    """Its first four bytes are not looked at: an export gets them only once it has been read back."""
    metadata: dict[str, Any] = {}
    places: dict[str, tuple[Path, int, tuple[int, ...], Any]] = {}
    for part in map(path.with_name, split_names(path.name)):
        if not part.is_file():
            raise FileNotFoundError(f"{label} lacks the shard {part.name}")
        metadata = _read_header(part, places) | metadata
    scales = {name: f"{name.removesuffix('weight')}scale" for name, place in places.items() if place[3].name == "NVFP4"}
    scales = {name: scale for name, scale in scales.items() if scale in places and places[scale][3].name in _PLAIN}
    dropped = {*scales.values(), *(name for name in places if name.endswith(".input_scale"))}
    tensors = [
        _tensor(name, *place, _tensor(name, *places[scales[name]], None) if name in scales else None)
        for name, place in places.items()
        if name not in dropped
    ]
    return Checkpoint(label, tensors, gguf=metadata, is_quantized=any(p[3].name not in _PLAIN for p in places.values()))


def split_names(name: str) -> list[str]:
    """The names of all the files that a split GGUF is in, from that of any one."""
    split = _SPLIT.fullmatch(name)
    return [f"{split[1]}-{n:05}-of-{split[2]}.gguf" for n in range(1, int(split[2]) + 1)] or [name] if split else [name]


def _tensor(name: str, path: Path, offset: int, shape: tuple[int, ...], kind: Any, scale: Tensor | None) -> Tensor:
    if kind.name in _PLAIN:
        return stored_tensor(name, path, offset, shape, _PLAIN[kind.name])
    import gguf

    block, record = gguf.GGML_QUANT_SIZES[kind]

    def decode(start: int, stop: int) -> Array:
        # A vector is decoded whole, since its rows are single values.
        part = (stop - start, *shape[1:]) if len(shape) > 1 else shape
        skipped = start * math.prod(shape[1:]) // block * record if len(shape) > 1 else 0
        records = map_array(path, offset + skipped, (*part[:-1], part[-1] // block * record), np.dtype(np.uint8))
        if not records.size:
            values = np.empty(part, np.float32)
        elif kind.name in _OURS:
            values = dequantize(
                blocks.from_records(records, _OURS[kind.name], part, 1.0 if kind.name == "NVFP4" else None)
            )
        else:
            try:
                with np.errstate(all="ignore"):
                    values = gguf.dequantize(records, kind)
            except NotImplementedError:
                raise ValueError(f"{name} in {path} is {kind.name}, which gguf-py cannot decode") from None
        if scale is not None:
            if math.prod(scale.shape) not in (1, shape[0]) or len(shape) < 2:
                raise ValueError(f"{path} is damaged: the tensor scale of {name} has the shape {scale.shape}")
            factors = scale.read().converted(np.float32).reshape(-1, *[1] * (len(shape) - 1))
            values *= factors if len(factors) == 1 else factors[start:stop]
        return Array(values if len(shape) > 1 else values[start:stop], "float32")

    return tensor_by_rows(name, shape, "float32", decode)


def _read_header(path: Path, places: dict[str, Any]) -> dict[str, Any]:
    """Adds each tensor's file, offset, shape and type to `places`. Arrays are left out of the metadata."""
    import gguf

    size = path.stat().st_size
    check_length(path, size, 24)
    with path.open("rb") as file, mmap.mmap(file.fileno(), min(size, LARGEST_HEADER), access=mmap.ACCESS_READ) as head:
        reader = _Reader(head, path, size)
        _, version, count, keys = reader.numbers("IIQQ")
        if version not in (2, 3):
            raise ValueError(f"{path} is not a little-endian GGUF of version 2 or 3")
        check_count(path, len(places) + count)
        if keys > _MOST_KEYS:
            raise ValueError(f"{path} claims {keys:,} metadata keys; the limit is {_MOST_KEYS:,}")
        metadata = {reader.text(): reader.value() for _ in range(keys)}
        entries: list[Any] = [(reader.text(), reader.shape(), *reader.numbers("IQ")) for _ in range(count)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise ValueError(f"{path} is damaged: its alignment is {alignment}")
    start = reader.position + -reader.position % alignment
    for name, shape, number, offset in entries:
        if number not in gguf.GGML_QUANT_SIZES:
            raise ValueError(f"{name} in {path} has the unknown type {number}; a newer gguf package may know it")
        block, record = gguf.GGML_QUANT_SIZES[number]
        if name in places or (shape or (1,))[-1] % block:
            raise ValueError(f"{path} is damaged: {name} is listed twice, or its rows are not whole blocks")
        check_length(path, size, start + offset + math.prod(shape) // block * record)
        places[name] = path, start + offset, shape, gguf.GGMLQuantizationType(number)
    return metadata


class _Reader:
    def __init__(self, head: mmap.mmap, path: Path, size: int) -> None:
        self.head, self.path, self.size, self.position, self.strings = head, path, size, 0, 0

    def skip(self, count: int) -> int:
        self.position += count
        if self.position > len(self.head):
            check_length(self.path, self.size, self.position)
            raise ValueError(f"{self.path} has a header of over {LARGEST_HEADER:,} bytes, which is the limit")
        return self.position - count

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{layout}", self.head, self.skip(struct.calcsize(f"<{layout}")))

    def text(self) -> str:
        start = self.skip(*self.numbers("Q"))
        return self.head[start : self.position].decode(errors="replace")

    def shape(self) -> tuple[int, ...]:
        (dimensions,) = self.numbers("I")
        if dimensions > 4 or max(shape := self.numbers("Q" * dimensions)[::-1], default=0) >> 48:
            raise ValueError(f"{self.path} is damaged: a tensor's shape is impossible")
        return shape

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind])[0]
        if kind == _STRING:
            return self.text()
        item, count = self.numbers("IQ")
        if kind != _ARRAY or item not in (*_NUMBERS, _STRING):
            raise ValueError(f"{self.path} is damaged: its metadata has a nested array or an unknown type")
        if item in _NUMBERS:
            self.skip(count * struct.calcsize(f"<{_NUMBERS[item]}"))
            return None
        self.strings += count
        if self.strings > _MOST_STRINGS:
            raise ValueError(f"{self.path} claims {self.strings:,} strings; the limit is {_MOST_STRINGS:,}")
        for _ in range(count):
            self.skip(int.from_bytes(self.head[self.skip(8) : self.position], "little"))
        return None
