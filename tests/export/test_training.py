"""Quantization-aware training: the export holds the very weights that the model computed with."""

import copy

import pytest
import torch
from torch.nn.utils.parametrize import register_parametrization

import fewbits
from fewbits.nn import FakeQuantize, add_fake_quantize, remove_fake_quantize
from tests.support.families import load_family, save_family
from tests.support.language_models import CT, loaded

TOKENS = torch.arange(1, 33).view(2, 16)
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}


def computed_with(model):
    """Each weight as its module's forward pass gets it."""
    names = [name.replace("parametrizations.", "").removesuffix(".original") for name, _ in model.named_parameters()]
    return {name: getattr(model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in names}


def trained_and_exported(folder, family, scheme, target, settings, **options):
    """Returns the folder of a plain model with the weights of the last step, and the export."""
    model = load_family(save_family(folder / "trained", family, **settings), family).requires_grad_()
    options |= {"target": target, "pure": target == "gguf"}
    assert add_fake_quantize(model, scheme, **options)
    model(input_ids=TOKENS, labels=TOKENS).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    torch.optim.SGD(model.parameters(), 0.1).step()
    with torch.no_grad():
        expected = computed_with(model)
        remove_fake_quantize(model)
        model.save_pretrained(folder / "trained")
        written = fewbits.export(folder / "trained", scheme, folder / "out", **options)
        for name, parameter in model.named_parameters():
            parameter.copy_(expected[name])
    model.save_pretrained(folder / "trained")
    return folder / "trained", written.path


@pytest.mark.quick_cases("llama-nvfp4-*", "llama-W4A16-*", "qwen2-q4_k-*", "qwen3_moe-*", "gpt2-int4-gguf-*")
@pytest.mark.parametrize(
    ("family", "scheme", "target", "settings"),
    [
        *(("llama", scheme, CT, {}) for scheme in ("nvfp4", "mxfp4", "mxfp8", "int4", "uint4", "int8:block=row")),
        *(("llama", f"fp8_e4m3:block={block}", CT, WIDE) for block in ("row", "tensor", "128x128")),
        ("llama", "W4A16", CT, {}),
        ("llama", "int8", CT, {"initializer_range": 1e-5}),
        *(("llama", scheme, "gguf", {}) for scheme in ("iq4_nl", "int4")),
        ("qwen2", "q4_k", "gguf", WIDE | {"intermediate_size": 80}),
        ("qwen3_moe", "nvfp4", CT, {}),
        ("llama4_text", "fp8_e4m3:block=tensor", CT, {}),
        ("granitemoe", "mxfp4", CT, {}),
        ("gpt_oss", "mxfp4", "gguf", {}),
        ("gpt2", "int4", CT, {}),
        ("gpt2", "int4", "gguf", {}),
    ],
    ids=str,
)
def test_the_export_is_exact(tmp_path, family, scheme, target, settings):
    report = fewbits.diff(*trained_and_exported(tmp_path, family, scheme, target, settings))
    # The file has the reciprocal of nvfp4's tensor scale, which may cost a float32's last bit.
    assert [row["name"] for row in report.rows if not row["exact"] and row["sqnr"] < 130] == []


def test_transformers_loads_the_trained_weights_and_globs_apply(tmp_path):
    trained, written = trained_and_exported(tmp_path, "llama", "nvfp4", CT, {}, exclude="*.0.mlp.*")
    theirs = loaded(written)
    for name, weight in load_family(trained, "llama").named_parameters():
        # It decodes to bfloat16.
        torch.testing.assert_close(theirs.get_parameter(name), weight, rtol=2**-7, atol=0)


def test_a_copy_follows_its_own_weights():
    layers = {name: torch.nn.Linear(32, 8) for name in ("q_proj", "k_proj", "v_proj")}
    model = torch.nn.ModuleDict({"self_attn": torch.nn.ModuleDict(layers)})
    add_fake_quantize(model, "nvfp4")
    twin, before = copy.deepcopy(model), model.self_attn.q_proj.weight
    twin.self_attn.k_proj.parametrizations.weight.original.data *= 1.3
    assert torch.equal(model.self_attn.q_proj.weight, before) and not torch.equal(twin.self_attn.q_proj.weight, before)


def test_what_an_export_could_not_repeat_is_refused():
    model = torch.nn.Sequential(torch.nn.Linear(32, 8))
    with pytest.raises(ValueError, match="random choices"):
        add_fake_quantize(model, "mxfp4:rounding=stochastic")
    for scheme, message in (("nf4", "nf4"), ("q4_k", "pure=True"), ("f16", "one format"), ("nvfp4", "tensor scale")):
        with pytest.raises(ValueError, match=message):
            add_fake_quantize(model, scheme, target="gguf")
    register_parametrization(model[0], "weight", FakeQuantize("mxfp4"))
    with pytest.raises(ValueError, match="already has parametrized weights"):
        add_fake_quantize(model, "mxfp4")
    remove_fake_quantize(model)
    assert add_fake_quantize(model, "mxfp4") == ["0.weight"]
