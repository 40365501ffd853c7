"""Comparing two config.json files as transformers resolves them, so that two spellings of one setting are equal."""

import inspect
import math
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from fewbits._analysis.differences.difference import Difference, are_equal, contrast
from fewbits._report.gaps import DIFFERS, HARMLESS, NOT_COMPARED

SETTINGS = "settings"
#: Not settings of the model, or compared elsewhere: the ids with the tokenizer, and the tie with the head.
_IGNORED = re.compile(
    r"_name_or_path|name_or_path|_commit_hash|\w*_version|(quantization|compression)_config|auto_map|label2id"
    r"|_(attn|experts)_implementation\w*|[be]os_token_id|tie_word_embeddings"
)
#: Those that act only in training, or on speed, or on what is returned beside the output.
_INERT = re.compile(
    r"(torch_)?dtype|use_cache|cache_implementation|pretraining_tp|gradient_checkpointing|chunk_size_feed_forward"
    r"|\w*(dropout(_rate|_prob)?|pdrop|layerdrop|drop_path_rate|loss_coef)|initializer_\w+|init_std|return_dict"
    r"|output_(attentions|hidden_states|router_logits)|problem_type|task_specific_params"
)
#: What these say is in `layer_types` and `sliding_window` once a config is resolved.
_WINDOW_SPELLINGS = ("use_sliding_window", "max_window_layers", "sliding_window_pattern", "_sliding_window_pattern")
#: transformers' modules that read any family's config.
_SHARED_READERS = ("masking_utils.py", "cache_utils.py", "modeling_rope_utils.py")
_SAME_ACTIVATION = {
    "swish": "silu",
    "gelu_python": "gelu",
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"), "gelu_pytorch_tanh"),
}

Key = tuple[str, ...]


class _Section(NamedTuple):
    """A model's config, or that of one of its parts."""

    values: dict[str, Any]
    #: transformers' class for it, or None if the values are as the file has them.
    kind: Any


def config_differences(reference: Mapping[str, Any], actual: Mapping[str, Any]) -> list[Difference]:
    differences = [*_compared(_Section(dict(reference), None), _Section(dict(actual), None), ())]
    # Importing transformers takes seconds, and most quantizers copy the config.
    if all(difference.status == HARMLESS for difference in differences):
        return differences
    first = _resolved(reference)
    if first is None:
        return differences
    second = _resolved(actual)
    if second is None:
        refusal = Difference(SETTINGS, DIFFERS, "transformers refuses its config.json")
        return [refusal, *(each._replace(aliases=(*each.aliases, SETTINGS)) for each in differences)]
    return [*_compared(first, second, ())]


def ties_head(config: Mapping[str, Any]) -> bool | None:
    """None if neither the config nor transformers says."""
    if "tie_word_embeddings" not in config and (resolved := _resolved(config)):
        config = resolved.values
    stated = config.get("tie_word_embeddings")
    return None if stated is None else bool(stated)


def _resolved(config: Mapping[str, Any]) -> _Section | None:
    """None where transformers is not installed, does not know the family, or refuses the values."""
    try:
        from fewbits._architectures import meta_model

        with meta_model.quietly():
            return _section_of(meta_model.parsed_config(config))
    except Exception:  # transformers raises many kinds.
        return None


def _section_of(parsed: Any) -> _Section:
    values = parsed.to_dict()
    for name in parsed.sub_configs:
        if hasattr(part := getattr(parsed, name, None), "sub_configs"):
            values[name] = _section_of(part)
    return _Section(values, type(parsed))


def _compared(reference: _Section, actual: _Section, path: Key) -> Iterator[Difference]:
    expected = _normalized(reference.values)
    found = _normalized(actual.values)
    for key in dict.fromkeys([*expected, *found]):
        pair = expected.get(key), found.get(key)
        if _IGNORED.fullmatch(key):
            continue
        if key.endswith("_config") and all(isinstance(each, dict) for each in pair):
            pair = _Section(expected[key], None), _Section(found[key], None)
        if isinstance(pair[0], _Section) and isinstance(pair[1], _Section):
            yield from _compared(pair[0], pair[1], (*path, key))
            continue
        for leaf, ours, theirs in _unequal_leaves((*path, key), *pair):
            detail = contrast(ours, theirs)
            if not _matters(key, expected, found, reference.kind):
                yield _named(leaf, HARMLESS, detail)
            elif reference.kind is None and None in (ours, theirs):
                yield _named(leaf, NOT_COMPARED, f"{detail}, and transformers is not there to tell the default")
            else:
                yield _named(leaf, DIFFERS, detail)


def _unequal_leaves(path: Key, reference: Any, actual: Any) -> Iterator[tuple[Key, Any, Any]]:
    if isinstance(reference, dict) and isinstance(actual, dict) and path[-1] != "id2label":
        for key in dict.fromkeys([*reference, *actual]):
            yield from _unequal_leaves((*path, str(key)), reference.get(key), actual.get(key))
    elif not are_equal(reference, actual):
        yield path, reference, actual


def _named(path: Key, status: str, detail: str) -> Difference:
    aliases = (*path, ".".join(path), SETTINGS)
    if path[-2:] == ("rope_parameters", "rope_theta"):
        path = (*path[:-2], "rope_theta")
    elif "rope_parameters" in path and path[-1] != "rope_theta":
        aliases += ("rope_scaling",)
    return Difference(".".join(path), status, detail, aliases)


def _normalized(config: Mapping[str, Any]) -> dict[str, Any]:
    """With one spelling for what transformers leaves to a model's own code."""
    values = dict(config)
    for key, value in config.items():
        if "act" in key and isinstance(value, str):
            values[key] = _SAME_ACTIVATION.get(value, value)
    values["dtype"] = values.get("dtype") or values.get("torch_dtype")
    values.pop("torch_dtype", None)
    values["is_causal"] = values.get("is_causal", True)
    width, heads = values.get("hidden_size"), values.get("num_attention_heads")
    if values.get("head_dim") is None and type(width) is int and type(heads) is int and heads > 0:
        values["head_dim"] = width // heads
    if "n_inner" in values and type(values.get("n_embd")) is int:
        values["n_inner"] = values["n_inner"] or 4 * values["n_embd"]

    stated = values.pop("rope_scaling", None) or values.get("rope_parameters") or {}
    if isinstance(stated, dict):
        outer: dict[str, Any] = {
            key: values.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in values
        }
        stated = _rope(stated, outer) if stated or outer else None
    values["rope_parameters"] = stated
    return values


def _rope(stated: dict[str, Any], outer: dict[str, Any]) -> dict[str, Any]:
    """Without the parameters that only spell out a default."""
    if any(isinstance(each, dict) for each in stated.values()):
        return {kind: _rope(each, outer) if isinstance(each, dict) else each for kind, each in stated.items()}
    rope = outer | stated
    older_name = rope.pop("type", "default")
    kind = rope.setdefault("rope_type", older_name)
    factor = rope.get("factor")
    defaults: dict[str, Any] = {"partial_rotary_factor": 1}
    if kind == "default" or (kind == "linear" and factor == 1):
        rope |= {"rope_type": "default", "factor": None, "original_max_position_embeddings": None}
    if kind == "yarn":
        defaults |= {"beta_fast": 32, "beta_slow": 1, "truncate": True}
        if isinstance(factor, int | float) and factor >= 1 and not rope.get("mscale_all_dim"):
            defaults["attention_factor"] = 0.1 * math.log(factor) + 1
    return {key: value for key, value in rope.items() if not are_equal(value, defaults.get(key))}


def _matters(key: str, reference: Mapping[str, Any], actual: Mapping[str, Any], kind: Any) -> bool:
    """Whether another value of this setting can change the output. One that is not known to be inert does."""
    configs = reference, actual
    if _INERT.fullmatch(key):
        return False
    if key == "architectures":
        return all(config.get(key) for config in configs) and str(reference[key]).lower() != str(actual[key]).lower()
    if key == "max_position_embeddings":
        # It is only a limit, unless it sizes a table of positions or sets the rope's scaling.
        return any(_depends_on_length(config.get("rope_parameters")) for config in configs)
    if kind is None:
        return True
    if key == "pad_token_id":
        return "create_position_ids_from_input_ids" in _code_of(kind)
    if key == "sliding_window":
        return any(map(_has_window, configs))
    if key in _WINDOW_SPELLINGS and (reference.get("layer_types") or not any(map(_has_window, configs))):
        return False
    is_declared = hasattr(kind, key) or key in inspect.signature(kind).parameters
    return is_declared or re.search(rf"config(\.|(\(\))?, [\"']){re.escape(key)}\b", _code_of(kind)) is not None


def _depends_on_length(rope: Any) -> bool:
    if not isinstance(rope, dict):
        return True
    if "rope_type" not in rope:
        return any(map(_depends_on_length, filter(None, rope.values())))
    if rope["rope_type"] in ("default", "linear"):
        return False
    return rope["rope_type"] == "dynamic" or not {"factor", "original_max_position_embeddings"} <= rope.keys()


def _has_window(config: Mapping[str, Any]) -> bool:
    """Whether some layer's window is shorter than the context."""
    window, context = config.get("sliding_window"), config.get("max_position_embeddings")
    if not window or (type(window) is int and type(context) is int and window >= context):
        return False
    return set(config.get("layer_types") or ()) != {"full_attention"}


@cache
def _code_of(kind: Any) -> str:
    """transformers keeps any key of a config.json. Of those that a family does not declare, its code reads a few."""
    family = Path(inspect.getfile(kind)).parent
    files = [*family.glob("modeling_*.py"), *(family.parents[1] / name for name in _SHARED_READERS)]
    return "\n".join(path.read_text(encoding="utf-8") for path in files)
