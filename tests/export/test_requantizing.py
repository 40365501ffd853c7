"""FP8 and MXFP4 releases as sources, against the same models decoded by hand or by transformers."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from fewbits import analyze, diff, export
from fewbits._checkpoints import open_source
from fewbits._checkpoints.unquantized import as_unquantized
from tests.support.families import load_family, logits_of, save_family
from tests.support.language_models import CT, edit_json
from tests.support.llama_cpp import types_of

FEW = {"samples": 2, "seq_len": 32}


def fp8_tiles(name, weight):
    rows, columns = weight.shape
    scales = (1 + torch.rand(-(-rows // 128), -(-columns // 128))) * weight.abs().max().float() / 448
    spread = scales.kron(torch.ones(128, 128))[:rows, :columns]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * spread


def fp8_rows(name, weight):
    scales = weight.abs().amax(1, keepdim=True) / 440
    codes, module = (weight / scales).to(torch.float8_e4m3fn), name.removesuffix(".weight")
    parts = {name: codes, f"{name}_scale": scales, f"{module}.input_scale": torch.ones(1)}
    if module.endswith("k_proj"):
        parts[module.replace("k_proj", "k_scale")] = torch.ones(1)
    return parts, codes.float() * scales.float()


def mxfp4_experts(name, weight):
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales)


TILES = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
RELEASES = {
    "fp8": ("qwen3", "_proj.weight", fp8_tiles, TILES),
    "fp8-experts": ("qwen3_moe", "_proj.weight", fp8_tiles, TILES),
    "compressed-tensors": ("llama", "_proj.weight", fp8_rows, {"quant_method": CT, "format": "float-quantized"}),
    "mxfp4": ("gpt_oss", ("gate_up_proj", "down_proj"), mxfp4_experts, {"quant_method": "mxfp4"}),
}


def release(folder, kind):
    """The release, and its decoded twin."""
    family, suffix, encode, options = RELEASES[kind]
    twin = save_family(folder / "twin", family, torch.bfloat16, intermediate_size=192)
    source = shutil.copytree(twin, folder / "release")
    stored, decoded = {}, {}
    for name, weight in load_file(twin / "model.safetensors").items():
        parts, values = encode(name, weight) if name.endswith(suffix) else ({name: weight}, weight)
        stored |= parts
        decoded[name] = values.bfloat16().contiguous().clone()
    save_file(stored, source / "model.safetensors", {"format": "pt"})
    save_file(decoded, twin / "model.safetensors", {"format": "pt"})
    edit_json(source / "config.json", quantization_config=options)
    return source, twin


@pytest.mark.each_value
@pytest.mark.parametrize("calibrates", [False, True])
@pytest.mark.parametrize("kind", RELEASES)
def test_an_export_equals_that_of_the_decoded_model(tmp_path, text, kind, calibrates):
    options = {"target": CT, "exclude": "*o_proj*", "text": text if calibrates else None, **FEW}
    sources = release(tmp_path, kind)
    ours, theirs = (export(source, "int4:block=32", f"{source}-out", **options) for source in sources)
    for file in ("model.safetensors", "config.json"):
        assert (ours.path / file).read_bytes() == (theirs.path / file).read_bytes()
    assert ours.loading.is_checked and logits_of(load_family(ours.path, RELEASES[kind][0])).isfinite().all()
    notes, is_larger = " ".join(ours.notes), ours.nbytes > sum(file.stat().st_size for file in sources[0].iterdir())
    assert "quantized again" in notes and ("larger than its source" in notes) == is_larger == (kind == "mxfp4")


@pytest.mark.parametrize("wanted", [{"scheme_or_plan": "mxfp4"}, {"size": "1GB"}])
def test_a_gguf_keeps_the_values_of_mxfp4_experts(tmp_path, wanted):
    source, twin = release(tmp_path, "mxfp4")
    written = export(source, path=tmp_path / "out.gguf", **wanted)
    experts = [row for row in diff(twin, written.path).rows if row["name"].endswith(("gate_up_proj", "down_proj"))]
    assert experts and all(row["exact"] for row in experts)
    assert {kind for name, kind in types_of(written.path).items() if name.endswith("exps.weight")} == {"MXFP4"}


@pytest.mark.quick_cases("mxfp4")
@pytest.mark.parametrize("kind", ["fp8-experts", "mxfp4"])
def test_analyze_and_diff_run_a_release(tmp_path, text, kind):
    sources = release(tmp_path, kind)
    ours, theirs = (analyze(source, "int4", text=text, **FEW).totals[0]["kl"] for source in sources)
    assert ours == pytest.approx(theirs, rel=0.01)
    written = export(sources[0], "int4:block=32", tmp_path / "out", target=CT).path
    # The release rounds its activations too, which its plain twin does not.
    ours, theirs = (diff(source, written, text=text, exclude="activations", **FEW).kl for source in sources)
    assert ours == pytest.approx(theirs, rel=0.01)


def test_another_process_gets_the_same_tensors(tmp_path):
    plain = as_unquantized(open_source(release(tmp_path, "compressed-tensors")[0]))
    assert not plain.is_quantized and "quantization_config" not in json.dumps(plain.config)
    assert [t[:3] for t in pickle.loads(pickle.dumps(plain)).tensors] == [t[:3] for t in plain.tensors]


@pytest.mark.parametrize("extra", ["fc.qweight", "fc.weight", "rotation"])
def test_a_release_that_is_not_wholly_decoded_is_refused(tmp_path, extra):
    source = release(tmp_path, "fp8")[0]
    if extra == "rotation":
        edit_json(source / "config.json", quantization_config=TILES | {"rotation_config": {"block_size": 32}})
    else:
        tensors = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
        save_file(tensors | {extra: torch.ones(8, 8, dtype=torch.int8)}, source / "model.safetensors")
    with pytest.raises(ValueError, match="already quantized"):
        export(source, "mxfp4", tmp_path / "out", target=CT)
