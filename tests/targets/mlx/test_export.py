"""What an export for MLX holds, for each way to ask for one."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fewbits
from fewbits import Scheme
from fewbits._checkpoints import open_source
from fewbits._checkpoints.model_card import parse_card
from fewbits._cli import run
from fewbits._targets.mlx import loading
from fewbits._targets.mlx.loading import try_in_child
from fewbits.nn import add_fake_quantize
from tests.support import TINY_LLAMA
from tests.support.families import add_draft_layer, edit_weights
from tests.support.gguf_files import save_gguf
from tests.support.language_models import SHORT, edit_json, edited_llama, original
from tests.support.mlx_families import (
    FAMILIES,
    LONGROPE,
    YARN,
    assert_is_faithful,
    assert_runs_as_decoded,
    config_of,
    decoder,
    logits_in_mlx,
    save_family,
)
from tests.support.runtimes import MLX, runs_in

SCHEMES = ["mlx2", "mlx3", "mlx4", "mlx5:block=32", "mlx6", "mlx8:block=128", "mxfp4", "nvfp4", "mxfp8"]
DOWN = "model.layers.0.mlp.down_proj"


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


@runs_in(MLX, lambda case: ("llama", case.scheme))
@pytest.mark.each_value
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_format_runs_with_scales_of_the_models_dtype(tmp_path, scheme, dtype):
    source = save_family(tmp_path / "source", "llama", getattr(torch, dtype))
    written = fewbits.export(source, scheme, tmp_path / "out", target="mlx")
    assert written.nbytes == size_of(written.path)
    stored = load_file(written.path / "model.safetensors")
    assert stored[f"{DOWN}.scales"].dtype == (getattr(torch, dtype) if scheme.startswith("mlx") else torch.uint8)
    codes_and_scales = sum(each.nbytes for each in stored.values() if each.ndim == 2)
    values = sum(each.numel() for each in load_file(source / "model.safetensors").values() if each.ndim == 2)
    assert written.bits == 8 * codes_and_scales / values
    assert not written.kept
    assert_runs_as_decoded(source, written.path)


def test_the_command_loads_it_in_a_child_and_says_how_to_serve_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loading, "try_in_child", try_in_child)
    monkeypatch.chdir(tmp_path)
    assert run(["quantize", str(TINY_LLAMA), "-f", "mlx4", "-o", "out"]) == 0
    summary = capsys.readouterr().out
    assert "Loads: mlx-lm 0." in summary
    assert "  mlx_lm.server --model out\n" in summary
    card = parse_card(tmp_path / "out" / "README.md")
    assert (card.metadata["library_name"], card.metadata["tags"]) == ("mlx", ["mlx", "fewbits"])
    assert "-f mlx4 --target mlx" in card.text

    import mlx_lm

    assert mlx_lm.generate(*mlx_lm.load("out"), "The object", max_tokens=2)


@runs_in(MLX, lambda case: (FAMILIES[case.name].model_type, "--size"))
@pytest.mark.quick_cases("llama")
@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gpt_oss"])
def test_a_size_is_met_with_a_width_for_each_tensor(tmp_path, name):
    source = save_family(tmp_path / "source", name, torch.float16)
    limit = fewbits.export(source, "mlx4", tmp_path / "plain").nbytes + 4000
    written = fewbits.export(source, path=tmp_path / "out", size=limit, target="mlx")
    assert 0.97 * limit < size_of(written.path) == written.plan.nbytes <= limit
    assert len(set(filter(None, written.plan.schemes.values()))) > 2
    assert "scale_type" not in str(written.plan)
    assert_runs_as_decoded(source, written.path)

    again = fewbits.export(source, written.plan, tmp_path / "again")
    assert (again.path / "model.safetensors").read_bytes() == (written.path / "model.safetensors").read_bytes()


def test_text_lowers_the_kl_of_what_mlx_lm_runs(tmp_path, text, other_text):
    options = {"eval_text": other_text, **SHORT}
    plain = fewbits.export(TINY_LLAMA, "mlx3", tmp_path / "plain", **options)
    calibrated = fewbits.export(TINY_LLAMA, "mlx3", tmp_path / "out", text=text, effort="fast", **options)
    assert calibrated.kl < 0.8 * plain.kl
    assert_runs_as_decoded(TINY_LLAMA, calibrated.path)
    report = fewbits.diff(TINY_LLAMA, calibrated.path, text=other_text, **SHORT)
    assert report.kl == pytest.approx(calibrated.kl, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "asked"),
    [
        ("qwen3_5_moe-stacked", {"bits": 4.5}),
        ("qwen3_next", {"scheme_or_plan": "mlx4", "effort": "max"}),
        ("gemma4", {"scheme_or_plan": "mlx4"}),
        ("granite-4", {"scheme_or_plan": "nvfp4"}),
        ("gpt_oss", {"scheme_or_plan": "mxfp4"}),
        ("gpt2", {"scheme_or_plan": "mlx4"}),
    ],
)
def test_families_whose_tensors_move_are_calibrated_and_scored(tmp_path, text, name, asked):
    source = save_family(tmp_path / "source", name)
    options = {"text": text, "effort": "fast", "samples": 2, "seq_len": 32} | asked
    written = fewbits.export(source, path=tmp_path / "out", target="mlx", **options)
    assert 0 < written.kl < 0.3
    assert_runs_as_decoded(source, written.path)
    assert 0 < fewbits.diff(source, written.path, text=text, samples=2, seq_len=32).kl < 0.3


def test_an_imatrix_spares_the_columns_with_large_inputs(tmp_path):
    source = save_family(tmp_path / "source", "llama")
    squares = np.ones((1, 128), np.float32)
    squares[0, ::32] = 1000
    entries = {"blk.0.ffn_down.weight.in_sum2": squares, "blk.0.ffn_down.weight.counts": np.float32([[1]])}
    imatrix = save_gguf(tmp_path / "imatrix.gguf", entries)

    def error_in(folder):
        before, after = (open_source(each)[f"{DOWN}.weight"].read().data for each in (source, folder))
        return np.square(after - before)[:, ::32].sum()

    plain = fewbits.export(source, "mlx3", tmp_path / "plain")
    weighted = fewbits.export(source, "mlx3", tmp_path / "weighted", imatrix=imatrix)
    assert error_in(weighted.path) < 0.7 * error_in(plain.path)


def test_shifted_norms_are_rounded_as_mlx_lm_would_round_them(tmp_path):
    source = save_family(tmp_path / "source", "qwen3_next", torch.bfloat16)
    written = fewbits.export(source, "mlx8", tmp_path / "out")
    before, after = (load_file(each / "model.safetensors")["model.norm.weight"] for each in (source, written.path))
    assert torch.equal(after, before + 1)


@pytest.mark.parametrize("name", ["granite-4", "gpt_oss", "qwen3_moe"])
def test_the_bytes_depend_on_neither_slabs_nor_shards(tmp_path, monkeypatch, name):
    source = save_family(tmp_path / "source", name, torch.bfloat16)
    whole = fewbits.export(source, "mlx3", tmp_path / "whole")
    # Seven rows, so that slabs straddle the halves of a matrix, and start on both odd and even rows.
    monkeypatch.setattr("fewbits._checkpoints.tensor.Tensor.slabs.__defaults__", (1, 7 * 64))
    cut = fewbits.export(source, "mlx3", tmp_path / "cut", shard_size=40_000)
    assert cut.nbytes == size_of(cut.path)
    shards = list(cut.path.glob("*.safetensors"))
    assert len(shards) > 1
    found = {key: tensor for shard in shards for key, tensor in load_file(shard).items()}
    expected = load_file(whole.path / "model.safetensors")
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[key].view(torch.uint8), expected[key].view(torch.uint8)) for key in expected)


@pytest.mark.slow
def test_other_processes_write_and_compare_it(tmp_path):
    source = save_family(tmp_path / "source", "gpt_oss", torch.bfloat16)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        written = fewbits.export(source, "mlx4", tmp_path / "out", executor=executor)
        assert_is_faithful(fewbits.diff(source, written.path, executor=executor), least_sqnr=18)


def test_groups_shrink_to_fit_and_other_rows_are_kept(tmp_path):
    source = save_family(tmp_path / "source", "llama", hidden_size=96, intermediate_size=80)
    written = fewbits.export(source, "mlx4", tmp_path / "out")
    assert "mlx4 fell back to groups of 32 in 12 projections: 64 does not divide all the rows." in written.notes
    ((reason, names, _),) = written.kept
    assert reason.startswith("mlx needs rows of a multiple of 32")
    assert f"{DOWN}.weight" in names
    assert_runs_as_decoded(source, written.path)


def test_what_mlx_lms_converter_protects_is_not_ruined(tmp_path):
    source = save_family(tmp_path / "source", "granitemoe")
    written = fewbits.export(source, "mlx2", tmp_path / "out")
    quantization = config_of(written.path)["quantization"]
    for module in (
        "lm_head",
        "model.layers.0.self_attn.o_proj",
        "model.layers.0.block_sparse_moe.switch_mlp.down_proj",
    ):
        assert quantization.get(module, quantization)["bits"] == 8
    assert [kept.reason for kept in written.kept] == ["routers"]
    assert any("got mlx8" in note for note in written.notes)


def test_globs_take_mlx_lms_names_and_kept_experts_are_stacked(tmp_path):
    source = save_family(tmp_path / "source", "mixtral")
    options = {"exclude": "*layers.0.*switch_mlp*", "tensor_types": {"*layers.1.*switch_mlp.up_proj": "mxfp8"}}
    written = fewbits.export(source, "mlx4", tmp_path / "out", **options)
    stored = load_file(written.path / "model.safetensors")
    assert stored["model.layers.0.block_sparse_moe.switch_mlp.up_proj.weight"].shape == (4, 128, 64)
    assert stored["model.layers.1.block_sparse_moe.switch_mlp.up_proj.scales"].dtype == torch.uint8
    assert_runs_as_decoded(source, written.path)
    with pytest.raises(ValueError, match="all of them need one format, or none"):
        fewbits.export(source, "mlx4", tmp_path / "partly", exclude="*.experts.2.*")


@pytest.mark.parametrize("is_copy", [True, False])
def test_a_stored_head_is_left_out_only_if_it_is_the_embedding(tmp_path, is_copy):
    def add_head(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"] * (1 if is_copy else -1)

    source = edit_weights(save_family(tmp_path / "source", "qwen2"), add_head)
    written = fewbits.export(source, "mlx4", tmp_path / "out")
    assert config_of(written.path)["tie_word_embeddings"] == is_copy
    assert ("lm_head.weight" in open_source(written.path)) != is_copy
    assert_is_faithful(fewbits.diff(source, written.path), least_sqnr=18)


def test_a_draft_layer_is_left_out(tmp_path):
    source = edit_weights(save_family(tmp_path / "source", "glm4_moe"), add_draft_layer)
    written = fewbits.export(source, "mlx4", tmp_path / "out")
    assert "Left out, since mlx-lm has no place for them: draft layers." in written.notes
    assert_is_faithful(fewbits.diff(source, written.path), least_sqnr=18)


def test_nvfp4_is_refused_where_it_would_miss_its_tensor_scale(tmp_path):
    usual = save_family(tmp_path / "usual", "llama", initializer_range=0.01)
    assert any("no tensor scale" in note for note in fewbits.export(usual, "nvfp4", tmp_path / "1", target="mlx").notes)
    small = edit_weights(usual, lambda weights: weights[f"{DOWN}.weight"].div_(8))
    with pytest.raises(ValueError, match=rf"would lose [\d.]+ dB in {DOWN}"):
        fewbits.export(small, "nvfp4", tmp_path / "2", target="mlx")


@pytest.mark.parametrize(("scheme", "target"), [("mlx8", "mlx"), ("int8", "compressed-tensors")])
def test_a_quantized_folder_is_a_source(tmp_path, scheme, target):
    source = save_family(tmp_path / "source", "qwen3_moe", torch.bfloat16)
    first = fewbits.export(source, scheme, tmp_path / "first", target=target)
    second = fewbits.export(first.path, "mlx4", tmp_path / "second")
    assert config_of(second.path)["quantization_config"].keys() == {"group_size", "bits", "mode"}
    assert_is_faithful(fewbits.diff(source, second.path), least_sqnr=18)
    assert_runs_as_decoded(source, second.path)


def test_a_report_of_mlx_formats_plans_for_mlx(tmp_path):
    plan = fewbits.plan(fewbits.analyze(TINY_LLAMA, ["mlx3", "mlx6", "mxfp4"]), bits=5)
    assert plan.target == "mlx"
    assert fewbits.export(TINY_LLAMA, plan, tmp_path / "out").nbytes == plan.nbytes


def test_training_rounds_as_the_export_does(tmp_path):
    source = save_family(tmp_path / "source", "llama")
    model = original(source)
    add_fake_quantize(model, "mlx4", target="mlx")
    written = open_source(fewbits.export(source, "mlx4", tmp_path / "out").path)
    for module in ("lm_head", DOWN):
        rounded = model.get_submodule(module).weight.numpy()
        np.testing.assert_array_equal(rounded, written[f"{module}.weight"].read().data)


def test_without_text_the_columns_of_small_weights_are_spared(tmp_path):
    def shrink(weights):
        weights[f"{DOWN}.weight"][:, ::64] /= 20
        weights[f"{DOWN}.weight"][:, 1] = 0

    source = edit_weights(save_family(tmp_path / "source", "llama", hidden_size=576), shrink)
    before = open_source(source)[f"{DOWN}.weight"].read().data
    after = open_source(fewbits.export(source, "mlx4", tmp_path / "out").path)[f"{DOWN}.weight"].read().data
    plain = fewbits.fake_quantize(before, "mlx4:scale=search")
    assert np.square(after - before)[:, ::64].sum() < 0.3 * np.square(plain - before)[:, ::64].sum()
    assert np.square(after - before).sum() < 1.3 * np.square(plain - before).sum()


def test_a_family_without_a_record_is_loaded_and_no_more_is_claimed(tmp_path):
    source = save_family(tmp_path / "source", decoder("seed_oss", head_dim=16))
    written = fewbits.export(source, "mlx4", tmp_path / "out")
    assert written.loading.is_checked
    assert "was not tested in mlx-lm on seed_oss" in written.serving.cautions[0]
    assert "its output there was not tested" in (written.path / "README.md").read_text()
    assert_runs_as_decoded(source, written.path)


def test_without_mlx_lm_nothing_is_said_to_load(tmp_path, monkeypatch):
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "mlx_lm", None)
        written = fewbits.export(TINY_LLAMA, "mlx4", tmp_path / "out")
    assert "Not checked in a runtime: mlx-lm is not installed." in str(written)
    assert np.isfinite(logits_in_mlx(written.path)).all()


def test_a_config_in_the_older_spelling_keeps_its_meaning(tmp_path):
    source = edited_llama(tmp_path / "source")
    edit_json(
        source / "config.json", rope_parameters=None, rope_theta=77.0, rope_scaling={"type": "linear", "factor": 2}
    )
    assert_runs_as_decoded(source, fewbits.export(source, "mlx4", tmp_path / "out").path)


@pytest.mark.quick_cases("gpt_oss-*")
@pytest.mark.parametrize(
    ("name", "settings", "key"),
    [
        ("gpt_oss", {"rope_parameters": YARN | {"truncate": False}}, "truncate"),
        (
            "phi3",
            {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.5, "short_factor": [1.0] * 4}},
            "short_factor",
        ),
        ("gemma2", {"sliding_window": 4096, "max_position_embeddings": 8192}, "sliding_window"),
    ],
)
def test_a_setting_that_all_releases_have_is_named_and_not_refused(tmp_path, name, settings, key):
    written = fewbits.export(save_family(tmp_path / "source", name, **settings), "mlx4", tmp_path / "out")
    (caution,) = written.serving.cautions
    assert written.loading.is_checked and key in caution
    assert f"ignores the model's {key}" in (written.path / "README.md").read_text()


def test_a_budget_keeps_experts_in_the_mxfp4_that_they_came_in(tmp_path):
    def round_experts(weights):
        for name in [name for name in weights if ".experts." in name]:
            weights[name] = fewbits.fake_quantize(weights[name], "mxfp4")

    source = edit_weights(save_family(tmp_path / "source", "mixtral"), round_experts)
    plan = fewbits.export(source, None, tmp_path / "out", target="mlx", bits=5.5).plan
    assert {Scheme(scheme).format.name for name, scheme in plan.schemes.items() if ".experts." in name} == {"mxfp4"}
