"""Completing a generic record from transformers' own model, built on the meta device."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from fewbits._architectures.architecture import Architecture, Experts, Module, Role


def inspected(architecture: Architecture, config: Mapping[str, Any], names: Collection[str]) -> Architecture:
    """A family's own record is returned as it is, and so is one for a model that transformers cannot build here."""
    if architecture.model_types or "model_type" not in config:
        return architecture
    try:
        import torch

        from fewbits._architectures import meta_model

        with meta_model.quietly(), torch.device("meta"):
            parsed = meta_model.parsed_config(config)
            model = meta_model.model_class(parsed)(parsed)
            destinations, rules = meta_model.destinations(model, names), meta_model.conversions_of(model)
    except Exception:  # Whatever the cause, the check of the finished export meets it again, and names it.
        return architecture
    modules = {
        name: _module(model, *destination, architecture.role(name))
        for name, destination in destinations.items()
        if destination.key.endswith(".weight")
    }
    for name in _beside_the_decoder(model, parsed, modules):
        modules[name] = modules[name]._replace(role=Role.VISION)
    has_odd_modules = any(module.is_transposed or module.is_converted for module in modules.values())
    return replace(
        architecture,
        modules=modules,
        experts=_experts(architecture.experts, rules, modules),
        cache_writers=_cache_writers(model, modules),
        loads_rounded_cache=_has_uniform_heads(parsed),
        loads_packed=architecture.loads_packed
        and not has_odd_modules
        and not parsed.is_encoder_decoder
        and _builds_packed(model),
    )


def _module(model: Any, parameter: str, is_converted: bool, by_name: Role) -> Module:
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    name = parameter.removesuffix(".weight")
    module = model.get_submodule(name)
    if not by_name.is_projection:
        role = by_name
    elif isinstance(module, nn.Embedding):
        role = Role.EMBEDDING
    elif module is model.get_output_embeddings():
        role = Role.HEAD
    elif "Router" in type(module).__name__:
        role = Role.ROUTER
    else:
        role = by_name if isinstance(module, nn.Linear | Conv1D) else Role.OTHER
    return Module(name, role, isinstance(module, Conv1D), is_converted)


def _cache_writers(model: Any, modules: Mapping[str, Module]) -> dict[str, str]:
    """A layer that shares a cache names its source, or else reads that of the last layer of its own type."""
    stored_names = {}
    for name, module in modules.items():
        if name.endswith(".q_proj.weight") and module.role is Role.ATTENTION:
            attention = model.get_submodule(module.name.removesuffix(".q_proj"))
            stored_names[attention] = name.removesuffix(".q_proj.weight")
    sharing = [attention for attention in stored_names if hasattr(attention, "is_kv_shared_layer")]
    writers = {each.layer_idx: each for each in sharing if not each.is_kv_shared_layer}
    found = {}
    for reader in (each for each in sharing if each.is_kv_shared_layer):
        source = getattr(reader, "kv_source_layer", None)
        if source is None:
            kind = getattr(reader, "layer_type", None)
            alike = (number for number, each in writers.items() if getattr(each, "layer_type", None) == kind)
            source = max(alike, default=None)
        if source in writers:
            found[stored_names[reader]] = stored_names[writers[source]]
    return found


def _has_uniform_heads(config: Any) -> bool:
    """compressed-tensors asks the config for one size and number of heads, which raises if they vary by layer."""
    try:
        for setting in ("head_dim", "num_attention_heads", "num_key_value_heads"):
            getattr(config.get_text_config(decoder=True), setting, None)
    except Exception:  # transformers' class for this is its own.
        return False
    return True


def _beside_the_decoder(model: Any, config: Any, modules: Mapping[str, Module]) -> list[str]:
    """Return the projections that only pictures or sound reach, whatever the family calls its tower and projector."""
    if config.is_encoder_decoder or not {"vision_config", "audio_config"} & set(config.sub_configs):
        return []
    in_decoder = set(model.get_decoder().modules())
    projections = {name: module for name, module in modules.items() if module.role.is_projection}
    return [name for name, module in projections.items() if model.get_submodule(module.name) not in in_decoder]


def _builds_packed(model: Any) -> bool:
    """Some families initialize a linear layer's weight even where a packed one has none. This takes them away."""
    from torch import nn

    for module in model.modules():
        module._is_hf_initialized = False
        if isinstance(module, nn.Linear) and module is not model.get_output_embeddings():
            del module.weight
    try:
        model.initialize_weights()
    except Exception:
        return False
    return True


def _experts(guess: Experts, rules: list[Any], modules: Mapping[str, Module]) -> Experts:
    if any(guess.stack_of(name) for name in modules):
        return guess._replace(loading="modules")
    stacks = {}
    for rule in rules:
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in getattr(rule, "operations", ())]
        parts = [re.search(r"experts\.\*\.(\w+)\.weight", source.replace("\\", "")) for source in rule.source_patterns]
        if all(parts) and steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
            stacks[rule.target_patterns[0].rpartition(".")[2]] = tuple(part[1] for part in parts if part)
    return Experts(stacks, loading="merged") if stacks else guess._replace(loading="stacks")
