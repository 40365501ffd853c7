"""Writing a GGUF, whole or split."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.files.gguf import blocks
from fewbits._checkpoints.files.gguf.gathering import gathered
from fewbits._checkpoints.files.gguf.header import MAGIC, Place, names_of_split, type_bytes
from fewbits._checkpoints.files.gguf.placement import Placement, is_flat, permuted
from fewbits._checkpoints.files.gguf.read import read_gguf
from fewbits._checkpoints.tensor import Tensor
from fewbits._ops import Quantized
from fewbits._ops.quantized import stored_bytes
from fewbits._targets.contents import Run, Slot, VerificationError
from fewbits._targets.gguf.files import File, nearest_label
from fewbits._targets.layout import Layout, Loading, Started
from fewbits._targets.provenance import Figures
from fewbits._words import counted

if TYPE_CHECKING:
    from fewbits._targets.gguf.model import GgufModel

_LENT_NAME = "unchecked.partial"
_FLOAT32_ROUNDING = 2.0**-21


@dataclass(frozen=True, kw_only=True)
class GgufLayout(Layout):
    model: GgufModel

    def tensor_bytes(self, tensor: Tensor) -> int:
        # A tied head is written a second time where llama.cpp cannot tie it.
        whole_parts = [
            part for part in self.model.placements[tensor.name].parts if (len(part.rows),) == tensor.shape[:1]
        ]
        copies = max(1, len(whole_parts))
        if tensor.encoding is not None:
            return copies * stored_bytes(tensor.shape, 1, tensor.encoding.scheme)
        return copies * type_bytes(tensor.shape, self.model.type_of(tensor))

    def label(self, weights: Checkpoint) -> str:
        """Return the name of llama-quantize's that is closest to the weights' types."""
        tensors = self.model.file_tensors(weights)
        return nearest_label(tensors.shapes, tensors.types)

    def file_sizes(self, weights: Checkpoint) -> dict[str, int]:
        files = self.model.files(self.model.file_tensors(weights), "", {})
        return {file.name: file.size for file in files}

    def dry_run_load(self, weights: Checkpoint) -> None:
        """llama.cpp need not be installed, so its loader's rules are in `sources`, and have been applied by now."""

    def start_files(self, weights: Checkpoint, folder: Path) -> Started:
        tensors = self.model.file_tensors(weights)
        files = self.model.files(tensors, "", {})
        places: dict[str, Place] = {}
        for file in files:
            places |= _start_file(file, folder / file.name, tensors.computed)
        slots = {tensor.name: self._slot(tensor, places) for tensor in weights.tensors}

        limit = self.model.output.shard_size
        oversized = [file for file in files if limit is not None and file.size > limit]
        if not oversized:
            return Started(slots, [])
        note = f"The shard size is exceeded in {counted(len(oversized), 'file')}: no tensor or vocabulary can be cut."
        return Started(slots, [note])

    def read_back(self, folder: Path) -> Checkpoint:
        first_file = next(iter(self.files))
        written = read_gguf(folder / first_file, "the export", as_matrices=True)
        if self.model.source.gguf is not None:
            return written
        wanted = {name: (self.tensors[name].shape, placement) for name, placement in self.model.placements.items()}
        return gathered(written, wanted)

    def check_loading(self, folder: Path) -> Loading:
        """Where llama.cpp is installed, the export gives it the `loadable` files instead."""
        return Loading(False, "llama.cpp is not installed; it comes with fewbits' [llama] extra")

    @contextmanager
    def loadable(self, folder: Path) -> Iterator[Path]:
        """Lend the files their magic, without which llama.cpp opens none, and yield the first.

        Meanwhile they have other names, so that a kill leaves nothing that passes for the export.
        """
        lent_names = names_of_split(_LENT_NAME, len(self.files)) if len(self.files) > 1 else [_LENT_NAME]
        moves = [(folder / name, folder / lent) for name, lent in zip(self.files, lent_names, strict=True)]
        for own, lent in moves:
            _write_magic(own.rename(lent), MAGIC)
        yield folder / lent_names[0]
        for own, lent in moves:
            _write_magic(lent, bytes(len(MAGIC)))
            lent.rename(own)

    def complete(self, weights: Checkpoint, folder: Path, recipe: str, figures: Figures, loading: Loading) -> None:
        tensors = self.model.file_tensors(weights)
        started = self.model.files(tensors, "", {})
        completed = self.model.files(tensors, recipe, figures)
        # llama.cpp is given the first file, so that one gets its magic last.
        for before, after in zip(reversed(started), reversed(completed), strict=True):
            if len(before.header) != len(after.header) or before.places != after.places:
                raise VerificationError(f"the keys of {after.name} do not fit in the room that was left for them")
            with (folder / after.name).open("r+b") as file:
                file.write(MAGIC + after.header[len(MAGIC) :])

    def _slot(self, tensor: Tensor, places: Mapping[str, Place]) -> Slot:
        placement = self.model.placements[tensor.name]
        has_parts = len(placement.parts) > 1
        flat = is_flat(tensor.name, tensor.shape) and tensor.encoding is None
        runs = []
        for part in placement.parts:
            place = places[part.name]
            shape_before = (part.first,) if flat else (part.first, tensor.shape[-1])
            offset = place.offset + type_bytes(shape_before, place.type_name)
            runs.append(Run(str(place.path), offset, part.rows if has_parts else None))

        originals = self.model.originals
        return Slot(
            runs,
            to_bytes=partial(_to_bytes, placement, flat and has_parts, place.type_name == "F32"),
            together=None if flat else placement.head or 1,
            tolerance=0.0 if (placement.offset, placement.factor) == (0, 1) else _FLOAT32_ROUNDING,
            original=originals.bytes_of(tensor.name) if originals.is_copied(tensor) else None,
        )


def _write_magic(path: Path, magic: bytes) -> None:
    with path.open("r+b") as file:
        file.write(magic)


def _start_file(file: File, path: Path, computed: Mapping[str, NDArray[Any]]) -> dict[str, Place]:
    """Write the header and the computed tensors, and return where each of the file's tensors lies."""
    places = {
        name: place._replace(path=path, offset=len(file.header) + place.offset) for name, place in file.places.items()
    }
    with path.open("wb") as stream:
        stream.write(file.header)
        stream.truncate(file.size)
        for name in places.keys() & computed.keys():
            stream.seek(places[name].offset)
            stream.write(computed[name].astype("<f4").tobytes())
    return places


def _to_bytes(placement: Placement, flattens: bool, widens: bool, rows: Array | Quantized) -> list[NDArray[Any]]:
    if isinstance(rows, Quantized):
        data: NDArray[Any] = blocks.to_records(rows)
    else:
        data = rows.converted(np.float32) if widens else rows.data
    if (placement.offset, placement.factor) != (0, 1):
        data = (data + np.float32(placement.offset)) * np.float32(placement.factor)
    return [permuted(data.reshape(-1) if flattens else data, placement.head, to_gguf=True)] * len(placement.parts)
