"""GGUF, ONNX and torch's pickles, each written by its own library."""

import json
import os
import shutil
import zipfile

import gguf
import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from safetensors.torch import load_file

from fewbits import analyze, diff, export, measure
from fewbits._checkpoints import open_source
from tests.support import TINY_LLAMA, gaussian
from tests.support.language_models import random_model, simulated
from tests.support.llama_cpp import llama

WEIGHTS = load_file(TINY_LLAMA / "model.safetensors")


def values_in(source):
    """Read a few rows at a time, as a large tensor would be."""
    tensors = (tensor for tensor in open_source(source).tensors if not tensor.dtype.startswith("packed"))
    return {t.name: np.concatenate([t.rows(*rows).widened() for rows in t.slabs(values=100).bounds]) for t in tensors}


def write_gguf(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "other", **options)
    writer.add_array("words", ["a", "é"])
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_gguf_in_every_common_type_and_split(tmp_path):
    kinds = [
        gguf.GGMLQuantizationType[name] for name in ("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q8_0", "MXFP4")
    ]
    tensors = {f"blk.0.{kind.name}_exps.weight": (gguf.quantize(gaussian(3, 5, 64), kind), kind) for kind in kinds}
    for name, size in (("Q4_K", 144), ("Q6_K", 210), ("IQ4_NL", 18)):
        tensors[name] = (
            np.random.default_rng(0).integers(0, 64, (4, 2 * size), np.uint8),
            gguf.GGMLQuantizationType[name],
        )
    write_gguf(tmp_path / "é.gguf", tensors, split_max_tensors=4)
    found = values_in(tmp_path)
    for name, stored in tensors.items():
        np.testing.assert_array_equal(found[name], gguf.dequantize(*stored))
    assert [row["axis"] for row in analyze(tmp_path, "int8").rows] == [1] * 3 + [2] * 8
    (tmp_path / "é-00003-of-00003.gguf").unlink()
    with pytest.raises(FileNotFoundError, match="lacks the shard é-00003"):
        analyze(tmp_path)


def test_a_gguf_is_compared_under_transformers_names_and_order(tmp_path):
    path = export(TINY_LLAMA, "nvfp4", tmp_path / "out.gguf", include="*_proj").path
    expected = {name: measure(weight, "nvfp4:scale=search").sqnr for name, weight in WEIGHTS.items() if "_proj" in name}
    report = diff(TINY_LLAMA, path)
    assert {row["name"]: row["sqnr"] for row in report.rows if not row["exact"]} == pytest.approx(expected, abs=1e-4)
    assert (len(report.rows), report.skipped, len(diff(path, TINY_LLAMA).rows)) == (len(WEIGHTS), [], len(WEIGHTS))
    assert diff(path, path).rows[0]["name"].startswith("blk.0")


def test_auditing_llama_quantize(tmp_path, text):
    source, ours = random_model(tmp_path / "source", hidden_size=256, intermediate_size=256), tmp_path / "q8.gguf"
    export(source, "int8", ours, target="gguf")
    llama("llama-quantize", "--allow-requantize", ours, tmp_path / "q4.gguf", "Q4_K_M")
    report = diff(source, tmp_path / "q4.gguf", text=text, samples=2, seq_len=32)
    assert all(20 < row["sqnr"] < 40 for row in report.rows if "_proj" in row["name"]) and 0 < report.kl < 1


def write_onnx(path, initializers, nodes, outputs=(), external=False):
    protos = [numpy_helper.from_array(np.asarray(array), name) for name, array in initializers.items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    model = helper.make_model(
        helper.make_graph(nodes, "graph", [], results, protos), opset_imports=[helper.make_opsetid("", 24)]
    )
    expected = dict(zip(outputs, ReferenceEvaluator(model).run(None, {}), strict=True)) if outputs else {}
    onnx.save(model, path, save_as_external_data=external, location="weights.data", size_threshold=0)
    return expected


@pytest.mark.parametrize("external", [False, True])
def test_onnx_weights_are_blocked_along_their_inputs(tmp_path, external):
    weights = {"a": gaussian(64, 40), "b": gaussian(8, 64, dtype=ml_dtypes.bfloat16), "c": gaussian(4, 32, 3, 3)}
    nodes = [
        helper.make_node("MatMul", ["x", "a"], ["y"]),
        helper.make_node("Gemm", ["y", "b"], ["z"], transB=1),
        helper.make_node("Conv", ["z", "c"], ["out"]),
    ]
    (tmp_path / "onnx").mkdir()
    write_onnx(tmp_path / "onnx" / "model.onnx", weights, nodes, external=external)
    expected = [
        measure(weight, "mxfp4", axis=axis).sqnr for weight, axis in zip(weights.values(), (0, 1, 1), strict=True)
    ]
    assert [row["sqnr"] for row in analyze(tmp_path, "mxfp4").rows] == expected


@pytest.mark.parametrize("external", [False, True])
def test_onnx_quantized_weights_are_decoded(tmp_path, external):
    codes, scales = (gaussian(7, 33) * 2).round().clip(-6, 6), lambda *shape: np.abs(gaussian(*shape, seed=1)) + 0.1
    stored = {
        "a_quantized": (codes + 9).astype("u1"), "a_scale": np.float32(0.1), "a_zero_point": np.uint8(9),
        "b_codes": codes.astype("i1"), "b_scale": scales(7),
        "c_codes": codes.astype(ml_dtypes.int4), "c_scale": scales(2, 33), "c_zero": np.ones((2, 33), ml_dtypes.int4),
        "d_codes": codes.astype(ml_dtypes.float4_e2m1fn), "d_scale_codes": scales(7, 3).astype(ml_dtypes.float8_e4m3fn),
        "d_global": np.float32(0.5),
    }  # fmt: skip
    nodes = [
        helper.make_node("DequantizeLinear", ["a_quantized", "a_scale", "a_zero_point"], ["a"]),
        helper.make_node("DequantizeLinear", ["b_codes", "b_scale"], ["b"], axis=0),
        helper.make_node("DequantizeLinear", ["c_codes", "c_scale", "c_zero"], ["c"], axis=0, block_size=4),
        helper.make_node("DequantizeLinear", ["d_scale_codes", "d_global"], ["d_scale"]),
        helper.make_node("DequantizeLinear", ["d_codes", "d_scale"], ["d"], axis=1, block_size=16),
    ]
    expected = write_onnx(tmp_path / "model.onnx", stored, nodes, "abcd", external)
    np.testing.assert_equal(values_in(tmp_path / "model.onnx"), expected)


def test_onnx_codes_and_scales_are_never_weights(tmp_path):
    stored = {
        "w_quantized": np.ones((4, 3), "i1"),
        "w_scale": np.float32([1, 2, 3]),
        "v": np.ones((4, 2, 16), "u1"),
        "s": gaussian(4, 2),
    }
    nodes = [
        helper.make_node("MatMulInteger", ["x", "w_quantized"], ["y"]),
        helper.make_node("MatMulNBits", ["y", "v", "s"], ["z"]),
    ]
    write_onnx(tmp_path / "model.onnx", stored, nodes)
    np.testing.assert_equal(values_in(tmp_path), {"w": np.tile([1, 2, 3], (4, 1))})


def test_onnx_external_data_that_is_cut_missing_or_outside(tmp_path):
    write_onnx(path := tmp_path / "model.onnx", {"w": gaussian(4, 32)}, [], external=True)
    os.truncate(tmp_path / "weights.data", 100)
    with pytest.raises(ValueError, match=r"weights\.data is cut short"):
        analyze(path)
    (tmp_path / "weights.data").unlink()
    with pytest.raises(FileNotFoundError, match=r"weights\.data is missing"):
        analyze(path)
    path.write_bytes(path.read_bytes().replace(b"weights.data", b"../ghts.data"))
    with pytest.raises(ValueError, match="outside its folder"):
        analyze(path)


@pytest.mark.parametrize("kind", ["plain", "legacy", "training", "strided", "rezipped", "sharded"])
def test_torch_checkpoints(tmp_path, kind):
    path, weights = tmp_path / "pytorch_model.bin", {name: weight.clone() for name, weight in WEIGHTS.items()}
    weights["model.norm.weight"] = torch.cat([weights["model.norm.weight"]] * 2)[128:]
    if kind == "strided":
        weights = {name: weight.t().contiguous().t() for name, weight in weights.items()}
    saved = (
        {"state_dict": weights, "optimizer": {"moment": torch.ones(9, 9)}, "step": 3} if kind == "training" else weights
    )
    torch.save(saved, path, _use_new_zipfile_serialization=kind != "legacy")
    if kind == "rezipped":
        with (
            zipfile.ZipFile(path.rename(tmp_path / "old")) as old,
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new,
        ):
            for name in old.namelist():
                new.writestr(name, old.read(name))
    if kind == "sharded":
        path.rename(tmp_path / "part.bin")
        (tmp_path / "pytorch_model.bin.index.json").write_text(
            json.dumps({"weight_map": dict.fromkeys(weights, "part.bin")})
        )
    report = diff(TINY_LLAMA, tmp_path)
    assert (report.totals[0]["exact"], len(report.rows), report.skipped) == (True, len(WEIGHTS), [])
    assert all(tensor.is_mapped for tensor in open_source(tmp_path).tensors) == (
        kind in ("plain", "training", "sharded")
    )


def test_a_pickled_model_runs_on_text(tmp_path, text):
    source = shutil.copytree(TINY_LLAMA, tmp_path / "source", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(simulated(TINY_LLAMA, {}).bfloat16().state_dict(), source / "pytorch_model.bin")
    assert (
        len({analyze(each, "mxfp4", text=text, samples=2, seq_len=16).totals[0]["kl"] for each in (source, TINY_LLAMA)})
        == 1
    )


@pytest.mark.parametrize("is_zipped", [False, True])
def test_a_pickle_that_would_run_code_is_refused(tmp_path, monkeypatch, is_zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save(
        {"w": torch.ones(2, 32), "x": MakesAFolder()}, tmp_path / "model.pt", _use_new_zipfile_serialization=is_zipped
    )
    with pytest.raises(ValueError, match=r"model\.pt would run code \(\w+\.mkdir\)"):
        analyze(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()
