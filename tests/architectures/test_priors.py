"""Without text, a tensor costs what docs/plans.md says of the projection that it is."""

import pytest

from fewbits._architectures import GGUF_FILE, architecture_of
from fewbits._planning.priors import sensitivities

LAYERS = 4


def costs_in(layers, modules, ends=()):
    names = [f"{layers}.{layer}.{module}.weight" for layer in range(LAYERS) for module in modules]
    shapes = dict.fromkeys([*names, *ends], (64, 64))
    return sensitivities(shapes, GGUF_FILE if layers == "blk" else architecture_of(None, shapes))


@pytest.mark.parametrize(
    ("layers", "module", "usual", "in_last_layer"),
    [
        ("model.layers", "self_attn.q_proj", 0.6, 0.6),
        ("model.layers", "self_attn.k_proj", 0.5, 0.5),
        ("model.layers", "self_attn.v_proj", 2.3, 2.3),
        ("model.layers", "self_attn.o_proj", 0.4, 0.4),
        ("model.layers", "mlp.gate_proj", 0.8, 8),
        ("model.layers", "mlp.up_proj", 1, 10),
        ("model.layers", "mlp.down_proj", 1, 10),
        ("model.layers", "self_attn.q_b_proj", 0.6, 0.6),
        ("model.layers", "self_attn.kv_b_proj", 2.8, 2.8),
        ("model.layers", "self_attn.gate_proj", 0.8, 0.8),
        ("model.layers", "mlp.shared_experts.gate_proj", 0.8, 8),
        ("model.layers", "mamba.in_proj", 3.4, 3.4),
        ("model.layers", "never_seen", 2.3, 2.3),
        ("gpt_neox.layers", "attention.dense", 0.4, 0.4),
        ("blk", "attn_k_b", 0.5, 0.5),
        ("blk", "attn_v_b", 2.3, 2.3),
        ("blk", "ssm_out", 0.4, 0.4),
        ("blk", "attn_gate", 0.8, 0.8),
        ("blk", "ffn_gate_up_exps", 1.8, 18),
    ],
)
def test_only_an_mlp_costs_more_in_the_last_layer(layers, module, usual, in_last_layer):
    assert list(costs_in(layers, [module]).values()) == pytest.approx([usual] * (LAYERS - 1) + [in_last_layer])


@pytest.mark.parametrize("parts", [("gate_proj", "up_proj", "down_proj"), ("up_proj", "down_proj")])
def test_a_layers_experts_together_cost_what_an_mlp_does(parts):
    costs = costs_in("model.layers", [f"mlp.experts.{expert}.{part}" for expert in range(8) for part in parts])
    assert costs["model.layers.0.mlp.experts.5.up_proj.weight"] == 1 / 8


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
    assert [costs[embedding], costs[other]] == pytest.approx([1.5 * LAYERS, 0.15 * LAYERS])
