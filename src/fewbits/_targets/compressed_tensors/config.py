"""The export's config.json. The rules here are those of transformers 5.27's loader."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from fewbits._architectures import Architecture, Role
from fewbits._arrays import FLOATS
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.decoders.group_arguments import format_arguments, input_arguments
from fewbits._checkpoints.runtime_rounding import ActivationSchemes, is_cache
from fewbits._formats import FP8_CACHE, ActivationScheme, Format, Scheme
from fewbits._targets.compressed_tensors import guards
from fewbits._targets.compressed_tensors.merging import is_merged_expert, unquantized_parts, why_misread
from fewbits._targets.compressed_tensors.patterns import patterns_for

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


def has_tied_head(checkpoint: Checkpoint, architecture: Architecture) -> bool:
    return bool(checkpoint.config.get("tie_word_embeddings", Role.HEAD not in map(architecture.role, checkpoint)))


def export_config(
    checkpoint: Checkpoint, architecture: Architecture, schemes: Mapping[str, Scheme], rounding: ActivationSchemes
) -> tuple[dict[str, Any], list[str]]:
    """The config, and notes for the user. Refuses schemes that no config makes transformers load."""
    groups = {
        name: _Group(scheme.format, is_merged_expert(architecture, name), rounding.get(name))
        for name, scheme in schemes.items()
    }
    dense = {(group.format, group.storage) for group in groups.values() if not group.is_experts}
    rounds_cache = any(map(is_cache, rounding))
    # Told to dequantize as it loads, transformers serves every dtype and every kind of module, but only one format.
    # It then rounds neither activations nor the cache.
    can_round = architecture.loads_packed and (architecture.loads_rounded_cache or not rounds_cache)
    dequantizes = len(dense) <= 1 and not (rounding and can_round)
    _check_loadable(checkpoint, architecture, groups, dequantizes)

    config = dict(checkpoint.config)
    if config and not (config.get("dtype") or config.get("torch_dtype")):
        # Without it the loader would take the dtype of the file's first tensor, which may be a scale.
        config["dtype"] = _commonest_dtype(checkpoint)
    options = _quantization_config(checkpoint, architecture, groups)
    options["dequantize"] = dequantizes
    if rounds_cache:
        options["kv_cache_scheme"] = input_arguments(FP8_CACHE)
    if why_misread(checkpoint, architecture, schemes, rounding):
        guard = guards.against_loading() if architecture.experts.loading == "stacks" else guards.against_merging()
        # Only when it does not dequantize does transformers print the guard's reason.
        options |= {"config_groups": guard | options["config_groups"], "dequantize": False}
        return config | {"quantization_config": options}, []

    if len(dense) > 1:
        has_packed_weights = any("pack" in storage for _, storage in dense)
        guard = guards.against_dequantizing(has_packed_weights=has_packed_weights)
        options["config_groups"] = guard | options["config_groups"]
        options["ignore"].append(guards.IDLE_TARGET)
    if any(map(architecture.is_transposed, schemes)):
        # It packs only linear layers, and would draw the others at random.
        options["config_groups"] |= guards.against_packing()
    if unquantized_parts(checkpoint, architecture, schemes):
        options["config_groups"] |= guards.for_unquantized_experts()
    notes = []
    dtype = config.get("dtype") or config.get("torch_dtype") or "bfloat16"
    if not dequantizes and dtype != "bfloat16" and any(format.name in _DECODED_TO_BFLOAT16 for format, _ in dense):
        config = _with_dtype(config, "bfloat16")
        notes.append(f"The config says bfloat16, not {dtype}: transformers runs this export in no other dtype.")
    if rounding and dequantizes:
        notes.append(f"transformers runs {architecture.name} with its activations and cache unrounded.")
    elif any(group.is_experts and group.inputs for group in groups.values()):
        notes.append("transformers leaves the experts' inputs unrounded, where vLLM rounds them.")
    return config | {"quantization_config": options}, notes


def _check_loadable(
    checkpoint: Checkpoint, architecture: Architecture, groups: Mapping[str, _Group], dequantizes: bool
) -> None:
    roles = {architecture.role(name): name for name in groups}
    is_tied = has_tied_head(checkpoint, architecture)
    if is_tied and Role.HEAD in roles:
        raise ValueError(
            f"compressed-tensors cannot hold {roles[Role.HEAD]} quantized, since tie_word_embeddings in config.json "
            "ties it to the embedding; keep it as it is stored"
        )
    if not architecture.loads_packed and len({(group.format, group.storage) for group in groups.values()}) > 1:
        raise ValueError(f"transformers cannot load {architecture.name} in a mix of formats; give all its weights one")
    if dequantizes:
        return
    if unpacked := roles.get(Role.OTHER) or roles.get(Role.EMBEDDING):
        raise ValueError(
            f"transformers cannot load {unpacked} quantized in a mix of formats, or with --activations or --kv-cache; "
            "keep it, or give all weights one format and round nothing else"
        )


def _quantization_config(
    checkpoint: Checkpoint, architecture: Architecture, groups: Mapping[str, _Group]
) -> dict[str, Any]:
    weights = [tensor.name for tensor in checkpoint.tensors if len(tensor.shape) > 1 and tensor.name.endswith("weight")]
    ignore = [] if Role.HEAD in map(architecture.role, groups) else ["lm_head"]
    # The layers of a tower or a draft are named like the decoder's. Ignoring them keeps the decoder's patterns short.
    for holder_of in (architecture.tower_of, architecture.draft_module_of):
        if not any(map(holder_of, groups)):
            holders = {name: holder_of(name) for name in weights}
            ignore += [rf"re:(.*\.)?{re.escape(holder)}\." for holder in dict.fromkeys(holders.values()) if holder]
            weights = [name for name in weights if not holders[name]]
    # Merged experts are no modules in transformers, and other runtimes know them by their names on disk.
    modules = {
        name.removesuffix(".weight") if is_merged_expert(architecture, name) else architecture.module_name(name): name
        for name in weights
    }
    # To vLLM, kept stacks are experts like any others. No pattern for those of other layers may take them in.
    for stack in checkpoint:
        if not architecture.draft_module_of(stack):
            modules |= {part.removesuffix(".weight"): stack for part in architecture.experts.part_names(stack, 0)}
    if architecture.in_vllm.renames:
        modules |= {architecture.in_vllm.module_name(name): name for name in weights}
    # Where the keys serve as the values too, as in Gemma 4, vLLM still looks up all three parts of its fused matrix.
    for module, name in [*modules.items()]:
        if module.endswith(".k_proj"):
            modules.setdefault(module.removesuffix("k_proj") + "v_proj", name)
    targets = patterns_for({module: groups.get(name) for module, name in modules.items()})
    config_groups = [
        {
            # transformers takes the first group with "experts" in a pattern for the merged experts', and the first
            # without for all others. Shared experts are among those others, so their pattern hides the word.
            "targets": [each if group.is_experts else _without_experts(each) for each in targets[group]],
            "format": group.storage,
            "weights": format_arguments(group.format),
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
