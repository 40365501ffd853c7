"""Writing a folder of safetensors files under mlx-lm's names, with the model's config and side files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewbits._architectures.mlx.placement import Placement, Shape
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.decoders.mlx.codes import stored_tensors
from fewbits._checkpoints.decoders.mlx.gathering import gathered, shifted
from fewbits._checkpoints.files.folder import read_folder
from fewbits._checkpoints.tensor import Encoding, Tensor
from fewbits._file_names import CONFIG, MODEL_CARD
from fewbits._targets.contents import VerificationError
from fewbits._targets.copying import copy_side_files
from fewbits._targets.layout import Layout, Loading, Started
from fewbits._targets.mlx import loading
from fewbits._targets.mlx.entries import entries_of, slot_of
from fewbits._targets.provenance import Figures
from fewbits._targets.shards import Shards, json_bytes

if TYPE_CHECKING:
    from fewbits._targets.mlx.model import MlxModel


@dataclass(frozen=True, kw_only=True)
class MlxLayout(Layout):
    model: MlxModel
    config: dict[str, Any]

    def quantized(self, encodings: Mapping[str, Encoding], calibrated: Checkpoint | None = None) -> Checkpoint:
        """A norm that is stored plus one is rounded by that, so it counts as changed."""
        weights = super().quantized(encodings, calibrated)
        norms = [name for name, placement in self.model.placements.items() if placement.is_shifted]
        return weights.with_tensors({name: shifted(shifted(weights[name], 1), -1) for name in norms})

    def quantized_bytes(self, tensor: Tensor) -> int:
        return self.tensor_bytes(tensor)

    def tensor_bytes(self, tensor: Tensor) -> int:
        return sum(entry.size for entry in entries_of(tensor.name, tensor.shape, tensor, self.model.dtype))

    def file_sizes(self, weights: Checkpoint) -> dict[str, int]:
        return {CONFIG: len(json_bytes(self.config))} | self._shards(weights).file_sizes() | self.model.side_file_sizes

    def dry_run_load(self, weights: Checkpoint) -> None:
        try:
            loading.check_outline(self._shards(weights), self.config, self.model.source.label)
        except VerificationError as error:
            raise ValueError(str(error)) from None

    def start_files(self, weights: Checkpoint, folder: Path) -> Started:
        model = self.model
        starts = self._shards(weights).begin(folder)
        slots = {name: slot_of(weight, model.placements[name], starts, model.dtype) for name, weight in weights.items()}
        return Started(slots, copy_side_files(model.source, folder))

    def read_back(self, folder: Path) -> Checkpoint:
        wanted = {name: (self.tensors[name].shape, placement) for name, placement in self.model.placements.items()}
        return _read(folder, self.config, wanted)

    def check_loading(self, folder: Path) -> Loading:
        return loading.check_files(folder, self.config, self.model.source.label)

    def complete(self, weights: Checkpoint, folder: Path, recipe: str, figures: Figures, loading: Loading) -> None:
        if not self.model.family.is_tested:
            seen = "mlx-lm loads it, but its output there" if loading.is_checked else "mlx-lm, where it"
            figures = {**figures, "runtimes": f"{seen} was not tested"}
        elif self.model.unfollowed:
            keys = " and ".join(fault.key for fault in self.model.unfollowed)
            figures = {**figures, "runtimes": f"mlx-lm, which ignores the model's {keys}"}
        (folder / MODEL_CARD).write_bytes(self.model.card_with(recipe, figures))
        (folder / CONFIG).write_bytes(json_bytes(self.config))

    def _shards(self, weights: Checkpoint) -> Shards:
        model = self.model
        paths = dict.fromkeys(piece.name for name in weights for piece in model.placements[name].pieces)
        groups = [entries_of(path, model.shapes[path], weights[model.members[path][0]], model.dtype) for path in paths]
        return Shards(groups, model.shard_size, framework="mlx")


def _read(folder: Path, config: dict[str, Any], wanted: Mapping[str, tuple[Shape, Placement]]) -> Checkpoint:
    """Open a folder that does not have its config yet."""
    written = replace(read_folder(folder, "the export"), config=config)
    stored = stored_tensors(written)
    tensors = [gathered(name, shape, placement, stored) for name, (shape, placement) in wanted.items()]
    return replace(written, tensors=tensors, reopen=(_read, folder, config, wanted))
