"""Rotary positions, as GGUF's keys and tensors."""

import math
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from fewbits._architectures import InGguf
from fewbits._checkpoints.gguf.settings import Settings

_FIXED_IN_YARN: dict[str, tuple[Any, ...]] = {
    "beta_fast": (32,),
    "beta_slow": (1,),
    "attention_factor": (None,),
    "mscale": (None,),
}
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def describe_rope(
    writer: gguf.GGUFWriter, model: Settings, family: InGguf, head: int, is_all_sliding: bool, notes: list[str]
) -> dict[str, NDArray[Any]]:
    """Returns the tensors that go with the keys."""
    if family.ropes is None:
        return {}
    rope, local = _parameters(model, family)
    if local is not None and is_all_sliding:
        rope, local = local, None
    kind = rope.get("rope_type") or rope.get("type") or "default"
    # Phi-3's first releases had other names for it.
    kind = "longrope" if "longrope" in family.ropes and kind in ("su", "yarn") else kind
    if kind not in ("default", *family.ropes):
        raise ValueError(
            f"llama.cpp's {family.architecture} cannot hold config.json's rope scaling {kind!r}; "
            f"it takes {', '.join(family.ropes)}"
        )
    if "longrope" not in family.ropes:
        rope.require({"partial_rotary_factor": (1,)}, family.architecture)
    rotated, context = int(head * rope.number("partial_rotary_factor", 1)), model.count("max_position_embeddings")
    writer.add_rope_dimension_count(rotated)
    writer.add_rope_freq_base(rope.number("rope_theta"))
    if local is not None:
        local.require({"rope_type": ("default",)}, family.architecture)
        writer.add_rope_freq_base_swa(local.number("rope_theta"))
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope.number("factor"))
    if kind in ("yarn", "longrope"):
        original = model.count(_ORIGINAL_LENGTH, rope.count(_ORIGINAL_LENGTH, context))
        writer.add_rope_scaling_orig_ctx_len(original)
    if kind == "yarn":
        _check_yarn(rope, family, notes)
    if kind == "llama3":
        return {"rope_freqs.weight": _llama3_divisors(rope, rotated)}
    if kind != "longrope":
        return {}
    factor = max(rope.number("factor", context / original), 1)
    usual = math.sqrt(1 + math.log(factor) / math.log(max(original, 2)))
    writer.add_rope_scaling_attn_factors(rope.number("attention_factor", usual))
    notes.append(
        f"llama.cpp uses the long rope factors whenever its context is set above {original} tokens; "
        "transformers only once the text is that long."
    )
    return {f"rope_factors_{span}.weight": _factors(rope, f"{span}_factor", rotated) for span in ("long", "short")}


def _parameters(model: Settings, family: InGguf) -> tuple[Settings, Settings | None]:
    """Those of layers that see all tokens, and in a family whose other layers have their own, of those."""
    newer, older = model.get("rope_parameters") or {}, model.get("rope_scaling") or {}
    if not isinstance(newer, dict) or not isinstance(older, dict):
        raise ValueError(f"config.json has an unknown rope scaling: {older or newer}")
    if "rope_local_base_freq" not in family.defaults:
        return Settings({**model.values, **(older or newer)}), None
    full, local = (newer.get(f"{kind}_attention") or {} for kind in ("full", "sliding"))
    if not isinstance(full, dict) or not isinstance(local, dict):
        raise ValueError(f"config.json has an unknown rope scaling: {newer}")
    return Settings({**model.values, **full, **older}), Settings(
        {"rope_theta": model.get("rope_local_base_freq"), **local}
    )


def _check_yarn(rope: Settings, family: InGguf, notes: list[str]) -> None:
    rope.require(_FIXED_IN_YARN, family.architecture)
    # Refusing what a family has by default would refuse all its models, which people run in llama.cpp.
    if family.defaults.get("rope_parameters", {}).get("truncate", True):
        rope.require({"truncate": (True,)}, family.architecture)
    elif not rope.get("truncate", True):
        notes.append(
            "llama.cpp rounds the ends of YaRN's ramp (truncate=false is ignored), as in any GGUF of this family."
        )


def _factors(rope: Settings, key: str, rotated: int) -> NDArray[Any]:
    factors = rope.get(key)
    if not isinstance(factors, list) or len(factors) != rotated // 2:
        raise ValueError(f"config.json needs a {key} of {rotated // 2} numbers")
    return np.array([Settings({key: factor}).number(key) for factor in factors])


def _llama3_divisors(rope: Settings, rotated: int) -> NDArray[Any]:
    """What each rotary frequency is divided by: 1 for the quick ones, the factor for the slow, a blend between."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if not low < high:
        raise ValueError("config.json's low_freq_factor must be below its high_freq_factor")
    frequencies = rope.number("rope_theta") ** -(np.arange(0, rotated, 2) / rotated)
    turns = rope.number(_ORIGINAL_LENGTH) * frequencies / (2 * math.pi)
    unscaled = np.clip((turns - low) / (high - low), 0, 1)
    return 1 / (unscaled + (1 - unscaled) / rope.number("factor"))
