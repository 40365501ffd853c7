"""A config.json as mlx-lm has to find it, and the settings that it cannot follow.

mlx-lm takes the keys that it knows, and has defaults of its own for those that are absent. So a setting that
transformers spells otherwise, or leaves out, is lost without an error.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from fewbits._architectures.mlx.families import mlx_family, text_settings
from fewbits._architectures.mlx.faults import SettingError, ignored
from fewbits._architectures.mlx.record import MlxFamily
from fewbits._architectures.mlx.rope import Settings, check_rope, older_spelling, rope_settings

TOWER_SETTINGS = ("vision_config", "audio_config")

_FULL = "full_attention"
_ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function")
_ALWAYS_FIXED = {"is_causal": True, "rope_traditional": False}
#: JSON has no infinity.
_NO_LIMIT = 1e30
#: Phi-3's. Up to the window's length mlx-lm is right, and ordinary prompts would outgrow a shorter one.
_SHORTEST_USUAL_WINDOW = 2047


class _Reading(NamedTuple):
    #: What the language model's settings must say.
    needed: dict[str, Any]
    faults: list[SettingError]


def stated_for_mlx(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config with every setting under the key that mlx-lm reads. To transformers it means the same."""
    text = {**text_settings(config), **_reading(config).needed}
    stated = text if text_settings(config) is config else {**config, "text_config": text}
    if mlx_family(config).has_outer_vocabulary:
        stated["vocab_size"] = text["vocab_size"]
    if "dtype" in stated:
        stated["torch_dtype"] = stated["dtype"]
    return stated


def unfollowed_settings(config: Mapping[str, Any]) -> list[SettingError]:
    """List the settings that mlx-lm would not follow, however they were spelled."""
    return _reading(config).faults


def misread_settings(config: Mapping[str, Any]) -> list[SettingError]:
    """List the settings for which mlx-lm takes another value than transformers from the config as it stands."""
    text = text_settings(config)
    assumes = mlx_family(config).assumes
    faults = []
    for key, needed in _reading(config).needed.items():
        found = text.get(key, assumes.get(key, needed))
        if isinstance(needed, dict):
            # A scaling that is stated at all is the one that transformers reads too.
            is_misread = found is None and needed.get("rope_type") != "default"
        else:
            is_misread = found != needed and not isinstance(found, dict) and (found is not None or key in assumes)
        if is_misread:
            faults.append(SettingError(key, f"mlx-lm takes {json.dumps(found)}, not {json.dumps(needed)}"))
    return faults


def _reading(config: Mapping[str, Any]) -> _Reading:
    family = mlx_family(config)
    stated = text_settings(config)
    reading = _Reading({}, [])
    if not family.is_tested:
        with _noting(reading, "rope_parameters"):
            reading.needed.update(older_spelling(stated))
        return reading

    needed = reading.needed
    needed |= {key: value for key, value in family.defaults.items() if key not in stated}
    needed |= {key: stated[other] for key, other in family.aliases.items() if key not in stated and other in stated}
    text = {**stated, **needed}
    for key in family.derived:
        with _noting(reading, key):
            if (value := _RULES[key](text)) is not None:
                needed[key] = value
    if family.rope is not None:
        with _noting(reading, "rope_parameters"):
            needed |= rope_settings(text, family.rope)
            check_rope(text, family.rope)
    with _noting(reading, "sliding_window"):
        _check_window(text, family)
    reading.faults.extend(_faults_in_values(text, family))
    return reading


@contextmanager
def _noting(reading: _Reading, key: str) -> Iterator[None]:
    try:
        yield
    except SettingError as fault:
        reading.faults.append(fault)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        reading.faults.append(SettingError(key, f"mlx-lm needs {key}, and the config gives no valid one"))


def _faults_in_values(text: Settings, family: MlxFamily) -> Iterator[SettingError]:
    for key, value in {**_ALWAYS_FIXED, **family.fixed}.items():
        if text.get(key, value) != value:
            yield ignored(key, text[key], value)
    for key in _ACTIVATION_KEYS:
        if text.get(key) not in (None, *family.activations):
            yield ignored(key, text[key], family.activations[0])
    for key in family.not_null:
        if key in text and text[key] is None:
            yield SettingError(key, f"mlx-lm cannot run this family without {key}")
    # Gemma 4 may let the tokens of one picture see each other.
    if text.get("use_bidirectional_attention") not in (None, False, "vision"):
        yield ignored("use_bidirectional_attention", text["use_bidirectional_attention"], False)


def _check_window(text: Settings, family: MlxFamily) -> None:
    window = text.get("sliding_window")
    if family.window is None or not window or not text.get("use_sliding_window", True):
        return
    if window >= text.get("max_position_embeddings", window + 1):
        return
    kinds = set(text.get("layer_types") or ())
    if kinds == {_FULL} or (family.window == "by layer" and _FULL in kinds):
        return
    is_usual = window >= _SHORTEST_USUAL_WINDOW
    cause = f"mlx-lm ignores this family's sliding_window, which shows beyond {window:,} tokens"
    raise SettingError("sliding_window", cause, f"set max_position_embeddings to {window}", is_usual=is_usual)


def _head_dim(text: Settings) -> Any:
    return text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]


def _period(text: Settings) -> int | None:
    """mlx-lm does not read `layer_types`: it has one full layer at the end of each period."""
    kinds = text.get("layer_types")
    if not kinds:
        return None
    full = [number for number, kind in enumerate(kinds, 1) if kind == _FULL]
    if not full or full != list(range(full[0], len(kinds) + 1, full[0])):
        raise SettingError("layer_types", "mlx-lm ignores layer_types, and has full attention in every nth layer")
    return full[0]


def _of_full_layers(text: Settings, key: str) -> Any:
    """transformers saves under `per_layer_config` what Gemma 4's releases say of all layers with full attention."""
    if "per_layer_config" not in text:
        return None
    overrides = {int(layer): own for layer, own in (text["per_layer_config"] or {}).items() if own}
    full = [overrides.pop(layer, {}) for layer, kind in enumerate(text["layer_types"]) if kind == _FULL]
    if overrides or any(own != full[0] for own in full) or full[0].keys() - {"head_dim", "num_key_value_heads"}:
        cause = "mlx-lm ignores per_layer_config, and has one shape of heads for each kind of layer"
        raise SettingError("per_layer_config", cause)
    return full[0].get(key, text[key])


def _older_layer_types(text: Settings) -> list[str]:
    older = {_FULL: "attention", "linear_attention": "mamba"}
    return [older.get(kind, kind) for kind in text["layer_types"]]


def _time_step_limit(text: Settings) -> list[float] | None:
    if "time_step_limit" in text or "mamba" not in _older_layer_types(text):
        return None
    return [0.0, _NO_LIMIT]


def _norm_topk_prob(text: Settings) -> None:
    """Only check it."""
    if text.get("num_experts_per_tok") == 1 and text.get("norm_topk_prob", True):
        raise ignored("norm_topk_prob", True, False)


def _no_rope_layers(text: Settings) -> None:
    """Only check them."""
    layers = range(1, text["num_hidden_layers"] + 1)
    interval = text.get("no_rope_layer_interval", 4)
    has_rope = text.get("no_rope_layers") or [layer % interval for layer in layers]
    if len(layers) < 4 or list(map(bool, has_rope)) != [layer % 4 != 0 for layer in layers]:
        raise SettingError("no_rope_layers", "mlx-lm ignores no_rope_layers, and has no rope in every fourth layer")


def _check_mlp_width(text: Settings, key: str) -> None:
    built = 4 * (text.get("hidden_size") or text.get("n_embd") or 0)
    if built and text.get(key) not in (None, built):
        raise SettingError(key, f"mlx-lm ignores {key}, and makes this family's MLP four times as wide as the model")


#: How to find each key that a record calls `derived`. None leaves it as it is.
_RULES: dict[str, Callable[[Settings], Any]] = {
    "head_dim": _head_dim,
    "sliding_window_pattern": _period,
    "full_attention_interval": _period,
    "global_head_dim": lambda text: _of_full_layers(text, "head_dim"),
    "num_global_key_value_heads": lambda text: _of_full_layers(text, "num_key_value_heads"),
    "layer_types": _older_layer_types,
    "position_embedding_type": lambda text: "rope" if text.get("position_embedding_type") == "rope" else "nope",
    "time_step_limit": _time_step_limit,
    "intermediate_size": lambda text: text["shared_intermediate_size"],
    "norm_topk_prob": _norm_topk_prob,
    "no_rope_layers": _no_rope_layers,
    "n_inner": lambda text: _check_mlp_width(text, "n_inner"),
    "hidden_size": lambda text: _check_mlp_width(text, "intermediate_size"),
}
