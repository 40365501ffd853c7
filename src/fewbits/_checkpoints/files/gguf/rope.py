"""Rotary positions, as GGUF's keys and tensors."""

import math
from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from fewbits._architectures import InGguf
from fewbits._checkpoints.files.gguf.settings import Settings

_ORIGINAL_LENGTH = "original_max_position_embeddings"
#: YaRN's ramp lies between the frequencies that turn this often in the original context. llama.cpp reads no others.
_USUAL_BETAS = {"beta_fast": 32, "beta_slow": 1}


def describe_rope(
    writer: gguf.GGUFWriter, model: Settings, family: InGguf, head: int, sliding: list[bool], notes: list[str]
) -> dict[str, NDArray[Any]]:
    """Return the tensors that go with the keys. `sliding` tells for each layer whether it has a window."""
    if family.ropes is None:
        return {}
    rope, local = _parameters(model, family)
    if local is not None and all(sliding):
        rope = local
    kind = rope.get("rope_type")
    if kind not in ("default", *family.ropes):
        raise ValueError(
            f"llama.cpp's {family.architecture} cannot hold config.json's rope scaling {kind!r} (rope_type); "
            f"it takes {', '.join(family.ropes)}. Use --target compressed-tensors."
        )
    context = model.count("max_position_embeddings")
    rotated = head
    if "longrope" in family.ropes:
        rotated = int(head * rope.number("partial_rotary_factor", 1))
        writer.add_rope_scaling_orig_ctx_len(rope.count(_ORIGINAL_LENGTH))
    elif kind != "default":
        # Without scaling, transformers ignores this setting in the other families.
        rope.require({"partial_rotary_factor": (1,)}, family.architecture)
    writer.add_rope_dimension_count(rotated)
    writer.add_rope_freq_base(rope.number("rope_theta"))
    if local is not None:
        writer.add_rope_freq_base_swa(local.number("rope_theta"))
    has_two_ropes = local is not None and any(sliding) and not all(sliding)
    if local is not None and has_two_ropes:
        local.require({"rope_type": ("default",)}, f"{family.architecture}, in its sliding layers,")

    if kind == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope.number("factor"))
    elif kind == "yarn":
        factor = rope.number("factor", context / rope.count(_ORIGINAL_LENGTH))
        if factor != 1:
            _check_ramp(rope, family, rotated, notes)
        _describe_yarn(writer, rope, factor, has_two_ropes)
    elif kind == "llama3":
        return {"rope_freqs.weight": _llama3_divisors(rope, rotated)}
    elif kind == "longrope":
        _describe_long_rope(writer, rope, context, notes)
        return {f"rope_factors_{span}.weight": _factors(rope, f"{span}_factor", rotated) for span in ("long", "short")}
    return {}


def _parameters(model: Settings, family: InGguf) -> tuple[Settings, Settings | None]:
    """Resolve the rope's settings as transformers does: for full attention, and for sliding layers if they differ."""
    newer = model.get("rope_parameters", family.defaults.get("rope_parameters", {}))
    older = model.get("rope_scaling") or {}
    if not isinstance(newer, dict) or not isinstance(older, dict):
        raise ValueError(f"config.json has an unknown rope_scaling or rope_parameters: {older or newer}")
    context = model.count("max_position_embeddings")
    outer = {
        "rope_theta": model.get("rope_theta"),
        "partial_rotary_factor": model.get("partial_rotary_factor"),
        _ORIGINAL_LENGTH: context,
    }
    if "rope_local_base_freq" not in family.defaults:
        # Unlike the other settings, an original length beside the parameters outranks one among them.
        parameters = outer | (older or newer)
        if length := model.get(_ORIGINAL_LENGTH):
            parameters[_ORIGINAL_LENGTH] = length
        return _with_kind(parameters, family), None
    full = newer.get("full_attention") or {"rope_type": "default"}
    local = newer.get("sliding_attention") or {"rope_type": "default"}
    if not isinstance(full, dict) or not isinstance(local, dict):
        raise ValueError(f"config.json has unknown rope_parameters: {newer}")
    local = outer | {"rope_theta": model.get("rope_local_base_freq")} | local
    return _with_kind(outer | full | older, family), _with_kind(local, family)


def _with_kind(parameters: Mapping[str, Any], family: InGguf) -> Settings:
    """Name the kind of scaling as `rope_type`. One that changes nothing within the context is "default"."""
    kind = parameters.get("rope_type") or parameters.get("type") or "default"
    if "longrope" in (family.ropes or ()) and kind in ("su", "yarn"):
        kind = "longrope"  # Phi-3's first releases had other names for it.
    is_idle = kind == "dynamic" or (kind == "llama3" and parameters.get("factor") == 1)
    return Settings({**parameters, "rope_type": "default" if is_idle else kind})


def _describe_yarn(writer: gguf.GGUFWriter, rope: Settings, factor: float, has_two_ropes: bool) -> None:
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(factor)
    writer.add_rope_scaling_orig_ctx_len(rope.count(_ORIGINAL_LENGTH))
    # llama.cpp's converter records these, though llama.cpp does not read them for our families.
    recorded = {
        "beta_fast": writer.add_rope_scaling_yarn_beta_fast,
        "beta_slow": writer.add_rope_scaling_yarn_beta_slow,
        "attention_factor": writer.add_rope_scaling_yarn_attn_factor,
    }
    for key, add in recorded.items():
        if rope.get(key):
            add(rope.number(key))

    def magnitude(weight: float = 1) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    wanted = magnitude()
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        wanted = magnitude(rope.number("mscale")) / magnitude(rope.number("mscale_all_dim"))
    wanted = rope.number("attention_factor", wanted)
    # llama.cpp multiplies YaRN's usual magnitude by this key, in every layer. A config may give four digits of that.
    if not math.isclose(wanted, magnitude(), rel_tol=1e-4):
        if has_two_ropes:
            raise ValueError(
                f"llama.cpp would apply YaRN's attention_factor ({wanted:.4g}, by config.json) to the sliding layers "
                "too. Use --target compressed-tensors."
            )
        writer.add_rope_scaling_attn_factors(wanted / magnitude())


def _check_ramp(rope: Settings, family: InGguf, rotated: int, notes: list[str]) -> None:
    """Refuse only settings that move the ends of the ramp, which are rounded to whole frequencies."""
    base = rope.number("rope_theta")
    if base == 1:
        raise ValueError("config.json's rope_theta must not be 1 under YaRN")

    def ends(betas: Mapping[str, float], *, truncate: bool = True) -> tuple[float, float]:
        turns = rope.count(_ORIGINAL_LENGTH) / (2 * math.pi)
        low = rotated * math.log(turns / betas["beta_fast"], base) / 2
        high = rotated * math.log(turns / betas["beta_slow"], base) / 2
        if truncate:
            low = math.floor(low)
            high = math.ceil(high)
        return max(low, 0), min(high, rotated - 1)

    betas = {key: rope.number(key) if rope.get(key) else usual for key, usual in _USUAL_BETAS.items()}
    for key, beta in betas.items():
        if ends({**_USUAL_BETAS, key: beta}) != ends(_USUAL_BETAS):
            rope.require({key: (_USUAL_BETAS[key],)}, family.architecture)
    # transformers looks for this setting only among parameters that all layers share.
    if rope.get("truncate", True) or "rope_local_base_freq" in family.defaults:
        return
    if ends(betas, truncate=False) == ends(_USUAL_BETAS):
        return
    # Refusing what a family has by default would refuse all its models, which people run in llama.cpp.
    if family.defaults.get("rope_parameters", {}).get("truncate", True):
        rope.require({"truncate": (True,)}, family.architecture)
    notes.append("llama.cpp rounds the ends of YaRN's ramp (truncate=false is ignored), as in any GGUF of this family.")


def _describe_long_rope(writer: gguf.GGUFWriter, rope: Settings, context: int, notes: list[str]) -> None:
    original = rope.count(_ORIGINAL_LENGTH)
    factor = max(rope.number("factor", context / original), 1)
    usual = math.sqrt(1 + math.log(factor) / math.log(max(original, 2)))
    writer.add_rope_scaling_attn_factors(rope.number("attention_factor", usual))
    if context > original and rope.get("long_factor") != rope.get("short_factor"):
        notes.append(
            f"llama.cpp uses the long rope factors whenever its context is set above {original} tokens; "
            f"transformers only once the text is that long. For short texts, run it with -c {original}."
        )


def _factors(rope: Settings, key: str, rotated: int) -> NDArray[Any]:
    factors = rope.get(key)
    if not isinstance(factors, list) or len(factors) != rotated // 2:
        raise ValueError(f"config.json needs a {key} of {rotated // 2} numbers")
    return np.array([Settings({key: factor}).number(key) for factor in factors])


def _llama3_divisors(rope: Settings, rotated: int) -> NDArray[Any]:
    """Return what divides each rotary frequency: 1 for the quick ones, the factor for the slow, a blend between."""
    low = rope.number("low_freq_factor")
    high = rope.number("high_freq_factor")
    if not low <= high:
        raise ValueError("config.json's low_freq_factor must not be above its high_freq_factor")
    frequencies = rope.number("rope_theta") ** -(np.arange(0, rotated, 2) / rotated)
    turns = rope.number(_ORIGINAL_LENGTH) * frequencies / (2 * math.pi)
    unscaled = np.interp(turns, [low, high], [0, 1])
    return 1 / (unscaled + (1 - unscaled) / rope.number("factor"))
