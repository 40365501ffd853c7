"""A folder's safetensors files: which tensors each holds, their sizes, and their index."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fewbits._checkpoints.files.folder import INDEX_SUFFIX
from fewbits._targets.contents import Run
from fewbits._targets.safetensors_header import Entry, begin_safetensors, header_of

_INDEX = f"model{INDEX_SUFFIX}"
#: No more than this stands in a header beside its entries, or in an entry beside its name.
_HEADER_BYTES = 128


class Shards:
    def __init__(self, groups: Iterable[list[Entry]], shard_size: int, framework: str) -> None:
        """Each of the `groups` stays in one file. `framework` is the "format" that a file's metadata names."""
        self._files = _named(_cut(groups, shard_size))
        self._framework = framework

    def file_sizes(self) -> dict[str, int]:
        sizes = {}
        for file, entries in self._files.items():
            header, _ = header_of(entries, self._framework)
            sizes[file] = len(header) + sum(entry.size for entry in entries)
        if len(self._files) > 1:
            sizes[_INDEX] = len(self._index())
        return sizes

    def begin(self, folder: Path) -> dict[str, Run]:
        """Write the headers and the index. Return where each entry's bytes go."""
        runs: dict[str, Run] = {}
        for file, entries in self._files.items():
            offsets = begin_safetensors(folder / file, entries, self._framework)
            runs |= {name: Run(str(folder / file), offset) for name, offset in offsets.items()}
        if len(self._files) > 1:
            (folder / _INDEX).write_bytes(self._index())
        return runs

    def _index(self) -> bytes:
        files = {}
        total = 0
        for file, entries in self._files.items():
            for entry in entries:
                files[entry.name] = file
                total += entry.size
        return json_bytes({"metadata": {"total_size": total}, "weight_map": files})


def json_bytes(document: Mapping[str, Any]) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()


def _cut(groups: Iterable[list[Entry]], shard_size: int) -> list[list[Entry]]:
    shards: list[list[Entry]] = [[]]
    used = _HEADER_BYTES
    for entries in groups:
        size = sum(entry.size + len(json.dumps(entry.name)) + _HEADER_BYTES for entry in entries)
        if used + size > shard_size and shards[-1]:
            shards.append([])
            used = _HEADER_BYTES
        shards[-1] += entries
        used += size
    return shards


def _named(shards: list[list[Entry]]) -> dict[str, list[Entry]]:
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": each for number, each in enumerate(shards, 1)}
