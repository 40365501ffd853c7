"""Writing a folder of safetensors files as compressed-tensors stores them, with the model's config and side files."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.decoders.quantized_weights import with_weights_decoded
from fewbits._checkpoints.files.folder import read_folder
from fewbits._checkpoints.files.safetensors_file import DTYPES
from fewbits._checkpoints.tensor import Tensor
from fewbits._file_names import CONFIG, MODEL_CARD
from fewbits._targets.compressed_tensors.entries import entries_of, slot_of
from fewbits._targets.compressed_tensors.loading import check_loading, check_refusal
from fewbits._targets.contents import VerificationError
from fewbits._targets.copying import copy_side_files
from fewbits._targets.layout import Layout, Loading, Started
from fewbits._targets.provenance import Figures
from fewbits._targets.safetensors_header import Entry
from fewbits._targets.shards import Shards, json_bytes

if TYPE_CHECKING:
    from fewbits._targets.compressed_tensors.model import CompressedTensorsModel


@dataclass(frozen=True, kw_only=True)
class CompressedTensorsLayout(Layout):
    model: CompressedTensorsModel
    config: dict[str, Any]
    #: For an export that only vLLM loads: what transformers does with it, in words.
    transformers_failure: str | None

    def tensor_bytes(self, tensor: Tensor) -> int:
        return sum(entry.size for entry in self._entries(tensor))

    def file_sizes(self, weights: Checkpoint) -> dict[str, int]:
        return {CONFIG: len(json_bytes(self.config))} | self._shards(weights).file_sizes() | self.model.side_file_sizes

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
        runs = self._shards(weights).begin(folder)
        slots = {}
        for tensor in weights.tensors:
            own = [runs[entry.name] for entry in self._entries(tensor)]
            offsets = [run.offset for run in own]
            slots[tensor.name] = slot_of(tensor, self.activations.get(tensor.name), own[0].file, offsets)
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
        (folder / MODEL_CARD).write_bytes(self.model.card_with(recipe, figures))
        (folder / CONFIG).write_bytes(json_bytes(self.config))

    def _entries(self, tensor: Tensor) -> list[Entry]:
        return entries_of(tensor, self.activations.get(tensor.name))

    def _shards(self, weights: Checkpoint) -> Shards:
        return Shards(map(self._entries, weights.tensors), self.model.shard_size, framework="pt")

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
