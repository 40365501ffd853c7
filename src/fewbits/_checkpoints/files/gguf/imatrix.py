"""llama.cpp's importance files, in their GGUF form and their older one: the mean square of each input column."""

import math
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.files.gguf.head_inputs import VectorReader, estimated_head_inputs, with_lookups
from fewbits._checkpoints.files.gguf.header import MAGIC
from fewbits._checkpoints.files.gguf.placement import Placement, placements
from fewbits._checkpoints.files.gguf.read import read_gguf
from fewbits._checkpoints.files.mapping import MOST_TENSORS
from fewbits._checkpoints.local_paths import cut_to, name_of, public_name
from fewbits._checkpoints.matrices import as_matrices, matrices_of
from fewbits._ops.slabs import Importance
from fewbits._words import counted, first_few, printable

_HEAD = "output.weight"
_EMBEDDING = "token_embd.weight"
SUMS_SUFFIX = ".in_sum2"
COUNTS_SUFFIX = ".counts"
#: Added to each column's importance, as a share of the median. A column that one text leaves quiet is not on another.
_FLOOR = 0.02
_REMEDY = "Make one from this model with llama-imatrix."
#: llama-quantize cuts a data set's name here, and ggml a tensor's before.
_LONGEST_NAME = 127
_LONGEST_PATH = 1 << 15
#: The limit counts all the experts in one entry. The largest real models have a tenth of this.
_MOST_COLUMNS = 1 << 25


class Imatrix(NamedTuple):
    #: The file's name. An export states it and the data set's, so neither has its folders.
    name: str
    #: By GGUF name: the columns of each expert in turn. Those of an expert that saw no token are zero.
    entries: dict[str, NDArray[np.float32]]
    #: What each entry's sums were divided by: one number, or one for each expert.
    counts: dict[str, NDArray[np.float32]]
    dataset: str
    #: The samples, and the tokens in each. Zero if the file does not say.
    chunks: int
    chunk_size: int

    def for_tensors(self, checkpoint: Checkpoint, source: Checkpoint) -> tuple[dict[str, Importance], list[str]]:
        """Return the importance of each tensor of `checkpoint`, which is `source` or its matrices, and notes.

        The imatrix of another model is refused.
        """
        stacks = _gguf_tensors(source)
        # ggml calls a view of a weight "NAME (reshaped)" or the like. Its columns need not be the weight's own.
        names = [name for name in self.entries if " (" not in name]
        by_expert = {name: self._by_expert(name, stacks, source.label) for name in names}
        by_expert = _for_the_head(by_expert, stacks, source) | by_expert

        found = {}
        unseen_experts = 0
        for name, (stack, expert) in _origins(checkpoint, source).items():
            if stack not in by_expert or not by_expert[stack].any():
                continue
            rows = by_expert[stack]
            if expert is not None:
                rows = rows[expert : expert + 1]
            means = rows.mean(1, keepdims=True)
            unseen_experts += int(np.count_nonzero(means == 0))
            floored = rows + _FLOOR * np.median(rows, 1, keepdims=True)
            rows = np.where(means > 0, floored, 1).astype(np.float32)
            found[name] = _importance(rows, checkpoint[name].shape, source.architecture.is_transposed(name))

        notes = []
        if unseen_experts:
            notes.append(
                f"{self.name} never saw {counted(unseen_experts, 'expert weight')}, whose columns count equally."
            )
        role = source.architecture.role
        matrices = [
            tensor.name for tensor in checkpoint.tensors if len(tensor.shape) > 1 and not tensor.name.endswith("bias")
        ]
        if lacking := [name for name in matrices if name not in found and role(name).is_projection]:
            notes.append(f"{self.name} has nothing on {first_few(lacking, 1)}, whose columns count equally.")
        return found, notes

    def _by_expert(self, name: str, stacks: dict[str, tuple[int, int]], label: str) -> NDArray[np.float32]:
        other = f"{self.name} is the imatrix of another model"
        values = self.entries[name]
        if name not in stacks:
            if name in (_HEAD, _EMBEDDING):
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


def _for_the_head(
    by_expert: dict[str, NDArray[np.float32]], stacks: dict[str, tuple[int, int]], source: Checkpoint
) -> dict[str, NDArray[np.float32]]:
    """Return entries for the head and for a tied embedding, which an imatrix seldom has."""
    inputs = by_expert[_HEAD][0] if _HEAD in by_expert else estimated_head_inputs(by_expert, _vector_reader(source))
    if inputs is None:
        return {}
    entries = {_HEAD: inputs}
    if _HEAD not in stacks or source.config.get("tie_word_embeddings"):
        entries[_EMBEDDING] = with_lookups(inputs)
    return {name: columns[None] for name, columns in entries.items() if stacks.get(name) == (1, len(columns))}


def _vector_reader(source: Checkpoint) -> VectorReader:
    """Read vectors by their names in a GGUF of the model, and with the values that they have there."""
    if source.gguf is not None:
        holders = {name: (name, 0.0) for name in source}
    else:
        placed = _placements(as_matrices(source, source.architecture), source)
        holders = {each.parts[0].name: (name, each.offset) for name, each in placed.items() if name in source}

    def read_vector(gguf_name: str) -> NDArray[np.float32] | None:
        if gguf_name not in holders:
            return None
        name, offset = holders[gguf_name]
        values: NDArray[np.float32] = source[name].read().converted(np.float32).ravel()
        return values + np.float32(offset)

    return read_vector


def _importance(by_expert: NDArray[np.float32], shape: tuple[int, ...], is_transposed: bool) -> Importance:
    """Turn a row of columns for each expert so that it lies along the input axis of a matrix or a stack."""
    if len(shape) != 2:
        output_axis = 2 if is_transposed else 1
        return Importance(np.expand_dims(by_expert, output_axis), 1)
    if is_transposed:
        return Importance(by_expert.T, 1)
    return Importance(by_expert, shape[0] // len(by_expert))


def _read_gguf_form(path: Path) -> Imatrix:
    stored = read_gguf(path, str(path))
    names = [name.removesuffix(SUMS_SUFFIX) for name in stored if name.endswith(SUMS_SUFFIX)]
    entries = {}
    all_counts = {}
    for name in names:
        if name + COUNTS_SUFFIX not in stored:
            raise ValueError(f"{path} is damaged: it has no counts for {name}")
        for end in (SUMS_SUFFIX, COUNTS_SUFFIX):
            _check_claim(path, math.prod(stored[name + end].shape), _MOST_COLUMNS, "values in an entry")
        sums = stored[name + SUMS_SUFFIX].read().converted(np.float32).ravel()
        counts = stored[name + COUNTS_SUFFIX].read().converted(np.float32).ravel()
        if sums.size % counts.size or not (counts >= 0).all():
            raise ValueError(f"{path} is damaged: the counts for {name} do not fit its sums")
        with np.errstate(over="ignore", invalid="ignore"):  # The caller refuses what is not finite.
            divisors = np.where(counts > 0, counts, np.inf)
            entries[name] = (sums.reshape(len(counts), -1) / divisors[:, None]).ravel()
        all_counts[name] = np.where(np.isfinite(counts), counts, 0).astype(np.float32)
    metadata = stored.gguf or {}
    datasets = metadata.get("imatrix.datasets")
    dataset = str(datasets[0]) if isinstance(datasets, list) and datasets else ""
    chunks = _as_count(metadata.get("imatrix.chunk_count"))
    chunk_size = _as_count(metadata.get("imatrix.chunk_size"))
    return Imatrix(name_of(path), entries, all_counts, _public(dataset), chunks, chunk_size)


def _read_older_form(path: Path) -> Imatrix:
    """Read the form that has no magic. Any file may be taken for one, so each number is checked before it is used."""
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
        all_counts = {}
        for _ in range(count(MOST_TENSORS, "entries")):
            name = take(count(_LONGEST_NAME, "bytes in a tensor's name")).decode(errors="replace")
            if name in entries:
                raise ValueError(f"{path} is damaged: it lists {name} twice")
            calls = number()
            sums = np.frombuffer(take(4 * count(_MOST_COLUMNS, "values in an entry")), "<f4")
            entries[name] = sums / np.float32(max(calls, 1))
            all_counts[name] = np.array([max(calls, 1)], np.float32)
        chunks = number() if file.tell() < size else 0
        dataset = ""
        if file.tell() < size and (length := number()):
            _check_claim(path, length, _LONGEST_PATH, "bytes in its data set's name")
            dataset = take(length).decode(errors="replace")
    return Imatrix(name_of(path), entries, all_counts, _public(dataset), _as_count(chunks), 0)


def _check_claim(path: Path, claimed: int, most: int, what: str) -> None:
    if not 1 <= claimed <= most:
        raise _not_an_imatrix(path, f"it claims {claimed:,} {what}, and one has from 1 to {most:,}")


def _not_an_imatrix(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path} is not an imatrix: {cause}. Make one with llama-imatrix.")


def _public(dataset: str) -> str:
    return cut_to(printable(public_name(dataset)), _LONGEST_NAME)


def _as_count(stated: object) -> int:
    return stated if type(stated) is int and 0 < stated < 1 << 32 else 0


def _gguf_tensors(source: Checkpoint) -> dict[str, tuple[int, int]]:
    """Return the number of experts and of columns of each matrix that a GGUF of the model has."""
    found: dict[str, tuple[int, int]] = {}
    if source.gguf is not None:
        # llama.cpp multiplies by some vectors as by a matrix of one row, such as the gate of a shared expert.
        for tensor in source.tensors:
            if tensor.shape:
                found[tensor.name] = (math.prod(tensor.shape[:-2]), tensor.shape[-1])
        return found
    matrices = as_matrices(source, source.architecture)
    for name, placement in _placements(matrices, source).items():
        shape = matrices[name].shape
        for part in placement.parts:
            expert = part.first // shape[0]
            experts_so_far, _ = found.get(part.name, (0, 0))
            found[part.name] = (max(experts_so_far, expert + 1), shape[-1])
    return found


def _origins(checkpoint: Checkpoint, source: Checkpoint) -> dict[str, tuple[str, int | None]]:
    """Map each matrix or stack to the GGUF tensor with its inputs, and to its expert there if it is only one."""
    tensors = [tensor for tensor in checkpoint.tensors if len(tensor.shape) > 1]
    if source.gguf is not None:
        return {tensor.name: (tensor.name, None) for tensor in tensors}
    architecture = source.architecture
    placed = _placements(as_matrices(source, architecture), source)
    origins: dict[str, tuple[str, int | None]] = {}
    for tensor in tensors:
        placement = placed.get(matrices_of(tensor, architecture)[0])
        if placement is None:
            continue
        part = placement.parts[0]
        expert = None
        if architecture.experts.stack_of(tensor.name) is not None:
            expert = part.first // tensor.shape[0]
        origins[tensor.name] = (part.name, expert)
    return origins


def _placements(matrices: Checkpoint, source: Checkpoint) -> dict[str, Placement]:
    if (family := source.architecture.gguf) is None:
        raise ValueError(f"an imatrix has GGUF's names, and fewbits does not know those of {source.label}; use --text")
    return placements(matrices, source.architecture, family, 0)
