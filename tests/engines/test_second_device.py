"""Every command that takes --device, on a device that stands in for a GPU, against the same command on the CPU."""

import math
import sys
from functools import partial
from importlib.util import find_spec
from unittest import mock

import gguf
import numpy as np
import pytest
import torch

from fewbits import Scheme, analyze, dequantize, diff, export
from fewbits._calibration.repair import Observation
from fewbits._calibration.solving import Projection, solve
from fewbits._checkpoints.tensor import Encoding
from fewbits._cli import run
from fewbits._engines import memory
from fewbits._engines.precision import _without_tf32, running
from fewbits._ops import backends
from fewbits._ops.backends.copying import CopyingBackend
from tests.support.device_worker import INTERPRETER, NO_TRITON, STAND_IN, DeviceWorker
from tests.support.families import save_family
from tests.support.language_models import CT
from tests.support.second_device import NAME

FEW = {"samples": 4, "seq_len": 32}
#: Both have two panels in a row of their down projections.
SIZES = {
    "dense": ("llama", {"intermediate_size": 256, "attention_bias": False, "mlp_bias": False}),
    "experts": ("qwen3_moe", {"moe_intermediate_size": 256, "num_experts": 3, "norm_topk_prob": True}),
    "transposed": ("gpt2", {"n_inner": 32}),
}
both_toys = pytest.mark.parametrize("toy", ["dense", "experts"])


@pytest.fixture(scope="module")
def worker():
    started = DeviceWorker()
    yield started
    started.close()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        toy: save_family(tmp_path_factory.mktemp(toy), family, num_hidden_layers=1, **sizes)
        for toy, (family, sizes) in SIZES.items()
    }


@pytest.fixture(scope="module")
def ggufs(folders, tmp_path_factory):
    place = tmp_path_factory.mktemp("ggufs")
    return {toy: export(folders[toy], "bf16", place / f"{toy}.gguf").path for toy in ("dense", "experts")}


@pytest.fixture
def exported(worker, tmp_path):
    """Return the export on the device, that on the CPU, and the device's log."""

    def export_twice(source, scheme, name="out", kernels=STAND_IN, **options):
        for side in ("device", "cpu"):
            (tmp_path / side).mkdir()
        call = partial(export, source, scheme, **FEW, **options)
        found, log = worker.call(partial(call, tmp_path / "device" / name, device=NAME), kernels)
        expected, _ = worker.call(partial(call, tmp_path / "cpu" / name))
        return found, expected, log

    return export_twice


def on_both(worker, call, kernels=STAND_IN):
    found, log = worker.call(partial(call, device=NAME), kernels)
    expected, _ = worker.call(call)
    return found, expected, log


def assert_about_equal(found, expected):
    """A last bit can change a code, and with it all the later ones."""
    assert found.kl == pytest.approx(expected.kl, rel=0.3)


def assert_same_rows(found, expected, *keys):
    for key in keys:
        figures = [row.get(key) or 0 for row in expected.rows]
        assert any(figures), key
        assert [row.get(key) or 0 for row in found.rows] == pytest.approx(figures, rel=1e-3), key


@pytest.mark.quick_cases("dense-nvfp4-*")
@pytest.mark.parametrize(
    ("toy", "scheme", "options"),
    [
        ("dense", "nvfp4", {"include": ["*", "lm_head"]}),
        ("dense", "W8A8", {"effort": "fast", "kv_cache": "fp8"}),
        ("experts", "nvfp4", {"effort": "fast", "activations": "nvfp4"}),
        ("experts", "fp8_e4m3:block=tensor", {"activations": "fp8_e4m3:block=tensor"}),
    ],
)
def test_a_folder_is_calibrated(exported, folders, text, toy, scheme, options):
    found, expected, log = exported(folders[toy], scheme, target=CT, text=text, **options)
    assert_about_equal(found, expected)
    assert log.panels and not log.copies_within("scratch.py")


@pytest.mark.slow
def test_a_model_writes_its_own_text(exported, folders):
    found, expected, _ = exported(folders["dense"], "uint4:block=32", target=CT, text="auto", effort="fast")
    assert_about_equal(found, expected)


@pytest.mark.slow
def test_a_size_is_planned_on_text(exported, folders, text):
    found, expected, _ = exported(folders["dense"], None, "out.gguf", bits=5, text=text, effort="fast")
    assert_about_equal(found, expected)
    assert found.nbytes == expected.nbytes


@pytest.mark.slow
@pytest.mark.parametrize(("toy", "scheme"), [("dense", "nvfp4"), ("experts", "q4_0")])
def test_a_gguf_is_calibrated(exported, ggufs, text, toy, scheme):
    found, expected, log = exported(ggufs[toy], scheme, "out.gguf", text=text)
    assert_about_equal(found, expected)
    assert log.products


@pytest.mark.slow
@both_toys
def test_a_ladder_is_calibrated(exported, folders, text, toy):
    found, expected, log = exported(folders[toy], ["q4_0", "mxfp4"], text=text, effort="fast")
    for tag, rung in expected.files.items():
        assert_about_equal(found.files[tag], rung)

    sums, expected_sums = (gguf.GGUFReader(each.imatrix).tensors for each in (found, expected))
    for tensor, expected_tensor in zip(sums, expected_sums, strict=True):
        np.testing.assert_allclose(tensor.data, expected_tensor.data, rtol=1e-3)
    assert {len(shape) for shape in log.copies_within("square_hooks.py")} == {1}


@pytest.mark.quick_cases("dense")
@both_toys
def test_analyze_predicts_the_kl(worker, folders, text, toy):
    call = partial(analyze, folders[toy], ["nvfp4", "q4_0"], text=text, activations="fp8_e4m3", **FEW)
    found, expected, log = on_both(worker, call)
    assert_same_rows(found, expected, "sqnr", "kl", "activation_kl")
    assert log.products and not log.copies_within("scratch.py")


@pytest.mark.quick_cases("dense")
@both_toys
def test_diff_scores_and_blames(worker, folders, text, tmp_path, toy):
    quantized = export(folders[toy], "FP8_DYNAMIC", tmp_path / "out").path
    found, expected, log = on_both(worker, partial(diff, folders[toy], quantized, text=text, **FEW))
    assert_same_rows(found, expected, "sqnr", "kl")
    assert log.products and found.kl == pytest.approx(expected.kl, rel=0.02)


def test_the_commands_take_the_option(worker, folders, ggufs, text, tmp_path):
    on_text = ["--text", text, "--samples", 2, "--seq-len", 32]
    commands = [
        ["quantize", ggufs["dense"], "-f", "mxfp4", "-o", tmp_path / "out.gguf", "--effort", "fast", *on_text],
        ["analyze", ggufs["dense"], "-f", "mxfp4", "--include", "*ffn_down*", *on_text],
        ["diff", ggufs["dense"], tmp_path / "out.gguf", *on_text],
    ]
    for command in commands:
        status, _ = worker.call(partial(run, [*map(str, command), "--device", NAME]))
        assert status == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "name", "kernels"), [("q4_k", "out.gguf", STAND_IN), ("int4:block=32", "out", NO_TRITON)]
)
def test_what_the_cpu_rounds_goes_there_whole(exported, folders, text, scheme, name, kernels):
    options = {"text": text, "include": "*down_proj*", "pure": name != "out"}
    found, expected, log = exported(folders["dense"], scheme, name, kernels, **options)
    assert_about_equal(found, expected)
    assert log.products and not log.copies_within("gptq.py")
    # The weight, and the feedback of each sweep.
    copies = log.copies_within("solving.py")
    assert copies.count((64, 256)) == 1 and copies.count((256, 256)) == 2


def solved(scheme, is_transposed, device="cpu"):
    """Return what two weights that share their input decode to."""
    torch.manual_seed(0)
    inputs = (torch.randn(300, 256) * torch.rand(256)).to(device)
    weights = torch.randn(2, 32, 256).to(device)
    gradients = torch.randn(100, 32).to(device)
    # Only a CPU multiplies in int16, which moves some codes.
    with running(inputs.device), mock.patch("fewbits._ops.products.has_int16_products", return_value=False):
        encoding = Encoding(Scheme(scheme))
        moments = [gradients.T @ gradients]
        projections = [
            Projection("fed across rows", weights[0], encoding, is_transposed, moments),
            Projection("plain", weights[1], encoding, is_transposed),
        ]
        results = solve(projections, [Observation(inputs, original_inputs=inputs.roll(1, 0))], refinements=2)
    return [dequantize(quantized) for _, quantized in results]


@pytest.mark.parametrize(
    ("scheme", "is_transposed", "kernels"),
    [("mxfp4", False, STAND_IN), ("mxfp4", False, NO_TRITON), ("mxfp4", True, STAND_IN), ("q4_k", False, STAND_IN)],
)
def test_on_the_same_inputs_the_solver_gives_the_cpus_codes(worker, scheme, is_transposed, kernels):
    found, expected, _ = on_both(worker, partial(solved, scheme, is_transposed), kernels)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.slow
def test_a_transposed_weight_goes_to_the_cpu_whole(exported, folders, text):
    found, expected, log = exported(folders["transposed"], "mxfp4", text=text, include="*mlp*", effort="fast")
    assert_about_equal(found, expected)
    assert not log.copies_within("gptq.py")


@pytest.mark.slow
def test_without_triton_the_model_still_runs_on_the_device(worker, folders, text):
    call = partial(analyze, folders["dense"], "nvfp4", text=text, activations="int8", **FEW)
    found, expected, log = on_both(worker, call, NO_TRITON)
    assert_same_rows(found, expected, "sqnr", "kl", "activation_kl")
    assert log.products and not log.copies_within("slabs.py")


def test_a_missing_triton_is_noted(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(backends, "_has_triton", backends._has_triton.__wrapped__)
    assert type(backends.backend_on(torch.device("cuda"))) is CopyingBackend
    assert "rounds on the CPU" in caplog.text


def test_rounding_on_the_cpu_by_choice_leaves_the_model_on_the_gpu(monkeypatch, caplog):
    monkeypatch.setenv("FEWBITS_BACKEND", "cpu")
    monkeypatch.setattr(backends, "checked_device", torch.device)
    assert backends.device_for_files("cuda:1") == "cuda:1"
    assert not caplog.text


@pytest.mark.parametrize(("free", "expected"), [(100e9, (30e9, 20e9)), (30e9, (10e9, 5e9)), (10e9, (5e9, 0))])
def test_a_gpu_keeps_the_activations_that_fit(monkeypatch, tmp_path, free, expected):
    monkeypatch.setattr(memory, "available_memory", lambda _: free)
    # This machine's disk is not to matter.
    needs = memory.Needs(memory=0, activations=10e9, disk=-math.inf, layer_inputs=20e9)
    assert memory.activation_budget(needs, tmp_path, torch.device("cuda")) == expected
    assert memory.activation_budget(needs, tmp_path, torch.device("cpu")) == (300e6, 0)


@pytest.mark.parametrize(
    "switch_on",
    [
        partial(torch.set_float32_matmul_precision, "medium"),
        partial(setattr, torch.backends.cuda.matmul, "allow_tf32", True),
        partial(setattr, torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
)
def test_tf32_is_off_for_the_run_alone(switch_on):
    settings = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul
    at_start = [each.fp32_precision for each in settings]
    try:
        switch_on()
        chosen = [each.fp32_precision for each in settings]
        with _without_tf32():
            assert not torch.backends.cuda.matmul.allow_tf32
            assert torch.backends.cudnn.conv.fp32_precision == "ieee"
        assert [each.fp32_precision for each in settings] == chosen
    finally:
        torch.set_float32_matmul_precision("highest")
        for each, precision in zip(settings, at_start, strict=True):
            each.fp32_precision = precision


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
def test_tritons_kernels_get_only_the_devices_tensors(worker, exported, text, tmp_path):
    source = save_family(tmp_path / "source", "llama", num_hidden_layers=1, hidden_size=16, num_attention_heads=2)
    one_weight = {"text": text, "include": "*o_proj.weight"}
    found, expected, log = exported(source, "int4:block=row", kernels=INTERPRETER, effort="fast", **one_weight)
    assert_about_equal(found, expected)
    assert log.panels

    for call in (partial(analyze, source, "nvfp4"), partial(diff, source, found.path)):
        reports = on_both(worker, partial(call, **one_weight, **FEW), INTERPRETER)[:2]
        assert_same_rows(*reports, "sqnr", "kl")
