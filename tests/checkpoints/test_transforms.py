"""Rotated checkpoints, against compressed-tensors' own hooks."""

import shutil

import gguf
import pytest
import torch
from compressed_tensors.transform import TransformConfig, apply_transform_config

from fewbits import diff, export
from fewbits._checkpoints import open_source
from fewbits._cli import run
from tests.support import TINY_LLAMA, gaussian
from tests.support.language_models import CT, divergence, edit_json, loaded, original, random_model, tokens_of


def applied(location, targets="Linear", inverse=False):
    return {"location": location, "targets": [targets], "ignore": ["lm_head"], "inverse": inverse}


def quip(**scheme):
    return {
        "v": {"apply": [applied("input"), applied("weight_input", inverse=True)], **scheme},
        "u": {"apply": [applied("weight_output"), applied("output", inverse=True)], **scheme},
    }


#: SpinQuant's R2, which lies in the weights alone.
VALUES = [applied("weight_output", "re:.*v_proj"), applied("weight_input", "re:.*o_proj", inverse=True)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("source"), attention_bias=True)


def rotated(source, folder, groups):
    """Returns the model that applies the transforms as it runs."""
    shutil.copytree(source, folder)
    model, config = original(source), TransformConfig(config_groups=groups)
    apply_transform_config(model, config)
    model.save_pretrained(folder)
    options = {"quant_method": CT, "transform_config": config.model_dump(mode="json")}
    edit_json(folder / "config.json", quantization_config=options)
    return model


@pytest.mark.parametrize(
    "scheme",
    [
        {"type": "hadamard"},
        {"type": "hadamard", "head_dim": 16, "randomize": True},
        {"type": "random-hadamard", "head_dim": 32},
        {"type": "random-matrix", "head_dim": 4},
    ],
    ids=str,
)
def test_transforms_that_the_runtime_undoes_give_the_original_back(source, tmp_path, scheme):
    rotated(source, tmp_path / "theirs", quip(**scheme))
    report = diff(source, tmp_path / "theirs")
    assert not report.skipped and all(row["exact"] or row["sqnr"] > 80 for row in report.rows)


def test_a_hadamard_matrix_need_not_be_stored(source, tmp_path):
    rotated(source, tmp_path / "theirs", quip(type="hadamard"))
    weights = original(tmp_path / "theirs")
    weights.config.quantization_config = open_source(tmp_path / "theirs").config["quantization_config"]
    weights.save_pretrained(tmp_path / "bare")
    assert diff(source, tmp_path / "bare").totals[0]["sqnr"] > 80


@pytest.mark.parametrize("steps", [VALUES, VALUES[:1], [applied("input", "re:.*down_proj")]], ids=["R2", "half", "R4"])
def test_the_kl_and_an_export_are_those_of_the_runtime(source, tmp_path, text, steps):
    groups = quip(type="hadamard") | {"r": {"type": "random-hadamard", "head_dim": 16, "apply": steps}}
    groups = dict(reversed(groups.items()))
    runtime, tokens = rotated(source, tmp_path / "theirs", groups), tokens_of(source, text, count=2, length=32)
    report = diff(source, tmp_path / "theirs", text=text, samples=2, seq_len=32)
    assert report.kl == pytest.approx(divergence(original(source), runtime, tokens), rel=0.01, abs=1e-6)
    assert any("not comparable" in note for note in report.notes) == (steps[0]["location"] != "input")
    logits = loaded(export(tmp_path / "theirs", "int8", tmp_path / "out", target=CT).path)(tokens).logits
    with torch.no_grad():
        expected = runtime(tokens).logits
    assert (logits - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(
    "group",
    [
        {"type": "random-hadamard", "apply": [applied("input")]},
        {"type": "hadamard", "apply": [applied("k_cache", "re:.*self_attn")]},
        {"type": "hadamard", "apply": [applied("output", "Embedding")]},
        {"type": "hadamard", "apply": [applied("input", "LlamaMLP")]},
        {"type": "hadamard", "apply": 3},
    ],
)
def test_a_transform_that_cannot_be_folded_fails_a_gate_and_is_refused(source, tmp_path, capsys, group):
    theirs = shutil.copytree(source, tmp_path / "theirs")
    options = {"quant_method": CT, "transform_config": {"config_groups": {"r": group}}}
    edit_json(theirs / "config.json", quantization_config=options)
    assert run(["diff", str(source), str(theirs), "--min-sqnr", "20"]) == 1
    assert "transform_config" in capsys.readouterr().err
    with pytest.raises(ValueError, match="cannot undo transform_config"):
        export(theirs, "int8", tmp_path / "out", target=CT)


def rotated_gguf(path, signs):
    writer = gguf.GGUFWriter(path, "other")
    if signs:
        writer.add_array("prism.hadamard.sign_values", signs)
    writer.add_tensor("blk.0.ffn_up.weight", gaussian(4, 512))
    return finished(writer)


def finished(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(writer.path)


def test_a_rotated_gguf_is_named_and_fails_a_gate(tmp_path, capsys):
    plain, theirs = rotated_gguf(tmp_path / "plain.gguf", None), rotated_gguf(tmp_path / "theirs.gguf", [1, -1] * 256)
    assert run(["diff", plain, theirs, "--min-sqnr", "20"]) == 1
    assert "prism.hadamard" in capsys.readouterr().err


def test_a_rotated_gguf_keeps_its_keys_and_fails_against_a_folder(tmp_path, capsys):
    plain = gguf.GGUFReader(export(TINY_LLAMA, "f16", tmp_path / "plain.gguf").path)
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "llama")
    for key, field in plain.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    writer.add_uint32("prism.hadamard.version", 1)
    for tensor in plain.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    written = export(finished(writer), "q8_0", tmp_path / "out.gguf")
    assert "llama-server" not in str(written) and "prism.hadamard" in written.serving.detail
    assert run(["diff", str(TINY_LLAMA), str(written.path), "--min-sqnr", "20"]) == 1
    assert "prism.hadamard" in capsys.readouterr().err
