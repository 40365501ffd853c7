"""Comparing a GGUF's settings, as llama.cpp resolves them, with another GGUF's or with a config.json."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from fewbits._analysis.differences.config import SETTINGS
from fewbits._analysis.differences.difference import Difference, are_equal, contrast
from fewbits._architectures import FAMILIES, InGguf
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.files.gguf.hyperparameters import Hyperparameters
from fewbits._checkpoints.files.gguf.settings import Settings
from fewbits._report.gaps import DIFFERS, HARMLESS, NOT_COMPARED
from fewbits._targets.gguf.side_settings import pooling_of

_WINDOW = "attention.sliding_window"
_PATTERN = "attention.sliding_window_pattern"
_LOCAL_BASE = "rope.freq_base_swa"
_ORIGINAL_LENGTH = "rope.scaling.original_context_length"
#: The keys that llama.cpp reads for every architecture, with config.json's names for them.
_COMMON = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.causal": "is_causal",
    "pooling_type": "pooling",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
}
#: Those that it also reads for the families with rotary positions that fewbits converts.
_WITH_ROPE = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.dimension_count": "partial_rotary_factor",
    "rope.freq_base": "rope_theta",
    **dict.fromkeys(("rope.scaling.type", "rope.scaling.factor", "rope.scaling.attn_factor"), "rope_scaling"),
    **dict.fromkeys((_ORIGINAL_LENGTH, "rope.scale_linear"), "rope_scaling"),
}
_WITH_WINDOW = {_WINDOW: "sliding_window", _PATTERN: "sliding_window", _LOCAL_BASE: "rope_local_base_freq"}
_HAS_ROPE = "rope.scaling.finetuned"
_ROPE_TABLES = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
#: Converters work these out in float32.
_TABLE_TOLERANCE = 1e-4
_MOST_LAYERS = 4096


class _Stated(NamedTuple):
    architecture: str
    #: Without the architecture's name in front.
    keys: dict[str, Any]
    tables: dict[str, NDArray[Any]]
    #: For a config.json, the window that llama.cpp has no key for.
    lost_window: int | None = None


def gguf_differences(reference: Checkpoint, actual: Checkpoint) -> list[Difference]:
    """At least one of the two is a GGUF."""
    sides = reference, actual
    files = [_of_file(side) for side in sides if side.gguf is not None]
    folder = next((side for side in sides if side.gguf is None), None)
    family = _family(files[0].architecture, folder)
    if folder is None:
        return [*_compared(files[0], files[1], family)]
    if family is None:
        detail = f"fewbits cannot tell what llama.cpp's {files[0].architecture} needs for this config.json"
        return [Difference(SETTINGS, NOT_COMPARED, detail)]
    try:
        config, unheld = _within_llama_cpp(folder.config, family)
        expected = _of_config(config, family)
        expected.keys["pooling_type"] = int(pooling_of(folder) or 0)
    except ValueError as error:
        return [Difference(SETTINGS, DIFFERS, str(error).partition(". Use ")[0].removesuffix("."))]
    first, second = (expected, files[0]) if folder is reference else (files[0], expected)
    return [*unheld, *_compared(first, second, family)]


def _family(architecture: str, folder: Checkpoint | None) -> InGguf | None:
    families = [each.gguf for each in FAMILIES if each.gguf]
    if folder is not None:
        text_config = folder.config.get("text_config")
        kinds = {str(each.get("model_type")) for each in (folder.config, text_config) if isinstance(each, dict)}
        families = [each.gguf for each in FAMILIES if each.gguf and kinds.intersection(each.model_types)]
    return next((each for each in families if architecture in (each.architecture, each.plain_architecture)), None)


def _of_file(checkpoint: Checkpoint) -> _Stated:
    metadata = checkpoint.gguf or {}
    architecture = str(metadata.get("general.architecture"))
    tables = {name: checkpoint[name].read().widened() for name in _ROPE_TABLES if name in checkpoint}
    return _Stated(architecture, _under(architecture, metadata), tables)


def _within_llama_cpp(config: Mapping[str, Any], family: InGguf) -> tuple[dict[str, Any], list[Difference]]:
    """Give the config the values that llama.cpp always runs with, and list those that it had otherwise."""
    with suppress(ValueError):
        _of_config(config, family)
        return dict(config), []
    settings = Settings.of_model(config, family)
    fixed = {key: held[0] for key, held in family.fixed.items() if settings.get(key, held[0]) not in held}
    differences = [
        Difference(key, DIFFERS, f"llama.cpp always runs as with {contrast(settings.get(key), value)}", (SETTINGS,))
        for key, value in fixed.items()
    ]
    if isinstance(config.get("text_config"), dict):
        return {**config, "text_config": config["text_config"] | fixed}, differences
    return {**config, **fixed}, differences


def _of_config(config: Mapping[str, Any], family: InGguf) -> _Stated:
    model = Hyperparameters(config, family)
    writer = gguf.GGUFWriter(None, model.architecture)
    tables = model.describe(writer)
    keys = _under(model.architecture, {key: each.value for key, each in writer.kv_data[0].items()})
    # An export ends its context at a window that llama.cpp lacks.
    context = model.settings.count("max_position_embeddings")
    lost_window = keys["context_length"] if keys["context_length"] < context else None
    return _Stated(model.architecture, keys | {"context_length": context}, tables, lost_window)


def _under(architecture: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    prefix = f"{architecture}."
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def _compared(reference: _Stated, actual: _Stated, family: InGguf | None) -> Iterator[Difference]:
    alike = (family.architecture, family.plain_architecture) if family else (reference.architecture,)
    if actual.architecture not in alike:
        detail = contrast(reference.architecture, actual.architecture)
        yield Difference("general.architecture", DIFFERS, detail, (SETTINGS,))

    contexts = [side.keys.get("context_length") for side in (reference, actual)]
    context = min((each for each in contexts if type(each) is int), default=None)
    expected, found = (_resolved(side, family, context) for side in (reference, actual))
    names = _COMMON | _WITH_ROPE | _WITH_WINDOW | {_HAS_ROPE: "position_embedding_type"}
    names |= family.keys if family else {}
    for key in dict.fromkeys([*expected, *found]):
        pair = expected.get(key), found.get(key)
        if are_equal(*pair):
            continue
        name = names.get(key, key)
        detail = contrast(*pair) if name == key else f"{key} is {contrast(*pair)}"
        status = HARMLESS if key == "context_length" else DIFFERS
        yield Difference(name, status, detail, (key, f"{actual.architecture}.{key}", SETTINGS))

    for name in _ROPE_TABLES:
        ours, theirs = (side.tables.get(name, np.ones(1)).ravel() for side in (reference, actual))
        are_alike = len(ours) == len(theirs) or 1 in (len(ours), len(theirs))
        if not (are_alike and np.allclose(theirs, ours, rtol=_TABLE_TOLERANCE, atol=0)):
            yield Difference("rope_scaling", DIFFERS, f"{name} is not the same", (name, SETTINGS))


def _resolved(stated: _Stated, family: InGguf | None, context: int | None) -> dict[str, Any]:
    """With llama.cpp's defaults, and without the keys that have no effect within `context` tokens."""
    keys = {key: _one_if_uniform(value) for key, value in stated.keys.items() if _is_read(key, family)}
    keys.pop("vocab_size", None)
    defaults: dict[str, Any] = {"attention.causal": True, "pooling_type": 0, "expert_count": 0, "expert_used_count": 0}
    width, heads = keys.get("embedding_length"), keys.get("attention.head_count")
    defaults["attention.head_count_kv"] = heads
    if type(width) is int and type(heads) is int and heads > 0:
        defaults |= dict.fromkeys(("attention.key_length", "attention.value_length"), width // heads)
    keys = defaults | keys
    _resolve_rope(keys, has_long_factors=_ROPE_TABLES[1] in stated.tables)
    if family is None:
        return keys

    if keys["expert_count"]:
        keys.pop("feed_forward_length", None)  # The experts' shapes say it.
    if "attention.scale" in family.keys:
        _resolve_multipliers(keys)
    if not keys.get("final_logit_softcapping"):
        keys.pop("final_logit_softcapping", None)
    _resolve_window(keys, family, stated.lost_window, context)
    if family.ropes is None or not keys.get(_HAS_ROPE, True):
        keys = {key: value for key, value in keys.items() if key == _HAS_ROPE or not key.startswith("rope.")}
    return keys


def _is_read(key: str, family: InGguf | None) -> bool:
    """Converters also write keys that llama.cpp does not read for the architecture."""
    if family is None or key in _COMMON or key in family.keys:
        return True
    if key in _WITH_WINDOW:
        return family.window_period is not None
    if key == _HAS_ROPE:
        return "granite" in (family.architecture, family.plain_architecture)
    return key in _WITH_ROPE and family.ropes is not None


def _one_if_uniform(value: Any) -> Any:
    """A number may be stated once, or for each layer."""
    is_uniform = isinstance(value, list) and len(set(value)) == 1 and not isinstance(value[0], bool)
    return value[0] if is_uniform else value


def _resolve_rope(keys: dict[str, Any], has_long_factors: bool) -> None:
    keys.setdefault("rope.freq_base", 1e4)
    keys.setdefault("rope.dimension_count", keys.get("attention.key_length"))
    keys.setdefault("rope.scaling.attn_factor", 1.0)
    older_factor = keys.pop("rope.scale_linear", None)
    factor = keys.get("rope.scaling.factor", older_factor) or 1.0
    kind = keys.get("rope.scaling.type")
    if kind == "none" or factor == 1:
        kind, factor = "none", 1.0
    keys["rope.scaling.factor"] = factor
    keys["rope.scaling.type"] = kind if kind in ("none", "yarn") else "linear"
    original = keys.pop(_ORIGINAL_LENGTH, None) or keys.get("context_length")
    if kind == "yarn" or has_long_factors:
        keys[_ORIGINAL_LENGTH] = original


def _resolve_multipliers(keys: dict[str, Any]) -> None:
    """Granite's. Zero stands for none."""
    keys.setdefault(_HAS_ROPE, True)
    for key in ("embedding_scale", "residual_scale"):
        keys[key] = keys.get(key) or 1.0
    head = keys.get("attention.key_length")
    if not keys.get("attention.scale") and type(head) is int and head > 0:
        keys["attention.scale"] = head**-0.5


def _resolve_window(keys: dict[str, Any], family: InGguf, lost_window: int | None, context: int | None) -> None:
    """Leave each layer's window under one key, and the rope's base only for the kinds of layer that there are."""
    window = keys.pop(_WINDOW, None)
    pattern = keys.pop(_PATTERN, family.window_period)
    local_base = keys.pop(_LOCAL_BASE, keys["rope.freq_base"] if family.needs_window else 1e4)
    layers = keys.get("block_count")
    if type(layers) is not int or not 0 < layers <= _MOST_LAYERS:
        return
    slides = [False] * layers
    if window and isinstance(pattern, list):
        slides = [bool(each) for each in pattern]
    elif window and type(pattern) is int:
        slides = [pattern == 0 or number % pattern < pattern - 1 for number in range(layers)]

    if all(slides):
        keys["rope.freq_base"] = local_base
        if not family.needs_window:  # Gemma 3 does not scale the rope of such layers.
            keys |= {"rope.scaling.type": "none", "rope.scaling.factor": 1.0}
    elif any(slides):
        keys[_LOCAL_BASE] = local_base
    windows = [window if is_sliding else lost_window for is_sliding in slides]
    limiting = [None if type(each) is int and context and each >= context else each for each in windows]
    keys[_WINDOW] = _one_if_uniform(limiting)
