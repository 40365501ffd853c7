"""The long arrays of a GGUF's header, such as its vocabulary, which `read_header` leaves as bytes."""

import struct
from typing import Any

from gguf import GGUFValueType

_NUMBERS = {GGUFValueType.INT32: "i", GGUFValueType.UINT32: "I", GGUFValueType.FLOAT32: "f"}


def array_in(entry: bytes) -> list[Any] | None:
    """Decode one of `Header.keys`. Return None unless it is an array of strings or of 32-bit numbers."""
    (name_length,) = struct.unpack_from("<Q", entry)
    value = entry[8 + name_length :]
    if struct.unpack_from("<I", value)[0] != GGUFValueType.ARRAY:
        return None
    _, kind, count = struct.unpack_from("<IIQ", value)
    position = struct.calcsize("<IIQ")
    if kind in _NUMBERS:
        return list(struct.unpack_from(f"<{count}{_NUMBERS[kind]}", value, position))
    if kind != GGUFValueType.STRING:
        return None
    strings = []
    for _ in range(count):
        start = position + 8
        position = start + struct.unpack_from("<Q", value, position)[0]
        strings.append(value[start:position].decode(errors="replace"))
    return strings
