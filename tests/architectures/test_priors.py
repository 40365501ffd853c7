"""Without text, a tensor costs what docs/plans.md says of the projection that it is."""

import pytest

from fewbits import Scheme
from fewbits._architectures import GGUF_FILE, Role, architecture_of
from fewbits._planning.priors import for_few_bits, sensitivities

LAYERS = 4


def costs_in(layers, modules, ends=()):
    names = [f"{layers}.{layer}.{module}.weight" for layer in range(LAYERS) for module in modules]
    shapes = dict.fromkeys([*names, *ends], (64, 64))
    return sensitivities(shapes, GGUF_FILE if layers == "blk" else architecture_of(None, shapes))


ANYWHERE = [1, 1, 1, 1]
EARLY = [4, 2.5, 2, 1.75]
AT_BOTH_ENDS = [4 + 5 / 16, 2.5 + 5 / 9, 2 + 5 / 4, 1.75 + 5]


@pytest.mark.parametrize(
    ("layers", "module", "usual", "by_layer"),
    [
        ("model.layers", "self_attn.q_proj", 0.7, ANYWHERE),
        ("model.layers", "self_attn.k_proj", 0.6, ANYWHERE),
        ("model.layers", "self_attn.v_proj", 1.8, ANYWHERE),
        ("model.layers", "self_attn.o_proj", 0.35, EARLY),
        ("model.layers", "mlp.gate_proj", 0.45, AT_BOTH_ENDS),
        ("model.layers", "mlp.up_proj", 0.75, AT_BOTH_ENDS),
        ("model.layers", "mlp.down_proj", 0.8, AT_BOTH_ENDS),
        ("model.layers", "self_attn.q_b_proj", 0.7, ANYWHERE),
        ("model.layers", "self_attn.kv_b_proj", 2.4, ANYWHERE),
        ("model.layers", "self_attn.gate_proj", 0.45, ANYWHERE),
        ("model.layers", "mlp.shared_experts.gate_proj", 0.45, AT_BOTH_ENDS),
        ("model.layers", "mamba.in_proj", 3.1, ANYWHERE),
        ("model.layers", "never_seen", 1.8, ANYWHERE),
        ("gpt_neox.layers", "attention.dense", 0.35, EARLY),
        ("blk", "attn_k_b", 0.6, ANYWHERE),
        ("blk", "attn_v_b", 1.8, ANYWHERE),
        ("blk", "ssm_out", 0.35, EARLY),
        ("blk", "attn_gate", 0.45, ANYWHERE),
        ("blk", "ffn_up_shexp", 0.75, AT_BOTH_ENDS),
        ("blk", "ffn_gate_up_exps", 0.6, AT_BOTH_ENDS),
    ],
)
def test_what_writes_to_the_stream_costs_more_near_the_ends(layers, module, usual, by_layer):
    assert list(costs_in(layers, [module]).values()) == pytest.approx([usual * factor for factor in by_layer])


@pytest.mark.parametrize("parts", [("gate_proj", "up_proj", "down_proj"), ("up_proj", "down_proj")])
def test_a_layers_experts_together_cost_half_of_what_an_mlp_does(parts):
    costs = costs_in("model.layers", [f"mlp.experts.{expert}.{part}" for expert in range(8) for part in parts])
    of_mlp = costs_in("model.layers", ["mlp.up_proj"])["model.layers.0.mlp.up_proj.weight"]
    assert costs["model.layers.0.mlp.experts.5.up_proj.weight"] == pytest.approx(of_mlp / 2 / 8)


@pytest.mark.parametrize(
    ("layers", "embedding", "other"),
    [
        ("blk", "token_embd.weight", "per_layer_token_embd.weight"),
        ("model.layers", "model.embed_tokens.weight", "model.embed_tokens_per_layer.weight"),
        ("transformer.h", "transformer.wte.weight", "transformer.wpe.weight"),
    ],
)
def test_only_the_embedding_of_tokens_is_also_the_head(layers, embedding, other):
    costs = costs_in(layers, ["attn_q"], [embedding, other])
    assert [costs[embedding], costs[other]] == pytest.approx([1.8 * LAYERS, 0.25 * LAYERS])


def test_only_projections_below_four_bits_cost_more_than_their_error():
    assert for_few_bits(Role.EXPERT, Scheme("q2_k")) == pytest.approx(1.36, abs=0.01)
    assert for_few_bits(Role.EXPERT, Scheme("iq1_s")) > 2
    assert for_few_bits(Role.EXPERT, Scheme("iq4_xs")) == for_few_bits(Role.HEAD, Scheme("q2_k")) == 1
