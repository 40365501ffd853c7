"""Writing a folder of safetensors files in compressed-tensors' layouts, with the model's config and side files."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fewbits._architectures import Architecture, Role
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.decoders.finding import with_weights_decoded
from fewbits._checkpoints.experts import is_stack, split, stacked, stacks_of_parts
from fewbits._checkpoints.files.folder import INDEX_SUFFIX, read_folder
from fewbits._checkpoints.files.safetensors_file import DTYPE_CODES, DTYPES, Entry, begin_safetensors, header_of
from fewbits._checkpoints.model_card import read_card
from fewbits._checkpoints.model_files import side_files
from fewbits._checkpoints.quantizing import converted
from fewbits._checkpoints.runtime_rounding import RuntimeRounding, is_cache, with_room_for_scales
from fewbits._checkpoints.tensor import Tensor
from fewbits._file_names import CONFIG, MODEL_CARD
from fewbits._formats import FloatType, Integer, Scheme
from fewbits._targets.compressed_tensors import vllm
from fewbits._targets.compressed_tensors.config import export_config
from fewbits._targets.compressed_tensors.entries import entries_of, slot_of
from fewbits._targets.compressed_tensors.loading import check_loading, check_refusal
from fewbits._targets.compressed_tensors.merging import unquantized_parts, why_misread
from fewbits._targets.contents import Slot, VerificationError
from fewbits._targets.copying import copied_size, copy_side_files
from fewbits._targets.model_card import card_for
from fewbits._targets.provenance import Figures
from fewbits._targets.target import Loading, Serving

SHARD_BYTES = 5_000_000_000
_INDEX = f"model{INDEX_SUFFIX}"
#: No more than this stands in a header beside its entries, or in an entry beside its name.
_HEADER_BYTES = 128

#: By file, and then by tensor.
_Shards = dict[str, dict[str, list[Entry]]]


class CompressedTensorsWriter:
    def __init__(self, source: Checkpoint, architecture: Architecture, shard_bytes: int) -> None:
        self.source, self.architecture, self.shard_bytes = source, architecture, shard_bytes
        self.card, self.notes = read_card(source), list[str]()
        self.config: dict[str, Any] = {}
        self.rounding: RuntimeRounding = {}
        self.serving = Serving(None, "")
        #: The experts for whose sake the config stops transformers, in words.
        self.misread: str | None = None
        self._has_loaded_in_transformers = False
        if odd := next((t for t in source.tensors if t.dtype not in DTYPE_CODES or t.dtype.startswith("packed")), None):
            raise ValueError(f"{odd.name} has the dtype {odd.dtype}, which cannot be exported")

    def writes(self, name: str) -> bool:
        return True

    def arrange(
        self, schemes: Mapping[str, Scheme], dtypes: Mapping[str, FloatType], rounding: RuntimeRounding
    ) -> tuple[Checkpoint, dict[str, Scheme]]:
        """Quantized experts go one by one."""
        checkpoint, experts = converted(self.source, dtypes), self.architecture.experts
        to_split = [stack for stack in self._stacks(checkpoint) if stack in schemes or experts.loading == "modules"]
        checkpoint = split(checkpoint, experts, to_split)
        schemes, self.rounding, notes = self._by_matrix(checkpoint, schemes, rounding)
        checkpoint = self._with_kept_experts_arranged(checkpoint, schemes)

        self.misread = why_misread(checkpoint, self.architecture, schemes, self.rounding)
        if self.misread and "model_type" in checkpoint.config:
            way_out = "keep the experts with --exclude '*.experts.*'"
            self._check_vllm_loads(checkpoint, schemes, f"misreads {self.misread}", way_out)
        self.config, self.notes = export_config(checkpoint, self.architecture, schemes, self.rounding)
        if self._fails_on_cache():
            self._check_vllm_loads(checkpoint, schemes, self._cache_failure, "go without --kv-cache")
        self.serving = vllm.serving(checkpoint, self.architecture, schemes, self.rounding)
        self.notes += notes + self.card.notes
        if not checkpoint.config:
            self.notes.append("The source has no config.json: add the model's fields to the export's.")
        checkpoint = with_room_for_scales(checkpoint, self.rounding)
        return checkpoint, {name: as_written(scheme) for name, scheme in schemes.items()}

    def holds_tensor_scale(self, name: str) -> bool:
        return True

    def nbytes(self, tensor: Tensor) -> int:
        return sum(entry.size for entry in self._entries(tensor))

    def file_sizes(self, checkpoint: Checkpoint) -> dict[str, int]:
        shards, sizes = self._shards(checkpoint), {CONFIG: len(_json(self.config))}
        sizes[MODEL_CARD] = len(card_for(self.source, self.card, "", {}))
        for file, shard in shards.items():
            entries = [entry for own in shard.values() for entry in own]
            sizes[file] = len(header_of(entries)[0]) + sum(entry.size for entry in entries)
        sizes |= {_INDEX: len(_index(shards))} if len(shards) > 1 else {}
        return sizes | {name: copied_size(Path(self.source.folder or "", name)) for name in side_files(self.source)}

    def preset_size(self, preset: str, names: Collection[str]) -> int:
        raise ValueError(f"compressed-tensors has no preset {preset}")

    def dry_run_load(self, checkpoint: Checkpoint) -> None:
        entries = (entry for tensor in checkpoint.tensors for entry in self._entries(tensor))
        outlines = {entry.name: (entry.shape, DTYPES[entry.code][0]) for entry in entries}
        try:
            if self._is_refused_by_transformers():
                check_refusal(self.source, outlines, self.config)
            else:
                check_loading(self.source, outlines, self.config)
        except VerificationError as error:
            raise ValueError(str(error)) from None

    def lay_out(self, checkpoint: Checkpoint, folder: Path) -> dict[str, Slot]:
        shards, slots = self._shards(checkpoint), {}
        for file, shard in shards.items():
            offsets = begin_safetensors(folder / file, [entry for entries in shard.values() for entry in entries])
            for name, entries in shard.items():
                slots[name] = slot_of(
                    checkpoint[name], self.rounding.get(name), str(folder / file), [offsets[e.name] for e in entries]
                )
        if len(shards) > 1:
            (folder / _INDEX).write_bytes(_index(shards))
        copy_side_files(self.source, folder)
        return slots

    def read(self, folder: Path) -> Checkpoint:
        return _read(folder, self.config)

    def check_loading(self, folder: Path) -> Loading:
        if self.misread:
            return Loading(False, f"it is for vLLM. transformers would misread {self.misread}, so the config stops it")
        if self._fails_on_cache():
            return Loading(False, f"it is for vLLM. transformers {self._cache_failure}")
        loading = check_loading(self.source, folder, self.config)
        self._has_loaded_in_transformers = loading.is_checked
        return loading

    def complete(self, folder: Path, recipe: str, figures: Figures) -> None:
        if runtimes := self._runtimes_in_words():
            figures = {**figures, "runtimes": runtimes}
        (folder / MODEL_CARD).write_bytes(card_for(self.source, self.card, recipe, figures))
        (folder / CONFIG).write_bytes(_json(self.config))

    def _by_matrix(
        self, checkpoint: Checkpoint, schemes: Mapping[str, Scheme], rounding: RuntimeRounding
    ) -> tuple[dict[str, Scheme], RuntimeRounding, list[str]]:
        """Under the names of `checkpoint`, whose experts are split, with a note if theirs had to change."""
        by_matrix, sites, notes = {}, {site: each for site, each in rounding.items() if is_cache(site)}, {}
        for name in checkpoint:
            if (given := name if name in schemes else self.architecture.experts.stack_of(name) or name) not in schemes:
                continue
            by_matrix[name] = schemes[given]
            if given in rounding:
                pair = asked = schemes[given], rounding[given]
                if self.architecture.role(name) is Role.EXPERT:
                    pair = vllm.for_experts(*asked)
                by_matrix[name], sites[name] = pair
                if pair != asked:
                    notes[pair] = f"As vLLM needs, the experts are in {pair[0]}, with activations in {pair[1].name}."
        return by_matrix, sites, [*notes.values()]

    def _entries(self, tensor: Tensor) -> list[Entry]:
        return entries_of(tensor, self.rounding.get(tensor.name))

    def _shards(self, checkpoint: Checkpoint) -> _Shards:
        shards: list[dict[str, list[Entry]]] = [{}]
        used = _HEADER_BYTES
        for tensor in checkpoint.tensors:
            entries = self._entries(tensor)
            size = sum(entry.size + len(json.dumps(entry.name)) + _HEADER_BYTES for entry in entries)
            if used + size > self.shard_bytes and shards[-1]:
                shards.append({})
                used = _HEADER_BYTES
            shards[-1][tensor.name], used = entries, used + size
        if len(shards) == 1:
            return {"model.safetensors": shards[0]}
        return {f"model-{number:05}-of-{len(shards):05}.safetensors": each for number, each in enumerate(shards, 1)}

    def _stacks(self, checkpoint: Checkpoint) -> list[str]:
        experts = self.architecture.experts
        return [tensor.name for tensor in checkpoint.tensors if is_stack(tensor.shape, tensor.name, experts)]

    def _with_kept_experts_arranged(self, checkpoint: Checkpoint, schemes: Mapping[str, Scheme]) -> Checkpoint:
        """transformers is surest of stacks. But where vLLM would skip those without an error, they go one by one."""
        architecture, experts = self.architecture, self.architecture.experts
        kept = stacks_of_parts(unquantized_parts(checkpoint, architecture, schemes), experts)
        if partly := sorted(kept & stacks_of_parts(schemes, experts)):
            raise ValueError(
                f"runtimes merge a layer's experts into {partly[0]}, so all of them must be quantized, or none; "
                "change --include, --exclude or the plan"
            )
        if architecture.in_vllm.reads_stacks or vllm.why_loader_fails(checkpoint, architecture, schemes, self.rounding):
            return stacked(checkpoint, experts, kept) if experts.loading == "merged" else checkpoint
        if experts.loading == "merged" or why_misread(checkpoint, architecture, schemes, self.rounding):
            return split(checkpoint, experts, self._stacks(checkpoint))
        return checkpoint

    def _check_vllm_loads(
        self, checkpoint: Checkpoint, schemes: Mapping[str, Scheme], failure: str, way_out: str
    ) -> None:
        """`failure` is what transformers does with the export, and `way_out` what would let it load."""
        if cause := vllm.why_model_unsupported(checkpoint, self.architecture, schemes, self.rounding):
            raise ValueError(
                f"no runtime would load this export: transformers {failure}, and as for vLLM, {cause}. "
                f"Change that, or {way_out}"
            )

    def _runtimes_in_words(self) -> str | None:
        """For the card, if either runtime will not load the export."""
        is_served = self.serving.command is not None
        if self._is_refused_by_transformers():
            if not is_served:  # Any other cause was refused.
                return "not transformers, nor vLLM without a tokenizer"
            if not self.architecture.in_vllm.is_tested:
                return "not transformers; untested in vLLM, which it is for"
            return "vLLM, and not transformers"
        if is_served:
            return None
        return "transformers, and not vLLM" if self._has_loaded_in_transformers else "not vLLM"

    def _is_refused_by_transformers(self) -> bool:
        return self.misread is not None or self._fails_on_cache()

    def _fails_on_cache(self) -> bool:
        options = self.config["quantization_config"]
        builds_cache = "kv_cache_scheme" in options and not options["dequantize"]
        return builds_cache and not self.architecture.loads_rounded_cache

    @property
    def _cache_failure(self) -> str:
        return f"fails on {self.architecture.name} in a mix with --kv-cache"


def as_written(scheme: Scheme) -> Scheme:
    """Runtimes cast the scales of integers to the model's dtype, which must not change them."""
    if not isinstance(scheme.format.element, Integer):
        return scheme
    return Scheme(replace(scheme.format, scales_fit_bfloat16=True), scale=scheme.scale, rounding=scheme.rounding)


def _read(folder: Path, config: dict[str, Any]) -> Checkpoint:
    """The folder does not have its config yet."""
    written = with_weights_decoded(replace(read_folder(folder, "the export"), config=config))
    written.reopen = (_read, folder, config)
    return written


def _index(shards: _Shards) -> bytes:
    entries = [(entry, file) for file, shard in shards.items() for own in shard.values() for entry in own]
    total = sum(entry.size for entry, _ in entries)
    return _json({"metadata": {"total_size": total}, "weight_map": {entry.name: file for entry, file in entries}})


def _json(document: Mapping[str, Any]) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()
