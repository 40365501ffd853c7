"""transformers runs an export right, or fails to load it. in_vllm.py has the same exports in vLLM."""

import json
from functools import cache

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file
from transformers import CompressedTensorsConfig

from fewbits import Plan, diff, export
from fewbits._targets.compressed_tensors import guards
from tests.export.test_export import PROJECTIONS
from tests.support import TINY_LLAMA
from tests.support.families import PECULIAR, edit_weights, load_family, logits_of, save_family, transpose_stacks
from tests.support.language_models import SHORT
from tests.targets.compressed_tensors.test_families import gap

#: What transformers raises at each of the guards.
REFUSALS = "only_vllm_reads_these_experts|automatic conversion of the weights"


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    return cache(lambda family: save_family(tmp_path_factory.mktemp("source"), family))


def assert_transformers_fails(folder, family):
    for options in ({}, {"quantization_config": CompressedTensorsConfig(dequantize=True)}):
        with pytest.raises((ValueError, RuntimeError), match=REFUSALS):
            load_family(folder, family, **options)


@pytest.mark.parametrize(
    ("family", "scheme", "options", "least_sqnr"),
    [
        ("qwen3_moe", "nvfp4", {}, 20),
        ("qwen3_moe-stacked", "mxfp8", {}, 28),
        ("mixtral", "uint4", {}, 20),
        ("mixtral", "int8", {"activations": "int8"}, 40),
        ("mixtral", "int8", {"exclude": "*.layers.1.*.experts.*"}, 40),
        ("gemma4_text-experts", "int8", {}, 40),
        ("qwen3_vl_moe", "nvfp4", {"include": "*.experts.*"}, 20),
    ],
)
def test_experts_that_transformers_would_misread(tmp_path, source_of, family, scheme, options, least_sqnr):
    written = export(source_of(family), scheme, tmp_path / "out", **options)
    assert_transformers_fails(written.path, family)
    if family not in PECULIAR:  # Another runtime may validate the config.
        QuantizationConfig.model_validate(json.loads((written.path / "config.json").read_text())["quantization_config"])
    assert written.serving.command and "it is for vLLM" in written.loading.detail
    assert "vLLM, and not transformers" in (written.path / "README.md").read_text()
    rows = [row for row in diff(source_of(family), written.path).rows if "layers.0" in row["name"]]
    experts = [row for row in rows if ".experts." in row["name"]]
    assert experts and all(not row["exact"] and row["sqnr"] > least_sqnr for row in experts)


def test_experts_in_two_formats(tmp_path, source_of):
    names = [name for name in load_file(source_of("qwen3_moe") / "model.safetensors") if "_proj" in name]
    plan = Plan(schemes={name: "int4" if "layers.1.mlp" in name else "int8" for name in names})
    assert_transformers_fails(export(source_of("qwen3_moe"), plan, tmp_path / "out").path, "qwen3_moe")


def test_a_transformers_that_passes_the_guard_stops_the_export(tmp_path, source_of, monkeypatch):
    monkeypatch.setattr(guards, "against_merging", dict)
    with pytest.raises(ValueError, match="would misread the experts without an error"):
        export(source_of("qwen3_moe"), "nvfp4", tmp_path / "out")


def test_an_export_for_vllm_needs_a_whole_source_too(tmp_path):
    source = edit_weights(save_family(tmp_path / "source", "mixtral"), lambda weights: weights.pop("model.norm.weight"))
    with pytest.raises(ValueError, match=r"lacks model\.norm"):
        export(source, "nvfp4", tmp_path / "out")


@pytest.mark.parametrize(
    ("scheme", "options", "cause"),
    [("uint4:block=16", {}, "blocks of 32, 64 or 128"), ("nvfp4", {"exclude": "*.k_proj.*"}, "not quantized alike")],
)
def test_what_neither_runtime_loads_is_refused(tmp_path, source_of, scheme, options, cause):
    with pytest.raises(ValueError, match=f"no runtime would load.*{cause}"):
        export(source_of("qwen3_moe"), scheme, tmp_path / "out", **options)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
@pytest.mark.parametrize("scheme", ["int8", "mxfp8"])
def test_kept_experts_keep_the_names_that_vllm_reads(tmp_path, source_of, family, scheme):
    written = export(source_of(family), scheme, tmp_path / "out", exclude="*.experts.*")
    before, after = (load_file(folder / "model.safetensors") for folder in (source_of(family), written.path))
    assert all(torch.equal(before[name], after[name]) for name in before if ".experts." in name)
    logits = [logits_of(load_family(folder, family)) for folder in (written.path, source_of(family))]
    assert gap(*logits) < {"int8": 0.03, "mxfp8": 0.2}[scheme] and written.serving.command


@pytest.mark.parametrize("pair", [("mxfp4", "nvfp4"), ("int4:block=64", "int4"), ("fp8_e4m3", "mxfp8")], ids=str)
def test_a_mix_is_not_dequantized_as_one_format(tmp_path, pair):
    plan = Plan(schemes={name: pair[0] if "mlp" in name else pair[1] for name in PROJECTIONS})
    folder = export(TINY_LLAMA, plan, tmp_path / "out").path
    assert gap(*(logits_of(load_family(each, "llama")) for each in (folder, TINY_LLAMA))) < 0.3
    with pytest.raises(RuntimeError, match=REFUSALS):
        load_family(folder, "llama", quantization_config=CompressedTensorsConfig(dequantize=True))


def test_transposed_weights_are_not_left_packed(tmp_path, source_of):
    folder = export(source_of("gpt2"), "int8", tmp_path / "out").path
    with pytest.raises(KeyError, match="marlin-24"):
        load_family(folder, "gpt2", quantization_config=CompressedTensorsConfig(dequantize=False))


def test_experts_that_vllm_does_not_take_either_are_kept(tmp_path, source_of):
    written = export(source_of("gemma4_text-experts"), "fp8_e4m3", tmp_path / "out")
    assert written.loading.is_checked and "FP8 experts only with --activations" in written.kept[0].reason


@pytest.mark.slow
def test_qwen3_vls_released_stacks_give_the_same_export(tmp_path, source_of, text):
    released = edit_weights(save_family(tmp_path / "released", "qwen3_vl_moe"), transpose_stacks)
    options = {"text": text, "effort": "fast", "activations": "mxfp4", **SHORT}
    ours = export(released, "mxfp4", tmp_path / "ours", **options)
    theirs = export(source_of("qwen3_vl_moe"), "mxfp4", tmp_path / "theirs", **options)
    assert ours.kl == pytest.approx(theirs.kl, rel=0.2) and "without calibration" not in str(ours.notes)
    assert len([name for name in load_file(ours.path / "model.safetensors") if ".experts.3." in name]) == 12


@pytest.mark.parametrize(
    ("options", "needs"),
    [
        ({}, "7.5 (T4, RTX 20) or more."),
        ({"activations": "int8"}, "7.5 (T4, RTX 20) or more, but below 10.0."),
        ({"kv_cache": "fp8"}, "8.0 (A100, RTX 30) or more."),
        ({"activations": "int8", "kv_cache": "fp8"}, "8.0 (A100, RTX 30) or more, but below 10.0."),
    ],
)
def test_the_gpu_that_serves_it(tmp_path, text, options, needs):
    if "kv_cache" in options:
        options = options | {"text": text, "effort": "fast", "samples": 2, "seq_len": 32}
    assert export(TINY_LLAMA, "int8", tmp_path / "out", **options).serving.detail.endswith(needs)
