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
    has_odd_modules = any(module.is_transposed or module.is_converted for module in modules.values())
    return replace(
        architecture,
        modules=modules,
        experts=_experts(architecture.experts, rules, modules),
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
