"""Lay out a safetensors file, so that its tensors can be written in any order, a slab at a time."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from fewbits._checkpoints.files.safetensors_file import DTYPES


class Entry(NamedTuple):
    """One tensor in a file that is being written."""

    name: str
    code: str
    shape: tuple[int, ...]
    #: Its bytes, if they are known beforehand.
    content: bytes | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPES[self.code][1] // 8


def header_of(entries: list[Entry], framework: str) -> tuple[bytes, dict[str, int]]:
    """Return a file's bytes before its first tensor, and each entry's offset in the file."""
    header: dict[str, Any] = {"__metadata__": {"format": framework}}
    end = 0
    # The widest first, so that every tensor is aligned.
    for entry in sorted(entries, key=lambda entry: -DTYPES[entry.code][1]):
        if entry.name in header:
            raise ValueError(f"the export would have two tensors named {entry.name}")
        begin = end
        end = begin + entry.size
        header[entry.name] = {"dtype": entry.code, "shape": entry.shape, "data_offsets": (begin, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    data_start = 8 + len(text)
    offsets = {entry.name: data_start + header[entry.name]["data_offsets"][0] for entry in entries}
    return len(text).to_bytes(8, "little") + text, offsets


def begin_safetensors(path: Path, entries: list[Entry], framework: str) -> dict[str, int]:
    """Write the header and the contents that are known, and leave room for the rest. Return each entry's offset."""
    header, offsets = header_of(entries, framework)
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + sum(entry.size for entry in entries))
        for entry in entries:
            if entry.content is not None:
                file.seek(offsets[entry.name])
                file.write(entry.content)
    return offsets
