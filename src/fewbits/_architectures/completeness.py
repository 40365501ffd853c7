"""Finding the layers, modules and projections that a checkpoint lacks, from its names alone. This needs no torch."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fewbits._architectures.architecture import Architecture, Role
from fewbits._architectures.families import FAMILIES, GGUF_FILE

#: With these settings, some layers take their keys or values from elsewhere, or a draft layer has more than the others.
_UNEVEN_LAYERS = ("num_kv_shared_layers", "attention_k_eq_v", "shared_kv_layers", "nextn_predict_layers")
#: Only these lists are counted by the settings.
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blk)\.(\d+)\.")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.")


def missing_parts(
    architecture: Architecture, shapes: Mapping[str, Sequence[int]], settings: Mapping[str, Any]
) -> list[str]:
    """`settings` are those of config.json, or a GGUF's keys."""
    return _missing_modules(architecture, shapes, settings) + _missing_projections(architecture, shapes, settings)


def _missing_projections(
    architecture: Architecture, shapes: Mapping[str, Sequence[int]], settings: Mapping[str, Any]
) -> list[str]:
    """Those that a module lacks, though the same module of another layer, or another expert, has them and all its own.

    Of an unknown family, whose layers may differ by design, only the experts are compared.
    """
    has_even_layers = _has_even_layers(architecture, settings)
    held: dict[str, set[str]] = {}
    for name, shape in shapes.items():
        role = architecture.role(name)
        is_weight = len(shape) > 1 and (name.endswith(".weight") or architecture.experts.parts_in(name))
        is_compared = role.is_projection if has_even_layers else role is Role.EXPERT and ".experts." in name
        if is_weight and is_compared:
            module = name.removesuffix(".weight").rpartition(".")[0]
            held.setdefault(module, set()).add(name.removeprefix(module))
    fullest: dict[str, set[str]] = {}
    for module, own in held.items():
        fullest[_kind_of(module)] = max(fullest.get(_kind_of(module), own), own, key=len)
    missing = []
    for module, own in held.items():
        if own < (usual := fullest[_kind_of(module)]):
            missing += [module + end for end in usual - own]
    return sorted(missing)


def _missing_modules(
    architecture: Architecture, shapes: Mapping[str, Sequence[int]], settings: Mapping[str, Any]
) -> list[str]:
    """Find the whole layers, attention modules, MLPs and experts that a model of a known family lacks."""
    count = _layer_count(settings)
    if count is None or not _is_known(architecture, settings):
        return []
    layers: dict[int, dict[str, Role]] = {}
    for name, shape in shapes.items():
        layer = _LAYER.search(name)
        role = architecture.role(name)
        if layer and len(shape) > 1 and role not in (Role.VISION, Role.DRAFT):
            layers.setdefault(int(layer[1]), {})[name] = role
    if not layers:  # Its layers go by other names, as an EAGLE draft's one does.
        return []
    missing = []
    for number in range(min(count, max(layers) + 2)):
        missing += _missing_in_layer(number, layers.get(number, {}), shapes)
    return missing


def _missing_in_layer(number: int, roles: Mapping[str, Role], shapes: Mapping[str, Sequence[int]]) -> list[str]:
    held = set(roles.values())
    if not held:
        return [f"layer {number}"]
    missing = []
    # In a hybrid, Mamba's linear layers take the place of attention.
    if not held & {Role.ATTENTION, Role.LINEAR}:
        missing.append(f"the attention of layer {number}")
    # A router has a row for each expert.
    routed = max((shapes[name][0] for name, role in roles.items() if role is Role.ROUTER), default=0)
    if routed and Role.EXPERT not in held:
        missing.append(f"the experts of layer {number}")
    elif not held & {Role.MLP, Role.EXPERT}:
        missing.append(f"the MLP of layer {number}")
    if experts := [match for match in map(_EXPERT.match, roles) if match]:
        numbers = {int(match[2]) for match in experts}
        absent = set(range(max(routed, len(numbers)))) - numbers
        missing += [f"{experts[0][1]}.{expert}" for expert in sorted(absent)]
    return missing


def _layer_count(settings: Mapping[str, Any]) -> int | None:
    keys = ("num_hidden_layers", "n_layer", f"{settings.get('general.architecture')}.block_count")
    counts = map(_text_settings(settings).get, keys)
    return next((count for count in counts if isinstance(count, int)), None)


def _kind_of(module: str) -> str:
    return re.sub(r"(^|\.)\d+(?=\.|$)", ".N", module)


def _has_even_layers(architecture: Architecture, settings: Mapping[str, Any]) -> bool:
    is_uneven = any(value and key.endswith(_UNEVEN_LAYERS) for key, value in _text_settings(settings).items())
    return _is_known(architecture, settings) and not is_uneven


def _is_known(architecture: Architecture, settings: Mapping[str, Any]) -> bool:
    if architecture is not GGUF_FILE:
        return bool(architecture.model_types)
    layouts = [family.gguf for family in FAMILIES if family.gguf]
    known = {layout.architecture for layout in layouts} | {layout.plain_architecture for layout in layouts}
    return str(settings.get("general.architecture")) in known


def _text_settings(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    nested = settings.get("text_config")
    return nested if isinstance(nested, Mapping) else settings
