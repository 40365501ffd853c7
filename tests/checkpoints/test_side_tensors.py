"""Tensors beside a weight that change what its layer computes, against models that apply them as their runtimes do."""

import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from fewbits import analyze, diff, export
from fewbits._checkpoints import open_source
from tests.checkpoints.test_makers_layouts import parts_of, settings_of
from tests.checkpoints.test_quantized_sources import written
from tests.support.language_models import CT, divergence, edit_json, loaded, original, random_model, tokens_of

FEW = {"samples": 2, "seq_len": 32}


def awq_parts(weight):
    """In AWQ's layout with one group and zero points of 8, and the values that stand for."""
    scales = (weight.abs().amax(1) / 7).half()
    codes = (weight / scales[:, None]).round().int() + 8

    def packed(rows):
        nibbles = rows.reshape(len(rows), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return (nibbles << 4 * torch.arange(8)).sum(-1).int()

    parts = {"qweight": packed(codes.T), "qzeros": packed(torch.full((1, len(weight)), 8)), "scales": scales[None]}
    return parts, (codes - 8) * scales.float()[:, None]


def with_awq(model, tensors, factors):
    for name, module in model.named_modules():
        if name.endswith(("mlp.c_proj", "mlp.dense_4h_to_h")):
            parts, module.weight.data = awq_parts(tensors.pop(f"{name}.weight") * factors)
            mlp = name.rpartition(".")[0]
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
            tensors[f"{mlp}.act.scales"] = factors.clone()
            model.get_submodule(mlp).act.register_forward_hook(lambda _, inputs, output: output / factors)
    for name in list(tensors):
        # AWQ also moves scales from each norm into the projections after it, which changes nothing.
        if "_layernorm." in name:
            tensors[name] /= factors[::2]
        elif re.search(r"([qkv]_proj|query_key_value|c_fc|dense_h_to_4h)\.weight", name):
            tensors[name] *= factors[::2]
    return {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}


def with_modelopt(model, tensors, factors):
    for name, module in model.named_modules():
        if name.endswith("down_proj"):
            weight = module.weight / factors
            scales = weight.abs().amax(1) / 127
            codes = (weight / scales[:, None]).round().char()
            module.weight.data = codes * scales[:, None]
            parts = {"weight": codes, "weight_scale": scales, "pre_quant_scale": factors.clone()}
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
            module.register_forward_pre_hook(lambda _, inputs: inputs[0] * factors)
    return {"quant_method": "modelopt", "quant_algo": "W8A16"}


@pytest.mark.parametrize(
    ("family", "quantize"), [("starcoder2", with_awq), ("gpt_neox", with_awq), ("llama", with_modelopt)]
)
def test_input_scales_are_applied(tmp_path, text, family, quantize):
    source, theirs = (random_model(tmp_path / name, family) for name in ("source", "theirs"))
    runtime = original(source)
    tensors = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
    edit_json(theirs / "config.json", quantization_config=quantize(runtime, tensors, torch.linspace(0.5, 2, 128)))
    save_file(tensors, theirs / "model.safetensors", {"format": "pt"})

    tokens = tokens_of(source, text, count=2, length=32)
    report = diff(source, theirs, text=text, **FEW)
    assert report.kl == pytest.approx(divergence(original(source), runtime, tokens), rel=0.01)
    assert not report.skipped and all(row["exact"] or row["sqnr"] > 12 for row in report.rows)
    assert not any("scale" in entry["name"] for entry in analyze(theirs, "int8").skipped)
    logits = loaded(export(theirs, "int8", tmp_path / "out", target=CT).path)(tokens).logits
    expected = runtime(tokens).logits
    assert (logits - expected).norm() < 0.05 * expected.norm()


def test_svdquants_branch_reads_the_scaled_inputs(tmp_path):
    parts, weight = parts_of("modelopt NVFP4")
    torch.manual_seed(0)
    down, up, factors, x = torch.randn(4, 96), torch.randn(32, 4), torch.rand(96), torch.randn(5, 96)
    parts |= {"up.svdquant_lora_a": down, "up.svdquant_lora_b": up, "up.pre_quant_scale": factors}
    checkpoint = open_source(written(tmp_path, parts, quant_method="modelopt"))
    expected = (x * factors) @ torch.from_numpy(weight).T + (x * factors) @ down.T @ up.T
    assert [*checkpoint] == ["up.weight"]
    np.testing.assert_allclose(x.numpy() @ checkpoint["up.weight"].rows(3, 21).data.T, expected[:, 3:21], atol=1e-4)


def test_scales_of_another_length_are_refused(tmp_path):
    parts, _ = parts_of("modelopt FP8")
    with pytest.raises(ValueError, match=r"up\.pre_quant_scale must hold a float for each of the 96 inputs"):
        open_source(written(tmp_path, parts | {"up.pre_quant_scale": torch.ones(32)}))


@pytest.mark.parametrize(
    ("tensor", "settings", "named"),
    [
        ("up.weight_codebook", {}, "up.weight_codebook"),
        ("up.input_rotation.weight", {}, "up.input_rotation.weight"),
        ("mlp.act.scales", {}, "act.scales"),
        ("norm.weight", {"spinquant_config": {"r4": True}}, "spinquant_config"),
        ("norm.weight", {"quant_method": "quip"}, "quip"),
    ],
)
def test_a_source_whose_runtime_does_more_is_refused_by_name(tmp_path, tensor, settings, named):
    parts, _ = parts_of("modelopt FP8")
    written(tmp_path, parts | {tensor: torch.ones(32)}, **settings_of("modelopt FP8") | settings)
    with pytest.raises(ValueError, match=f"already quantized, and fewbits cannot undo {named};"):
        export(tmp_path, "int8", tmp_path / "out", target=CT)
