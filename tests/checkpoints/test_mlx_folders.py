"""Folders that MLX and mlx-lm's converter wrote. MLX's own `dequantize` is the oracle."""

import json
import shutil

import numpy as np
import pytest

import fewbits
from fewbits._checkpoints import open_source
from fewbits._report import gaps
from tests.support import TINY_LLAMA, gaussian
from tests.support.families import QWEN_EXPERTS
from tests.support.language_models import edit_json, edited_llama
from tests.support.mlx_families import assert_is_faithful, config_of, convert, decoder, save_family

mx = pytest.importorskip("mlx.core")

DOWN = "model.layers.0.mlp.down_proj"
MODES = [("affine", bits, group) for bits, group in [(1, 32), (2, 64), (3, 128), (4, 32), (5, 64), (6, 64), (8, 64)]]
MODES += [("mxfp4", 4, 32), ("nvfp4", 4, 16), ("mxfp8", 8, 32)]


def save(folder, arrays, **config):
    mx.save_safetensors(str(folder / "model.safetensors"), arrays, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))
    return open_source(folder)


def with_older_rope(folder):
    """mlx-lm's converter reads only this spelling."""
    return edited_llama(folder, rope_parameters=None, rope_theta=5000.0)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("mlx")
    source = with_older_rope(root / "source")
    return source, convert(source, root / "out", quant_predicate="mixed_3_6", q_group_size=32)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("mode", "bits", "group_size"), MODES)
def test_every_mode_decodes_as_in_mlx(tmp_path, mode, bits, group_size, dtype):
    stated = {"mode": mode, "bits": bits, "group_size": group_size}
    parts = mx.quantize(mx.array(gaussian(6, 256)).astype(getattr(mx, dtype)), **stated)
    arrays = dict(zip(["fc.weight", "fc.scales", "fc.biases"], parts, strict=False))
    found = save(tmp_path, arrays, quantization={"bits": 4, "group_size": 64, "fc": stated})
    widened = [part.astype(mx.float32) if mx.issubdtype(part.dtype, mx.floating) else part for part in parts]
    expected = np.array(mx.dequantize(*widened, **stated, dtype=mx.float32))
    assert list(found) == ["fc.weight"]
    np.testing.assert_allclose(found["fc.weight"].rows(1, 5).data, expected[1:5], rtol=0, atol=1e-6)


def test_each_expert_has_its_own_global_scale(tmp_path):
    experts = mx.array(gaussian(2, 8, 64) * np.float32([[[0.001]], [[3]]]))
    largest = mx.abs(experts).max(axis=(1, 2))
    parts = [mx.quantize(experts[each], mode="nvfp4", global_scale=largest[each]) for each in range(2)]
    arrays = {"weight": mx.stack([each[0] for each in parts]), "scales": mx.stack([each[1] for each in parts])}
    module = "model.layers.0.mlp.switch_mlp.up_proj"
    arrays = {f"{module}.{part}": array for part, array in (arrays | {"global_scale": largest}).items()}
    found = save(tmp_path, arrays, model_type="qwen3_moe", quantization={"mode": "nvfp4", "bits": 4, "group_size": 16})
    for expert in range(2):
        expected = mx.dequantize(*parts[expert], mode="nvfp4", global_scale=largest[expert], dtype=mx.float32)
        values = found[f"model.layers.0.mlp.experts.{expert}.up_proj.weight"].read().data
        np.testing.assert_allclose(values, np.array(expected), rtol=1e-6)


def test_a_mixed_recipe_is_paired_and_analyzed(converted):
    source, folder = converted
    assert_is_faithful(fewbits.diff(source, folder), least_sqnr=10)
    assert {row["name"] for row in fewbits.analyze(folder, "mlx4").rows} >= {f"{DOWN}.weight"}


def test_a_folder_that_is_not_quantized_is_traced_back_too(tmp_path):
    source = save_family(tmp_path / "source", "lfm2_moe")
    report = fewbits.diff(source, convert(source, tmp_path / "out", quantize=False))
    assert not report.skipped
    assert all(row["exact"] for row in report.rows)


@pytest.mark.parametrize("change", [{"rope_theta": 9.0}, {"rms_norm_eps": 0.5}, {"rope_traditional": True}])
def test_a_changed_setting_differs(tmp_path, converted, change):
    source, folder = converted
    edit_json(shutil.copytree(folder, tmp_path / "out") / "config.json", **change)
    report = fewbits.diff(source, tmp_path / "out")
    assert [entry["name"] for entry in gaps.differences_with(report, gaps.DIFFERS)] == list(change)


def test_a_setting_that_the_converter_loses_differs(tmp_path):
    source = save_family(tmp_path / "source", "llama")
    report = fewbits.diff(source, convert(source, tmp_path / "out"))
    details = {entry["name"]: entry["detail"] for entry in gaps.differences_with(report, gaps.DIFFERS)}
    assert details.keys() == {"rope_theta", "rope_scaling"}
    assert details["rope_theta"] == "mlx-lm takes 10000.0, not 300.0"


def test_stacks_of_an_unknown_family_are_named_and_not_guessed(tmp_path):
    source = save_family(tmp_path / "source", decoder("olmoe", **QWEN_EXPERTS))
    folder = convert(source, tmp_path / "out")
    edit_json(folder / "config.json", model_type="other_moe")
    assert gaps.unknown_methods(fewbits.diff(source, folder)) == ["switch_mlp"]
    with pytest.raises(ValueError, match="cannot undo switch_mlp"):
        fewbits.export(folder, "mlx4", tmp_path / "again")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda arrays, config: arrays.pop(f"{DOWN}.biases"), "down_proj.weight: .* but it has no biases"),
        (lambda arrays, config: arrays.pop(f"{DOWN}.scales"), "but it has no scales"),
        (lambda arrays, config: arrays.pop(f"{DOWN}.weight"), "but no codes"),
        (lambda arrays, config: arrays.update({f"{DOWN}.scales": mx.zeros((3, 1))}), r"its scales \(3, 1\)"),
        (lambda arrays, config: config.pop("quantization"), "config.json has no quantization"),
        (lambda arrays, config: config["quantization"].update({DOWN: {"bits": 8}}), "8 bits .* but its codes have"),
        (lambda arrays, config: config["quantization"].update({DOWN: {"bits": 7}}), "which MLX does not have"),
        (lambda arrays, config: config["quantization"].update({DOWN: {"mode": "mxfp4"}}), "its scales are b?float"),
        (lambda arrays, config: config["quantization"].update({DOWN: False}), "says that it is not quantized"),
        (lambda arrays, config: config["quantization"].update({"model.norm": True}), "but it is stored plain"),
    ],
)
def test_damage_is_named(tmp_path, converted, damage, message):
    arrays = mx.load(str(converted[1] / "model.safetensors"))
    config = config_of(converted[1])
    damage(arrays, config)
    with pytest.raises(ValueError, match=message):
        save(tmp_path, arrays, **config)


def test_codes_without_a_config_are_not_taken_for_weights(tmp_path, converted):
    shutil.copy(converted[1] / "model.safetensors", tmp_path)
    report = fewbits.diff(TINY_LLAMA, tmp_path / "model.safetensors")
    assert f"{DOWN}.weight" in gaps.uncompared_weights(report)["that cannot be decoded"]
