"""Exports to compressed-tensors, as transformers loads them, and what every export refuses."""

import itertools
import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import fewbits
from fewbits import Plan, export
from fewbits._cli import run
from fewbits._ops.slabs import quantize_slab
from fewbits._targets.compressed_tensors import entries
from tests.support import TINY_LLAMA, block, gaussian, output_of
from tests.support.language_models import CT, edited_llama, loaded, original, random_model, simulated, tokens_of
from tests.support.runtimes import TRANSFORMERS, runs_in

Q, DOWN = "model.layers.0.self_attn.q_proj.weight", "model.layers.1.mlp.down_proj.weight"
PROJECTIONS = [name for name in load_file(TINY_LLAMA / "model.safetensors") if name.endswith("_proj.weight")]


def assert_same_weights(actual, expected, tolerance):
    for name, weight in expected.named_parameters():
        torch.testing.assert_close(actual.get_parameter(name), weight, rtol=tolerance, atol=0, msg=name)


@pytest.mark.parametrize(
    "scheme", ["mxfp4", "mxfp4:scale=search", "nvfp4", "mxfp8", "int4", "int4:block=64", "int8:block=row", "fp8_e4m3"]
)
@runs_in(TRANSFORMERS, lambda case: ("llama", case.scheme))
def test_transformers_decodes_what_we_simulate(tmp_path, text, scheme):
    model = loaded(export(TINY_LLAMA, scheme, tmp_path / "out", target=CT).path)
    expected, tokens = simulated(TINY_LLAMA, scheme, fuses=True, searches=True), tokens_of(TINY_LLAMA, text)
    # transformers rounds NVFP4 to bfloat16, and integers to their scale's dtype.
    assert_same_weights(model, expected, {"nvfp4": 2**-7, "int4": 2**-11}.get(scheme.partition(":")[0], 0))
    logits, unquantized = expected(tokens).logits, original(TINY_LLAMA)(tokens).logits
    assert (model(tokens).logits - logits).norm() < 0.05 * (unquantized - logits).norm()


def test_a_mix_loads_from_shards(tmp_path):
    by_part = {"self_attn": "nvfp4", "o_proj": "int8", "mlp": "mxfp4", "down_proj": "int4", "2.mlp.down": None}
    schemes = {name: [scheme for part, scheme in by_part.items() if part in name][-1] for name in PROJECTIONS}
    folder = export(TINY_LLAMA, Plan(schemes=schemes), tmp_path / "out", target=CT, shard_size=150_000).path
    assert len(list(folder.glob("*-of-00003.safetensors"))) == 3
    assert_same_weights(loaded(folder), simulated(TINY_LLAMA, schemes, fuses=True, searches=True), 2**-6)


def test_integers_of_several_widths_and_blocks_load(tmp_path):
    by_part = {"self_attn": "int4:block=128", "o_proj": "int8:block=row", "mlp": "int4"}
    schemes = {name: [scheme for part, scheme in by_part.items() if part in name][-1] for name in PROJECTIONS}
    folder = export(TINY_LLAMA, Plan(schemes=schemes), tmp_path / "out", target=CT).path
    assert_same_weights(loaded(folder), simulated(TINY_LLAMA, schemes, fuses=True, searches=True), 2**-6)


def test_experts_get_one_format_that_transformers_reads(tmp_path):
    source = random_model(
        tmp_path / "source", "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64
    )
    chosen = fewbits.plan(fewbits.analyze(source, ["nvfp4", "int4", "int8"]), bits=5.5, target=CT)
    assert (
        {scheme for name, scheme in chosen.schemes.items() if "experts" in name}
        == {"int4"}
        < {*chosen.schemes.values()}
    )
    written = export(source, chosen, tmp_path / "out", target=CT)
    stacks = (model.model.layers[1].mlp.experts.down_proj for model in (original(source), loaded(written.path)))
    assert fewbits.compare(*stacks).sqnr > 19 and written.loading.is_checked
    assert "it is for vLLM" in export(source, "nvfp4", tmp_path / "for-vllm", target=CT).loading.detail


@pytest.mark.parametrize("scheme", ["int4", "int4:scale=search", "int8", "int8:block=row,scale=search"])
def test_a_bfloat16_holds_the_scales_of_integers_at_little_cost(tmp_path, scheme):
    weight = gaussian(64, 128) * np.logspace(-4, 2, 64, dtype=np.float32)[:, None]
    folder = export({"a.weight": weight}, scheme, tmp_path / "out").path
    scales = load_file(folder / "model.safetensors")["a.weight_scale"].float()
    assert torch.equal(scales, scales.bfloat16().float())
    assert fewbits.diff({"a.weight": weight}, folder).rows[0]["sqnr"] > fewbits.measure(weight, scheme).sqnr - 0.3


def test_fixed_bytes(tmp_path):
    export({"a.weight": block(0.5, 1, 1.5, 2, 3, 4, 6)[None]}, "mxfp4", tmp_path / "mx", target=CT)
    stored = load_file(tmp_path / "mx" / "model.safetensors")
    assert (stored["a.weight_packed"][0, :4].tolist(), stored["a.weight_scale"].tolist()) == ([33, 67, 101, 7], [[127]])
    weights = {"q_proj.weight": block(1)[None], "k_proj.weight": block(5376)[None], "o_proj.weight": block(2688)[None]}
    stored = load_file(export(weights, "nvfp4", tmp_path / "nv", target=CT).path / "model.safetensors")
    assert [stored[f"{name}_global_scale"].tolist() for name in weights] == [[0.5], [0.5], [1.0]]


@pytest.mark.parametrize(
    ("scheme", "part"),
    [
        *itertools.product(["fp8_e4m3", "int4", "nvfp4"], ["codes", "scales"]),
        ("uint4", "zero points"),
    ],
)
def test_a_writer_that_spoils_a_part_is_caught(tmp_path, monkeypatch, scheme, part):
    def spoiled(*arguments):
        arrays = to_bytes(*arguments)
        if len(arrays) > 1:
            number = ["codes", "scales", "zero points"].index(part)
            arrays[number] = np.roll(arrays[number], 1)
        return arrays

    to_bytes = entries._to_bytes
    monkeypatch.setattr(entries, "_to_bytes", spoiled)
    with pytest.raises(fewbits.VerificationError, match="reads back differently"):
        export(TINY_LLAMA, scheme, tmp_path / "out", target=CT)


def test_a_tensor_scale_that_is_a_millionth_off_is_caught(tmp_path, monkeypatch):
    def spoiled(tensor, inputs):
        if encoding := tensor.encoding:
            tensor = tensor._replace(encoding=encoding._replace(tensor_scale=encoding.tensor_scale * 1.000001))
        return entries.entries_of(tensor, inputs)

    monkeypatch.setattr("fewbits._targets.compressed_tensors.layout.entries_of", spoiled)
    with pytest.raises(fewbits.VerificationError, match="reads back differently"):
        export({"a.weight": gaussian(8, 64)}, "nvfp4", tmp_path / "out", target=CT)


@pytest.mark.parametrize(
    "scheme",
    [
        "mxfp4",
        "nvfp4",
        "mxfp8",
        "int4",
        "uint4",
        "int8",
        "int8:block=row",
        "fp8_e4m3",
        "fp8_e4m3:block=tensor",
        "fp8_e4m3:block=128x128",
    ],
)
def test_reading_back_does_not_quantize_again(tmp_path, monkeypatch, scheme):
    def counting(slab, *arguments):
        quantized_rows.append(len(slab.data))
        return quantize_slab(slab, *arguments)

    quantized_rows = []
    monkeypatch.setattr("fewbits._checkpoints.quantizing.quantize_slab", counting)
    export({"a.weight": gaussian(384, 256)}, scheme, tmp_path / "out", target=CT)
    assert sum(quantized_rows) == 384


def test_a_model_needs_no_generation_config(tmp_path):
    source = random_model(tmp_path / "source")
    (source / "generation_config.json").unlink()
    assert export(source, "int8", tmp_path / "out").loading.is_checked


def test_the_tokenizer_and_chat_template_come_along(tmp_path):
    source = edited_llama(tmp_path / "source")
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    (source / "training_args.bin").write_text("not wanted")
    written = export(source, "mxfp4", tmp_path / "out", target=CT)
    expected = {p.name for p in source.iterdir()} - {"training_args.bin"} | {"README.md"}
    assert {p.name for p in written.path.iterdir()} == expected
    tokenizer = transformers.AutoTokenizer.from_pretrained(written.path)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "hi!"
    assert isinstance(written, fewbits.Exported)
    assert "weights only" in str(written) and (written.tensors, written.bits, written.kl) == (21, 4.25, None)


def test_routers_and_heads_are_kept_unless_named(tmp_path):
    weights = {f"{name}.weight": gaussian(8, 32) for name in ("embed_tokens", "mlp.gate", "mlp.up_proj", "lm_head")}
    for number, (include, expected) in enumerate(
        [(None, ["mlp.up_proj"]), (["*", "lm_head.weight"], ["lm_head", "mlp.up_proj"])]
    ):
        stored = load_file(
            export(weights, "mxfp4", tmp_path / str(number), target=CT, include=include).path / "model.safetensors"
        )
        assert sorted(name.removesuffix(".weight_packed") for name in stored if "packed" in name) == expected


@pytest.mark.parametrize("target", [CT, "gguf"])
def test_without_text_there_is_no_torch(tmp_path, target):
    program = f"""
import os, sys
sys.modules.update(torch=None, transformers=None)
from fewbits._cli import run
arguments = ["quantize", {str(TINY_LLAMA)!r}, "--bits", "5", "--target", {target!r}, "-o", "out"]
os.chdir({str(tmp_path)!r})
sys.stderr = sys.stdout
print(run([*arguments, "--text", os.__file__]), run(arguments))
"""
    lines = output_of(program).splitlines()
    assert lines[0].endswith("install fewbits with its [torch] extra") and lines[-1] == "2 0"


@pytest.mark.parametrize("target", [CT, "gguf"])
def test_a_writer_that_swaps_nibbles_is_caught(tmp_path, monkeypatch, capsys, target):
    from fewbits._targets.gguf import layout as gguf_file

    def swapping(*arguments):
        first, *others = encode(*arguments)
        return [first << 4 | first >> 4 if first.dtype == np.uint8 else first, *others]

    writer = gguf_file if target == "gguf" else entries
    encode = writer._to_bytes
    monkeypatch.setattr(writer, "_to_bytes", swapping)
    assert run(["quantize", str(TINY_LLAMA), "-f", "mxfp4", "--target", target, "-o", str(tmp_path / "out")]) == 1
    assert "reads back differently" in capsys.readouterr().err and not list(tmp_path.iterdir())


def plan_with(**changes):
    return Plan(schemes=dict.fromkeys(PROJECTIONS, "mxfp4") | changes)


@pytest.mark.parametrize(
    ("wanted", "target", "cause"),
    [
        ("nf4", CT, "cannot hold nf4; it takes mxfp4"),
        ("mxfp8", "gguf", "cannot hold mxfp8_e4m3"),
        ("mxfp4:block=16", CT, "the block must be 32"),
        ("int4:block=256", CT, "multiple of 256 values for int4:block=256, not of"),
        (plan_with(**{DOWN: "int4:block=128"}), CT, f"{DOWN}: .* multiple of 128 values .*, not of 192"),
        ("mxfp4", "onnx", "valid ones: compressed-tensors, gguf"),
        (plan_with(**{Q: "nvfp4"}), CT, "runtimes fuse"),
        (plan_with(**{"h.0.c_fc.weight": "mxfp4"}), CT, "another model.* has no h.0.c_fc.weight"),
        (Plan(schemes={Q: "mxfp4"}), CT, "another model.* lacks"),
        (Plan(schemes=plan_with().schemes, shapes={Q: (64, 64)}), CT, r"another model.* of shape \(64, 64\)"),
        (plan_with(**{"model.embed_tokens.weight": "mxfp4"}), CT, "not the weight of a linear layer"),
    ],
)
def test_what_a_target_cannot_hold_is_refused(tmp_path, wanted, target, cause):
    with pytest.raises(ValueError, match=cause):
        export(TINY_LLAMA, wanted, tmp_path / "out", target=target)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [DOWN, "model.norm.weight"])
def test_non_finite_weights_are_refused_before_calibration(tmp_path, text, monkeypatch, name):
    monkeypatch.setattr("fewbits._engines.transformers.stream.LayerStream", None)
    source = edited_llama(tmp_path / "source", lambda weights: weights[name].view(-1)[5:6].fill_(torch.inf))
    with pytest.raises(ValueError, match=f"{name} holds NaN or infinity"):
        export(source, "mxfp4", tmp_path / "out", target=CT, text=text)
    assert not (tmp_path / "out").exists()


def test_an_occupied_output_is_left_alone_and_an_empty_folder_is_used(tmp_path):
    (tmp_path / "mine").write_text("mine")
    for path, target in ((tmp_path, CT), (tmp_path / "mine", CT), (tmp_path / "mine", "gguf")):
        with pytest.raises(FileExistsError, match="never overwritten"):
            export(TINY_LLAMA, "mxfp4", path, target=target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    (tmp_path / "empty").mkdir()
    export(TINY_LLAMA, "mxfp4", tmp_path / "empty", target=CT)
    assert "quantization_config" in json.loads((tmp_path / "empty" / "config.json").read_text())


@pytest.mark.parametrize(("scheme", "target"), [("int4:block=128", CT), ("nvfp4", "gguf")])
def test_rows_that_are_not_whole_blocks_are_kept_and_listed(tmp_path, scheme, target):
    source = random_model(tmp_path / "source", hidden_size=768, intermediate_size=96)
    written = export(source, scheme, tmp_path / "out", target=target)
    unchanged = {
        row["name"] for row in fewbits.diff(source, written.path, include="*_proj.weight").rows if row["exact"]
    }
    (kept,) = (kept for kept in written.kept if "not of 96" in kept.reason)
    assert unchanged == set(kept.names) == {f"model.layers.{layer}.mlp.down_proj.weight" for layer in (0, 1)}
    assert f"{kept.share:.1%}  {target} needs rows" in str(written) and max(map(len, str(written).splitlines())) <= 80


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4:rounding=stochastic"])
def test_a_large_tensor_has_the_bytes_of_a_whole_one(tmp_path, scheme):
    np.savez(tmp_path / "large.npz", **{"a.weight": (weight := gaussian(5001, 1024))})
    in_slabs, whole = (
        export(source, scheme, tmp_path / name, target=CT).path / "model.safetensors"
        for name, source in (("file", tmp_path / "large.npz"), ("memory", {"a.weight": weight}))
    )
    assert in_slabs.read_bytes() == whole.read_bytes()
    if scheme == "nvfp4":
        expected = fewbits.quantize(weight, "nvfp4:scale=search").codes
        np.testing.assert_array_equal(load_file(in_slabs)["a.weight_packed"], expected)


@pytest.mark.parametrize(
    ("scheme", "width", "way_out"),
    [
        ("int4:block=128", 192, "Use int4:block=64,"),
        ("fp8_e4m3:block=128x128", 192, "Use fp8_e4m3:block=row,"),
        ("mxfp4", 48, "Choose another format"),
    ],
)
def test_a_block_that_leaves_much_unquantized_is_refused(tmp_path, scheme, width, way_out):
    weights = {"mlp.up_proj.weight": gaussian(384, width), "mlp.down_proj.weight": gaussian(width, 128)}
    with pytest.raises(ValueError, match=f"up_proj.weight, 75% of the weights: .* not of {width}.*{way_out}"):
        export(weights, scheme, tmp_path / "out")
    assert export(weights, scheme, tmp_path / "out", exclude="*.up_proj").tensors == 1
    weights["mlp.up_proj.weight"] = gaussian(2, width)
    assert export(weights, scheme, tmp_path / "other").kept[0].names == ["mlp.up_proj.weight"]
