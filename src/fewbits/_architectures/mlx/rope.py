"""A rotary embedding's settings, from any of transformers' spellings to the one that mlx-lm reads."""

import math
from collections.abc import Mapping
from typing import Any

from fewbits._architectures.mlx.faults import SettingError, ignored
from fewbits._architectures.mlx.record import Rope

Settings = Mapping[str, Any]

_THETA = "rope_theta"
_SHARE = "partial_rotary_factor"
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_WINDOW_THETA = "rope_local_base_freq"
_USUAL_WINDOW_THETA = 1e4
#: On text alone, M-RoPE is the plain kind.
_OLDER_KINDS = {"mrope": "default", "su": "longrope"}


def rope_settings(text: Settings, rope: Rope) -> dict[str, Any]:
    """Return the keys from which mlx-lm builds the rope that transformers builds from `text`."""
    parameters = _resolved(text, rope)
    if rope.keys is None:
        return {"rope_parameters": parameters}
    theta_key, share_key = rope.keys
    settings = {theta_key: parameters[_THETA], "rope_scaling": _scaling_in(parameters)}
    if rope.share is not None:
        settings[share_key] = parameters[_SHARE]
    if rope.in_windows == "own theta":
        settings[_WINDOW_THETA] = _in_windows(text).get(_THETA, text.get(_WINDOW_THETA, _USUAL_WINDOW_THETA))
    return settings


def older_spelling(text: Settings) -> dict[str, Any]:
    """For a family without a record: return what `rope_parameters` says, under those older keys that are absent."""
    parameters = _in_full_layers(text)
    settings = {key: parameters[key] for key in (_THETA, _SHARE) if key in parameters}
    if parameters:
        kind = _kind_of(parameters)
        settings["rope_scaling"] = _scaling_in({**parameters, "rope_type": kind, "type": kind})
    if _THETA in _in_windows(text):
        settings[_WINDOW_THETA] = _in_windows(text)[_THETA]
    return {key: value for key, value in settings.items() if text.get(key) is None}


def check_rope(text: Settings, rope: Rope) -> None:
    parameters = _resolved(text, rope)
    kind = parameters["rope_type"]
    if kind not in rope.kinds:
        cause = f"mlx-lm does not apply a rope_scaling of the type {kind} to this family"
        raise SettingError("rope_scaling", cause, "take the scaling out")
    if rope.share is None and parameters.get(_SHARE, 1) != 1:
        raise ignored(_SHARE, parameters[_SHARE], 1)
    if kind == "yarn":
        _check_yarn(parameters)
    if kind == "longrope":
        _check_longrope(parameters, text["max_position_embeddings"])

    in_windows = _in_windows(text)
    has_other_theta = rope.in_windows != "own theta" and in_windows.get(_THETA) not in (None, parameters[_THETA])
    if has_other_theta or _kind_of(in_windows) != "default":
        raise SettingError("rope_parameters", "mlx-lm ignores the rope_parameters of sliding_attention")

    # These come last, so that a usual fault hides no other.
    if kind == "yarn" and not parameters.get("truncate", True):
        cause = "mlx-lm ignores that truncate is false, and rounds the ends of YaRN's ramp"
        raise SettingError("truncate", cause, "set truncate to true", is_usual=rope.usually_ignored == "truncate")
    if kind == "longrope" and parameters["short_factor"] != parameters["long_factor"]:
        cause = "mlx-lm ignores the short_factor of longrope, and takes its long_factor for short texts too"
        is_usual = rope.usually_ignored == "short_factor"
        raise SettingError("short_factor", cause, "set short_factor to long_factor", is_usual=is_usual)


def _resolved(text: Settings, rope: Rope) -> dict[str, Any]:
    """Return the rope of the layers that see all tokens. As in transformers, `rope_scaling` goes first."""
    scaling = text.get("rope_scaling") or {}
    if _in_windows(text):
        parameters = {**_in_full_layers(text), **scaling}
    else:
        parameters = dict(scaling or _in_full_layers(text) or rope.scaling)

    theta_key, share_key = rope.keys or (_THETA, _SHARE)
    parameters.setdefault(_THETA, text.get(theta_key, rope.theta))
    if share := text.get(share_key, rope.share):
        parameters.setdefault(_SHARE, share)
    # Older readers know only the second key.
    parameters["rope_type"] = parameters["type"] = _kind_of(parameters)
    if parameters["rope_type"] in ("llama3", "yarn", "longrope"):
        lengths = text.get(_ORIGINAL_LENGTH), parameters.get(_ORIGINAL_LENGTH), text.get("max_position_embeddings")
        parameters[_ORIGINAL_LENGTH] = next(filter(None, lengths), None)
    return parameters


def _in_full_layers(text: Settings) -> Settings:
    stated = text.get("rope_parameters") or {}
    return stated.get("full_attention") or stated


def _in_windows(text: Settings) -> Settings:
    return (text.get("rope_parameters") or {}).get("sliding_attention") or {}


def _kind_of(parameters: Settings) -> str:
    kind = str(parameters.get("rope_type") or parameters.get("type") or "default")
    return _OLDER_KINDS.get(kind, kind)


def _scaling_in(parameters: Settings) -> dict[str, Any] | None:
    # Some families raise on any scaling, even of the default type. transformers needs M-RoPE's sections.
    if parameters["rope_type"] == "default" and "mrope_section" not in parameters:
        return None
    return {key: value for key, value in parameters.items() if key not in (_THETA, _SHARE)}


def _check_yarn(parameters: Settings) -> None:
    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(parameters["factor"], 1))

    in_mlx = magnitude(parameters.get("mscale", 1)) / magnitude(parameters.get("mscale_all_dim", 0))
    has_both_weights = parameters.get("mscale") and parameters.get("mscale_all_dim")
    usual = in_mlx if has_both_weights else magnitude(1)
    _check_attention_factor(parameters.get("attention_factor") or usual, in_mlx)


def _check_longrope(parameters: Settings, longest: int) -> None:
    if parameters.get("short_mscale") != parameters.get("long_mscale"):
        raise ignored("short_mscale", parameters.get("short_mscale"), parameters.get("long_mscale"))
    original = parameters[_ORIGINAL_LENGTH]

    def magnitude(factor: float) -> float:
        return math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))

    usual = magnitude(parameters.get("factor") or longest / original)
    _check_attention_factor(parameters.get("attention_factor") or usual, magnitude(longest / original))


def _check_attention_factor(in_transformers: float, in_mlx: float) -> None:
    if not math.isclose(in_transformers, in_mlx, rel_tol=1e-4):
        raise ignored("attention_factor", in_transformers, in_mlx)
