"""A GGUF runs by config.json as transformers resolves it. Only what changes the model's output is refused."""

import json
import os

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fewbits import export
from tests.support.families import save_family
from tests.support.language_models import edit_json, edited_llama
from tests.support.llama_cpp import PROMPT, fields_of, gap, llama, logits_in_llama_cpp, types_of

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64, "rope_theta": 1e3}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 64}
LINEAR = {"rope_type": "linear", "factor": 4.0}
GEMMA_YARN = {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}
FULL, SLIDING = "full_attention", "sliding_attention"
#: By test: the row of families.py, and what is then written into its config.json.
EXPORTED = {
    "two original lengths, llama3": ("llama", {"rope_parameters": LLAMA3, ORIGINAL: 16}),
    "two original lengths, yarn": ("qwen2", {"rope_parameters": YARN, ORIGINAL: 16}),
    "two original lengths, by layer": ("gemma3_text", {"rope_parameters": GEMMA_YARN, ORIGINAL: 8}),
    "two thetas": ("llama", {"rope_theta": 50.0}),
    "two scalings": ("llama", {"rope_parameters": YARN, "rope_scaling": LINEAR, "rope_theta": 50.0}),
    "a type that gemma ignores": ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 8.0}}),
    "a type outside the rope": ("llama", {"rope_parameters": None, "type": "linear", "factor": 8.0}),
    "two counts of experts": ("mixtral", {"num_local_experts": 8, "num_experts": 4}),
    "yarn's defaults": ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.1386294, "truncate": True}}),
    "yarn's idle settings": ("llama", {"rope_parameters": YARN | {"mscale": 0.7, "beta_fast": 24, "beta_slow": None}}),
    "yarn's own magnitude": ("qwen3", {"rope_parameters": YARN | {"attention_factor": 0.8}}),
    "yarn's two mscales": ("llama", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "yarn without a factor": ("llama", {"rope_parameters": YARN | {"factor": None}}),
    "dynamic rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
    "settings that llama ignores": ("llama", {"partial_rotary_factor": 0.5, "rope_interleaved": True}),
    "a cap that gemma ignores": ("gemma3_text", {"attn_logit_softcapping": 1.0}),
    "no sliding layer, mistral": ("mistral", {"layer_types": [FULL, FULL], "head_dim": 16}),
    "no sliding layer, gpt-oss": ("gpt_oss", {"layer_types": [FULL, FULL], "rope_parameters": YARN}),
    "a window as long as the context": (
        "gpt_oss",
        {"layer_types": [FULL, SLIDING], "sliding_window": 256, "rope_parameters": YARN},
    ),
    "all experts at once": ("qwen3_moe", {"num_experts_per_tok": 4, "mlp_only_layers": [7]}),
    "not causal": ("qwen3", {"is_causal": False}),
    "not causal, gpt2": ("gpt2", {"is_causal": False}),
    "biases that config.json switches off": ("llama", {"attention_bias": False}),
    "a layer too many": ("llama", {"num_hidden_layers": 1}),
}


def edited(folder, family, **config):
    edit_json(save_family(folder, family) / "config.json", **config)
    return folder


def edit_weights(folder, change):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(weights), folder / "model.safetensors", {"format": "pt"})


def logits_gap(source, path, auto=transformers.AutoModelForCausalLM):
    logits, tokens = logits_in_llama_cpp(path)
    with torch.no_grad():
        return gap(logits, auto.from_pretrained(source)(tokens, use_cache=False).logits[0, -1])


@pytest.mark.quick_cases("two *")
@pytest.mark.parametrize("case", EXPORTED)
def test_llama_cpp_gives_transformers_logits(tmp_path, case):
    family, config = EXPORTED[case]
    source = edited(tmp_path / "source", family, **config)
    path = export(source, "f16", tmp_path / "out.gguf").path
    assert logits_gap(source, path) < 0.005
    fields = fields_of(path)
    assert fields[f"{fields['general.architecture']}.context_length"] == 256


def test_the_outer_model_decides_on_gemmas_head(tmp_path):
    source = save_family(tmp_path / "source", "gemma3")
    config = json.loads((source / "config.json").read_text())
    del config["tie_word_embeddings"]
    config["text_config"] |= {"tie_word_embeddings": False, "final_logit_softcapping": 1.0}
    (source / "config.json").write_text(json.dumps(config))
    path = export(source, "f16", tmp_path / "out.gguf").path
    assert logits_gap(source, path, transformers.AutoModelForImageTextToText) < 0.005


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("llama", {"rope_parameters": YARN | {"beta_fast": 2}}, "beta_fast=2"),
        ("llama", {"rope_parameters": YARN | {"beta_slow": 4}}, "beta_slow=4"),
        ("llama", {"rope_parameters": YARN | {"truncate": False}}, "truncate=False"),
        ("gemma3_text", {"rope_parameters": GEMMA_YARN | {FULL: YARN | {"attention_factor": 2}}}, "attention_factor"),
        ("gemma3_text", {"rope_parameters": {SLIDING: {"type": "linear", "factor": 2}}}, "sliding.*rope_type='linear'"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha=1.0"),
        ("gpt_oss", {"layer_types": [FULL, SLIDING]}, "irregular layer_types"),
        ("llama", {"per_layer_config": {"0": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
    ],
)
def test_a_refusal_names_the_setting(tmp_path, family, config, cause):
    with pytest.raises(ValueError, match=cause):
        export(edited(tmp_path / "source", family, **config), "f16", tmp_path / "out.gguf")


def test_biases_of_zero_need_no_place(tmp_path):
    source = save_family(tmp_path / "source", "qwen3", attention_bias=True)
    edit_weights(source, lambda weights: {n: w * 0 if n.endswith("bias") else w for n, w in weights.items()})
    assert logits_gap(source, export(source, "f16", tmp_path / "out.gguf").path) < 0.005


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({}, None),
        ({"architectures": ["LlamaForSequenceClassification"]}, "score.weight.*architectures="),
        ({"auto_map": {"AutoModelForCausalLM": "modeling.Mine"}}, "score.weight.*auto_map"),
    ],
)
def test_an_extra_tensor_is_refused_only_if_the_model_may_use_it(tmp_path, config, cause):
    source = edited_llama(tmp_path / "source", lambda weights: weights.update({"score.weight": torch.ones(2, 128)}))
    edit_json(source / "config.json", **config)
    if cause:
        with pytest.raises(ValueError, match=cause):
            export(source, "q8_0", tmp_path / "out.gguf")
    else:
        written = export(source, "q8_0", tmp_path / "out.gguf")
        assert "score.weight" in str(written.notes)
        assert logits_gap(source, written.path) < 0.05


def sentence_model(folder, pooling, modules=("Transformer", "Pooling")):
    """It has no head, as Qwen3-Embedding-8B."""
    edited(folder, "qwen3", architectures=["Qwen3Model"], is_causal=False)
    edit_weights(folder, lambda weights: {n.removeprefix("model."): w for n, w in weights.items() if "head" not in n})
    listed = [{"path": f"{n}_{kind}", "type": f"sentence_transformers.models.{kind}"} for n, kind in enumerate(modules)]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    return folder


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, lambda states: states.mean(0)),
        ({"pooling_mode": "cls"}, lambda states: states[0]),
    ],
)
def test_llama_cpp_gives_a_sentence_models_embedding(tmp_path, pooling, pool):
    source = sentence_model(tmp_path / "source", pooling)
    path = export(source, "f16", tmp_path / "out.gguf").path
    assert "output.weight" not in types_of(path)
    saving = "--save-logits", "--logits-output-dir", tmp_path
    llama("llama-debug", "-m", path, "-p", PROMPT, "-t", 1, "--embedding", "--embd-normalize", -1, *saving)
    embedding = torch.from_numpy(np.fromfile(tmp_path / "llamacpp-out-embeddings.bin", np.float32))
    tokens = transformers.AutoTokenizer.from_pretrained(source)(PROMPT, return_tensors="pt").input_ids
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(source)(tokens).last_hidden_state[0]
    assert gap(embedding, pool(states)) < 0.005


@pytest.mark.parametrize(
    ("pooling", "modules", "cause"),
    [
        ({"pooling_mode_max_tokens": True}, (), "pooling_mode .* is max_tokens"),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}, (), r"mean_tokens \+ cls_token"),
        ({"pooling_mode": "mean"}, ("Dense",), "module Dense of modules.json"),
    ],
)
def test_other_embeddings_are_refused(tmp_path, pooling, modules, cause):
    source = sentence_model(tmp_path / "source", pooling, ("Transformer", "Pooling", *modules))
    with pytest.raises(ValueError, match=cause):
        export(source, "f16", tmp_path / "out.gguf")


def test_the_general_keys_keep_the_cards_words_and_no_path(tmp_path):
    source = edited_llama(tmp_path / os.fsdecode(b"caf\xe9"), _name_or_path="/home/alice/runs/best")
    card = (
        "language: [en, no]\nversion: 1.10\nlicense: [mit, other]\nauthor:\nlibrary_name: {a: b}\n"
        "base_model: [/home/alice/base, org/tiny]\ndatasets: /home/alice/text.json\n"
    )
    (source / "README.md").write_text(f"---\n{card}---\n")
    path = export(source, "q8_0", tmp_path / "out.gguf").path
    fields = fields_of(path)
    expected = {"languages": ["en", "no"], "version": "1.10", "license": "mit,other", "base_model.count": 1}
    assert {key: fields[f"general.{key}"] for key in expected} == expected
    assert "general.author" not in fields
    assert fields["general.name"].startswith("caf")
    content = path.read_bytes().lower()
    assert b"alice" not in content
    assert os.fsencode(tmp_path).lower() not in content
