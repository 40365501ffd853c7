"""Exports in vLLM's own loader, against the logits that we predict. `make test-vllm` runs these."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import fewbits
from tests.support.families import (
    WITH_RECORDS,
    add_draft_layer,
    add_unused_keys_and_values,
    edit_weights,
    save_family,
    transpose_stacks,
)
from tests.support.language_models import edit_json, predicted_logits
from tests.support.runtimes import VLLM, runs_in, spelled
from tests.targets.compressed_tensors.test_families import gap

TOKENS = torch.randint(1, 500, (1, 40), generator=torch.Generator().manual_seed(0))
#: Every row is whole tiles.
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
WIDE_EXPERTS = WIDE | {"moe_intermediate_size": 128}
PAIRS = [
    ("fp8_e4m3", "fp8_e4m3"),
    ("fp8_e4m3", "fp8_e4m3:block=tensor"),
    ("fp8_e4m3:block=tensor", "fp8_e4m3"),
    ("fp8_e4m3:block=128x128", "fp8_e4m3:block=128"),
    ("int8", "int8"),
    ("int8", "int8:block=tensor"),
    ("nvfp4", "nvfp4"),
    ("mxfp4", "mxfp4"),
    ("mxfp8", "mxfp8"),
]
WEIGHTS = ["mxfp4", "nvfp4", "mxfp8", "int4", "int4:block=128", "uint4:block=64", "int8", "int8:block=row", "fp8_e4m3"]
EXPERT_WEIGHTS = ["nvfp4", "mxfp8", "uint4:block=64", "int8"]
NOT_LOADED = ("gpt2", "mixtral-stacked")


@pytest.fixture(scope="module")
def vllm():
    """Gives a folder's report, and its logits if it ran. Importing vLLM takes long, so one process serves all."""
    command = (
        os.environ["VLLM_PYTHON"],
        Path(__file__).parents[2] / "programs" / "vllm_oracle.py",
        ",".join(map(str, TOKENS[0].tolist())),
    )
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as oracle:

        def run(folder):
            print(folder, file=oracle.stdin, flush=True)
            assert "done\n" in iter(oracle.stdout.readline, "")
            report = json.loads(Path(f"{folder}.json").read_text())
            return report, None if report["error"] else torch.from_numpy(np.load(f"{folder}.npy"))

        yield run


def check(vllm, tmp_path, text, family, wanted, settings=None, change=None, **options):
    """An export runs as predicted, or says that it will not load, and then does not."""
    if family == "phimoe":  # As in the release. vLLM takes that for granted.
        settings = {"attention_bias": True}
    source = save_family(tmp_path / "source", family, **settings or {})
    if change:
        edit_weights(source, change)
    if family == "qwen3_vl_moe":  # The release says so, and transformers takes it for granted.
        text_config = json.loads((source / "config.json").read_text())["text_config"]
        edit_json(source / "config.json", text_config=text_config | {"norm_topk_prob": True})
    if family == "deepseek_v3":  # The release says so, and transformers takes it for granted.
        edit_json(source / "config.json", topk_method="noaux_tc", scoring_func="sigmoid")
    if family == "phimoe":  # The release's spelling, which is the only one that vLLM knows.
        edit_json(source / "config.json", architectures=["PhiMoEForCausalLM"])
    if "kv_cache" in options or options.get("activations", "").endswith(("tensor", "nvfp4")):
        options |= {"text": text, "effort": "fast", "samples": 2, "seq_len": 64}
    written = fewbits.export(source, wanted, tmp_path / "out", **options)
    report, logits = vllm(written.path)
    assert (report["error"] is None) == ("vllm serve" in str(written)), f"{report['error']}\n{written}"
    assert "not finite" not in str(report["error"]), "vLLM would load it, and give noise"
    # The oracle has neither gpt-oss' attention sinks nor its activation.
    if logits is not None and family != "gpt_oss":
        assert not [line for line in report["warnings"] if "scale" in line.lower()]
        predicted = predicted_logits(written.path, TOKENS)
        # A difference in the last place can send an activation to another code, and that spreads.
        is_rounded = written.activations or written.kv_cache
        most = 0.3 * gap(predicted_logits(written.path, TOKENS, rounds=False), predicted) if is_rounded else 1e-4
        assert gap(logits, predicted) < most
    return written


@pytest.mark.parametrize("scheme", [*WEIGHTS, "int4:block=16", "fp8_e4m3:block=128x128"])
@runs_in(VLLM, lambda case: case.scheme in WEIGHTS and ("llama", case.scheme))
def test_weights(vllm, tmp_path, text, scheme):
    assert bool(check(vllm, tmp_path, text, "llama", scheme, WIDE).serving.command) == (scheme in WEIGHTS)


@pytest.mark.parametrize("scheme", [*EXPERT_WEIGHTS, "int8:block=row", "fp8_e4m3"])
@runs_in(VLLM, lambda case: case.scheme in EXPERT_WEIGHTS and ("qwen3_moe", case.scheme))
def test_the_weights_of_experts(vllm, tmp_path, text, scheme):
    written = check(vllm, tmp_path, text, "qwen3_moe", scheme, WIDE_EXPERTS)
    assert bool(written.serving.command) == (scheme in EXPERT_WEIGHTS)


@pytest.mark.parametrize(("scheme", "activations"), PAIRS)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe-stacked"])
@runs_in(VLLM, lambda case: (case.family, spelled(case.scheme, case.activations)))
def test_activations(vllm, tmp_path, text, family, scheme, activations):
    settings = WIDE if family == "llama" else WIDE_EXPERTS
    written = check(vllm, tmp_path, text, family, scheme, settings, activations=activations)
    assert written.serving.command and sum(written.activations.values()) == written.tensors
    assert {kept.reason for kept in written.kept} <= {"embeddings", "the head", "routers"}


@pytest.mark.parametrize("family", WITH_RECORDS)
@runs_in(VLLM, lambda case: case.family not in NOT_LOADED and (case.family, "--bits"))
def test_a_plan_for_each_family(vllm, tmp_path, text, family):
    written = check(vllm, tmp_path, text, family, None, bits=6.5)
    assert written.serving.command or family in NOT_LOADED


@pytest.mark.parametrize("family", ["glm4_moe", "olmoe"])
def test_a_plan_takes_the_head_of_these_families_without_a_record(vllm, tmp_path, text, family):
    written = check(vllm, tmp_path, text, family, None, bits=6.5)
    assert written.serving.command and written.plan.schemes["lm_head.weight"]


@pytest.mark.parametrize("family", ["phimoe", "gpt_oss"])
def test_a_named_head_that_it_builds_only_unquantized(vllm, tmp_path, text, family):
    written = check(vllm, tmp_path, text, family, "int4", include=["*", "lm_head"])
    assert "head only unquantized" in written.serving.detail


@pytest.mark.parametrize("family", ["phi3", "mixtral", "deepseek_v3"])
@runs_in(VLLM, lambda case: (case.family, spelled("nvfp4", "nvfp4")))
def test_fused_global_scales(vllm, tmp_path, text, family):
    assert check(vllm, tmp_path, text, family, "nvfp4", activations="nvfp4").serving.command


@pytest.mark.parametrize("family", ["llama", "phi3", "gemma3", "gemma3n_text", "gemma4_text", "gemma4"])
@runs_in(VLLM, lambda case: (case.family, spelled("int8", kv_cache="fp8")))
def test_the_cache(vllm, tmp_path, text, family):
    assert check(vllm, tmp_path, text, family, "int8", kv_cache="fp8").serving.command


@pytest.mark.parametrize("exclude", ["*.0.self_attn.k_proj.*", "*.1.mlp.experts.*.down_proj.*"])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_a_fused_module_that_is_partly_quantized(vllm, tmp_path, text, family, exclude):
    exclude = exclude.replace("k_proj", "q_a_proj") if family == "deepseek_v3" else exclude
    assert "not quantized alike" in check(vllm, tmp_path, text, family, "int4", exclude=exclude).serving.detail


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_fused_module_that_is_partly_in_fp8(vllm, tmp_path, text, family):
    exclude = ["*.0.mlp.up_proj.*"] if family == "llama" else ["*.0.mlp.up_proj.*", "*.experts.*"]
    written = check(vllm, tmp_path, text, family, "fp8_e4m3", exclude=exclude)
    assert "not quantized alike" in written.serving.detail


def test_a_size_with_the_head(vllm, tmp_path, text):
    written = check(vllm, tmp_path, text, "llama", None, size="240kB")
    assert written.serving.command and [kept.reason for kept in written.kept] == ["embeddings"]


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "mixtral", "phimoe", "deepseek_v3", "llama4_text", "olmoe", "glm4_moe"]
)
def test_experts_that_are_kept(vllm, tmp_path, text, family):
    assert check(vllm, tmp_path, text, family, "int4", exclude="*.experts.*").serving.command


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gemma4_text-experts", "qwen3_vl_moe"])
def test_one_layers_experts_that_are_kept(vllm, tmp_path, text, family):
    assert check(vllm, tmp_path, text, family, "int4", exclude="*.layers.1*.experts.*").serving.command


@pytest.mark.parametrize("scheme", ["int4", "nvfp4"])
@pytest.mark.parametrize("family", ["mixtral", "olmoe", "gemma4_text-experts", "qwen3_vl_moe"])
@runs_in(VLLM, lambda case: (case.family, case.scheme))
def test_the_experts_of_other_families(vllm, tmp_path, text, family, scheme):
    change = transpose_stacks if family == "qwen3_vl_moe" else None
    written = check(vllm, tmp_path, text, family, scheme, change=change)
    assert written.serving.command and "experts" not in str([kept.reason for kept in written.kept])


@pytest.mark.parametrize("family", ["gemma3n_text", "gemma4_text", "gemma4", "qwen3_vl_moe"])
@runs_in(VLLM, lambda case: (case.family, "--bits"))
def test_a_plan_for_a_family_without_a_record(vllm, tmp_path, text, family):
    assert check(vllm, tmp_path, text, family, None, bits=6.5).serving.command


@pytest.mark.parametrize(("scheme", "activations"), [("fp8_e4m3", "fp8_e4m3:block=tensor"), ("nvfp4", "nvfp4")])
@runs_in(VLLM, lambda case: ("gemma3n_text", spelled(case.scheme, case.activations)))
def test_gemma_3n_as_it_is_released(vllm, tmp_path, text, scheme, activations):
    options = {"activations": activations, "exclude": "*.layers.2.self_attn.[kv]_proj.*"}
    assert check(
        vllm, tmp_path, text, "gemma3n_text", scheme, None, add_unused_keys_and_values, **options
    ).serving.command


@pytest.mark.parametrize(("family", "kv_cache"), [("glm4_moe", None), ("glm4_moe", "fp8"), ("deepseek_v3", None)])
@runs_in(VLLM, lambda case: (case.family, spelled("int8", kv_cache=case.kv_cache)))
def test_a_draft_layer(vllm, tmp_path, text, family, kv_cache):
    options = {"kv_cache": kv_cache} if kv_cache else {}
    check(vllm, tmp_path, text, family, "int8", {"num_nextn_predict_layers": 1}, add_draft_layer, **options)
    report = json.loads((tmp_path / "out.json").read_text())
    assert "WNA16" in report["schemes"]["model.layers.2.mtp_block.mlp.shared_experts.down_proj"]
    if kv_cache:
        assert report["kv_cache"]["model.layers.2.mtp_block.self_attn.attn"]["k_scale"] < 0.1


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_an_embedding(vllm, tmp_path, text, family):
    written = check(vllm, tmp_path, text, family, "int4", include=["*", "model.embed_tokens.weight"])
    assert bool(written.serving.command) == (family == "qwen3")


def test_rows_that_vllm_reorders(vllm, tmp_path, text):
    assert "reorders" in str(check(vllm, tmp_path, text, "llama4_text", "uint4"))
