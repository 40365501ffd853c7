"""Writing a folder of safetensors files in compressed-tensors' layouts, with the model's config and side files."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._architectures import Architecture
from fewbits._arrays import Array
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.compressed_tensors.config import export_config, is_merged_expert, misreads_experts
from fewbits._checkpoints.compressed_tensors.loading import check_loading
from fewbits._checkpoints.compressed_tensors.read import with_weights_decoded
from fewbits._checkpoints.contents import Slot, VerificationError
from fewbits._checkpoints.experts import is_stack, split, stacked, stacks_of_parts
from fewbits._checkpoints.folder import INDEX_SUFFIX, read_folder
from fewbits._checkpoints.model_folder import copy_side_files
from fewbits._checkpoints.safetensors_file import DTYPE_CODES, DTYPES, Entry, begin_safetensors
from fewbits._checkpoints.target import Loading
from fewbits._checkpoints.tensor import Tensor
from fewbits._file_names import CONFIG
from fewbits._formats import Integer, Scheme
from fewbits._ops import Quantized
from fewbits._ops.quantized import layout_of


class CompressedTensorsWriter:
    def __init__(self, source: Checkpoint, architecture: Architecture, shard_bytes: int) -> None:
        self.source, self.architecture, self.shard_bytes = source, architecture, shard_bytes
        self.notes = [] if source.config else ["The source has no config.json: add the model's fields to the export's."]
        self.config: dict[str, Any] = {}
        self.has_misread_experts = False
        if odd := next((t for t in source.tensors if t.dtype not in DTYPE_CODES or t.dtype.startswith("packed")), None):
            raise ValueError(f"{odd.name} has the dtype {odd.dtype}, which cannot be exported")

    def arrange(self, checkpoint: Checkpoint, schemes: Mapping[str, Scheme]) -> tuple[Checkpoint, dict[str, Scheme]]:
        """Quantized experts go one by one. Kept ones go in stacks where transformers would try to decode them."""
        experts = self.architecture.experts
        stacks = [tensor for tensor in checkpoint.tensors if is_stack(tensor.shape, tensor.name, experts)]
        to_split = [stack.name for stack in stacks if stack.name in schemes or experts.loading == "modules"]
        checkpoint = split(checkpoint, experts, to_split)
        schemes = {
            name: scheme
            for name in checkpoint
            if (scheme := schemes.get(name) or schemes.get(experts.stack_of(name) or ""))
        }
        if experts.loading == "merged":
            checkpoint = stacked(checkpoint, experts, self._stacks_kept(checkpoint, schemes))

        self.config, notes = export_config(checkpoint, self.architecture, schemes)
        self.notes += notes
        formats = {scheme.format for name, scheme in schemes.items() if is_merged_expert(self.architecture, name)}
        self.has_misread_experts = len(formats) > 1 or any(map(misreads_experts, formats))
        if self.has_misread_experts:
            self.notes.append(
                "Warning: transformers 5.27 loads experts wrongly, and silently, in nvfp4, mxfp8 or a mix of formats. "
                "For transformers, give them all mxfp4, int4, int8 or fp8_e4m3."
            )
        return checkpoint, dict(schemes)

    def nbytes(self, tensor: Tensor) -> int:
        return sum(entry.size for entry in _entries(tensor))

    def rehearse(self, checkpoint: Checkpoint) -> None:
        if self.has_misread_experts:
            return
        entries = (entry for tensor in checkpoint.tensors for entry in _entries(tensor))
        try:
            check_loading(self.source, {e.name: (e.shape, DTYPES[e.code][0]) for e in entries}, self.config)
        except VerificationError as error:
            raise ValueError(str(error)) from None

    def lay_out(self, checkpoint: Checkpoint, path: Path) -> dict[str, Slot]:
        shards: list[dict[str, list[Entry]]] = [{}]
        room = self.shard_bytes
        for tensor in checkpoint.tensors:
            if (size := self.nbytes(tensor)) > room and shards[-1]:
                shards.append({})
                room = self.shard_bytes
            shards[-1][tensor.name], room = _entries(tensor), room - size
        files = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
        slots, homes = {}, dict[str, str]()
        for file, shard in zip(files if len(shards) > 1 else ["model.safetensors"], shards, strict=True):
            offsets = begin_safetensors(path / file, [entry for entries in shard.values() for entry in entries])
            homes |= dict.fromkeys(offsets, file)
            for name, entries in shard.items():
                to_bytes = partial(_to_bytes, encoding.exponent if (encoding := checkpoint[name].encoding) else 0)
                slots[name] = Slot(str(path / file), [offsets[e.name] for e in entries if e.content is None], to_bytes)
        if len(shards) > 1:
            total = sum(map(self.nbytes, checkpoint.tensors))
            _write_json(path / f"model{INDEX_SUFFIX}", {"metadata": {"total_size": total}, "weight_map": homes})
        copy_side_files(self.source, path)
        return slots

    def read(self, path: Path) -> Checkpoint:
        return _read(path)

    def check_loading(self, path: Path) -> Loading:
        if self.has_misread_experts:
            return Loading(False, "transformers misreads these experts, and vLLM was not tried")
        return check_loading(self.source, path, self.config)

    def complete(self, path: Path) -> None:
        _write_json(path / CONFIG, self.config)

    def _stacks_kept(self, checkpoint: Checkpoint, schemes: Mapping[str, Scheme]) -> set[str]:
        experts = self.architecture.experts
        kept = stacks_of_parts([name for name in checkpoint if name not in schemes], experts)
        if partly := sorted(kept & stacks_of_parts(schemes, experts)):
            raise ValueError(
                f"transformers merges a layer's experts into {partly[0]}, so all of them must be quantized, or none"
            )
        return kept


def _read(folder: Path) -> Checkpoint:
    written = with_weights_decoded(read_folder(folder, "the export"))
    written.reopen = (_read, folder)
    return written


def _entries(tensor: Tensor) -> list[Entry]:
    """What stands in the file for one tensor."""
    name, encoding = tensor.name, tensor.encoding
    if encoding is None:
        return [Entry(name, DTYPE_CODES[tensor.dtype], tensor.shape)]
    format, layout = encoding.scheme.format, layout_of(tensor.shape, 1, encoding.scheme)
    scale_code = (
        "F8_E4M3" if format.has_tensor_scale else "F32" if encoding.exponent else DTYPE_CODES[layout.scales_dtype]
    )
    scales = Entry(f"{name}_scale", scale_code, layout.scales_shape)
    if isinstance(format.element, Integer):
        rows, row_bytes = layout.codes_shape
        shape = Entry(f"{name}_shape", "I64", (2,), np.array(tensor.shape, "<i8").tobytes())
        return [Entry(f"{name}_packed", "I32", (rows, row_bytes // 4)), scales, shape]
    if format.element.bits == 8:
        return [Entry(name, "F8_E4M3", tensor.shape), scales]
    entries = [Entry(f"{name}_packed", "U8", layout.codes_shape), scales]
    if encoding.tensor_scale is not None:
        divisor = np.array(1 / encoding.tensor_scale, "<f4").tobytes()
        entries.append(Entry(f"{name}_global_scale", "F32", (1,), divisor))
    return entries


def _to_bytes(exponent: int, rows: Array | Quantized) -> list[NDArray[Any]]:
    if isinstance(rows, Array):
        return [rows.data]
    element = rows.scheme.format.element
    # Their integers count up from the most negative.
    codes = rows.codes ^ (0x88 if element.bits == 4 else 0x80) if isinstance(element, Integer) else rows.codes
    return [codes, np.ldexp(rows.scales.astype(np.float32), exponent) if exponent else rows.scales]


def _write_json(path: Path, document: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
