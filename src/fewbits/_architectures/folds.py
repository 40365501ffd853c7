"""Where a scale for each channel can move between tensors without changing what a layer computes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._architectures.names import split_at_layer

_INTO_MLP = (
    r"(mlp|shared_mlp|block_sparse_moe|feed_forward)\.(.*\.)?"
    r"(gate_proj|up_proj|gate_up_proj|w1|w3|input_linear|c_fc|dense_h_to_4h"
    r"|gate|shared_expert_gate|router|router\.layer)"
)
#: Within a layer: each module whose output channels can be scaled, and a pattern for those that read them. Of two
#: modules with the same pattern, a layer's last counts: in Gemma, the MLP has a norm of its own.
USUAL_FOLDS = {
    "input_layernorm": r"self_attn\.([qkv]_proj|qkv_proj|q_a_proj|kv_a_proj_with_mqa)|attention\.query_key_value",
    "post_attention_layernorm": _INTO_MLP,
    "pre_feedforward_layernorm": _INTO_MLP,
    "self_attn.v_proj": r"self_attn\.o_proj",
    "mlp.up_proj": r"mlp\.down_proj",
    "mlp.gate_up_proj": r"mlp\.down_proj",
    "shared_mlp.input_linear": r"shared_mlp\.output_linear",
}


class Fold(NamedTuple):
    """Dividing the source's output channels by scales, and multiplying the consumers' columns, changes nothing.

    That is the usual case, which names alone cannot prove, so whoever uses a fold checks it.
    """

    source: str
    consumers: list[str]
    columns: int
    #: Where a gate's rows come before the source's own, their number.
    first_row: int = 0

    def channel_of_column(self, channels: int, config: Mapping[str, Any]) -> NDArray[np.intp] | None:
        """With grouped-query attention, several heads of o's columns read one head of v's rows."""
        if channels == self.columns:
            return np.arange(channels)
        heads = (config.get("text_config") or config).get("num_attention_heads")
        if type(heads) is not int or not 0 < heads <= self.columns or self.columns % channels:
            return None
        if self.columns % heads or channels % (self.columns // heads):
            return None
        return np.arange(channels).reshape(-1, self.columns // heads).repeat(self.columns // channels, 0).ravel()

    def for_columns(self, by_channel: NDArray[Any], config: Mapping[str, Any]) -> NDArray[Any] | None:
        channels = self.channel_of_column(len(by_channel), config)
        return None if channels is None else by_channel[channels]


def _fold(source: str, consumers: list[str], shapes: Mapping[str, Sequence[int]]) -> Fold:
    columns = shapes[consumers[0]][-1]
    return Fold(source, consumers, columns, columns if tuple(shapes[source][:-1]) == (2 * columns,) else 0)


def folds_by_layer(rules: Mapping[str, str], shapes: Mapping[str, Sequence[int]]) -> dict[str, list[Fold]]:
    layers: dict[str, list[str]] = {}
    for name in shapes:
        layer, member = split_at_layer(name)
        if layer:
            layers.setdefault(layer, []).append(member)
    found = {}
    for layer, members in layers.items():
        sources = {pattern: f"{source}.weight" for source, pattern in rules.items() if f"{source}.weight" in members}
        readers = {p: [layer + m for m in members if re.fullmatch(rf"(?:{p})(\.weight)?", m)] for p in sources}
        found[layer] = [
            _fold(layer + sources[pattern], names, shapes)
            for pattern, names in readers.items()
            if names and all(len(shapes[name]) > 1 and shapes[name][-1] == shapes[names[0]][-1] for name in names)
        ]
    return found
