"""Every family as a GGUF: llama.cpp must give the tokens and the logits that transformers gives."""

import pytest
import transformers
from safetensors.torch import load_file, save_file

from fewbits import diff, export
from fewbits._architectures import FAMILIES, USUAL_DEFAULTS
from tests.support.families import EXPERTS, save_family
from tests.support.language_models import edited_llama, original
from tests.support.llama_cpp import PROMPT, fields_of, gap, logits_in_llama_cpp, types_of
from tests.support.runtimes import LLAMA_CPP, runs_in

LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "long_factor": [1.0 + n for n in range(6)]}
LONG_ROPE |= {"short_factor": [1.0] * 6, "partial_rotary_factor": 0.75}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 15e4}
#: By test: the row of families.py, and more settings.
CASES = {
    **{name: (name, {}) for name in ("llama", "qwen2", "qwen3", "mixtral", "mixtral-stacked", "granite", "gpt2")},
    **{name: (name, {"norm_topk_prob": True}) for name in ("qwen3_moe", "qwen3_moe-stacked")},
    **{name: (name, {}) for name in ("gemma3_text", "gemma3", "phi3", "granitemoe")},
    "gemma3-no-window": ("gemma3_text", {"sliding_window_pattern": 1}),
    "mistral": ("mistral", {"sliding_window": None}),
    "gemma3-scaled": ("gemma3_text", {"rope_parameters": GEMMA_ROPE, "final_logit_softcapping": 1.0}),
    "phi3-long": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32}),
    "granite-4": ("granite-4", {"position_embedding_type": "rope"}),
    "granite-4-nope": ("granite-4", {}),
    "granite-4-experts": ("granite-4", EXPERTS | {"position_embedding_type": "rope", "shared_intermediate_size": 96}),
    "granite-4-experts-nope": ("granite-4", EXPERTS),
    "gpt_oss": ("gpt_oss", {"rope_parameters": YARN}),
    "gpt_oss-tied": ("gpt_oss", {"rope_parameters": YARN, "tie_word_embeddings": True}),
}


def saved(folder, case, **settings):
    name, own = CASES[case]
    return save_family(folder, name, **own | settings)


def logits_gap(source, path):
    logits, tokens = logits_in_llama_cpp(path)
    assert tokens[0].tolist() == transformers.AutoTokenizer.from_pretrained(source)(PROMPT * 3).input_ids
    return gap(logits, original(source)(tokens, use_cache=False).logits[0, -1])


@pytest.mark.quick_cases("llama", "qwen3_moe", "gemma3", "phi3", "granite-4", "gpt_oss", "gpt2")
@pytest.mark.parametrize("case", CASES)
@runs_in(LLAMA_CPP, lambda each: (CASES[each.case][0], "f16", "q8_0"))
def test_llama_cpp_gives_transformers_logits(tmp_path, case):
    source = saved(tmp_path / "source", case)
    assert logits_gap(source, export(source, "f16", tmp_path / "half.gguf").path) < 0.005
    written = export(source, "q8_0", tmp_path / "out.gguf")
    assert logits_gap(source, written.path) < 0.06 and written.share > 0.8
    report = diff(source, written.path)
    assert all(row["exact"] or row["sqnr"] > 40 for row in report.rows)
    missing = [entry["name"] for entry in report.skipped if entry["reason"] == "only in the reference"]
    assert all("vision" in name or "projector" in name for name in missing)


@pytest.mark.quick_cases("granitemoe")
@pytest.mark.parametrize("case", ["qwen3_moe", "gemma3_text", "granitemoe", "granite-4", "gpt_oss", "gpt2"])
@runs_in(LLAMA_CPP, lambda each: (CASES[each.case][0], "q4_0"))
def test_calibration_reaches_every_matrix(tmp_path, text, case):
    source, options = saved(tmp_path / "source", case), {"samples": 8, "seq_len": 64, "effort": "fast"}
    # No calibration mends an untied embedding, whose error in Q4_0 would hide the gain.
    pins = {"token_embd": "q8_0"}
    written = export(source, "q4_0", tmp_path / "out.gguf", text=text, eval_text=text, tensor_types=pins, **options)
    uncalibrated = [note for note in written.notes if "without calibration" in note]
    assert all("embed_tokens" in note and "more" not in note for note in uncalibrated)
    plain = export(source, "q4_0", tmp_path / "plain.gguf", tensor_types=pins).path
    assert written.kl < 0.9 * diff(source, plain, text=text, samples=8, seq_len=64).kl
    assert logits_gap(source, written.path) < 0.4


@pytest.mark.parametrize(
    "family", [family for family in FAMILIES if family.gguf], ids=lambda each: each.model_types[-1]
)
def test_the_defaults_are_transformers_own(family):
    config, layout = transformers.AutoConfig.for_model(family.model_types[-1]), family.gguf
    rope = getattr(config, "rope_parameters", None) or {}
    own = {"rope_theta": rope.get("full_attention", rope).get("rope_theta")}
    own |= {"rope_local_base_freq": rope.get("sliding_attention", {}).get("rope_theta")}
    own |= {"rope_parameters": {key: value for key, value in rope.items() if key != "rope_theta"}}
    # transformers drops Qwen's window while it is switched off.
    own |= {"sliding_window": 4096} if "use_sliding_window" in layout.defaults else {}
    expected = {key: values[0] for key, values in layout.fixed.items() if hasattr(config, key)}
    expected |= (USUAL_DEFAULTS if layout.ropes else {}) | layout.defaults
    assert {key: own[key] if key in own else getattr(config, key) for key in expected} == expected
    assert config.tie_word_embeddings == layout.defaults.get("tie_word_embeddings", False)


def with_head(factor):
    return lambda weights: weights.update({"lm_head.weight": weights["model.embed_tokens.weight"].flip(0) * factor})


def without_prefix(weights):
    weights.update({name.removeprefix("model."): weights.pop(name) for name in [*weights]})


def copied_head(weights):
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()


@pytest.mark.parametrize(("change", "has_head"), [(with_head(1), True), (copied_head, False), (without_prefix, False)])
def test_a_tied_head_is_what_transformers_makes_of_it(tmp_path, change, has_head):
    source = edited_llama(tmp_path / "source", change, tie_word_embeddings=True)
    path = export(source, "q8_0", tmp_path / "out.gguf").path
    assert logits_gap(source, path) < 0.05 and ("output.weight" in types_of(path)) == has_head


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("qwen3_moe", {}, "norm_topk_prob=False"),
        ("granite-4", {"layer_types": ["mamba", "attention"]}, "Mamba layers.*--llama-cpp"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, "irregular layer_types"),
        ("qwen3", {"attention_bias": True}, "attention_bias=True"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(tmp_path, name, settings, cause):
    with pytest.raises(ValueError, match=cause):
        export(save_family(tmp_path / "source", name, **settings), "q8_0", tmp_path / "out.gguf")


def test_a_layers_experts_are_quantized_together(tmp_path):
    source = saved(tmp_path / "source", "mixtral")
    with pytest.raises(ValueError, match=r"blk.0.ffn_gate_exps.weight, so all must be quantized"):
        export(source, "q8_0", tmp_path / "out.gguf", exclude="*.0.*experts.1.*")
    weights = load_file(source / "model.safetensors")
    save_file({n: w for n, w in weights.items() if "experts.3.w2" not in n}, source / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks model.layers.0.block_sparse_moe.experts.3.w2.weight"):
        export(source, "q8_0", tmp_path / "out.gguf")


def test_the_model_card_names_the_licence_and_the_base_model(tmp_path):
    source = edited_llama(tmp_path / "Tiny-Chat")
    card = "---\nlicense: apache-2.0\nbase_model:\n- org/tiny\n---\n# Tiny\n"
    (source / "README.md").write_bytes(card.replace("\n", "\r\n").encode("utf-8-sig"))
    fields = fields_of(export(source, "q4_0", tmp_path / "out.gguf").path)
    assert [fields[f"general.{key}"] for key in ("name", "license", "file_type")] == ["Tiny-Chat", "apache-2.0", 2]
    assert fields["general.base_model.0.repo_url"].endswith("/org/tiny")
    (source / "README.md").write_text("---\n[\n---\n")
    assert "names no licence" in str(export(source, "q4_0", tmp_path / "other.gguf").notes)
