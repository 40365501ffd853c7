"""Models and their gradients under int16 products, against the same in float32."""

import pytest
import torch
import transformers

import fewbits
from fewbits._engines.int16_autocast import int16_autocast
from fewbits._engines.precision import float32
from fewbits._ops.products import has_int16_products

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(not has_int16_products(CPU), reason="this processor keeps to float32")

SIZES = {"vocab_size": 64, "hidden_size": 192, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


@pytest.mark.parametrize(
    ("family", "settings", "part"),
    [
        ("qwen2", {"intermediate_size": 160, "num_key_value_heads": 2}, "layers.0.self_attn"),
        ("gpt2", {}, "h.0.mlp"),
        ("qwen3_moe", {"num_key_value_heads": 2, **EXPERTS}, "layers.0.mlp"),
    ],
)
def test_outputs_and_gradients_are_close_to_float32s(family, settings, part):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **SIZES, **settings)).eval()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.1)
    tokens = torch.randint(64, (2, 150))
    direction = torch.randn(2, 150, 192)
    weights = [weight for weight in model.get_submodule(part).parameters() if weight.ndim > 1]

    def run(enabled):
        with int16_autocast(enabled=enabled):
            output = model(tokens).last_hidden_state
            return [output.detach(), *torch.autograd.grad(output, weights, direction)]

    for exact, found in zip(run(False), run(True), strict=True):
        assert 55 < fewbits.compare(exact, found).sqnr < 100


def test_an_experts_own_products_are_in_int16():
    rows, weights, ends = (
        torch.randn(400, 192),
        torch.randn(3, 192, 128),
        torch.tensor([390, 390, 400], dtype=torch.int32),
    )
    exact = torch._grouped_mm(rows, weights, offs=ends)
    with int16_autocast(enabled=True):
        found = torch._grouped_mm(rows, weights, offs=ends, bias=None)
    assert 70 < fewbits.compare(exact, found).sqnr < 100


def test_a_hook_on_an_output_outlives_a_change_in_place():
    seen = []
    with int16_autocast(enabled=True):
        output = torch.nn.functional.linear(torch.randn(2, 100, 200, requires_grad=True), torch.randn(200, 200))
        output.register_hook(seen.append)
        output.mul_(3).sum().backward()
    assert len(seen) == 1 and (seen[0] == 3).all()


def test_the_innermost_context_decides():
    matrix = torch.randn(200, 200)
    exact = matrix @ matrix
    with int16_autocast(enabled=True):
        with float32(CPU):
            inside = matrix @ matrix
        after = matrix @ matrix
    assert torch.equal(inside, exact) and not torch.equal(after, exact) and torch.equal(matrix @ matrix, exact)
