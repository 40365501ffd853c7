"""How a family is laid out for llama.cpp. The defaults are Llama's, so a family states only what differs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

#: What transformers takes when config.json is silent, unless the family's own `defaults` differ.
USUAL_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4}


class InGguf(NamedTuple):
    #: llama.cpp's name for the architecture, which also selects gguf's map of tensor names.
    architecture: str
    #: Another, for a model of this family that has no experts, or no rotary positions.
    plain_architecture: str | None = None

    # Tensors.

    #: What the map's names start with. A model may have been saved without it.
    prefix: str = "model."
    #: The ends of names that the map lacks, with the GGUF tensors that each is cut into. `{shared}` is "_shexp" in a
    #: model with experts.
    names: Mapping[str, tuple[str, ...]] = {}
    #: A layer's norms and projections, apart from those of its MLP.
    layer: tuple[str, ...] = ("attn_norm", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_norm")
    mlp: tuple[str, ...] = ("ffn_gate", "ffn_up", "ffn_down")
    #: Those with a bias: always under None, and otherwise if that setting is on.
    biases: Mapping[str | None, tuple[str, ...]] = {}
    #: By setting, a pattern of the biases that it adds in transformers and llama.cpp lacks. They must be zero.
    lacking_biases: Mapping[str, str] = {}
    #: Whether the rows of q and k are reordered, so that rotary pairs are neighbours.
    permutes_rotary: bool = False
    #: What transformers adds to a norm's weights as it runs, and llama.cpp does not.
    norm_offset: float = 0
    #: Whether llama.cpp can take the embedding for the head.
    ties_head: bool = True

    # Settings, under their names in config.json.

    defaults: Mapping[str, Any] = {}
    #: From the usual name of a setting to this family's.
    aliases: Mapping[str, str] = {}
    #: Likewise, for other names that outrank the usual one where config.json has both.
    overrides: Mapping[str, str] = {}
    #: The `model_type` whose language settings are under `text_config`.
    model_type_with_tower: str | None = None
    #: The only values that llama.cpp runs, of settings that it has no key for. The first is the default.
    fixed: Mapping[str, tuple[Any, ...]] = {}
    #: More of the architecture's float keys, and the settings that they hold.
    keys: Mapping[str, str] = {}
    #: The kinds of rope scaling that llama.cpp has for it. None if it has learned positions instead.
    ropes: tuple[str, ...] | None = ("linear", "yarn")
    #: Whether llama.cpp takes heads that are not the model's width over their number.
    has_free_head_size: bool = True
    #: If llama.cpp has a sliding window for it: every so many layers, by default, one attends to all tokens.
    window_period: int | None = None
    needs_window: bool = False
    #: Whether transformers takes the layers that have a window from `layer_types`.
    reads_layer_types: bool = False
