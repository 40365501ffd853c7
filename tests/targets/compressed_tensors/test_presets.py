"""llm-compressor's names, against the presets of the package compressed-tensors."""

import json

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

from fewbits import export
from tests.support import TINY_LLAMA
from tests.support.families import save_family
from tests.support.language_models import SHORT, loaded, original, random_model

NAMES = ("W4A16", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16")
#: How llm-compressor finds scales is no part of a model, and symmetric schemes store no zero point.
NOT_READ_BY_RUNTIMES = {"observer", "observer_kwargs", "zp_dtype"}
TOKENS = torch.arange(1, 33)[None]


def groups_in(folder):
    stated = json.loads((folder / "config.json").read_text())["quantization_config"]
    return list(QuantizationConfig.model_validate(stated).config_groups.values())


def arguments(scheme):
    parts = scheme.weights, scheme.input_activations, scheme.output_activations
    return [part and part.model_dump(exclude=NOT_READ_BY_RUNTIMES) for part in parts]


@pytest.mark.parametrize("name", NAMES)
def test_a_name_writes_llm_compressors_scheme(tmp_path, text, name):
    source = random_model(tmp_path / "model", hidden_size=256, intermediate_size=384, head_dim=128)
    calibration = {"text": text, **SHORT} if name == "FP8" else {}
    written = export(source, name.lower(), tmp_path / "out", **calibration)
    (group,) = groups_in(written.path)
    assert arguments(group) == arguments(preset_name_to_scheme(name, ["Linear"]))
    assert {kept.reason for kept in written.kept} == {"embeddings", "the head"}
    assert written.serving.command and "groups of" not in str(written)
    assert f" -f {name} " in (written.path / "README.md").read_text()
    exact = original(source)(TOKENS).logits
    assert (loaded(written.path)(TOKENS).logits - exact).norm() < 0.5 * exact.norm()


@pytest.mark.parametrize("name", ["W4A16", "W8A16"])
@pytest.mark.parametrize(("width", "group_size"), [(192, 64), (160, 32)])
def test_a_group_that_does_not_divide_the_rows_gives_way_to_one_that_does(tmp_path, name, width, group_size):
    source = random_model(tmp_path / "model", hidden_size=128, intermediate_size=width)
    written = export(source, name, tmp_path / "out")
    (group,) = groups_in(written.path)
    assert group.weights.group_size == group_size and f"{name} has groups of {group_size} here" in str(written)
    assert written.tensors == export(source, "int8", tmp_path / "all").tensors


def test_weights_that_are_left_out_have_no_say_in_the_group(tmp_path):
    written = export(TINY_LLAMA, "W4A16", tmp_path / "out", exclude="*.down_proj")
    assert [group.weights.group_size for group in groups_in(written.path)] == [128]


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text", "gpt2"])
def test_experts_and_transposed_weights_get_a_group_that_fits(tmp_path, family):
    source = save_family(tmp_path / "model", family)
    assert export(source, "W4A16", tmp_path / "out").tensors == export(source, "int4", tmp_path / "all").tensors


def test_a_name_takes_its_own_activations_and_a_cache(tmp_path, text):
    written = export(TINY_LLAMA, "FP8_DYNAMIC", tmp_path / "out", activations="fp8", kv_cache="fp8", text=text, **SHORT)
    assert (list(written.activations), written.kv_cache) == (["fp8_e4m3"], "fp8")


@pytest.mark.parametrize(
    ("name", "output", "options", "cause"),
    [
        ("W4A16", "out", {"activations": "int8"}, "W4A16 leaves activations unrounded, so it takes no --activations"),
        ("W8A8", "out", {"activations": "fp8"}, "W8A8 has activations in int8, so it takes no --activations"),
        ("fp8", "out", {}, "FP8 has static scales .* give --text .* FP8_DYNAMIC needs none"),
        ("W4A16", "out.gguf", {}, "W4A16 is for compressed-tensors.* does not end in .gguf"),
        ("W4A16", "out", {"pure": True}, "--pure is for GGUF"),
        ("W4A16:block=64", "out", {}, "W4A16 takes no options"),
        ("FP8_DYNAMC", "out", {}, "did you mean FP8_DYNAMIC"),
        ("W4A16", "out", {"tensor_types": {"*.down_proj": "W8A16"}}, "such as int8:block=128, and W8A16 names a whole"),
    ],
)
def test_a_conflict_is_refused_before_the_model_is_opened(tmp_path, name, output, options, cause):
    with pytest.raises(ValueError, match=cause):
        export(tmp_path / "never opened", name, tmp_path / output, **options)


def test_tiles_that_do_not_fit_are_refused_with_the_name_that_does(tmp_path):
    with pytest.raises(ValueError, match="Use FP8_DYNAMIC, which fits"):
        export(TINY_LLAMA, "FP8_BLOCK", tmp_path / "out")
