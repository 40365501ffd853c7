"""A folder of safetensors files in compressed-tensors' layouts, with the model's configuration and tokenizer."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.compressed_tensors.read import with_weights_decoded
from fewbits._checkpoints.contents import Entry, Place
from fewbits._checkpoints.folder import INDEX_SUFFIX, read_folder
from fewbits._checkpoints.model_folder import copy_side_files
from fewbits._checkpoints.safetensors_file import DTYPES
from fewbits._checkpoints.tensor import Tensor
from fewbits._file_names import CONFIG
from fewbits._formats import E8M0, Format, Integer, Scheme
from fewbits._ops import Quantized
from fewbits._ops.quantized import layout_of
from fewbits._planning import is_expert, reason_to_keep

_CODES = {dtype: code for code, (dtype, _) in DTYPES.items()}
_LAYOUTS = {
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp8_e4m3": "mxfp8-quantized",
    "int4": "pack-quantized",
    "int8": "pack-quantized",
    "fp8_e4m3": "float-quantized",
}


class _Part(NamedTuple):
    """One tensor in a file."""

    name: str
    code: str
    shape: tuple[int, ...]
    #: Its bytes, if they are known beforehand.
    content: bytes | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPES[self.code][1] // 8


class CompressedTensors:
    is_folder = True

    def __init__(self, checkpoint: Checkpoint, schemes: Mapping[str, Scheme], shard_bytes: int) -> None:
        self.checkpoint, self.schemes, self.shard_bytes = checkpoint, schemes, shard_bytes
        self.names = {tensor.name for tensor in checkpoint.tensors}
        self.notes = (
            [] if checkpoint.config else ["The source has no config.json: add the model's fields to the export's."]
        )
        if odd := next((t for t in checkpoint.tensors if t.dtype not in _CODES or t.dtype.startswith("packed")), None):
            raise ValueError(f"{odd.name} has the dtype {odd.dtype}, which cannot be exported")
        if checkpoint.config.get("tie_word_embeddings") and "the head" in map(reason_to_keep, schemes):
            raise ValueError("the head is tied to the embedding, so compressed-tensors cannot hold it quantized")

    def lay_out(self, entries: Sequence[Entry], folder: Path) -> dict[str, Place]:
        """Write all but the tensors' rows and config.json."""
        tensors = {tensor.name: tensor for tensor in self.checkpoint.tensors}
        shards: list[dict[str, list[_Part]]] = [{}]
        room = self.shard_bytes
        for entry in entries:
            parts = _parts(tensors[entry.name], entry)
            if (size := sum(part.size for part in parts)) > room and shards[-1]:
                shards.append({})
                room = self.shard_bytes
            shards[-1][entry.name], room = parts, room - size
        files = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
        places, homes = {}, dict[str, str]()
        for file, shard in zip(files if len(shards) > 1 else ["model.safetensors"], shards, strict=True):
            offsets = _begin_file(folder / file, [part for parts in shard.values() for part in parts])
            homes |= dict.fromkeys(offsets, file)
            for name, parts in shard.items():
                places[name] = Place(str(folder / file), [offsets[p.name] for p in parts if p.content is None], _encode)
        if len(shards) > 1:
            total = sum(part.size for shard in shards for parts in shard.values() for part in parts)
            _write_json(folder / f"model{INDEX_SUFFIX}", {"metadata": {"total_size": total}, "weight_map": homes})
        copy_side_files(self.checkpoint, folder)
        return places

    @staticmethod
    def read(folder: Path) -> Checkpoint:
        return with_weights_decoded(read_folder(folder, "the export"))

    def complete(self, folder: Path) -> None:
        """Without this file, nothing loads the folder."""
        _write_json(
            folder / CONFIG, self.checkpoint.config | {"quantization_config": _quantization_config(self.schemes)}
        )


def _parts(tensor: Tensor, entry: Entry) -> list[_Part]:
    if entry.scheme is None:
        return [_Part(tensor.name, _CODES[tensor.dtype], tensor.shape)]
    name, format, layout = tensor.name, entry.scheme.format, layout_of(tensor.shape, 1, entry.scheme)
    (rows, row_bytes), scale_code = (
        layout.codes_shape,
        "F8_E4M3" if format.has_tensor_scale else _CODES[layout.scales_dtype],
    )
    scales = _Part(f"{name}_scale", scale_code, layout.scales_shape)
    if isinstance(format.element, Integer):
        shape = _Part(f"{name}_shape", "I64", (2,), np.array(tensor.shape, "<i8").tobytes())
        return [_Part(f"{name}_packed", "I32", (rows, row_bytes // 4)), scales, shape]
    if format.element.bits == 8:
        return [_Part(name, "F8_E4M3", tensor.shape), scales]
    parts = [_Part(f"{name}_packed", "U8", layout.codes_shape), scales]
    if entry.tensor_scale is not None:
        parts.append(_Part(f"{name}_global_scale", "F32", (1,), np.array(1 / entry.tensor_scale, "<f4").tobytes()))
    return parts


def _encode(rows: Array | Quantized) -> list[NDArray[Any]]:
    if isinstance(rows, Array):
        return [rows.data]
    element = rows.scheme.format.element
    # Their integers count up from the most negative.
    return [
        rows.codes ^ (0x88 if element.bits == 4 else 0x80) if isinstance(element, Integer) else rows.codes,
        rows.scales,
    ]


def _begin_file(path: Path, parts: list[_Part]) -> dict[str, int]:
    """Write the header and the small parts. Returns each part's offset."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    # The widest first, so that every tensor is aligned.
    for part in sorted(parts, key=lambda part: -DTYPES[part.code][1]):
        if part.name in header:
            raise ValueError(f"the export would have two tensors named {part.name}")
        header[part.name] = {"dtype": part.code, "shape": part.shape, "data_offsets": (end, end := end + part.size)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    offsets = {part.name: 8 + len(text) + header[part.name]["data_offsets"][0] for part in parts}
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
        for part in (part for part in parts if part.content is not None):
            file.seek(offsets[part.name])
            file.write(part.content or b"")
    return offsets


def _quantization_config(schemes: Mapping[str, Scheme]) -> dict[str, Any]:
    targets: dict[Format, list[str]] = {}
    for name, scheme in schemes.items():
        module = name.removesuffix(".weight")
        # Some checkpoints leave the base model's name off, and transformers finds the experts' group only by a pattern.
        is_whole = module.startswith(("model.", "lm_head")) and not is_expert(name)
        targets.setdefault(scheme.format, []).append(module if is_whole else rf"re:(.*\.)?{re.escape(module)}$")
    groups = [{"targets": names, "format": _LAYOUTS[f.name], "weights": _arguments(f)} for f, names in targets.items()]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": groups[0]["format"] if len(groups) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": [] if "lm_head.weight" in schemes else ["lm_head"],
    }


def _arguments(format: Format) -> Mapping[str, Any]:
    kind = "int" if isinstance(format.element, Integer) else "float"
    arguments = {"type": kind, "num_bits": format.element.bits, "symmetric": True, "dynamic": False}
    if format.block == "row":
        return arguments | {"strategy": "channel"}
    if format.has_tensor_scale:
        return arguments | {
            "strategy": "tensor_group",
            "group_size": format.block,
            "scale_dtype": "torch.float8_e4m3fn",
        }
    scale = {"scale_dtype": "torch.uint8"} if format.scale_type == E8M0 else {}
    return arguments | {"strategy": "group", "group_size": format.block, **scale}


def _write_json(path: Path, document: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
