"""Finding projections that a checkpoint lacks, from its names alone. This needs no torch."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fewbits._architectures.architecture import Architecture, Role
from fewbits._architectures.families import FAMILIES, GGUF_FILE

#: With these settings, some layers take their keys or values from elsewhere, or a draft layer has more than the others.
_UNEVEN_LAYERS = ("num_kv_shared_layers", "attention_k_eq_v", "shared_kv_layers", "nextn_predict_layers")


def missing_projections(
    architecture: Architecture, shapes: Mapping[str, Sequence[int]], settings: Mapping[str, Any]
) -> list[str]:
    """Those that a module lacks, though the same module of another layer, or another expert, has them and all its own.

    `settings` are those of config.json, or a GGUF's keys. Of an unknown family, whose layers may differ by design, only
    the experts are compared.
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


def _kind_of(module: str) -> str:
    return re.sub(r"(^|\.)\d+(?=\.|$)", ".N", module)


def _has_even_layers(architecture: Architecture, settings: Mapping[str, Any]) -> bool:
    if architecture is GGUF_FILE:
        layouts = [family.gguf for family in FAMILIES if family.gguf]
        known = {layout.architecture for layout in layouts} | {layout.plain_architecture for layout in layouts}
        is_known = str(settings.get("general.architecture")) in known
    else:
        is_known = bool(architecture.model_types)
    if isinstance(text_settings := settings.get("text_config"), Mapping):
        settings = text_settings
    return is_known and not any(value and key.endswith(_UNEVEN_LAYERS) for key, value in settings.items())
