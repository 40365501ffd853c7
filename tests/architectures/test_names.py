"""What is read from a tensor's name: its layer, its expert, and which projection it is."""

import gguf
import pytest

from fewbits._architectures import (
    Position,
    Projection,
    expert_of,
    experts_module_of,
    in_layer,
    layer_of,
    position_of,
    projections_in,
    without_expert,
    without_numbers,
)
from fewbits._architectures.projections import projection_of


@pytest.mark.parametrize(
    ("name", "layer", "expert"),
    [
        ("model.layers.12.mlp.up_proj.weight", 12, None),
        ("model.layers.0.block_sparse_moe.experts.31.w2.weight", 0, 31),
        ("model.layers.3.mlp.experts.gate_up_proj", 3, None),
        ("transformer.h.7.attn.c_attn.transposed.weight", 7, None),
        ("blk.40.ffn_down_exps.weight", 40, None),
        ("decoder.block.2.layer.1.DenseReluDense.wo.weight", 2, None),
        ("model.fc1.weight", None, None),
        ("token_embd.weight", None, None),
    ],
)
def test_layer_and_expert(name, layer, expert):
    assert (layer_of(name), expert_of(name)) == (layer, expert)


def test_keys_that_layers_and_experts_share():
    name = "model.layers.1.mlp.experts.2.w1.weight"
    assert in_layer(name, 0) == "model.layers.0.mlp.experts.2.w1.weight"
    assert without_expert(name) == "model.layers.1.mlp.experts.w1.weight"
    assert without_numbers(name) == "model.layers.*.mlp.experts.*.w1.weight"


def test_positions_in_other_kinds_of_model():
    assert position_of("layers.1.mlp.experts.2.w1.weight") == Position("layers.", 1, "mlp.experts.*.w1", 2)
    assert position_of("/block12/conv/Conv") == Position("/block", 12, "conv/Conv", None)
    assert position_of("lm_head.weight") is None


#: gguf-py's name for each tensor, and the projection that it is in llama.cpp's graphs.
IN_GGUF = {
    "q": "ATTN_Q ATTN_Q_B TIME_MIX_RECEPTANCE DEC_CROSS_ATTN_Q",
    "k": "ATTN_K ATTN_K_B TIME_MIX_KEY",
    "v": "ATTN_V ATTN_V_B TIME_MIX_VALUE",
    "kv": "ATTN_KV_B",
    "qkv": "ATTN_QKV SSM_IN SHORTCONV_INPROJ",
    "o": "ATTN_OUT SSM_OUT SHORTCONV_OUTPROJ TIME_MIX_OUTPUT ENC_ATTN_OUT",
    "q_latent": "ATTN_Q_A",
    "kv_latent": "ATTN_KV_A_MQA",
    "output_gate": "ATTN_GATE SSM_G_A SSM_G_B TIME_MIX_GATE",
    "state_control": "SSM_X SSM_DT SSM_ALPHA SSM_BETA SSM_BETA_ALPHA SSM_F_A SSM_F_B",
    "indexer": "INDEXER_PROJ INDEXER_ATTN_K INDEXER_ATTN_Q_B",
    "gate": "FFN_GATE FFN_GATE_EXP FFN_GATE_SHEXP FFN_GATE_CHEXP",
    "up": "FFN_UP FFN_UP_EXP FFN_UP_SHEXP FFN_UP_CHEXP CHANNEL_MIX_KEY",
    "gate_up": "FFN_GATE_UP_EXP",
    "down": "FFN_DOWN FFN_DOWN_EXP FFN_DOWN_SHEXP FFN_DOWN_CHEXP CHANNEL_MIX_VALUE",
    "into_experts": "MOE_LATENT_DOWN",
    "out_of_experts": "MOE_LATENT_UP",
    "unknown": "FFN_GATE_INP FFN_GATE_INP_SHEXP PER_LAYER_INP_GATE PER_LAYER_PROJ",
}


@pytest.mark.parametrize("projection", Projection)
def test_ggufs_names(projection):
    for tensor in IN_GGUF[projection].split():
        name = gguf.TENSOR_NAMES[gguf.MODEL_TENSOR[tensor]].format(bid=3)
        assert projection_of(f"{name}.weight") is projection, name


#: For each of llama.cpp's architectures: where transformers has its layers, and their linear modules.
IN_TRANSFORMERS = {
    "DEEPSEEK2": (
        "model.layers",
        "self_attn.q_a_proj self_attn.q_b_proj self_attn.kv_a_proj_with_mqa self_attn.kv_b_proj self_attn.o_proj "
        "mlp.shared_experts.gate_proj mlp.shared_experts.up_proj mlp.shared_experts.down_proj mlp.gate",
    ),
    "GLM_DSA": ("model.layers", "self_attn.indexer.wk self_attn.indexer.wq_b self_attn.indexer.weights_proj"),
    "GPTNEOX": ("gpt_neox.layers", "attention.query_key_value attention.dense mlp.dense_h_to_4h mlp.dense_4h_to_h"),
    "GPT2": ("h", "attn.c_attn attn.c_proj mlp.c_fc mlp.c_proj"),
    "GPTJ": ("transformer.h", "attn.q_proj attn.out_proj mlp.fc_in mlp.fc_out"),
    "MPT": ("transformer.blocks", "attn.Wqkv attn.out_proj ffn.up_proj ffn.down_proj"),
    "PHI2": ("model.layers", "self_attn.dense mlp.fc1 mlp.fc2"),
    "BERT": ("encoder.layer", "attention.self.key attention.output.dense intermediate.dense output.dense"),
    "T5": ("encoder.block", "layer.0.SelfAttention.v layer.0.SelfAttention.o layer.1.DenseReluDense.wo"),
    "AFMOE": ("model.layers", "self_attn.gate_proj mlp.gate_proj"),
    "MAMBA": ("backbone.layers", "mixer.in_proj mixer.x_proj mixer.dt_proj mixer.out_proj"),
    "GRANITE_HYBRID": ("model.layers", "mamba.in_proj mamba.out_proj shared_mlp.output_linear"),
    "NEMOTRON_H_MOE": ("backbone.layers", "mixer.up_proj mixer.o_proj mixer.fc1_latent_proj mixer.fc2_latent_proj"),
    "QWEN3NEXT": ("model.layers", "linear_attn.in_proj_qkvz linear_attn.in_proj_ba linear_attn.out_proj"),
    "QWEN35": ("model.layers", "linear_attn.in_proj_qkv linear_attn.in_proj_z linear_attn.in_proj_a"),
    "KIMI_LINEAR": ("model.layers", "self_attn.f_a_proj self_attn.g_b_proj self_attn.b_proj"),
    "LFM2": ("model.layers", "conv.in_proj conv.out_proj feed_forward.w1 feed_forward.w2 feed_forward.w3"),
    "RWKV6": ("rwkv.blocks", "attention.key attention.receptance attention.output feed_forward.key feed_forward.value"),
}


@pytest.mark.parametrize("architecture", IN_TRANSFORMERS)
def test_a_weight_is_the_same_projection_as_the_tensor_that_gguf_maps_it_to(architecture):
    tensor_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture], 4)
    layers, modules = IN_TRANSFORMERS[architecture]
    for module in modules.split():
        name = f"{layers}.3.{module}.weight"
        in_gguf = tensor_map.get_name(name, (".weight",))
        assert in_gguf is not None, name
        assert projection_of(name) is projection_of(in_gguf), name


@pytest.mark.parametrize(
    ("module", "projection"),
    [
        ("attn.c_attn.transposed.weight", Projection.QKV),
        ("self_attn.q_proj.linear.weight", Projection.Q),
        ("shared_mlp.input_linear.weight", Projection.GATE_UP),
        ("mlp.experts.gate_up_proj", Projection.GATE_UP),
        ("block_sparse_moe.experts.5.w1.weight", Projection.GATE),
        ("per_layer_input_gate.weight", Projection.UNKNOWN),
        ("mlp.countdown.weight", Projection.UNKNOWN),
    ],
)
def test_names_that_gguf_does_not_map(module, projection):
    assert projection_of(f"model.layers.3.{module}") is projection


@pytest.mark.parametrize(("rows", "projection"), [(96, Projection.UP), (192, Projection.GATE_UP)])
def test_a_ggufs_up_of_twice_the_rows_holds_the_gate_too(rows, projection):
    shapes = {"blk.0.ffn_up.weight": (rows, 32), "blk.0.ffn_down.weight": (32, 96)}
    assert projections_in(shapes)["blk.0.ffn_up.weight"] is projection


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("model.layers.0.mlp.experts.31.up_proj.weight", "model.layers.0.mlp.experts"),
        ("model.layers.3.mlp.experts.gate_up_proj", "model.layers.3.mlp.experts"),
        ("model.layers.3.mlp.shared_experts.up_proj.weight", None),
    ],
)
def test_the_module_of_a_layers_experts(name, module):
    assert experts_module_of(name) == module
