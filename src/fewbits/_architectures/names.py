"""What a tensor's name says in any family, under transformers' names and GGUF's: its layer, its expert, its table."""

import re
from typing import NamedTuple

_NUMBER = re.compile(r"(?<=\.)[0-9]{1,9}(?=\.)")
_EXPERT = re.compile(r"(?<=experts)\.([0-9]{1,9})(?=\.)")
_EXPERTS_MODULE = re.compile(r"((?:.*?\.)??experts)\.")
#: Graphs and other libraries' modules also number their layers as in "/block3/conv" and "layer_3_dense".
_ANY_LAYER = re.compile(r"(.*?)(?<![0-9])([0-9]{1,9})[./_](.*)", re.DOTALL)
_ANY_EXPERT = re.compile(r"(experts?[./_])([0-9]{1,9})(?![0-9])")
_MODEL_PREFIX = re.compile(r"^((language_model|model|transformer)\.)*")
_POSITION_TABLE = re.compile(r"pos(ition\w*)?_?emb|embed_positions|(^|\.)wpe\.|rel_pos|relative_attention_bias")
_PER_LAYER_EMBEDDING = re.compile(r"(^|\.)(embed_tokens_per_layer|per_layer_token_embd)\.")


def layer_of(name: str) -> int | None:
    """Return the number of the layer that holds this tensor, or None for one before or after the layers."""
    match = _NUMBER.search(name)
    return int(match[0]) if match else None


def in_layer(name: str, layer: int | None) -> str:
    """Return the name of the same tensor in another layer. With None, or outside the layers, the name stays."""
    return name if layer is None else _NUMBER.sub(str(layer), name, count=1)


def split_at_layer(name: str) -> tuple[str, str]:
    """Split "blk.3.ffn_up.weight" into "blk.3." and "ffn_up.weight". Outside the layers, the first half is empty."""
    match = _NUMBER.search(name)
    cut = match.end() + 1 if match else 0
    return name[:cut], name[cut:]


def expert_of(name: str) -> int | None:
    """Return the number of the expert that holds this tensor. A stack of experts has none."""
    match = _EXPERT.search(name)
    return int(match[1]) if match else None


def without_expert(name: str) -> str:
    """Return a key that the same tensor of all a layer's experts shares. Any other tensor's key is its name."""
    return _EXPERT.sub("", name, count=1)


def experts_module_of(name: str) -> str | None:
    """Return the name of the module that holds all of a layer's routed experts, if this tensor is in one."""
    match = _EXPERTS_MODULE.match(name)
    return match[1] if match else None


def without_numbers(name: str) -> str:
    """Return a key that the same tensor of all layers and all experts shares."""
    return _NUMBER.sub("*", name)


def without_model_prefix(name: str) -> str:
    """Drop the wrappers' names, such as "model.", which depend on the class that saved the model."""
    return _MODEL_PREFIX.sub("", name)


class Position(NamedTuple):
    """Where a chart draws a tensor or a module's output."""

    #: What comes before the layer's number. It tells an encoder's layers from a decoder's.
    stack: str
    layer: int
    #: What follows the layer's number, with a star for the expert's, and without ".weight".
    within_layer: str
    expert: int | None


def position_of(name: str) -> Position | None:
    """Place a name from any kind of model, by taking its first number for its layer."""
    match = _ANY_LAYER.fullmatch(name)
    if match is None:
        return None
    stack, layer, rest = match.groups()
    expert = _ANY_EXPERT.search(rest)
    within_layer = _ANY_EXPERT.sub(r"\1*", rest, count=1).removesuffix(".weight")
    return Position(stack, int(layer), within_layer, int(expert[2]) if expert else None)


def is_position_table(name: str) -> bool:
    """Whether this embedding is looked up by a token's position, and not by its id."""
    return _POSITION_TABLE.search(name) is not None


def embeds_tower_input(name: str) -> bool:
    """Whether this tensor of a tower belongs to its first step, which embeds patches and their positions."""
    return "embed" in name


def is_per_layer_embedding(name: str) -> bool:
    """Whether this is the second table of tokens of Gemma 3n and 4, which feeds every layer and is never the head."""
    return _PER_LAYER_EMBEDDING.search(name) is not None
