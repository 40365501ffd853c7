"""Which of a layer's projections a weight is, under transformers' names and GGUF's."""

import re
from collections.abc import Mapping, Sequence
from enum import StrEnum

from fewbits._architectures.names import split_at_layer


class Projection(StrEnum):
    """What a matrix computes in its layer.

    Linear attention, state-space layers and short convolutions mix tokens as attention does. So their input, which
    holds the counterparts of queries, keys and values, is `QKV`, and their output is `OUTPUT`.
    """

    Q = "q"
    K = "k"
    V = "v"
    KV = "kv"
    QKV = "qkv"
    OUTPUT = "o"
    #: In latent attention, these make the low-rank vectors from which the queries, or the keys and values, are made.
    Q_LATENT = "q_latent"
    KV_LATENT = "kv_latent"
    #: It multiplies the heads' output, before the output projection.
    OUTPUT_GATE = "output_gate"
    #: It steers a recurrent state: Mamba's B, C and step, or a delta net's alpha and beta.
    STATE_CONTROL = "state_control"
    #: It chooses the tokens that sparse attention looks at.
    INDEXER = "indexer"

    GATE = "gate"
    UP = "up"
    GATE_UP = "gate_up"
    DOWN = "down"
    #: These lead into and out of experts that work on a vector narrower than the model's.
    INTO_EXPERTS = "into_experts"
    OUT_OF_EXPERTS = "out_of_experts"

    UNKNOWN = "unknown"

    @property
    def is_in_mlp(self) -> bool:
        """Whether it belongs to an MLP, a shared expert or a routed one."""
        return self in _OF_MLP


def _by_module(modules: Mapping[Projection, str]) -> dict[str, Projection]:
    return {module: projection for projection, names in modules.items() for module in names.split()}


# Each projection has the names of transformers' modules, and then those of GGUF.
_OF_ATTENTION = {
    Projection.Q: "q_proj q_b_proj wq wq_b query q_attn q_lin project_q to_q attn_q attn_q_b time_mix_receptance",
    Projection.K: "k_proj k_b_proj wk key k_lin project_k to_k attn_k attn_k_b time_mix_key",
    Projection.V: "v_proj v_b_proj v_proj_current v_proj_delayed wv value v_lin project_v to_v "
    "attn_v attn_v_b time_mix_value",
    Projection.KV: "kv_proj kv_b_proj wkv wkv_b attn_kv attn_kv_b attn_compressor_kv",
    Projection.QKV: "qkv_proj qkv wqkv c_attn query_key_value w_pack in_proj in_proj_weight in_proj_qkv in_proj_qkvz "
    "linear_x attn_qkv ssm_in",
    Projection.OUTPUT: "o_proj o_a_proj o_b_proj out_proj wo wo_a wo_b out_lin attention_out to_out.0 linear_out "
    "attn_output attn_output_a attn_output_b attn_o ssm_out time_mix_output",
    Projection.Q_LATENT: "q_a_proj wq_a attn_q_a",
    Projection.KV_LATENT: "kv_a_proj_with_mqa wkv_a wkv_a_with_mqa attn_kv_a_mqa",
    Projection.OUTPUT_GATE: "g_proj g_a_proj g_b_proj output_gate in_proj_z linear_y "
    "attn_gate attn_compressor_gate ssm_g ssm_g_a ssm_g_b time_mix_gate",
    Projection.STATE_CONTROL: "x_proj dt_proj bcdt_proj in_proj_a in_proj_b in_proj_ba f_proj f_a_proj f_b_proj "
    "ssm_x ssm_dt ssm_alpha ssm_beta ssm_ba ssm_f_a ssm_f_b",
}
_OF_MLP = {
    Projection.GATE: "gate_proj w1 wi_0 c_fc_0 ffn_gate channel_mix_receptance",
    Projection.UP: "up_proj w3 v1 wi wi_1 c_fc c_fc_1 fc1 fc_in lin1 linear1 dense_h_to_4h intermediate.dense "
    "ffn_up channel_mix_key",
    Projection.GATE_UP: "gate_up_proj input_linear ffn_gate_up",
    Projection.DOWN: "down_proj w2 output_linear c_proj fc2 fc_out lin2 linear2 dense_4h_to_h output.dense "
    "ffn_down channel_mix_value",
    Projection.INTO_EXPERTS: "fc1_latent_proj routed_expert_down_proj ffn_latent_down ffn_routed_down",
    Projection.OUT_OF_EXPERTS: "fc2_latent_proj routed_expert_up_proj ffn_latent_up ffn_routed_up",
}
_ANYWHERE = _by_module(_OF_ATTENTION | _OF_MLP)
#: These names mean something else, or nothing, outside such a module.
_INSIDE_ATTENTION = _ANYWHERE | _by_module(
    {
        Projection.Q: "q query_proj receptance q_gate_proj",
        Projection.K: "k key_proj",
        Projection.V: "v value_proj",
        Projection.OUTPUT: "o dense output.dense c_proj proj output",
        Projection.OUTPUT_GATE: "gate_proj gate",
        Projection.STATE_CONTROL: "a_proj b_proj",
    }
)
_INSIDE_MLP = _by_module(_OF_MLP) | _by_module(
    {
        Projection.GATE: "receptance",
        Projection.UP: "up key intermediate layer_1",
        Projection.DOWN: "down wo w_out value output layer_2",
    }
)

_ATTENTION_MODULE = re.compile(r"attn|attention")
_MLP_MODULE = re.compile(r"mlp|ffn|feed_?forward|moe|expert|densereludense|^ff$")
#: What follows the projection's own name: a wrapper's inner module, GGUF's mark for experts, the parameter.
_ENDING = re.compile(r"(\.linear|\.base_layer|_exps|_shexp|_chexps)?(\.transposed)?(\.weight|\.bias)?$")
_INDEXER = re.compile(r"indexer|(^|\.)index_\w+_proj")


def projection_of(name: str) -> Projection:
    """Tell from a tensor's name which projection it belongs to."""
    path = _ENDING.sub("", split_at_layer(name)[1].lower(), count=1)
    if _INDEXER.search(path):
        return Projection.INDEXER
    *parents, module = path.split(".")
    known = _names_inside(parents)
    with_parent = ".".join([*parents[-1:], module])
    return known.get(with_parent) or known.get(module.removeprefix("cross_"), Projection.UNKNOWN)


def projections_in(shapes: Mapping[str, Sequence[int]]) -> dict[str, Projection]:
    """Tell each tensor's projection, also where only shapes show it: Phi-3's and GLM's `ffn_up` holds the gate too."""
    found = {name: projection_of(name) for name in shapes}
    for name, shape in shapes.items():
        if found[name] is Projection.UP and "ffn_up" in name:
            down = shapes.get(name.replace("ffn_up", "ffn_down"), ())
            if len(shape) > 1 and len(down) > 1 and shape[-2] == 2 * down[-1]:
                found[name] = Projection.GATE_UP
    return found


def _names_inside(parents: Sequence[str]) -> Mapping[str, Projection]:
    """Return the names that hold inside these modules. The innermost that is attention or an MLP decides."""
    for parent in reversed(parents):
        if _ATTENTION_MODULE.search(parent):
            return _INSIDE_ATTENTION
        if _MLP_MODULE.search(parent):
            return _INSIDE_MLP
    return _ANYWHERE
