"""Exports that round activations and the cache, as transformers runs them. in_vllm.py has them in vLLM."""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import load_file

import fewbits
from fewbits import Plan, Report, analyze, diff, export
from fewbits._cli import run
from tests.checkpoints.test_quantized_sources import by_compressed_tensors
from tests.export.test_export import PROJECTIONS
from tests.support import TINY_LLAMA, gaussian, run_python
from tests.support.families import save_family
from tests.support.language_models import SHORT, divergence, edited_llama, original, predicted_logits, tokens_of
from tests.support.runtimes import TRANSFORMERS, runs_in, spelled
from tests.targets.compressed_tensors.test_families import gap

DOWN = "model.layers.1.mlp.down_proj.weight"


def as_transformers_runs(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if hasattr(model, "hf_quantizer"):  # Now, since its first token would meet FP4 weights in bfloat16.
        model.hf_quantizer.compressor.decompress_model(model)
    return torch.nn.Module.float(model).requires_grad_(False)


def with_outliers(folder):
    """The tiny Llama's function, with a few channels of each MLP's hidden layer 64 times as large."""

    def change(weights):
        for name in (name for name in weights if "up_proj" in name):
            weights[name][::48] *= 64
            weights[name.replace("up_proj", "down_proj")][:, ::48] /= 64

    return edited_llama(folder, change)


@pytest.mark.quick_cases("fp8_e4m3-*", "nvfp4-*")
@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("fp8_e4m3", {"activations": "fp8_e4m3"}),
        ("fp8_e4m3:block=tensor", {"activations": "fp8_e4m3:block=tensor"}),
        ("fp8_e4m3:block=128x128", {"activations": "fp8_e4m3:block=128", "exclude": "*.mlp"}),
        ("int8", {"activations": "int8:block=tensor"}),
        ("nvfp4", {"activations": "nvfp4", "kv_cache": "fp8"}),
        ("mxfp4", {"activations": "mxfp4"}),
        ("int8", {"kv_cache": "fp8"}),
        ("uint4", {}),
    ],
)
@runs_in(TRANSFORMERS, lambda case: ("llama", spelled(case.scheme, **case.options)))
def test_the_printed_kl_is_that_of_transformers_and_of_diff(tmp_path, text, other_text, scheme, options):
    written = export(
        TINY_LLAMA, scheme, tmp_path / "out", text=text, eval_text=other_text, effort="fast", **SHORT, **options
    )
    count = written.score.tokens // SHORT["seq_len"]
    tokens = tokens_of(TINY_LLAMA, other_text, count=count)
    expected = divergence(original(TINY_LLAMA), as_transformers_runs(written.path), tokens)
    assert written.kl == pytest.approx(expected, rel=0.25) and written.loading.is_checked
    found = diff(TINY_LLAMA, written.path, text=other_text, samples=count, seq_len=SHORT["seq_len"])
    assert found.kl == pytest.approx(written.kl, rel=1e-3)
    assert "vllm serve" in str(written).splitlines()[-2] and "compute capability" in str(written).splitlines()[-1]
    assert max(map(len, str(written).splitlines())) <= 80


def test_another_tools_activations_are_rounded_as_transformers_does(tmp_path, text):
    folder = by_compressed_tensors(tmp_path / "theirs", preset_name_to_scheme("FP8_DYNAMIC", ["Linear"]))
    tokens = tokens_of(TINY_LLAMA, text, count=1)
    expected = as_transformers_runs(folder)(tokens).logits[0]
    unrounded = predicted_logits(folder, tokens, rounds=False)
    assert gap(predicted_logits(folder, tokens), expected) < 0.3 * gap(unrounded, expected)


def test_activations_that_cannot_be_imitated_are_said_to_be_left_out(tmp_path, text):
    scheme = preset_name_to_scheme("W8A8", ["Linear"])
    scheme.input_activations.symmetric = False
    assert "leaves out" in str(diff(TINY_LLAMA, by_compressed_tensors(tmp_path, scheme), text=text, **SHORT).notes)


def test_diff_names_the_layer_to_blame(tmp_path, text):
    def spoil(weights):
        weights[DOWN] += 0.3 * weights[DOWN].std() * torch.from_numpy(gaussian(*weights[DOWN].shape))
        weights["model.layers.1.self_attn.k_proj.weight"] *= 1.02

    report = diff(TINY_LLAMA, edited_llama(tmp_path / "theirs", spoil), text=text, **SHORT)
    blame = {row["name"]: row["kl"] for row in report.rows if "kl" in row}
    assert len(blame) == 2 and blame[DOWN] == pytest.approx(report.kl, rel=0.6)
    assert re.search(r"by predicted KL.*\n.* KL +SQNR.*\n.*1\.mlp\.down_proj", str(report))


@pytest.mark.quick_cases("int8")
@pytest.mark.parametrize("activations", ["int8", "int8:block=tensor"])
def test_calibration_moves_outliers_out_of_the_activations(tmp_path, text, other_text, activations):
    options = {"activations": activations, "text": text, "eval_text": other_text, "effort": "fast", **SHORT}
    plain, spiked = (
        export(source, "int8", tmp_path / name, **options).kl
        for name, source in (("plain", TINY_LLAMA), ("spiked", with_outliers(tmp_path / "source")))
    )
    # Without smoothing, the outliers raise the KL over 60 times. With it, up to about twice, by CPU and sample count.
    assert spiked < 3 * plain


@pytest.mark.quick_cases("mixtral")
@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_the_experts_of_a_layer_share_a_static_scale_that_holds_their_inputs(tmp_path, text, family):
    source = save_family(tmp_path / "source", family)
    written = export(source, "fp8_e4m3", tmp_path / "out", activations="fp8_e4m3:block=tensor", text=text, **SHORT)
    stored = load_file(written.path / "model.safetensors")
    scales = {float(v) for name, v in stored.items() if re.search(r"layers\.1\..*\.experts\..*input_scale", name)}
    assert len(scales) == 2 and max(scales) < 0.5 and written.kl < 0.05
    assert "the experts are in fp8_e4m3:block=tensor" in " ".join(written.notes)


def test_dynamic_activations_need_no_torch(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from fewbits._cli import run; sys.exit(run(sys.argv[1:]))"
    done = run_python("-c", script, "quantize", TINY_LLAMA, "-f", "int8", "--activations", "int8", "-o", tmp_path / "o")
    assert done.returncode == 0, done.stderr
    assert load_file(tmp_path / "o" / "model.safetensors")[DOWN].dtype == torch.int8


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-f int4 --activations nvfp4 --text auto", "int4 cannot take activations in nvfp4; the pairs are: -f fp8"),
        ("-f int8:block=32 --activations int8", "cannot take activations"),
        ("-f int4 --activations int4", "no activations in 'int4'; the pairs are"),
        ("-f nvfp4 --activations nvfp4", "static scales.*--text"),
        ("-f fp8_e4m3 --activations fp8_e4m3:block=tensor", "static scales.*--text"),
        ("-f int4 --kv-cache fp8", "--kv-cache have static scales"),
        ("-f int4 --kv-cache int8 --text auto", "unknown --kv-cache 'int8'; valid ones: fp8"),
        ("-f q8_0 --activations int8 --target gguf", "for compressed-tensors"),
        ("-f q4_k_m --kv-cache fp8 --target gguf", "for compressed-tensors"),
    ],
)
def test_what_no_runtime_has_is_refused(tmp_path, capsys, arguments, cause):
    assert run(["quantize", str(TINY_LLAMA), *arguments.split(), "-o", str(tmp_path / "out")]) == 2
    assert re.search(cause, capsys.readouterr().err) and not list(tmp_path.iterdir())


def test_a_cache_whose_scales_vllm_would_not_find_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no place for its scales"):
        export(save_family(tmp_path / "source", "deepseek_v3"), "int8", tmp_path / "out", kv_cache="fp8", text="auto")


def test_fused_projections_need_the_same_activations(tmp_path):
    plan = Plan(schemes=dict.fromkeys(PROJECTIONS, "mxfp4"), activations={DOWN.replace("down", "up"): None})
    with pytest.raises(ValueError, match="need the same activations"):
        export(TINY_LLAMA, plan, tmp_path / "out", activations="mxfp4")


@pytest.mark.slow
def test_analyze_finds_the_input_that_suffers_and_a_plan_leaves_it(tmp_path, text):
    def spike(weights):
        weights[DOWN.replace("down", "up")][::48] *= 64
        weights[DOWN][:, ::48] /= 64

    source = edited_llama(tmp_path / "source", spike)
    analyze(source, "int8", activations="int8", text=text, **SHORT).save(tmp_path / "report.json")
    report = Report.load(tmp_path / "report.json")
    predicted = {row["name"]: row["activation_kl"] for row in report.rows if "activation_kl" in row}
    assert predicted[DOWN] > 0.8 * sum(predicted.values())
    assert re.search(r"Inputs in int8 .*\n.*input KL.*\n.*1\.mlp\.down_proj", str(report))
    model, tokens = original(source), tokens_of(source, text, count=SHORT["samples"])
    model.get_submodule(DOWN.removesuffix(".weight")).register_forward_pre_hook(
        lambda _, given: fewbits.fake_quantize(given[0], "int8:block=row")
    )
    assert predicted[DOWN] == pytest.approx(divergence(original(source), model, tokens), rel=0.35)

    fewbits.plan(report, bits=9, target="compressed-tensors").save(tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["version"] == 2
    plan = Plan.load(tmp_path / "plan.json")
    assert [name for name, scheme in plan.activations.items() if scheme is None] == [DOWN]
    assert fewbits.plan(report, size="1MB").activations == plan.activations
    wider = fewbits.plan(analyze(source, ["mxfp4", "int8"], activations="mxfp4", text=text, **SHORT), bits=8)
    assert [name for name, scheme in wider.schemes.items() if scheme == "int8"] == [DOWN]
    assert not fewbits.plan(analyze(source, "int8"), bits=9).activations
    written = export(source, plan, tmp_path / "out")
    assert written.activations == {"int8": len(PROJECTIONS) - 1}
    assert divergence(original(source), as_transformers_runs(written.path), tokens) < 0.7 * predicted[DOWN]


def test_tiles_are_scaled_as_a_whole_wherever_slabs_are_cut(tmp_path):
    weight = gaussian(3000, 384) * np.logspace(-3, 3, 3000, dtype=np.float32)[:, None]
    np.savez(tmp_path / "large.npz", **{"a.weight": weight})
    stored = load_file(
        export(tmp_path / "large.npz", "fp8_e4m3:block=128x128", tmp_path / "o").path / "model.safetensors"
    )
    tiles = torch.nn.functional.pad(torch.from_numpy(weight), (0, 0, 0, 72)).view(24, 128, 3, 128)
    scales = tiles.abs().amax((1, 3)) / 448
    torch.testing.assert_close(stored["a.weight_scale"], scales, rtol=2e-7, atol=0)
    decoded = (tiles / scales[:, None, :, None]).to(torch.float8_e4m3fn).float() * scales[:, None, :, None]
    expected = fewbits.compare(weight, decoded.view(-1, 384)[:3000].numpy()).sqnr
    (row,) = analyze(tmp_path / "large.npz", "fp8_e4m3:block=128x128").rows
    assert row["sqnr"] == pytest.approx(expected, abs=1e-3) and row["bytes"] == weight.size + 4 * 24 * 3
    assert diff(tmp_path / "large.npz", tmp_path / "o").rows[0]["sqnr"] == pytest.approx(expected, abs=1e-3)
    with pytest.raises(ValueError, match="for the weights of a checkpoint"):
        fewbits.quantize(weight, "fp8_e4m3:block=128x128")
