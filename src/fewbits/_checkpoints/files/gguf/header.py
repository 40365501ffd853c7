"""The headers of GGUF files. gguf-py's reader takes seconds over a vocabulary, and trusts the counts that it reads."""

import io
import math
import mmap
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fewbits._checkpoints.files.mapping import LARGEST_HEADER, check_count, check_length

MAGIC, ALIGNMENT = b"GGUF", 32

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MOST_KEYS, _MOST_STRINGS = 100_000, 4_000_000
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
    """Of a file, or of all the files of a split."""

    #: A long array is None.
    metadata: dict[str, Any]
    #: Each key with its value, as the file has them.
    keys: dict[str, bytes]
    places: dict[str, Place]


def read_header(path: Path, label: str) -> Header:
    """The first four bytes are not looked at: an export gets them only once it has been read back."""
    whole, names = Header({}, {}, {}), split_names(path.name)
    for number, part in enumerate(map(path.with_name, names)):
        if not part.is_file():
            raise FileNotFoundError(f"{label} lacks the shard {part.name}")
        metadata, keys, _ = _read_one(part, whole.places)
        stated = metadata.get("split.no", number), metadata.get("split.count") or len(names)
        if stated != (number, len(names)):
            raise ValueError(
                f"{part} is part {stated[0] + 1 if type(stated[0]) is int else '?'} of a GGUF that is split in "
                f"{stated[1]}. Give all the parts their names, as in NAME-00001-of-00002.gguf."
            )
        whole = whole._replace(metadata=metadata | whole.metadata, keys=keys | whole.keys)
    if (count := whole.metadata.get("split.tensors.count") or len(whole.places)) != len(whole.places):
        raise ValueError(f"{label} should have {count} tensors, and its parts hold {len(whole.places)}")
    return whole


def split_names(name: str) -> list[str]:
    """The names of all the files that a split GGUF is in, from that of any one."""
    split = _SPLIT.fullmatch(name)
    return (names_of_split(split[1], int(split[2])) if split else None) or [name]


def names_of_split(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def type_bytes(shape: tuple[int, ...], type_name: str) -> int:
    import gguf

    block, record = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    return math.prod(shape) // block * record


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


def key_writer() -> Any:
    """A `gguf.GGUFWriter` with no keys yet."""
    import gguf

    writer = gguf.GGUFWriter(None, "")
    writer.kv_data[0].clear()
    return writer


def packed_keys(writer: Any) -> dict[str, bytes]:
    """The keys that a `gguf.GGUFWriter` was given, as `Header.keys` has them."""
    import gguf

    keys = {}
    for name, value in writer.kv_data[0].items():
        one = gguf.GGUFWriter(None, "")
        one.kv_data, one.fout, one.state = [{name: value}], [content := io.BytesIO()], gguf.WriterState.HEADER  # type: ignore[list-item]
        one.write_kv_data_to_file()
        keys[name] = content.getvalue()
    return keys


def header_bytes(keys: Mapping[str, bytes], places: Mapping[str, Place]) -> bytes:
    """Without its magic. The offsets count from the end of the header."""
    import gguf

    parts = [struct.pack("<4xIQQ", gguf.GGUF_VERSION, len(places), len(keys)), *keys.values()]
    for name, (_, offset, shape, type_name) in places.items():
        text, kind = name.encode(), gguf.GGMLQuantizationType[type_name]
        parts.append(
            struct.pack(f"<Q{len(text)}sI{len(shape)}QIQ", len(text), text, len(shape), *shape[::-1], kind, offset)
        )
    content = b"".join(parts)
    return content.ljust(padded(len(content)), b"\0")


def _read_one(path: Path, places: dict[str, Place]) -> Header:
    """Adds the file's tensors to `places`."""
    import gguf

    size, header = path.stat().st_size, Header({}, {}, places)
    check_length(path, size, 24)
    with path.open("rb") as file, mmap.mmap(file.fileno(), min(size, LARGEST_HEADER), access=mmap.ACCESS_READ) as head:
        reader = _Reader(head, path, size)
        _, version, count, keys = reader.numbers("IIQQ")
        if version not in (2, 3):
            raise ValueError(f"{path} is not a little-endian GGUF of version 2 or 3")
        check_count(path, len(places) + count)
        if keys > _MOST_KEYS:
            raise ValueError(f"{path} claims {keys:,} metadata keys; the limit is {_MOST_KEYS:,}")
        for _ in range(keys):
            start, key = reader.position, reader.text()
            header.metadata[key], header.keys[key] = reader.value(), head[start : reader.position]
        entries: list[Any] = [(reader.text(), reader.shape(), *reader.numbers("IQ")) for _ in range(count)]
    alignment = header.metadata.get("general.alignment", ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise ValueError(f"{path} is damaged: its alignment is {alignment}")
    start = reader.position + -reader.position % alignment
    for name, shape, number, offset in entries:
        if number not in gguf.GGML_QUANT_SIZES:
            raise ValueError(f"{name} in {path} has the unknown type {number}; a newer gguf package may know it")
        if name in places or (shape or (1,))[-1] % gguf.GGML_QUANT_SIZES[number][0]:
            raise ValueError(f"{path} is damaged: {name} is listed twice, or its rows are not whole blocks")
        places[name] = Place(path, start + offset, shape, gguf.GGMLQuantizationType(number).name)
        check_length(path, size, start + offset + type_bytes(shape, places[name].type_name))
    return header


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
        if item == _STRING:
            self.strings += count
            if self.strings > _MOST_STRINGS:
                raise ValueError(f"{self.path} claims {self.strings:,} strings; the limit is {_MOST_STRINGS:,}")
        if count <= _LONGEST_ARRAY:
            return [self.text() for _ in range(count)] if item == _STRING else [*self.numbers(_NUMBERS[item] * count)]
        self.skip(self._size_of_strings(count) if item == _STRING else count * struct.calcsize(f"<{_NUMBERS[item]}"))
        return None

    def _size_of_strings(self, count: int) -> int:
        """If the header ends before they do, more than is left."""
        head, end, length_at = self.head, self.position, struct.Struct("<Q").unpack_from
        try:
            for _ in range(count):
                end += 8 + length_at(head, end)[0]
        except (struct.error, OverflowError):
            end += 8
        return end - self.position
