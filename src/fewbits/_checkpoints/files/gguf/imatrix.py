"""llama.cpp's importance files, in their GGUF form and their older one: the mean square of each input column."""

import math
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.files.gguf.header import MAGIC
from fewbits._checkpoints.files.gguf.placement import Placement, placements
from fewbits._checkpoints.files.gguf.read import read_gguf
from fewbits._checkpoints.files.mapping import MOST_TENSORS
from fewbits._checkpoints.local_paths import cut_to, name_of, public_name
from fewbits._checkpoints.matrices import as_matrices, matrices_of
from fewbits._ops.slabs import Importance
from fewbits._words import counted, first_few, printable

_SUMS, _COUNTS = ".in_sum2", ".counts"
#: Added to each column's importance, as a share of the median. A column that one text leaves quiet is not on another.
_FLOOR = 0.02
_REMEDY = "Make one from this model with llama-imatrix."
#: llama-quantize cuts a data set's name here, and ggml a tensor's before.
_LONGEST_NAME = 127
_LONGEST_PATH = 1 << 15
#: Of all the experts in one entry. The largest real models have a tenth of this.
_MOST_COLUMNS = 1 << 25


class Imatrix(NamedTuple):
    #: The file's name. An export states it and the data set's, so neither has its folders.
    name: str
    #: By GGUF name: the columns of each expert in turn. Those of an expert that saw no token are zero.
    entries: dict[str, NDArray[np.float32]]
    dataset: str
    chunks: int

    def for_tensors(self, checkpoint: Checkpoint, source: Checkpoint) -> tuple[dict[str, Importance], list[str]]:
        """By the names of `checkpoint`, which is `source` or its matrices, with notes. Refuses another model's."""
        stacks, found, unseen = _gguf_tensors(source), {}, 0
        # ggml calls a view of a weight "NAME (reshaped)" or the like. Its columns need not be the weight's own.
        names = [name for name in self.entries if name.partition(" (")[0] == name]
        by_expert = {name: self._by_expert(name, stacks, source.label) for name in names}
        for name, (stack, expert) in _origins(checkpoint, source).items():
            if stack not in by_expert or not by_expert[stack].any():
                continue
            rows = by_expert[stack] if expert is None else by_expert[stack][expert : expert + 1]
            means, shape = rows.mean(1, keepdims=True), checkpoint[name].shape
            unseen += int((means == 0).sum())
            rows = np.where(means > 0, rows + _FLOOR * np.median(rows, 1, keepdims=True), 1).astype(np.float32)
            if len(shape) == 2 and not source.architecture.is_transposed(name):
                found[name] = Importance(rows, shape[0] // len(rows))
            elif len(shape) == 2:
                found[name] = Importance(rows.T, 1)
            else:
                found[name] = Importance(np.expand_dims(rows, 2 if source.architecture.is_transposed(name) else 1), 1)
        notes = []
        if unseen:
            notes.append(f"{self.name} never saw {counted(unseen, 'expert weight')}, whose columns count equally.")
        role = source.architecture.role
        matrices = [t.name for t in checkpoint.tensors if len(t.shape) > 1 and not t.name.endswith("bias")]
        if lacking := [name for name in matrices if name not in found and role(name).is_projection]:
            notes.append(f"{self.name} has nothing on {first_few(lacking, 1)}, whose columns count equally.")
        return found, notes

    def _by_expert(self, name: str, stacks: dict[str, tuple[int, int]], label: str) -> NDArray[np.float32]:
        other, values = f"{self.name} is the imatrix of another model", self.entries[name]
        if name not in stacks:
            if name in ("output.weight", "token_embd.weight"):
                return values[None]
            raise ValueError(f"{other}: {label} has no {name}. {_REMEDY}")
        experts, columns = stacks[name]
        if len(values) != experts * columns:
            raise ValueError(f"{other}: it has {len(values)} columns for {name}, not {experts * columns}. {_REMEDY}")
        return values.reshape(experts, columns)


def read_imatrix(name: str | os.PathLike[str]) -> Imatrix:
    path = Path(os.path.expanduser(name))
    with path.open("rb") as file:
        is_gguf = file.read(len(MAGIC)) == MAGIC
    imatrix = _read_gguf_form(path) if is_gguf else _read_older_form(path)
    if not imatrix.entries:
        raise _not_an_imatrix(path, "it has no entries")
    for tensor, values in imatrix.entries.items():
        if not (np.isfinite(values).all() and (values >= 0).all()):
            raise ValueError(f"{path} is damaged: its entry for {tensor} is negative or not finite")
    return imatrix


def _read_gguf_form(path: Path) -> Imatrix:
    stored = read_gguf(path, str(path))
    entries = {}
    for name in (name.removesuffix(_SUMS) for name in stored if name.endswith(_SUMS)):
        if name + _COUNTS not in stored:
            raise ValueError(f"{path} is damaged: it has no counts for {name}")
        for end in (_SUMS, _COUNTS):
            _check_claim(path, math.prod(stored[name + end].shape), _MOST_COLUMNS, "values in an entry")
        sums, counts = (stored[name + end].read().converted(np.float32).ravel() for end in (_SUMS, _COUNTS))
        if sums.size % counts.size or not (counts >= 0).all():
            raise ValueError(f"{path} is damaged: the counts for {name} do not fit its sums")
        with np.errstate(over="ignore", invalid="ignore"):  # The caller refuses what is not finite.
            entries[name] = (sums.reshape(len(counts), -1) / np.where(counts > 0, counts, np.inf)[:, None]).ravel()
    metadata = stored.gguf or {}
    datasets = metadata.get("imatrix.datasets")
    dataset = str(datasets[0]) if isinstance(datasets, list) and datasets else ""
    return _imatrix(path, entries, dataset, metadata.get("imatrix.chunk_count"))


def _read_older_form(path: Path) -> Imatrix:
    """It has no magic, so any file may be taken for one. Each number is checked before it is acted on."""
    size = path.stat().st_size
    with path.open("rb") as file:

        def take(length: int) -> bytes:
            if not 0 <= length <= size - file.tell():
                raise ValueError(f"{path} is not an imatrix, or is cut short. Make one with llama-imatrix.")
            return file.read(length)

        def number() -> int:
            return int.from_bytes(take(4), "little", signed=True)

        def count(most: int, what: str) -> int:
            claimed = number()
            _check_claim(path, claimed, most, what)
            return claimed

        entries = {}
        for _ in range(count(MOST_TENSORS, "entries")):
            name = take(count(_LONGEST_NAME, "bytes in a tensor's name")).decode(errors="replace")
            if name in entries:
                raise ValueError(f"{path} is damaged: it lists {name} twice")
            calls = number()
            sums = np.frombuffer(take(4 * count(_MOST_COLUMNS, "values in an entry")), "<f4")
            entries[name] = sums / np.float32(max(calls, 1))
        chunks = number() if file.tell() < size else 0
        dataset = ""
        if file.tell() < size and (length := number()):
            _check_claim(path, length, _LONGEST_PATH, "bytes in its data set's name")
            dataset = take(length).decode(errors="replace")
    return _imatrix(path, entries, dataset, chunks)


def _check_claim(path: Path, claimed: int, most: int, what: str) -> None:
    if not 1 <= claimed <= most:
        raise _not_an_imatrix(path, f"it claims {claimed:,} {what}, and one has from 1 to {most:,}")


def _not_an_imatrix(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path} is not an imatrix: {cause}. Make one with llama-imatrix.")


def _imatrix(path: Path, entries: dict[str, NDArray[np.float32]], dataset: str, chunks: object) -> Imatrix:
    dataset = cut_to(printable(public_name(dataset)), _LONGEST_NAME)
    return Imatrix(name_of(path), entries, dataset, chunks if type(chunks) is int and 0 < chunks < 1 << 32 else 0)


def _gguf_tensors(source: Checkpoint) -> dict[str, tuple[int, int]]:
    """The number of experts and of columns of each matrix that a GGUF of the model has."""
    if source.gguf is not None:
        # llama.cpp multiplies by some vectors as by a matrix of one row, such as the gate of a shared expert.
        return {t.name: (math.prod(t.shape[:-2]), t.shape[-1]) for t in source.tensors if t.shape}
    matrices, found = as_matrices(source, source.architecture), dict[str, tuple[int, int]]()
    for name, placement in _placements(matrices, source).items():
        rows, columns = matrices[name].shape[0], matrices[name].shape[-1]
        found |= {
            part.name: (max(found.get(part.name, (0,))[0], part.first // rows + 1), columns) for part in placement.parts
        }
    return found


def _origins(checkpoint: Checkpoint, source: Checkpoint) -> dict[str, tuple[str, int | None]]:
    """For each matrix or stack: the GGUF tensor with its inputs, and which expert of that it is, if only one."""
    tensors = [tensor for tensor in checkpoint.tensors if len(tensor.shape) > 1]
    if source.gguf is not None:
        return {tensor.name: (tensor.name, None) for tensor in tensors}
    architecture, found = source.architecture, {}
    placements = _placements(as_matrices(source, architecture), source)
    for tensor in tensors:
        if placement := placements.get(matrices_of(tensor, architecture)[0]):
            part, is_one_expert = placement.parts[0], architecture.experts.stack_of(tensor.name) is not None
            found[tensor.name] = part.name, part.first // tensor.shape[0] if is_one_expert else None
    return found


def _placements(matrices: Checkpoint, source: Checkpoint) -> dict[str, Placement]:
    if (family := source.architecture.gguf) is None:
        raise ValueError(f"an imatrix has GGUF's names, and fewbits does not know those of {source.label}; use --text")
    return placements(matrices, source.architecture, family, 0)
