"""`diff` as a gate on a GGUF, against its folder and against another GGUF."""

import gguf
import numpy as np
import pytest
import torch

from fewbits import diff, export
from fewbits._cli import run
from tests.analysis.test_gates_tokenizers import TEMPLATE, failures
from tests.support import TINY_LLAMA
from tests.support.families import save_family
from tests.support.language_models import edit_json, edited_llama
from tests.support.llama_cpp import PROMPT, gap, ids_in_llama_cpp, llama, logits_in_llama_cpp

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 64, "rope_theta": 1e4}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return export(TINY_LLAMA, "f16", tmp_path_factory.mktemp("sound") / "sound.gguf").path


def rewritten(source, path, keys=None, change_tensors=lambda tensors: None):
    """By gguf-py. A key's new value may be a function of the old one, or None to drop the key."""
    reader = gguf.GGUFReader(source)
    fields = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture"))
    for name, value in (keys or {}).items():
        fields[name] = value(fields[name]) if callable(value) else value
    adders = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    for name, value in fields.items():
        if value is not None:
            adders.get(type(value), writer.add_array)(name, value)
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    change_tensors(tensors)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gate(reference, actual, *flags):
    return run(["diff", str(reference), str(actual), "--min-sqnr", "10", *flags])


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("rope_theta", {"llama.rope.freq_base": 500.0}),
        ("rope_scaling", {"llama.rope.scaling.factor": 4.0}),
        ("rms_norm_eps", {"llama.attention.layer_norm_rms_epsilon": 0.1}),
        ("is_causal", {"llama.attention.causal": False}),
        ("add_bos_token", {"tokenizer.ggml.add_bos_token": True}),
        ("tokenizer", {"tokenizer.ggml.merges": lambda merges: merges[:20]}),
        ("tokenizer", {"tokenizer.ggml.tokens": lambda tokens: [tokens[0], *tokens[:0:-1]]}),
    ],
)
def test_a_key_that_changes_llama_cpps_output_fails(sound, tmp_path, name, keys):
    actual = rewritten(sound, tmp_path / "actual.gguf", keys)
    if name.endswith(("token", "tokenizer")):
        assert ids_in_llama_cpp(actual, PROMPT) != ids_in_llama_cpp(sound, PROMPT)
    else:
        assert gap(logits_in_llama_cpp(actual)[0], logits_in_llama_cpp(sound)[0]) > 0.01
    assert failures(TINY_LLAMA, actual) == failures(actual, TINY_LLAMA) == failures(sound, actual) == {name}
    assert (gate(TINY_LLAMA, actual), gate(TINY_LLAMA, actual, "--exclude", name)) == (1, 0)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("eos_token_id", {"tokenizer.ggml.eos_token_id": 5}),
        ("eos_token_id", {"tokenizer.ggml.eot_token_id": 5}),
        ("chat_template", {"tokenizer.chat_template": TEMPLATE}),
        ("tokenizer", {"tokenizer.ggml.pre": "qwen2"}),
        ("tokenizer", {"tokenizer.ggml.pre": None}),
        ("tokenizer", {"tokenizer.ggml.model": "none"}),
    ],
)
def test_other_end_tokens_templates_and_splittings_fail(sound, tmp_path, name, keys):
    actual = rewritten(sound, tmp_path / "actual.gguf", keys)
    assert failures(TINY_LLAMA, actual) == failures(sound, actual) == {name}


def test_keys_that_change_nothing_in_llama_cpp_pass(sound, tmp_path):
    defaults = ("rope.freq_base", "rope.dimension_count", "attention.key_length", "attention.value_length")
    keys = {f"llama.{key}": None for key in defaults}
    keys |= {"llama.context_length": 4096, "llama.attention.sliding_window": 4, "llama.rope.scaling.type": "none"}
    keys |= {"llama.rope.scaling.factor": 4.0, "tokenizer.ggml.pre": "olmo", "tokenizer.ggml.add_bos_token": None}
    actual = rewritten(sound, tmp_path / "actual.gguf", keys)
    assert gap(logits_in_llama_cpp(actual)[0], logits_in_llama_cpp(sound)[0]) < 1e-3
    llama("llama-quantize", actual, tmp_path / "q8.gguf", "Q8_0", 1)
    assert gate(TINY_LLAMA, tmp_path / "q8.gguf") == gate(sound, tmp_path / "q8.gguf") == gate(actual, sound) == 0


def test_a_lost_rope_table_and_an_added_bias_fail(sound, tmp_path):
    source = edited_llama(tmp_path / "source", rope_parameters=LLAMA3_ROPE)
    scaled = export(source, "f16", tmp_path / "scaled.gguf").path
    assert failures(source, scaled) == set()
    assert failures(source, sound) == failures(scaled, sound) == failures(TINY_LLAMA, scaled) == {"rope_scaling"}
    bias = {"blk.0.attn_q.bias": np.ones(128, np.float32)}
    biased = rewritten(sound, tmp_path / "biased.gguf", None, lambda tensors: tensors.update(bias))
    assert gate(TINY_LLAMA, biased) == gate(sound, biased) == 1


def test_what_llama_cpp_cannot_hold_is_named_and_hides_nothing_else(sound, tmp_path):
    source = edited_llama(tmp_path / "source", hidden_act="gelu", rms_norm_eps=0.1)
    assert failures(source, sound) == {"hidden_act", "rms_norm_eps"}


@pytest.mark.parametrize(
    ("family", "name", "keys"),
    [
        ("mistral", "sliding_window", {"llama.context_length": 256}),
        ("gemma3_text", "sliding_window", {"gemma3.attention.sliding_window_pattern": 3}),
        ("gemma3_text", "rope_local_base_freq", {"gemma3.rope.freq_base_swa": 50.0}),
        ("granite", "residual_multiplier", {"granite.residual_scale": None}),
        ("mixtral", "num_experts_per_tok", {"llama.expert_used_count": 1}),
    ],
)
def test_other_families_keys(tmp_path, family, name, keys):
    source = save_family(tmp_path / "source", family)
    written = export(source, "f16", tmp_path / "sound.gguf").path
    assert failures(source, written) == set()
    assert name in failures(source, rewritten(written, tmp_path / "actual.gguf", keys))


def test_what_a_gguf_rightly_lacks_passes(tmp_path, text):
    """An unused tensor, and the rows that pad a vocabulary, which the converter cuts from Gemma's embedding."""

    def pad(weights):
        embedding = weights["model.embed_tokens.weight"]
        weights["model.embed_tokens.weight"] = torch.cat([embedding, torch.zeros_like(embedding[:8])])
        weights["v_head.weight"] = torch.ones(1, 128)

    def cut(tensors):
        tensors["token_embd.weight"] = tensors["token_embd.weight"][:512] * np.float16(1.01)

    source = edited_llama(tmp_path / "source", pad, vocab_size=520)
    keys = {f"tokenizer.ggml.{key}": lambda values: values[:512] for key in ("tokens", "token_type")}
    actual = rewritten(export(source, "f16", tmp_path / "all.gguf").path, tmp_path / "cut.gguf", keys, cut)
    assert gate(source, actual) == 0 < diff(source, actual, text=text, samples=2, seq_len=32).kl < 0.01
    edit_json(source / "config.json", architectures=["LlamaForValueModel"])
    assert gate(source, actual) == 1
