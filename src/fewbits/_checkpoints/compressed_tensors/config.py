"""The export's config.json. The rules here are those of transformers 5.27's loader."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from fewbits._architectures import Architecture, Role
from fewbits._arrays import FLOATS
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.compressed_tensors.patterns import patterns_for
from fewbits._checkpoints.runtime_rounding import RuntimeRounding, is_cache
from fewbits._formats import E8M0, FP8_CACHE, TILE, TILED, ActivationScheme, Format, Integer, Scheme

_STORAGE_FORMATS = {
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp8_e4m3": "mxfp8-quantized",
    "int4": "pack-quantized",
    "uint4": "pack-quantized",
    "int8": "pack-quantized",
    "fp8_e4m3": "float-quantized",
}
#: A module that is left packed decodes these to bfloat16, whatever the model's dtype.
_DECODED_TO_BFLOAT16 = ("mxfp4", "nvfp4", "mxfp8_e4m3")


class _Group(NamedTuple):
    format: Format
    is_experts: bool
    inputs: ActivationScheme | None

    @property
    def storage(self) -> str:
        return "int-quantized" if is_unpacked(self.format, self.inputs) else _STORAGE_FORMATS[self.format.name]


def is_unpacked(format: Format, inputs: ActivationScheme | None) -> bool:
    """Beside rounded inputs, int8 weights are stored as they are multiplied."""
    return format.name == "int8" and inputs is not None


def is_merged_expert(architecture: Architecture, name: str) -> bool:
    """Whether transformers decodes this weight into a stack of experts, and not into a module of its own.

    The few other weights that it converts as it loads them take the same route, and so count too.
    """
    if name in architecture.modules:
        return architecture.modules[name].is_converted
    return architecture.role(name) is Role.EXPERT and architecture.experts.loading in ("merged", None)


def misreads_experts(format: Format, inputs: ActivationScheme | None = None) -> bool:
    """As it merges experts, transformers ignores global scales, zero points and tiles, and misreads MXFP8's scales.

    It fails on unpacked integers.
    """
    return format.name in ("nvfp4", "mxfp8_e4m3", "uint4") or format.block == TILED or is_unpacked(format, inputs)


def has_tied_head(checkpoint: Checkpoint, architecture: Architecture) -> bool:
    return bool(checkpoint.config.get("tie_word_embeddings", Role.HEAD not in map(architecture.role, checkpoint)))


def export_config(
    checkpoint: Checkpoint, architecture: Architecture, schemes: Mapping[str, Scheme], rounding: RuntimeRounding
) -> tuple[dict[str, Any], list[str]]:
    """The config, and notes for the user. Refuses schemes that no config makes transformers load."""
    groups = {
        name: _Group(scheme.format, is_merged_expert(architecture, name), rounding.get(name))
        for name, scheme in schemes.items()
    }
    dense_formats = {group.format for group in groups.values() if not group.is_experts}
    # Told to dequantize as it loads, transformers serves every dtype and every kind of module, but only one format.
    # It then rounds neither activations nor the cache.
    dequantizes = len(dense_formats) <= 1 and not (rounding and architecture.loads_packed)
    _check_loadable(checkpoint, architecture, groups, dequantizes)

    config, notes = dict(checkpoint.config), []
    if config and not (config.get("dtype") or config.get("torch_dtype")):
        # Without it the loader would take the dtype of the file's first tensor, which may be a scale.
        config["dtype"] = _commonest_dtype(checkpoint)
    dtype = config.get("dtype") or config.get("torch_dtype") or "bfloat16"
    if not dequantizes and dtype != "bfloat16" and any(each.name in _DECODED_TO_BFLOAT16 for each in dense_formats):
        config = _with_dtype(config, "bfloat16")
        notes.append(f"The config says bfloat16, not {dtype}: transformers runs this export in no other dtype.")
    config["quantization_config"] = _quantization_config(checkpoint, architecture, groups) | {"dequantize": dequantizes}
    if any(map(is_cache, rounding)):
        config["quantization_config"]["kv_cache_scheme"] = input_arguments(FP8_CACHE)
    if rounding and dequantizes:
        notes.append(f"transformers runs {architecture.name} with its activations and cache unrounded.")
    return config, notes


def _check_loadable(
    checkpoint: Checkpoint, architecture: Architecture, groups: Mapping[str, _Group], dequantizes: bool
) -> None:
    roles = {architecture.role(name): name for name in groups}
    is_tied = has_tied_head(checkpoint, architecture)
    if is_tied and Role.HEAD in roles:
        raise ValueError("the head is tied to the embedding, so compressed-tensors cannot hold it quantized")
    if not architecture.loads_packed and len({(group.format, group.storage) for group in groups.values()}) > 1:
        raise ValueError(f"transformers cannot load {architecture.name} in a mix of formats; give all its weights one")
    if dequantizes:
        return
    if unpacked := roles.get(Role.OTHER) or roles.get(Role.EMBEDDING):
        raise ValueError(
            f"transformers cannot load {unpacked} quantized in a mix of formats, or with activations or the cache; "
            "keep it, or give all weights one format and round nothing else"
        )


def _quantization_config(
    checkpoint: Checkpoint, architecture: Architecture, groups: Mapping[str, _Group]
) -> dict[str, Any]:
    weights = [tensor.name for tensor in checkpoint.tensors if len(tensor.shape) > 1 and tensor.name.endswith("weight")]
    ignore = [] if Role.HEAD in map(architecture.role, groups) else ["lm_head"]
    if Role.VISION not in map(architecture.role, groups):
        # A tower's layers are named like the decoder's. Ignoring it keeps the decoder's patterns short.
        towers = {name: architecture.tower_of(name) for name in weights}
        ignore += [rf"re:(.*\.)?{re.escape(tower)}\." for tower in dict.fromkeys(towers.values()) if tower]
        weights = [name for name in weights if not towers[name]]
    # Merged experts are no modules in transformers, and other runtimes know them by their names on disk.
    modules = {
        name.removesuffix(".weight") if is_merged_expert(architecture, name) else architecture.module_name(name): name
        for name in weights
    }
    if architecture.in_vllm.renames:
        modules |= {architecture.in_vllm.module_name(name): name for name in weights}
    targets = patterns_for({module: groups.get(name) for module, name in modules.items()})
    config_groups = [
        {
            # transformers takes the first group with "experts" in a pattern for the merged experts', and the first
            # without for all others. Shared experts are among those others, so their pattern hides the word.
            "targets": [each if group.is_experts else _without_experts(each) for each in targets[group]],
            "format": group.storage,
            "weights": _arguments(group.format),
        }
        | ({"input_activations": input_arguments(group.inputs)} if group.inputs else {})
        for group in sorted(targets, key=lambda group: group.is_experts)
    ]
    is_one_format = len({(group.format, group.storage) for group in targets}) == 1
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": config_groups[0]["format"] if is_one_format else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(config_groups)},
        "ignore": ignore,
    }


def _without_experts(target: str) -> str:
    return target.replace("experts", "expert[s]") if target.startswith("re:") else target


def input_arguments(scheme: ActivationScheme) -> dict[str, Any]:
    format = scheme.rounding.format
    # NVFP4's block scales are found as it runs, and its global scale is stored.
    arguments = _arguments(format) | {"dynamic": "local" if format.has_tensor_scale else not scheme.is_static}
    return arguments | {"strategy": "token"} if format.block == "row" else arguments


def _arguments(format: Format) -> dict[str, Any]:
    kind = "int" if isinstance(format.element, Integer) else "float"
    arguments = {
        "type": kind,
        "num_bits": format.element.bits,
        "symmetric": not format.has_zero_points,
        "dynamic": False,
    }
    if format.block == TILED:
        return arguments | {"strategy": "block", "block_structure": [TILE, TILE]}
    if isinstance(format.block, str):
        return arguments | {"strategy": "channel" if format.block == "row" else "tensor"}
    if format.has_tensor_scale:
        scale = {"scale_dtype": "torch.float8_e4m3fn"}
        return arguments | {"strategy": "tensor_group", "group_size": format.block, **scale}
    scale = {"scale_dtype": "torch.uint8"} if format.scale_type == E8M0 else {}
    return arguments | {"strategy": "group", "group_size": format.block, **scale}


def _commonest_dtype(checkpoint: Checkpoint) -> str:
    counts = Counter[str]()
    for tensor in checkpoint.tensors:
        counts[tensor.dtype if tensor.dtype in FLOATS else "float32"] += math.prod(tensor.shape)
    return counts.most_common(1)[0][0]


def _with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """In the configs of its parts too."""
    return {
        key: dtype
        if key in ("dtype", "torch_dtype")
        else _with_dtype(value, dtype)
        if isinstance(value, dict)
        else value
        for key, value in config.items()
    }
