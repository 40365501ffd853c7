"""Read GGUF headers. gguf-py's reader takes seconds over a vocabulary, and trusts the counts it reads."""

import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from fewbits._checkpoints.files.mapping import LARGEST_HEADER, check_count, check_length

MAGIC = b"GGUF"
ALIGNMENT = 32

#: The `struct` code of each of GGUF's types of number.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_MOST_KEYS = 100_000
_MOST_STRINGS = 4_000_000
#: A setting for each layer is read, and a vocabulary is not.
_LONGEST_ARRAY = 256
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
#: Prism's fork of llama.cpp rotates the inputs of the weights that the keys under this one name.
GGUF_ROTATION = "prism.hadamard"


class Place(NamedTuple):
    """Where a tensor's bytes are."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    type_name: str


class Header(NamedTuple):
    """The header of one file, or the merged headers of all the files of a split."""

    #: A long array is None.
    metadata: dict[str, Any]
    #: Each key with its value, as the file has them.
    keys: dict[str, bytes]
    places: dict[str, Place]


def read_header(path: Path, label: str) -> Header:
    """Read the headers of all the GGUF's files. The magic is not checked: an export gets it after it is read back."""
    names = split_names(path.name)
    metadata: dict[str, Any] = {}
    keys: dict[str, bytes] = {}
    places: dict[str, Place] = {}
    for number, name in enumerate(names):
        part = path.with_name(name)
        if not part.is_file():
            raise FileNotFoundError(f"{label} lacks the shard {part.name}")
        header = _read_one(part, places)
        _check_place_in_split(part, header.metadata, number, len(names))
        # Where the parts differ, the earliest counts.
        metadata = header.metadata | metadata
        keys = header.keys | keys
    stated_count = metadata.get("split.tensors.count")
    if stated_count and stated_count != len(places):
        raise ValueError(f"{label} should have {stated_count} tensors, and its parts hold {len(places)}")
    return Header(metadata, keys, places)


def _check_place_in_split(part: Path, metadata: dict[str, Any], number: int, count: int) -> None:
    stated_number = metadata.get("split.no", number)
    stated_count = metadata.get("split.count") or count
    if stated_number != number or stated_count != count:
        which = stated_number + 1 if type(stated_number) is int else "?"
        raise ValueError(
            f"{part} is part {which} of a GGUF that is split in {stated_count}. "
            "Give all the parts their names, as in NAME-00001-of-00002.gguf."
        )


def split_names(name: str) -> list[str]:
    """List the names of all the files that a GGUF is split in, given that of any one."""
    split = _SPLIT.fullmatch(name)
    if split is None or int(split[2]) == 0:
        return [name]
    return names_of_split(split[1], int(split[2]))


def names_of_split(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def type_bytes(shape: tuple[int, ...], type_name: str) -> int:
    import gguf

    block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    return math.prod(shape) // block_size * block_bytes


def _read_one(path: Path, places: dict[str, Place]) -> Header:
    """Read one file's header, and add its tensors to `places`."""
    import gguf

    size = path.stat().st_size
    check_length(path, size, 24)
    header = Header({}, {}, places)
    with path.open("rb") as file, mmap.mmap(file.fileno(), min(size, LARGEST_HEADER), access=mmap.ACCESS_READ) as head:
        reader = _Reader(head, path, size)
        _magic, version, tensor_count, key_count = reader.numbers("IIQQ")
        if version not in (2, 3):
            raise ValueError(f"{path} is not a little-endian GGUF of version 2 or 3")
        check_count(path, len(places) + tensor_count)
        if key_count > _MOST_KEYS:
            raise ValueError(f"{path} claims {key_count:,} metadata keys; the limit is {_MOST_KEYS:,}")
        for _ in range(key_count):
            start = reader.position
            key = reader.text()
            header.metadata[key] = reader.value()
            header.keys[key] = head[start : reader.position]
        entries = [reader.tensor_info() for _ in range(tensor_count)]

    alignment = header.metadata.get("general.alignment", ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise ValueError(f"{path} is damaged: its alignment is {alignment}")
    data_start = reader.position + -reader.position % alignment
    for name, shape, type_number, offset in entries:
        if type_number not in gguf.GGML_QUANT_SIZES:
            raise ValueError(f"{name} in {path} has the unknown type {type_number}; a newer gguf package may know it")
        ggml_type = gguf.GGMLQuantizationType(type_number)
        block_size, _ = gguf.GGML_QUANT_SIZES[ggml_type]
        row_length = shape[-1] if shape else 1
        if name in places or row_length % block_size != 0:
            raise ValueError(f"{path} is damaged: {name} is listed twice, or its rows are not whole blocks")
        places[name] = Place(path, data_start + offset, shape, ggml_type.name)
        check_length(path, size, data_start + offset + type_bytes(shape, ggml_type.name))
    return header


class _Reader:
    """A cursor in a header, which refuses to move past the end of the file or the limit on a header's size."""

    def __init__(self, head: mmap.mmap, path: Path, size: int) -> None:
        self.head = head
        self.path = path
        self.size = size
        self.position = 0
        self.strings = 0

    def skip(self, count: int) -> int:
        """Move on by `count` bytes, and return where they start."""
        self.position += count
        if self.position > len(self.head):
            check_length(self.path, self.size, self.position)
            raise ValueError(f"{self.path} has a header of over {LARGEST_HEADER:,} bytes, which is the limit")
        return self.position - count

    def numbers(self, layout: str) -> tuple[Any, ...]:
        start = self.skip(struct.calcsize(f"<{layout}"))
        return struct.unpack_from(f"<{layout}", self.head, start)

    def text(self) -> str:
        (length,) = self.numbers("Q")
        start = self.skip(length)
        return self.head[start : self.position].decode(errors="replace")

    def tensor_info(self) -> tuple[str, tuple[int, ...], int, int]:
        name = self.text()
        shape = self.shape()
        type_number, offset = self.numbers("IQ")
        return name, shape, type_number, offset

    def shape(self) -> tuple[int, ...]:
        (dimensions,) = self.numbers("I")
        if dimensions <= 4:
            shape = self.numbers("Q" * dimensions)[::-1]
            if max(shape, default=0) < 1 << 48:
                return shape
        raise ValueError(f"{self.path} is damaged: a tensor's shape is impossible")

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind])[0]
        if kind == _STRING:
            return self.text()
        item, count = self.numbers("IQ")
        if kind != _ARRAY or item not in (*_NUMBERS, _STRING):
            raise ValueError(f"{self.path} is damaged: its metadata has a nested array or an unknown type")
        if item == _STRING:
            return self._array_of_strings(count)
        return self._array_of_numbers(_NUMBERS[item], count)

    def _array_of_numbers(self, code: str, count: int) -> list[Any] | None:
        if count <= _LONGEST_ARRAY:
            return list(self.numbers(code * count))
        self.skip(count * struct.calcsize(f"<{code}"))
        return None

    def _array_of_strings(self, count: int) -> list[str] | None:
        self.strings += count
        if self.strings > _MOST_STRINGS:
            raise ValueError(f"{self.path} claims {self.strings:,} strings; the limit is {_MOST_STRINGS:,}")
        if count <= _LONGEST_ARRAY:
            return [self.text() for _ in range(count)]
        self.skip(self._size_of_strings(count))
        return None

    def _size_of_strings(self, count: int) -> int:
        """Return the bytes of the next `count` strings. If the header ends before they do, return more than is left."""
        # The loop runs over a whole vocabulary, so it uses only local names.
        head = self.head
        length_at = struct.Struct("<Q").unpack_from
        end = self.position
        try:
            for _ in range(count):
                end += 8 + length_at(head, end)[0]
        except (struct.error, OverflowError):
            end += 8
        return end - self.position
