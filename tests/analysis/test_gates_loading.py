"""`diff` as a gate on what a loader needs beside the weights: the quantization_config, and the side files."""

import json
import shutil

import pytest
import torch
import transformers

from fewbits import diff, export
from tests.analysis.test_gates import FEW, gate, kl_gate, statuses, without_keys
from tests.checkpoints.test_makers_layouts import CASES, parts_of, settings_of
from tests.checkpoints.test_quantized_sources import written
from tests.support import TINY_LLAMA
from tests.support.language_models import CT, edit_json, edited_llama
from tests.support.model_folders import write_files

OPTIONS = "quantization_config"
UP = "model.layers.0.mlp.up_proj"
SIDE_FILES = {
    "preprocessor_config.json": b'{"size": 224, "tower": "/home/me/clip"}',
    "video_preprocessor_config.json": b'{"fps": 2}',
    "modules.json": b'[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]',
    "1_Pooling/config.json": b'{"pooling_mode_cls_token": true}',
    "own.py": b"from .layers import Layer",
    "layers.py": b"class Layer: ...",
}


@pytest.fixture(scope="module")
def int4(tmp_path_factory):
    return export(TINY_LLAMA, "int4:block=32", tmp_path_factory.mktemp("int4") / "out", target=CT).path


@pytest.fixture(scope="module")
def rounding(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("rounding") / "out"
    return export(TINY_LLAMA, "nvfp4", folder, target=CT, activations="nvfp4", text=text, **FEW).path


@pytest.fixture
def with_side_files(tmp_path):
    folder = edited_llama(tmp_path / "source", auto_map={"AutoModel": "own.Model"}, mm_vision_tower="/home/me/clip")
    write_files(folder, SIDE_FILES)
    return folder, shutil.copytree(folder, tmp_path / "actual")


def detail_of(report, name):
    return " ".join(entry["detail"] for entry in report.differences if entry["name"] == name)


def test_quantized_weights_without_their_config_fail(tmp_path, int4, text, capsys):
    actual = shutil.copytree(int4, tmp_path / "actual")
    assert gate(TINY_LLAMA, actual) == 0
    without_keys(actual / "config.json", OPTIONS)
    _, loading = transformers.AutoModelForCausalLM.from_pretrained(actual, output_loading_info=True)
    assert f"{UP}.weight" in loading["missing_keys"]
    assert gate(TINY_LLAMA, actual) == kl_gate(actual, text) == 1
    assert capsys.readouterr().err.count(f"failed: {OPTIONS} differs") == 2
    assert gate(TINY_LLAMA, actual, "--exclude", OPTIONS) == 0


@pytest.mark.parametrize(
    ("place", "change", "cause"),
    [
        ("weights", {"group_size": 16}, "group_size of 16"),
        ("weights", {"num_bits": 8}, "num_bits of 8"),
        ("weights", {"strategy": "channel", "group_size": None}, "strategy of channel"),
        ("weights", {"type": "float"}, "type of float"),
        ("weights", {"symmetric": False}, "zero points"),
        ("group", {"targets": ["re:.*self_attn"]}, "does not target"),
        ("group", {"format": "int-quantized"}, "format"),
        ("group", {"targets": None}, "not laid out"),
        ("options", {"ignore": ["lm_head", UP]}, f"ignores quantized weights: {UP}"),
        ("options", {"quant_method": "gptq"}, "quant_method, gptq"),
    ],
)
def test_a_config_that_misstates_the_weights_fails(tmp_path, int4, place, change, cause):
    actual = shutil.copytree(int4, tmp_path / "actual")
    options = json.loads((actual / "config.json").read_text())[OPTIONS]
    group = options["config_groups"]["group_0"]
    {"options": options, "group": group, "weights": group["weights"]}[place].update(change)
    edit_json(actual / "config.json", quantization_config=options)
    assert cause in detail_of(diff(TINY_LLAMA, actual), OPTIONS)
    assert gate(TINY_LLAMA, actual) == 1


def test_a_plain_weight_that_the_config_targets_fails(tmp_path):
    actual = export(TINY_LLAMA, "int8", tmp_path / "actual", target=CT, exclude="*.mlp").path
    assert gate(TINY_LLAMA, actual) == 0
    options = json.loads((actual / "config.json").read_text())[OPTIONS]
    options["config_groups"]["group_0"]["targets"] = ["Linear"]
    edit_json(actual / "config.json", quantization_config=options)
    assert "stored plain" in detail_of(diff(TINY_LLAMA, actual), OPTIONS)


def misfit_of(folder, parts, settings):
    written(folder, parts, **settings)
    edit_json(folder / "config.json", model_type="llama")
    return detail_of(diff(folder, folder), OPTIONS)


@pytest.mark.parametrize("case", CASES)
def test_other_makers_configs(tmp_path, case):
    parts, _ = parts_of(case)
    settings = settings_of(case)
    if case.startswith("bitsandbytes"):
        right = "load_in_8bit" if "up.SCB" in parts else "load_in_4bit"
        settings[right] = True
        wrong = {right: False}
    elif case.startswith("modelopt"):
        settings["quant_algo"] = case.split()[1]
        wrong = {"quant_algo": "NVFP4" if case.startswith("modelopt FP8") else "FP8"}
    else:
        wrong = {"group_size": 16}
    assert misfit_of(tmp_path, parts, settings) == ""
    assert next(iter(wrong)) in misfit_of(tmp_path, parts, settings | wrong)
    assert "ignores" in misfit_of(tmp_path, parts, settings | {"modules_to_not_convert": ["up"]})


@pytest.mark.parametrize("own", [{"dynamic": {"+:u.*": {"bits": 4}}}, {"extra_config": {"up": {"bits": 4}}}])
def test_settings_for_one_module_come_first(tmp_path, own):
    parts, _ = parts_of("gptq 4 1 sorted")
    settings = settings_of("gptq 8 1 sorted")
    assert "bits of 8" in misfit_of(tmp_path, parts, settings)
    assert misfit_of(tmp_path, parts, settings | own) == ""


def test_the_tiles_of_an_fp8_release(tmp_path):
    parts = {"up.weight": torch.ones(256, 192).to(torch.float8_e4m3fn), "up.weight_scale_inv": torch.ones(2, 2)}
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["u", "gate"]}
    assert misfit_of(tmp_path, parts, settings) == ""
    assert "weight_block_size" in misfit_of(tmp_path, parts, settings | {"weight_block_size": [64, 64]})


@pytest.mark.parametrize("options", [{"load_in_4bit": True}, {"quant_method": "gptq", "bits": 4}])
def test_a_config_that_quantizes_plain_weights_is_not_compared(tmp_path, options):
    actual = edited_llama(tmp_path / "actual", quantization_config=options)
    assert statuses(diff(TINY_LLAMA, actual)) == {OPTIONS: "not compared"}
    assert gate(actual, actual) == gate(actual, TINY_LLAMA) == 0


def test_an_export_keeps_its_side_files_and_may_lose_local_paths(tmp_path, with_side_files):
    source, _ = with_side_files
    actual = export(source, "int8", tmp_path / "out", target=CT).path
    assert "/home" not in (actual / "config.json").read_text() + (actual / "preprocessor_config.json").read_text()
    assert gate(source, actual) == 0


@pytest.mark.parametrize("name", SIDE_FILES)
def test_a_lost_side_file_fails(with_side_files, name):
    source, actual = with_side_files
    (actual / name).unlink()
    assert statuses(diff(source, actual)) == {name: "differs"}
    assert gate(source, actual, "--exclude", name) == gate(actual, source) == 0


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("video_preprocessor_config.json", {"fps": 8}),
        ("1_Pooling/config.json", {"pooling_mode_cls_token": False}),
        ("config.json", {"auto_map": {"AutoModel": "own.Other"}}),
        ("config.json", {"auto_map": None}),
    ],
)
def test_a_changed_side_file_fails(with_side_files, file, change):
    source, actual = with_side_files
    edit_json(actual / file, **change)
    assert statuses(diff(source, actual)) == dict.fromkeys(change, "differs")


def test_side_files_as_transformers_saves_them_anew_pass(with_side_files):
    source, actual = with_side_files
    for name in ("preprocessor_config.json", "video_preprocessor_config.json", "own.py", "layers.py"):
        (actual / name).unlink()
    edit_json(actual / "config.json", auto_map={"AutoModel": "maker/model--own.Model"})
    nested = {"image_processor": {"size": 224}, "video_processor": {"fps": 2}, "processor_class": "Own"}
    (actual / "processor_config.json").write_text(json.dumps(nested))
    assert gate(source, actual) == gate(actual, source) == 0
    edit_json(actual / "processor_config.json", video_processor={"fps": 8})
    assert statuses(diff(source, actual)) == {"fps": "differs"}


def test_a_tokenizer_that_lost_its_end_token_fails(tmp_path):
    actual = edited_llama(tmp_path / "actual")
    (actual / "tokenizer_config.json").unlink()
    assert transformers.AutoTokenizer.from_pretrained(actual).eos_token is None
    assert statuses(diff(TINY_LLAMA, actual, exclude="chat_template"))["eos_token_id"] == "differs"


def test_an_adapter_must_be_beside_both(tmp_path):
    reference = edited_llama(tmp_path / "reference")
    write_files(reference, {"adapter_config.json": b"{}", "adapter_model.bin": b"weights"})
    assert statuses(diff(reference, TINY_LLAMA)) == {"adapter_config.json": "not compared"}
    actual = shutil.copytree(reference, tmp_path / "actual")
    assert gate(reference, actual) == 0
    (actual / "adapter_model.bin").write_text("other weights")
    assert gate(reference, actual) == 1


def test_the_reference_is_rounded_as_its_own_config_says(rounding, text):
    assert diff(rounding, rounding, text=text, **FEW).kl < 1e-6
    rounded, plain = (diff(rounding, TINY_LLAMA, text=text, exclude=each, **FEW).kl for each in (None, "activations"))
    assert rounded > 1.3 * plain


def test_excluding_a_tensor_keeps_the_rounding_unless_it_has_channel_scales(rounding, text):
    whole = diff(TINY_LLAMA, rounding, text=text, **FEW)
    assert "scales were folded" in str(whole.notes)
    partial = diff(TINY_LLAMA, rounding, text=text, exclude="model.norm", **FEW)
    assert statuses(partial)["activations"] == "counted in the KL"
    assert partial.kl == pytest.approx(whole.kl)
    without_norms = diff(TINY_LLAMA, rounding, text=text, exclude="*layernorm", **FEW)
    assert statuses(without_norms)["activations"] == "not compared"
    assert "channel scales of what was left out" in detail_of(without_norms, "activations")


def test_a_glob_that_names_a_module_selects_its_tensors():
    rows = diff(TINY_LLAMA, TINY_LLAMA, include="*.layers.0.mlp", exclude=["*.gate_proj", "*.down_proj"]).rows
    assert [row["name"] for row in rows] == [f"{UP}.weight"]
