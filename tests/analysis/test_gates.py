"""`diff` as a gate on two folders: what changes the output fails it by name, and a sound model passes."""

import json

import numpy as np
import onnx
import pytest
import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from onnx import helper, numpy_helper

from fewbits import Report, diff, export
from fewbits._cli import run
from tests.checkpoints.test_quantized_sources import by_compressed_tensors
from tests.support import TINY_LLAMA, gaussian
from tests.support.families import save_family
from tests.support.language_models import CT, divergence, edit_json, edited_llama, original, tokens_of

FEW = {"samples": 2, "seq_len": 32}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}


def gate(reference, actual, *flags):
    return run(["diff", str(reference), str(actual), "--min-sqnr", "10", *map(str, flags)])


def kl_gate(actual, text, *flags):
    on_text = ["--text", text, "--samples", FEW["samples"], "--seq-len", FEW["seq_len"]]
    return run(["diff", str(TINY_LLAMA), str(actual), "--max-kl", "1000", *map(str, [*on_text, *flags])])


def statuses(report):
    return {entry["name"]: entry["status"] for entry in report.differences}


def kl_in_transformers(reference, actual, text):
    return divergence(original(reference), original(actual), tokens_of(reference, text, count=2, length=32))


def without_keys(path, *keys):
    path.write_text(json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key not in keys}))


@pytest.mark.quick_cases("rope_scaling-*", "hidden_act-*")
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("rope_theta", {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
        ("rope_theta", {"rope_parameters": None, "rope_theta": 500.0}),
        ("rope_scaling", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("rms_norm_eps", {"rms_norm_eps": 0.1}),
        ("hidden_act", {"hidden_act": "gelu"}),
        ("is_causal", {"is_causal": False}),
    ],
)
def test_a_setting_that_changes_the_output_fails_and_is_in_the_kl(tmp_path, text, capsys, name, config):
    actual = edited_llama(tmp_path / "actual", **config)
    expected = kl_in_transformers(TINY_LLAMA, actual, text)
    assert expected > 1e-4
    assert kl_gate(actual, text, "-o", tmp_path / "report.json") == gate(TINY_LLAMA, actual) == 1
    assert Report.load(tmp_path / "report.json").kl == pytest.approx(expected, rel=1e-2)
    out, err = capsys.readouterr()
    assert "Not the same model" in out and "No error" not in out and f"failed: {name[:4]}" in err
    assert gate(TINY_LLAMA, actual, "--exclude", name) == 0
    assert f"Skipped on request: {name[:4]}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mistral", {"sliding_window": 8}),
        ("granite", {"residual_multiplier": 1.0}),
        ("mixtral", {"num_experts_per_tok": 1}),
        ("gemma3_text", {"layer_types": ["full_attention"] * 2}),
        ("gpt2", {"layer_norm_epsilon": 0.1}),
    ],
)
def test_other_families_settings(tmp_path, family, config):
    reference, actual = (save_family(tmp_path / side, family) for side in "ab")
    edit_json(actual / "config.json", **config)
    assert statuses(diff(reference, actual)) == dict.fromkeys(config, "differs")


def test_a_setting_of_a_part_and_one_that_falls_back_to_its_default(tmp_path):
    reference, actual = (save_family(tmp_path / side, "gemma3") for side in "ab")
    config = json.loads((actual / "config.json").read_text())
    del config["text_config"]["head_dim"], config["vision_config"]["layer_norm_eps"]
    edit_json(actual / "config.json", **config)
    assert statuses(diff(reference, actual)) == {"text_config.head_dim": "differs"}


def test_two_spellings_of_one_model_pass(tmp_path, text):
    reference = edited_llama(tmp_path / "newer", rope_parameters=YARN)
    older = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128, "beta_fast": 32}
    inert = {
        "use_cache": False,
        "pretraining_tp": 2,
        "unsloth_fixed": True,
        "pad_token_id": 3,
        "attention_dropout": 0.1,
    }
    actual = edited_llama(tmp_path / "older", rope_scaling=older, hidden_act="swish", torch_dtype="float16", **inert)
    without_keys(actual / "config.json", "rope_parameters", "dtype", "head_dim", "mlp_bias", "rms_norm_eps")
    assert kl_in_transformers(reference, actual, text) == 0
    assert gate(reference, actual) == gate(actual, reference) == 0
    assert statuses(diff(reference, actual)) == dict.fromkeys([*inert, "dtype"], "harmless")


def test_a_window_that_is_switched_off_is_harmless(tmp_path):
    reference, actual = (save_family(tmp_path / side, "qwen2") for side in "ab")
    without_keys(actual / "config.json", "layer_types")
    edit_json(actual / "config.json", sliding_window=8, max_window_layers=1)
    assert gate(reference, actual) == 0
    edit_json(actual / "config.json", use_sliding_window=True)
    assert gate(reference, actual) == 1


def test_a_family_that_transformers_lacks_is_compared_as_written(tmp_path):
    reference = edited_llama(tmp_path / "a", model_type="own", depth_scale=1.4, auto_map={"AutoModel": "own.Model"})
    actual = edited_llama(tmp_path / "b", model_type="own", depth_scale=2, width_scale=3)
    (reference / "own.py").write_text("SCALE = 1")
    (actual / "own.py").write_text("SCALE = 2")
    expected = {"depth_scale": "differs", "width_scale": "not compared", "own.py": "differs", "auto_map": "differs"}
    assert statuses(diff(reference, actual)) == expected


def test_a_glob_for_tensors_hides_no_setting(tmp_path):
    actual = edited_llama(tmp_path / "actual", rms_norm_eps=0.1)
    assert gate(TINY_LLAMA, actual, "--exclude", "*norm*") == gate(TINY_LLAMA, actual, "--include", "*_proj.*") == 1


def test_a_folder_without_a_config_fails_but_a_bare_file_is_only_tensors(tmp_path):
    actual = edited_llama(tmp_path / "actual")
    (actual / "config.json").unlink()
    assert gate(TINY_LLAMA, actual) == 1
    assert gate(TINY_LLAMA, (actual / "model.safetensors").rename(tmp_path / "weights.safetensors")) == 0


def test_generation_settings_fail_only_if_they_change_a_greedy_output(tmp_path):
    actual = edited_llama(tmp_path / "actual")
    edit_json(actual / "generation_config.json", do_sample=True, repetition_penalty=1.0, suppress_tokens=[5])
    assert statuses(diff(TINY_LLAMA, actual)) == {"do_sample": "harmless", "suppress_tokens": "differs"}


def test_an_adapter_beside_the_weights_is_not_compared(tmp_path):
    actual = edited_llama(tmp_path / "actual")
    (actual / "adapter_config.json").write_text("{}")
    assert statuses(diff(TINY_LLAMA, actual)) == {"adapter_config.json": "not compared"}


def with_head_of_noise(weights):
    weights[HEAD] = weights[EMBEDDING].std() * torch.from_numpy(gaussian(*weights[EMBEDDING].shape)).bfloat16()


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_head_of_its_own_is_compared_and_scored(tmp_path, text, is_tied):
    actual = edited_llama(tmp_path / "actual", with_head_of_noise, tie_word_embeddings=is_tied)
    expected = kl_in_transformers(TINY_LLAMA, actual, text)
    assert diff(TINY_LLAMA, actual, text=text, **FEW).kl == pytest.approx(expected, rel=1e-3) and expected > 1
    assert gate(TINY_LLAMA, actual) == 1
    in_gguf = export(actual, "f16", tmp_path / "actual.gguf").path
    assert diff(TINY_LLAMA, in_gguf, text=text, **FEW).kl == pytest.approx(expected, rel=1e-2)
    assert gate(in_gguf, TINY_LLAMA) == gate(export(TINY_LLAMA, "f16", tmp_path / "tied.gguf").path, in_gguf) == 1


def test_a_tie_counts_by_the_head_that_it_leaves(tmp_path, text):
    def copy_head(weights):
        weights[HEAD] = weights[EMBEDDING].clone()

    def round_embedding(weights):
        weights[EMBEDDING] = weights[EMBEDDING].float().round(decimals=1).bfloat16()

    untied = edited_llama(tmp_path / "untied", copy_head, tie_word_embeddings=False)
    assert gate(TINY_LLAMA, untied) == gate(untied, TINY_LLAMA) == 0
    assert gate(TINY_LLAMA, edited_llama(tmp_path / "headless", tie_word_embeddings=False)) == 1
    rounded = edited_llama(tmp_path / "rounded", round_embedding)
    assert diff(untied, rounded, text=text, **FEW).kl == pytest.approx(kl_in_transformers(untied, rounded, text), 1e-3)


def test_biases_that_only_the_actual_has_fail_unless_they_are_zero(tmp_path, text):
    def biases(value):
        def add(weights):
            for name in [name for name in weights if ".mlp." in name]:
                weights[name.replace("weight", "bias")] = torch.full(weights[name].shape[:1], value)

        return add

    assert gate(TINY_LLAMA, edited_llama(tmp_path / "zeros", biases(0.0))) == 0
    actual = edited_llama(tmp_path / "actual", biases(0.1), mlp_bias=True)
    assert gate(TINY_LLAMA, actual, "--exclude", "mlp_bias") == 1
    expected = kl_in_transformers(TINY_LLAMA, actual, text)
    assert diff(TINY_LLAMA, actual, text=text, **FEW).kl == pytest.approx(expected, rel=1e-3) and expected > 0.01


def test_rounded_activations_are_judged_only_by_the_kl(tmp_path, text, capsys):
    actual = export(TINY_LLAMA, "fp8_e4m3", tmp_path / "out", target=CT, activations="fp8_e4m3").path
    assert gate(TINY_LLAMA, actual) == gate(TINY_LLAMA, actual, "--text", text, "--samples", 2, "--seq-len", 16) == 1
    assert capsys.readouterr().err.count("failed: activations not compared") == 2
    assert gate(TINY_LLAMA, actual, "--exclude", "activations") == gate(actual, actual) == kl_gate(actual, text) == 0
    counted, weights_alone = (
        diff(TINY_LLAMA, actual, text=text, exclude=each, **FEW) for each in ("*.norm", "activations")
    )
    assert counted.kl > 1.3 * weights_alone.kl
    assert "with activations rounded" in str(counted.notes) and "cache" not in str(counted)


def test_asymmetric_activations_fail(tmp_path, text, capsys):
    scheme = preset_name_to_scheme("W8A8", ["Linear"])
    scheme.input_activations.symmetric = False
    scheme.input_activations.num_bits = 4
    actual = by_compressed_tensors(tmp_path, scheme)
    transformers.AutoTokenizer.from_pretrained(TINY_LLAMA).save_pretrained(actual)
    assert kl_gate(actual, text) == 1 and "failed: activations not compared" in capsys.readouterr().err
    assert kl_gate(actual, text, "--exclude", "activations") == 0


@pytest.mark.parametrize("bits", [8, 4])
def test_a_rounded_cache_beside_plain_weights(tmp_path, text, bits):
    def add_scales(weights):
        for layer in range(3):
            weights.update({f"model.layers.{layer}.self_attn.{kind}_scale": torch.ones(1) for kind in "kv"})

    cache = {"num_bits": bits, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
    options = {"quant_method": "compressed-tensors", "config_groups": {}, "kv_cache_scheme": cache}
    actual = edited_llama(tmp_path / "actual", add_scales, quantization_config=options)
    report = diff(TINY_LLAMA, actual, text=text, **FEW)
    assert statuses(report) == {"activations": "counted in the KL" if bits == 8 else "not compared"}
    assert (report.kl > 0) == (bits == 8) and "No error" not in str(report)


def onnx_model(path, *rounding):
    """Its weight is rounded too, by the same operators as an activation would be."""
    stored = {"w": gaussian(8, 8), "scale": np.float32(0.5), "zero": np.int8(0)}
    nodes = [
        helper.make_node("QuantizeLinear", ["w", "scale", "zero"], ["codes"]),
        helper.make_node("DequantizeLinear", ["codes", "scale", "zero"], ["rounded"]),
        *rounding,
        helper.make_node("MatMul", ["x", "rounded"], ["y"]),
    ]
    protos = [numpy_helper.from_array(np.asarray(value), name) for name, value in stored.items()]
    onnx.save(helper.make_model(helper.make_graph(nodes, "graph", [], [], protos)), path)
    return path


@pytest.mark.parametrize(
    "node",
    [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "s", "z"]),
        helper.make_node("Cast", ["x"], ["q"], to=onnx.TensorProto.FLOAT8E4M3FN),
    ],
    ids=lambda node: node.op_type,
)
def test_onnx_with_quantized_activations_fails(tmp_path, capsys, node):
    plain, actual = onnx_model(tmp_path / "a.onnx"), onnx_model(tmp_path / "b.onnx", node)
    assert gate(plain, actual, "--include", "w") == 1
    assert "activations not compared" in capsys.readouterr().err
    assert gate(plain, actual, "--include", "w", "--exclude", "activations") == 0
    assert gate(actual, plain, "--include", "w") == gate(actual, actual, "--include", "w") == 0


def test_the_headline_says_what_was_skipped_and_what_is_missing(tmp_path):
    actual = edited_llama(tmp_path / "actual", lambda weights: weights.pop("model.norm.weight"), rms_norm_eps=0.1)
    report = diff(TINY_LLAMA, actual, exclude=["*_proj", "rms_norm_eps"])
    for suffix in ("json", "html"):
        report.save(tmp_path / f"report.{suffix}")
    headline = json.loads((tmp_path / "report.json").read_text())["headline"]
    assert headline == [
        "Incomplete: 1 tensor missing from the actual. Not compared: model.norm.weight.",
        "Skipped on request: 21 of 29 tensors, rms_norm_eps.",
    ]
    assert str(report).splitlines()[1:3] == headline and "suffer most" not in str(report)
    for page in ((tmp_path / "report.html").read_text(), report._repr_html_()):
        assert all(sentence in page for sentence in headline) and "No error" not in page
    assert Report.load(tmp_path / "report.json") == report


def test_tensors_are_compared_on_a_device(triton, monkeypatch):
    reference = {"w": gaussian(4, 32)}
    actual = {"w": reference["w"].round(1).astype(np.float16)}
    expected = diff(reference, actual).rows[0]["sqnr"]
    monkeypatch.setattr("fewbits._analysis.samples.cpu", None)
    assert diff(reference, actual, device=triton.device).rows[0]["sqnr"] == pytest.approx(expected)
