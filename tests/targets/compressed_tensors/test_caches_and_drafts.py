"""Layers that read another's cache, and draft layers for speculative decoding. in_vllm.py has them in vLLM."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from fewbits import Plan, analyze, export, plan
from tests.support.families import (
    add_draft_layer,
    add_unused_keys_and_values,
    edit_weights,
    load_family,
    logits_of,
    save_family,
)
from tests.targets.compressed_tensors.test_families import gap

BRIEF = {"effort": "fast", "samples": 2, "seq_len": 32}


def cache_scales(folder):
    """By layer, and by "k" or "v"."""
    stored = load_file(folder / "model.safetensors")
    matches = (re.search(r"layers\.(\d+)\.self_attn\.(?:attn\.)?([kv])_scale$", name) for name in stored)
    return {(int(match[1]), match[2]): float(stored[match.string]) for match in matches if match}


def targeted(folder, module):
    options = json.loads((folder / "config.json").read_text())["quantization_config"]
    targets = [target for group in options["config_groups"].values() for target in group["targets"]]

    def matches(patterns):
        return any(re.match(pattern.removeprefix("re:"), module) for pattern in patterns)

    return matches(targets) and not matches(options["ignore"])


@pytest.mark.quick_cases("gemma4_text")
@pytest.mark.parametrize("family", ["gemma3n_text", "gemma4_text"])
def test_a_layer_that_reads_a_cache_has_its_writers_scales(tmp_path, text, family):
    def spread_keys(weights):
        weights["model.layers.1.self_attn.k_norm.weight"] *= 0.5

    source = edit_weights(save_family(tmp_path / "source", family), spread_keys)
    written = export(source, "int8", tmp_path / "out", kv_cache="fp8", text=text, **BRIEF)
    scales = cache_scales(written.path)
    assert len(scales) == 8 and max(scales.values()) < 0.1 and scales[0, "k"] > 1.3 * scales[1, "k"]
    assert all(scales[layer + 2, part] == scales[layer, part] for layer in (0, 1) for part in "kv")
    assert written.loading.is_checked and "widest" not in str(written.notes)
    assert not [name for name in load_file(written.path / "model.safetensors") if re.search(r"altup\..*_packed", name)]
    actual = type(reference := load_family(source, family)).from_pretrained(written.path).requires_grad_(False)
    assert gap(logits_of(actual), logits_of(reference)) < 0.2


def test_unused_keys_do_not_count_as_fused_and_no_static_scale_is_guessed_outside_the_layers(tmp_path, text):
    source = edit_weights(save_family(tmp_path / "source", "gemma3n_text"), add_unused_keys_and_values)
    options = {"activations": "fp8_e4m3:block=tensor", "text": text, **BRIEF}
    written = export(source, "fp8_e4m3", tmp_path / "out", exclude="*.layers.2.self_attn.[kv]_proj.*", **options)
    scales = [name for name in load_file(written.path / "model.safetensors") if name.endswith("input_scale")]
    assert written.serving.command and scales and all(name.startswith("model.layers.") for name in scales)


@pytest.mark.slow
def test_a_mix_with_a_cache_that_only_vllm_builds(tmp_path, text):
    source = save_family(tmp_path / "source", "gemma4_text")
    written = export(source, None, tmp_path / "out", bits=6.5, kv_cache="fp8", text=text, **BRIEF)
    assert written.serving.command and not written.loading.is_checked and len(cache_scales(written.path)) == 8
    with pytest.raises(Exception, match="per-layer"):
        load_family(written.path, "gemma4_text")


def test_a_mix_with_a_cache_that_no_runtime_loads_is_refused(tmp_path, text):
    source = save_family(tmp_path / "source", "gemma4_text")
    names = load_file(source / "model.safetensors")
    schemes = {name: "int8" if ".self_attn." in name and "_proj" in name else None for name in names}
    schemes |= {name: "int4:block=16" for name in names if ".mlp." in name}
    with pytest.raises(ValueError, match=r"no runtime would load .* not of 16\. .* without --kv-cache"):
        export(source, Plan(schemes=schemes), tmp_path / "out", kv_cache="fp8", text=text, **BRIEF)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.quick_cases("glm4_moe-options0")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("glm4_moe", {"scheme_or_plan": "int8", "kv_cache": "fp8"}),
        ("glm4_moe", {"bits": 6.5}),
        ("deepseek_v3", {"bits": 5}),
        ("deepseek_v3", {"size": "700kB"}),
    ],
)
def test_what_only_a_draft_layer_has_is_kept(tmp_path, text, family, options):
    source = edit_weights(save_family(tmp_path / "source", family), add_draft_layer)
    written = export(source, path=tmp_path / "out", text=text, **BRIEF, **options)
    before, after = (load_file(folder / "model.safetensors") for folder in (source, written.path))
    for part in ("eh_proj", "shared_head.head", "embed_tokens"):
        name = f"model.layers.2.{part}"
        assert torch.equal(before[f"{name}.weight"], after[f"{name}.weight"]) and not targeted(written.path, name)
    assert "model.layers.2.self_attn.o_proj.weight_packed" in after
    # vLLM's loaders for drafts do not read stacks.
    assert any(name.startswith("model.layers.2.mlp.experts.3.") for name in after)
    assert written.loading.is_checked and written.serving.command
    if "kv_cache" in options:
        scales = cache_scales(written.path)
        assert all(scales[2, part] >= max(scales[0, part], scales[1, part]) for part in "kv")


def test_a_plan_gives_a_draft_layer_schemes_and_activations(tmp_path, text):
    source = edit_weights(save_family(tmp_path / "source", "glm4_moe"), add_draft_layer)
    report = analyze(source, "fp8_e4m3", text=text, activations="fp8_e4m3", samples=2, seq_len=32)
    planned = plan(report, bits=9, target="compressed-tensors")
    expert = "model.layers.2.mlp.experts.0.up_proj.weight"
    assert planned.schemes[expert] == planned.activations[expert] == "fp8_e4m3"
    assert planned.schemes["model.layers.2.eh_proj.weight"] is None


def test_a_draft_under_a_name_of_its_own_is_kept_whole(tmp_path):
    def add_draft(weights):
        layer = {name: each.clone() for name, each in weights.items() if name.startswith("model.layers.0.")}
        weights.update({name.replace("model.", "mtp."): each for name, each in layer.items()})
        weights["mtp.fc.weight"] = torch.randn(64, 128)

    source = edit_weights(save_family(tmp_path / "source", "qwen3_moe"), add_draft)
    written = export(source, "int4", tmp_path / "out")
    before, after = (load_file(folder / "model.safetensors") for folder in (source, written.path))
    assert all(torch.equal(before[name], after[name]) for name in before if name.startswith("mtp."))
    assert not targeted(written.path, "mtp.layers.0.self_attn.o_proj") and written.loading.is_checked
    assert targeted(written.path, "language_model.model.layers.0.self_attn.o_proj")
