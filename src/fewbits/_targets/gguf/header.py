"""Pack a GGUF's keys and the list of its tensors into bytes."""

import io
import struct
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import gguf

from fewbits._checkpoints.files.gguf.header import ALIGNMENT, Place

_TYPE = gguf.GGUFValueType
#: A setting for each layer is short, and a vocabulary is long.
_LONGEST_SHORT_ARRAY = 256


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


def key_writer() -> Any:
    """Return a `gguf.GGUFWriter` with no keys yet."""
    writer = gguf.GGUFWriter(None, "")
    writer.kv_data[0].clear()
    return writer


def packed_keys(writer: Any) -> dict[str, bytes]:
    """Return the keys that a `gguf.GGUFWriter` was given, as `Header.keys` has them."""
    keys = {}
    for name, value in writer.kv_data[0].items():
        if array := _packed_long_array(value.value):
            keys[name] = _packed_strings([name]) + array
            continue
        content = io.BytesIO()
        one_key = gguf.GGUFWriter(None, "")
        one_key.kv_data = [{name: value}]
        one_key.fout = [content]  # type: ignore[list-item]
        one_key.state = gguf.WriterState.HEADER
        one_key.write_kv_data_to_file()
        keys[name] = content.getvalue()
    return keys


def _packed_long_array(values: Any) -> bytes | None:
    """Pack a vocabulary's strings or numbers as gguf-py does, which takes a call for each. Leave all else to it."""
    if not isinstance(values, list) or len(values) <= _LONGEST_SHORT_ARRAY:
        return None
    kinds = set(map(type, values))
    if kinds == {str}:
        return struct.pack("<IIQ", _TYPE.ARRAY, _TYPE.STRING, len(values)) + _packed_strings(values)
    if kinds == {float}:
        return struct.pack(f"<IIQ{len(values)}f", _TYPE.ARRAY, _TYPE.FLOAT32, len(values), *values)
    if all(issubclass(kind, IntEnum) for kind in kinds):
        return struct.pack(f"<IIQ{len(values)}i", _TYPE.ARRAY, _TYPE.INT32, len(values), *values)
    return None


def _packed_strings(strings: list[str]) -> bytes:
    return b"".join([len(text).to_bytes(8, "little") + text for text in map(str.encode, strings)])


def header_bytes(keys: Mapping[str, bytes], places: Mapping[str, Place]) -> bytes:
    """Pack a header, with zeros in place of its magic. The tensors' offsets count from the end of the header."""
    parts = [struct.pack("<4xIQQ", gguf.GGUF_VERSION, len(places), len(keys)), *keys.values()]
    for name, place in places.items():
        dimensions = len(place.shape)
        parts.append(_packed_strings([name]))
        parts.append(struct.pack(f"<I{dimensions}Q", dimensions, *reversed(place.shape)))
        parts.append(struct.pack("<IQ", gguf.GGMLQuantizationType[place.type_name], place.offset))
    content = b"".join(parts)
    return content.ljust(padded(len(content)), b"\0")
