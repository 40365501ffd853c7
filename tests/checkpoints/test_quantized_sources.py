"""Checkpoints that other tools have quantized, against those tools' own decoders."""

import json

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from fewbits import Report, analyze, diff, export
from fewbits._cli import run
from tests.checkpoints.test_foreign_files import values_in
from tests.support import TINY_LLAMA, gaussian
from tests.support.language_models import CT, divergence, edited_llama, loaded, original, tokens_of


def written(folder, tensors, **quantization):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization} if quantization else {}))
    return folder


def by_compressed_tensors(folder, scheme):
    """The tiny Llama, with minimum and maximum for an observer."""
    model = original(TINY_LLAMA)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group": scheme}, ignore=["lm_head"]))
    arguments = scheme.weights
    for module in (module for module in model.modules() if hasattr(module, "weight_scale")):
        groups = module.weight.view(*module.weight_scale.shape[: 2 if module.weight_scale.ndim > 1 else 1], -1)
        if hasattr(module, "weight_global_scale"):
            module.weight_global_scale.data = generate_gparam(groups.min(), groups.max())
        scale, zero_point = calculate_qparams(
            groups.amin(-1), groups.amax(-1), arguments, getattr(module, "weight_global_scale", None)
        )
        module.weight_scale.data = scale.to(module.weight_scale.dtype)
        if not arguments.symmetric:
            module.weight_zero_point.data = zero_point
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


@pytest.mark.parametrize(
    "scheme",
    [
        *(
            preset_name_to_scheme(name, ["Linear"])
            for name in ("NVFP4A16", "MXFP4A16", "MXFP8A16", "W8A8", "FP8_DYNAMIC")
        ),
        *(
            QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments))
            for arguments in ({"num_bits": 4, "group_size": 32, "symmetric": False}, {"num_bits": 8, "type": "float"})
        ),
    ],
)
def test_compressed_tensors(tmp_path, scheme):
    folder = by_compressed_tensors(tmp_path, scheme)
    ours, theirs = values_in(folder), loaded(folder)
    assert ours.keys() == dict(original(TINY_LLAMA).named_parameters()).keys()
    for name, values in ours.items():
        np.testing.assert_allclose(values, theirs.get_parameter(name), rtol=2**-7)
    assert all(row["exact"] or row["sqnr"] > 17 for row in diff(TINY_LLAMA, folder).rows)


@pytest.mark.parametrize(("bits", "has_zero_points"), [(4, False), (4, True), (8, False)])
@pytest.mark.parametrize(("groups", "scale_dtype"), [(4, torch.float16), (1, torch.float16), (1, torch.float32)])
def test_every_packed_integer_with_scales_of_either_sign(tmp_path, bits, has_zero_points, groups, scale_dtype):
    rows, columns, half = 13, 64, 1 << (bits - 1)
    codes = (torch.arange(rows * columns).view(rows, columns) * 7 % (2 * half) - half).to(torch.int8)
    scales = torch.from_numpy(gaussian(rows, groups)).to(scale_dtype)
    scales[0, 0] = 0
    zero_points = torch.zeros(rows, groups)
    parts = {"packed": pack_to_int32(codes, bits), "scale": scales, "shape": torch.tensor([rows, columns])}
    if has_zero_points:
        zero_points = (torch.arange(rows * groups).view(rows, groups) * 5 % 16 - 8).to(torch.int8)
        parts["zero_point"] = pack_to_int32(zero_points, bits, packed_dim=0)
    folder = written(tmp_path, {f"a.weight_{part}": tensor for part, tensor in parts.items()})
    expected = (codes.view(rows, groups, -1).float() - zero_points[..., None]) * scales[..., None].float()
    np.testing.assert_array_equal(values_in(folder)["a.weight"], expected.view(rows, columns))


@pytest.mark.parametrize("grid", [(1, 1), (256, 1), (2, 2)])
def test_every_fp8_code_in_tiles_that_divide_the_weight(tmp_path, grid):
    codes = (torch.arange(256)[:, None] + torch.arange(256)).to(torch.uint8).view(torch.float8_e4m3fn)
    scales = torch.from_numpy(gaussian(*grid))
    folder = written(tmp_path, {"a.weight": codes, "a.weight_scale": scales})
    expected = codes.float() * torch.kron(scales, torch.ones(256 // grid[0], 256 // grid[1]))
    np.testing.assert_array_equal(values_in(folder)["a.weight"], expected)


def test_modelopt_nvfp4(tmp_path):
    weight = torch.from_numpy(gaussian(24, 64))
    theirs = NVFP4Tensor.to_nvfp4(weight, 16, per_tensor_amax_to_scale(weight.abs().max()))
    parts = {
        "weight": theirs.qdata,
        "weight_scale": theirs.scale,
        "weight_scale_2": theirs.per_tensor_scale,
        "input_scale": torch.ones(()),
    }
    ours = values_in(written(tmp_path, {f"fc.{name}": part for name, part in parts.items()}))
    assert list(ours) == ["fc.weight"]
    np.testing.assert_allclose(ours["fc.weight"], theirs.dequantize(torch.float32), rtol=1e-6)


def test_gpt_oss(tmp_path):
    torch.manual_seed(0)
    tensors, expected = {}, {}
    for name, (outputs, inputs) in {"mlp.experts.gate_up_proj": (128, 32), "mlp.experts.down_proj": (32, 64)}.items():
        blocks = torch.randint(256, (3, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 130, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales, f"{name}_bias": torch.ones(3, outputs)}
        expected |= {
            name: convert_moe_packed_tensors(blocks, scales).float().numpy(),
            f"{name}_bias": np.ones((3, outputs)),
        }
    np.testing.assert_equal(values_in(written(tmp_path, tensors, quant_method="mxfp4")), expected)
    report = analyze(tmp_path, "mxfp4")
    assert [(row["axis"], row["exact"]) for row in report.rows] == [(1, True)] * 2
    assert {entry["reason"] for entry in report.skipped} == {"a stack of biases"}


def test_stacked_experts_with_their_inputs_last():
    stacks = {"mlp.experts.gate_up_proj": gaussian(3, 128, 32), "mlp.experts.down_proj": gaussian(3, 32, 64)}
    assert [row["axis"] for row in analyze(stacks, "mxfp4").rows] == [2, 2]


def test_fp8_in_tiles_that_do_not_divide_the_weight(tmp_path):
    codes, scales = torch.from_numpy(gaussian(200, 130)).to(torch.float8_e4m3fn), torch.tensor([[1.0, 2], [3, 4]])
    written(
        tmp_path, {"fc.weight": codes, "fc.weight_scale_inv": scales}, quant_method="fp8", weight_block_size=[128, 128]
    )
    np.testing.assert_equal(
        values_in(tmp_path), {"fc.weight": (codes.float() * scales.kron(torch.ones(128, 128))[:200, :130]).numpy()}
    )


def test_layouts_that_we_cannot_decode_are_never_taken_for_weights(tmp_path):
    gptq = {
        "fc.qweight": torch.ones(8, 32, dtype=torch.int32),
        "fc.scales": torch.ones(2, 32),
        "embed.weight": torch.ones(4, 32),
    }
    report = analyze(written(tmp_path, gptq, quant_method="gptq"), "mxfp4")
    assert [row["name"] for row in report.rows] == ["embed.weight"] and "cannot decode" in report.notes[0]
    with pytest.raises(ValueError, match="already quantized"):
        export(tmp_path, "mxfp4", tmp_path / "out", target=CT)
    written(
        tmp_path,
        {
            "fc.weight_packed": torch.ones(4, 16, dtype=torch.uint8),
            "fc.weight_scale": torch.ones(4, 3, dtype=torch.uint8),
        },
    )
    with pytest.raises(ValueError, match=r"cannot decode fc\.weight"):
        analyze(tmp_path)


def test_an_audit_by_kl_is_a_gate(tmp_path, text, capsys):
    folder = by_compressed_tensors(tmp_path / "theirs", preset_name_to_scheme("MXFP4A16", ["Linear"]))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((TINY_LLAMA / name).read_bytes())
    expected = divergence(original(TINY_LLAMA), loaded(folder), tokens_of(TINY_LLAMA, text, count=6))
    command = ["diff", str(TINY_LLAMA), str(folder), "--text", str(text), "--samples", "6", "--seq-len", "64"]
    assert run([*command, "--max-kl", str(expected * 1.01), "-o", str(tmp_path / "report.json")]) == 0
    assert Report.load(tmp_path / "report.json").kl == pytest.approx(expected, rel=1e-3)
    assert f"on the text: {expected:.3g}"[:-1] in capsys.readouterr().out
    assert run([*command, "--max-kl", str(expected * 0.99)]) == 1 and "failed: the KL is" in capsys.readouterr().err


def by_transformers(codes, scales):
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32).numpy()


@pytest.mark.parametrize("scale_dtype", [torch.float8_e8m0fnu, torch.uint8, torch.float32])
@pytest.mark.parametrize(
    ("name", "scale_name", "shape"),
    [
        ("experts.0.w1.weight", "experts.0.w1.scale", (8, 64)),
        ("experts.down_proj", "experts.down_proj_scale_inv", (3, 8, 64)),
    ],
)
def test_fp4_experts_stored_as_int8(tmp_path, name, scale_name, shape, scale_dtype):
    torch.manual_seed(0)
    codes = torch.randint(-128, 128, shape, dtype=torch.int8)
    scales = torch.randint(110, 135, (*shape[:-1], 4), dtype=torch.uint8)
    scales = scales if scale_dtype == torch.uint8 else scales.view(torch.float8_e8m0fnu).to(scale_dtype)
    written(tmp_path, {name: codes, scale_name: scales}, quant_method="fp8", weight_block_size=[128, 128])
    np.testing.assert_equal(values_in(tmp_path), {name: by_transformers(codes, scales)})


def test_int8_in_groups_of_16_is_not_taken_for_fp4(tmp_path):
    codes, scales = torch.arange(-32, 32, dtype=torch.int8).view(2, 32), torch.tensor([[1.0, 2], [3, 4]])
    written(tmp_path, {"fc.weight": codes, "fc.weight_scale": scales}, quant_method="compressed-tensors")
    np.testing.assert_equal(values_in(tmp_path), {"fc.weight": (codes * scales.repeat_interleave(16, 1)).numpy()})


@pytest.mark.parametrize("rows", [256, 192])
def test_a_stack_of_fp8_experts(tmp_path, rows):
    torch.manual_seed(0)
    name = "mlp.experts.gate_up_proj"
    codes = torch.from_numpy(gaussian(3, 256, 384)).to(torch.float8_e4m3fn)
    scales = torch.rand(3, 2, 3)
    written(tmp_path, {name: codes[:, :rows], f"{name}_scale_inv": scales})
    options = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"quantization_config": options}}))
    np.testing.assert_equal(values_in(tmp_path), {name: by_transformers(codes, scales)[:, :rows]})


STALE = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}


@pytest.mark.parametrize("target", [CT, "gguf"])
def test_a_stale_quantization_config_is_dropped(tmp_path, target):
    source = edited_llama(tmp_path / "merged", **STALE)
    ours, plain = (export(s, "int8", tmp_path / f"{s.name}.out", target=target) for s in (source, TINY_LLAMA))
    assert any("quantization_config" in note for note in ours.notes)
    assert all(row["exact"] for row in diff(plain.path, ours.path).rows)
    if target == CT:
        assert (ours.path / "config.json").read_text() == (plain.path / "config.json").read_text()


def test_a_stale_quantization_config_does_not_reach_a_run_on_text(tmp_path, text):
    sources = edited_llama(tmp_path / "merged", **STALE), TINY_LLAMA
    ours, plain = (analyze(source, "mxfp4", text=text, samples=2, seq_len=32).totals[0]["kl"] for source in sources)
    assert ours == pytest.approx(plain)


def test_a_stale_quantization_config_is_dropped_from_the_text_config(tmp_path):
    mask = {"h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.uint8)}
    source = edited_llama(tmp_path / "merged", lambda weights: weights.update(mask), text_config=STALE | {"kept": 1})
    config = export(source, "int8", tmp_path / "out", target=CT).path / "config.json"
    assert json.loads(config.read_text())["text_config"] == {"kept": 1}


@pytest.mark.parametrize(
    "parts",
    [
        {"qweight": torch.int32, "qzeros": torch.int32, "scales": torch.float16},
        {"weight": torch.uint8, "weight.absmax": torch.float32},
        {"weight": torch.bfloat16, "weight.absmax": torch.float32},
        {"weight": torch.int8, "SCB": torch.float32},
        {"weight": torch.float8_e4m3fn},
        {"W_q": torch.uint8},
    ],
)
def test_codes_that_we_cannot_decode_still_count_as_quantized(tmp_path, parts):
    tensors = {f"fc.{part}": torch.ones(32, 32).to(dtype) for part, dtype in parts.items()}
    written(tmp_path, tensors | {"other.weight": torch.ones(32, 32)}, quant_method="any")
    with pytest.raises(ValueError, match="already quantized"):
        export(tmp_path, "mxfp4", tmp_path / "out", target=CT)
