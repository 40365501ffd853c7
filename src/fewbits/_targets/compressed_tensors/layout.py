"""Writing a folder of safetensors files as compressed-tensors stores them, with the model's config and side files."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.decoders.quantized_weights import with_weights_decoded
from fewbits._checkpoints.files.folder import INDEX_SUFFIX, read_folder
from fewbits._checkpoints.files.safetensors_file import DTYPES
from fewbits._checkpoints.tensor import Tensor
from fewbits._file_names import CONFIG, MODEL_CARD
from fewbits._targets.compressed_tensors.entries import entries_of, slot_of
from fewbits._targets.compressed_tensors.loading import check_loading, check_refusal
from fewbits._targets.contents import VerificationError
from fewbits._targets.copying import copy_side_files
from fewbits._targets.layout import Layout, Loading, Started
from fewbits._targets.model_card import card_for
from fewbits._targets.provenance import Figures
from fewbits._targets.safetensors_header import Entry, begin_safetensors, header_of

if TYPE_CHECKING:
    from fewbits._targets.compressed_tensors.model import CompressedTensorsModel

_INDEX = f"model{INDEX_SUFFIX}"
#: No more than this stands in a header beside its entries, or in an entry beside its name.
_HEADER_BYTES = 128

#: The entries of each tensor in one file.
_Shard = dict[str, list[Entry]]


@dataclass(frozen=True, kw_only=True)
class CompressedTensorsLayout(Layout):
    model: CompressedTensorsModel
    config: dict[str, Any]
    #: For an export that only vLLM loads: what transformers does with it, in words.
    transformers_failure: str | None

    def tensor_bytes(self, tensor: Tensor) -> int:
        return sum(entry.size for entry in self._entries(tensor))

    def file_sizes(self, weights: Checkpoint) -> dict[str, int]:
        sizes = {CONFIG: len(_json(self.config))}
        shards = self._shards(weights)
        for file, shard in shards.items():
            entries = _all_entries(shard)
            header, _ = header_of(entries)
            sizes[file] = len(header) + sum(entry.size for entry in entries)
        if len(shards) > 1:
            sizes[_INDEX] = len(_index(shards))
        return sizes | self.model.side_file_sizes

    def dry_run_load(self, weights: Checkpoint) -> None:
        entries = (entry for tensor in weights.tensors for entry in self._entries(tensor))
        outlines = {entry.name: (entry.shape, DTYPES[entry.code][0]) for entry in entries}
        try:
            if self.transformers_failure:
                check_refusal(self.model.source, outlines, self.config)
            else:
                check_loading(self.model.source, outlines, self.config)
        except VerificationError as error:
            raise ValueError(str(error)) from None

    def start_files(self, weights: Checkpoint, folder: Path) -> Started:
        shards = self._shards(weights)
        slots = {}
        for file, shard in shards.items():
            offsets = begin_safetensors(folder / file, _all_entries(shard))
            for name, entries in shard.items():
                own_offsets = [offsets[entry.name] for entry in entries]
                slots[name] = slot_of(weights[name], self.activations.get(name), str(folder / file), own_offsets)
        if len(shards) > 1:
            (folder / _INDEX).write_bytes(_index(shards))
        notes = copy_side_files(self.model.source, folder)
        return Started(slots, notes)

    def read_back(self, folder: Path) -> Checkpoint:
        return _read(folder, self.config)

    def check_loading(self, folder: Path) -> Loading:
        if self.transformers_failure:
            return Loading(False, f"it is for vLLM. transformers {self.transformers_failure}")
        return check_loading(self.model.source, folder, self.config)

    def complete(self, weights: Checkpoint, folder: Path, recipe: str, figures: Figures, loading: Loading) -> None:
        if runtimes := self._runtimes_in_words(loading):
            figures = {**figures, "runtimes": runtimes}
        (folder / MODEL_CARD).write_bytes(card_for(self.model.source, self.model.card, recipe, figures))
        (folder / CONFIG).write_bytes(_json(self.config))

    def _entries(self, tensor: Tensor) -> list[Entry]:
        return entries_of(tensor, self.activations.get(tensor.name))

    def _shards(self, weights: Checkpoint) -> dict[str, _Shard]:
        """Cut the tensors into files, and name those."""
        shards: list[_Shard] = [{}]
        used = _HEADER_BYTES
        for tensor in weights.tensors:
            entries = self._entries(tensor)
            size = sum(entry.size + len(json.dumps(entry.name)) + _HEADER_BYTES for entry in entries)
            if used + size > self.model.shard_size and shards[-1]:
                shards.append({})
                used = _HEADER_BYTES
            shards[-1][tensor.name] = entries
            used += size
        if len(shards) == 1:
            return {"model.safetensors": shards[0]}
        return {f"model-{number:05}-of-{len(shards):05}.safetensors": each for number, each in enumerate(shards, 1)}

    def _runtimes_in_words(self, loading: Loading) -> str | None:
        """Tell the card which runtimes load the export, unless both do."""
        is_served = self.serving.command is not None
        if self.transformers_failure:
            if not is_served:  # Any other cause was refused.
                return "not transformers, nor vLLM without a tokenizer"
            if not self.model.architecture.in_vllm.is_tested:
                return "not transformers; untested in vLLM, which it is for"
            return "vLLM, and not transformers"
        if is_served:
            return None
        return "transformers, and not vLLM" if loading.is_checked else "not vLLM"


def _read(folder: Path, config: dict[str, Any]) -> Checkpoint:
    """Open a folder that does not have its config yet."""
    written = with_weights_decoded(replace(read_folder(folder, "the export"), config=config))
    written.reopen = (_read, folder, config)
    return written


def _all_entries(shard: _Shard) -> list[Entry]:
    return [entry for entries in shard.values() for entry in entries]


def _index(shards: Mapping[str, _Shard]) -> bytes:
    files = {}
    total = 0
    for file, shard in shards.items():
        for entry in _all_entries(shard):
            files[entry.name] = file
            total += entry.size
    return _json({"metadata": {"total_size": total}, "weight_map": files})


def _json(document: Mapping[str, Any]) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()
