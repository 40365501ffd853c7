"""The types that llama-quantize gives tensors, as far as they decide the size of its file."""

from collections.abc import Iterable, Mapping
from typing import Any

PRESETS = ("q2_k_s", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m")
#: For rows that 256 does not divide.
FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0", "iq4_xs": "iq4_nl"}

_VALUES = ("attn_v.weight", "attn_qkv.weight", "attn_kv_b.weight")


def preset_formats(preset: str, names: Iterable[str], metadata: Mapping[str, Any]) -> dict[str, str]:
    """For the tensors of these GGUF names, before any fall-back."""
    names, architecture = sorted(names, key=lambda name: (_layer(name), name)), metadata["general.architecture"]

    def setting(key: str) -> int:
        value = metadata.get(f"{architecture}.{key}", 0)
        value = value[0] if isinstance(value, list) and value else value
        return value if type(value) is int else 0

    heads, shared_heads = setting("attention.head_count"), setting("attention.head_count_kv")
    layers, has_8_experts, base = setting("block_count"), setting("expert_count") == 8, preset[:4]
    is_grouped = 0 < 4 * shared_heads <= heads
    is_70b = layers == 80 and shared_heads < heads and architecture in ("llama", "qwen2", "deci", "olmo")
    values = [name for name in names if name.endswith(_VALUES)]
    head = "output.weight" if "output.weight" in names else "token_embd.weight"

    formats = dict.fromkeys(names, base)
    for number, name in enumerate(values):
        format = _for_values(preset, number, len(values), is_grouped) or base
        formats[name] = "q8_0" if has_8_experts else "q5_k" if is_70b and format in ("q3_k", "q4_k") else format
    for name in names:
        if name == head:
            formats[name] = "q8_0" if architecture == "falcon" else "q6_k"
        elif "ffn_down" in name:
            formats[name] = _for_down(preset, _layer(name), layers, architecture == "falcon") or base
        elif name.endswith("attn_k.weight") and has_8_experts:
            formats[name] = "q8_0"
        elif name.endswith("attn_output.weight"):
            if architecture == "falcon":
                formats[name] = "q4_k" if preset == "q3_k_l" else base
            elif has_8_experts:
                formats[name] = "q5_k" if preset in ("q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m") else base
            else:
                formats[name] = {"q3_k_m": "q4_k", "q3_k_l": "q5_k"}.get(preset, base)
    return formats


def _layer(name: str) -> int:
    parts = name.split(".")
    return int(parts[1]) if len(parts) > 1 and parts[0] == "blk" and parts[1].isdecimal() else -1


def _gets_more(layer: int, layers: int) -> bool:
    """The first and the last eighth, and every third between."""
    return layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2


def _for_values(preset: str, number: int, count: int, is_grouped: bool) -> str | None:
    if preset in ("q4_k_m", "q5_k_m"):
        return "q6_k" if _gets_more(number, count) else None
    return {
        "q2_k_s": "q4_k" if is_grouped else None,
        "q3_k_m": "q5_k" if number < 2 else "q4_k",
        "q3_k_l": "q5_k",
        "q4_k_s": "q5_k" if number < 4 else None,
    }.get(preset)


def _for_down(preset: str, layer: int, layers: int, is_falcon: bool) -> str | None:
    gets_more, is_early, is_earliest = _gets_more(layer, layers), layer < layers // 8, layer < layers // 16
    usual = {
        "q2_k_s": "q4_k" if is_early else None,
        "q3_k_m": "q5_k" if is_earliest else "q4_k",
        "q3_k_l": "q5_k",
        "q4_k_s": "q5_k" if is_early else None,
        "q4_k_m": "q6_k" if gets_more else None,
        "q5_k_m": "q6_k" if gets_more else None,
    }
    in_falcon = {
        "q3_k_m": "q5_k" if is_earliest else "q4_k" if gets_more else None,
        "q3_k_l": "q4_k",
        "q4_k_s": None,
        "q4_k_m": "q6_k" if is_earliest else "q5_k" if gets_more else None,
    }
    return (usual | in_falcon if is_falcon else usual).get(preset)
