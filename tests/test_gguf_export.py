"""GGUF exports, read by gguf-py and run by llama.cpp."""

import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from tokenizers import normalizers, pre_tokenizers, processors

from fewbits import Plan, export
from language_models import SHORT, divergence, edit_json, edited_llama, original, random_model, simulated, tokens_of
from llama_logits import mean_kl
from support import TINY_LLAMA

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-debug"), reason="llama.cpp is not on PATH: run make test")
PROMPT = "The object is called when an attribute of the class is assigned to a name in the body of a function, and the "
AWKWARD = "Hello,  world! I'M 12345 don't\n\n\tx = f(3.14); naïve 日本語 🙂 CamelCase a/b\r\n  end "


def llama(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def logits_in_llama_cpp(path):
    """Of the last token, with the tokens that it made of the prompt."""
    folder = path.with_suffix(".logits")
    llama("llama-debug", "-m", path, "-p", PROMPT * 3, "-t", 1, "--save-logits", "--logits-output-dir", folder)
    logits, tokens = (folder / f"llamacpp-{path.stem}{end}.bin" for end in ("", "-tokens"))
    return torch.from_numpy(np.fromfile(logits, np.float32)), torch.from_numpy(np.fromfile(tokens, np.int32))[
        None
    ].long()


def gap(first, second):
    return ((first - second).norm() / second.norm()).item()


def fields_of(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "iq4_nl", "int4", "int8"])
def test_gguf_py_decodes_what_we_simulate(tmp_path, scheme):
    path = export(TINY_LLAMA, scheme, tmp_path / "out.gguf", target="gguf").path
    tensors = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    layer = simulated(TINY_LLAMA, scheme).model.layers[1]
    keys = (
        layer.self_attn.k_proj.weight.view(-1, 2, layer.self_attn.head_dim // 2, 128).transpose(1, 2).reshape(-1, 128)
    )
    for name, expected in (("ffn_down", layer.mlp.down_proj.weight), ("attn_k", keys)):
        decoded = tensors[f"blk.1.{name}.weight"] * tensors.get(f"blk.1.{name}.scale", 1)
        np.testing.assert_allclose(decoded, expected, rtol=2e-7 * (scheme == "nvfp4"), atol=0)


@needs_llama_cpp
@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "iq4_nl", "int4", "mix"])
def test_llama_cpp_gives_our_logits(tmp_path, scheme):
    wanted = scheme
    if scheme == "mix":
        names = [name for name, _ in original(TINY_LLAMA).named_parameters() if "_proj" in name]
        scheme = dict(zip(names, ["mxfp4", "nvfp4", "iq4_nl", "int4", "int8", None] * 4, strict=False))
        wanted = Plan(schemes=scheme)
    logits, tokens = logits_in_llama_cpp(export(TINY_LLAMA, wanted, tmp_path / "out.gguf", target="gguf").path)
    expected, unquantized = (
        model(tokens).logits[0, -1] for model in (simulated(TINY_LLAMA, scheme), original(TINY_LLAMA))
    )
    # llama.cpp rounds activations to 8 bits.
    assert gap(logits, expected) < 0.2 * gap(unquantized, expected)


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL_LENGTH = {"original_max_position_embeddings": 64}


@needs_llama_cpp
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"rope_parameters": LLAMA3 | ORIGINAL_LENGTH | {"rope_theta": 500.0}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4} | ORIGINAL_LENGTH}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32, "dtype": torch.float16}),
        ("mistral", {"sliding_window": None}),
    ],
)
def test_llama_cpp_follows_the_configuration(tmp_path, kind, settings):
    source = random_model(tmp_path / "source", kind, **settings)
    logits, tokens = logits_in_llama_cpp(export(source, "int8", tmp_path / "out.gguf", target="gguf").path)
    assert gap(logits, simulated(source, "int8")(tokens).logits[0, -1]) < 0.03
    if "rope_parameters" in settings:
        edit_json(source / "config.json", rope_parameters={"rope_theta": settings["rope_parameters"]["rope_theta"]})
        assert gap(logits, simulated(source, "int8")(tokens).logits[0, -1]) > 0.1


@needs_llama_cpp
def test_calibration_shows_in_llama_cpps_own_score(tmp_path, text):
    (tmp_path / "scored.txt").write_text(text.read_text(encoding="utf-8")[20_000:26_000], encoding="utf-8")

    def logits(name, scheme, **options):
        model, saved = export(TINY_LLAMA, scheme, tmp_path / name, target="gguf", **options).path, f"{name}.logits"
        flags = "-f", tmp_path / "scored.txt", "-c", 64, "-t", 1, "--kl-divergence-base", tmp_path / saved
        llama("llama-perplexity", "-m", model, *flags)
        return tmp_path / saved

    best = logits("best", "int8")
    plain = mean_kl(best, logits("plain", "mxfp4"))
    calibrated = mean_kl(best, logits("calibrated", "mxfp4", text=text, samples=32, seq_len=64))
    assert 0 < calibrated < 0.6 * plain


def words(digits):
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    )
    return pattern + r"|\s*[\r\n]+|\s+(?!\S)|\s+"


TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}"
    r"\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def with_tokenizer(folder, kind):
    """A model whose tokenizer is trained on the awkward text, so that a wrong split would show."""
    source, is_pieces = random_model(folder), kind == "default"
    model = tokenizers.models.BPE(byte_fallback=is_pieces, ignore_merges=kind in ("llama-bpe", "tekken"))
    tokenizer, as_bytes = tokenizers.Tokenizer(model), pre_tokenizers.ByteLevel(add_prefix_space=False)
    patterns = {
        "llama-bpe": words("{1,3}"),
        "dbrx": words("{1,3}"),
        "qwen2": words(""),
        "tekken": TEKKEN,
        "other": r"\w+",
    }
    if is_pieces:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind in patterns:
        split = pre_tokenizers.Split(tokenizers.Regex(patterns[kind]), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(True)] * (kind == "smollm") + [as_bytes]
        )
    specials = ["<unk>", "<s>", "</s>", "<|done|>", *(f"<0x{byte:02X}>" for byte in range(256) if is_pieces)]
    alphabet = [] if is_pieces else pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, special_tokens=specials, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([AWKWARD[:45], PROMPT] if is_pieces else [AWKWARD, PROMPT], trainer)
    if is_pieces or kind == "llama-bpe":
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    described = json.loads(tokenizer.to_str())
    (source / "tokenizer.json").write_text(json.dumps(described | {"added_tokens": described["added_tokens"][:4]}))
    (source / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": "{{ messages }}"}))
    edit_json(source / "config.json", bos_token_id=1, eos_token_id=2)
    edit_json(source / "generation_config.json", bos_token_id=1, eos_token_id=[3, 2])
    return source


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "tekken", "default"])
def test_llama_cpp_makes_the_tokenizers_ids(tmp_path, kind):
    source, prompt = with_tokenizer(tmp_path / "source", kind), AWKWARD + PROMPT + "end"
    path = export(source, "int8", tmp_path / "out.gguf", target="gguf").path
    (tmp_path / "prompt.txt").write_bytes(prompt.encode())
    ids = llama("llama-tokenize", "-m", path, "-f", tmp_path / "prompt.txt", "--ids", "--no-escape", "--log-disable")
    assert json.loads(ids) == tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).encode(prompt).ids
    fields = fields_of(path)
    assert [fields[f"tokenizer.ggml.{key}"] for key in ("pre", "eos_token_id", "eot_token_id")] == [kind, 2, 3]
    assert fields["tokenizer.chat_template"] == "{{ messages }}"


def test_the_printed_kl_is_that_of_the_file(tmp_path, text):
    written, model = (
        export(TINY_LLAMA, "int4", tmp_path / "out.gguf", target="gguf", text=text, eval_text=text, **SHORT),
        original(TINY_LLAMA),
    )
    names, head = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 3), model.config.head_dim
    tensors = {
        t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in gguf.GGUFReader(written.path).tensors
    }
    for name, weight in model.named_parameters():
        stored = tensors[names.get_name(name, [".weight"])]
        is_rotated = "q_proj" in name or "k_proj" in name
        weight.copy_(stored.view(-1, head // 2, 2, 128).transpose(1, 2).reshape(-1, 128) if is_rotated else stored)
    assert written.kl == pytest.approx(divergence(original(TINY_LLAMA), model, tokens_of(TINY_LLAMA, text)), rel=1e-3)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda folder: random_model(folder, "qwen2"), "for the Llama architecture, and .* is qwen2"),
        (lambda folder: random_model(folder, hidden_size=96, intermediate_size=96), "multiple of 64 values for nvfp4"),
        (lambda folder: edited_llama(folder, rope_parameters={"rope_type": "longrope"}), "rope scaling 'longrope'"),
        (lambda folder: edited_llama(folder, hidden_act="gelu"), "hidden_act='gelu'"),
        (lambda folder: edited_llama(folder, num_hidden_layers=4), "calls for model.layers.3"),
        (lambda folder: with_tokenizer(folder, "other"), "pre-tokenizer"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(tmp_path, make, cause):
    with pytest.raises(ValueError, match=cause):
        export(make(tmp_path / "source"), "nvfp4", tmp_path / "out.gguf", target="gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
