"""GGUF exports, read by gguf-py and run by llama.cpp."""

import gguf
import numpy as np
import pytest
import torch

from fewbits import Plan, export
from tests.support import TINY_LLAMA
from tests.support.language_models import (
    SHORT,
    divergence,
    edit_json,
    edited_llama,
    original,
    random_model,
    simulated,
    tokens_of,
)
from tests.support.llama_cpp import gap, llama, logits_in_llama_cpp
from tests.support.llama_logits import mean_kl
from tests.support.runtimes import LLAMA_CPP, runs_in

#: The scheme that each name gives the projections of a GGUF.
SCHEMES = {"mxfp4": "mxfp4", "nvfp4": "nvfp4", "iq4_nl": "iq4_nl:scale=search", "int4": "q4_0", "int8": "q8_0"}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_gguf_py_decodes_what_we_simulate(tmp_path, scheme):
    path = export(TINY_LLAMA, scheme, tmp_path / "out.gguf", target="gguf").path
    tensors = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    layer = simulated(TINY_LLAMA, SCHEMES[scheme], searches=True).model.layers[1]
    keys = (
        layer.self_attn.k_proj.weight.view(-1, 2, layer.self_attn.head_dim // 2, 128).transpose(1, 2).reshape(-1, 128)
    )
    for name, expected in (("ffn_down", layer.mlp.down_proj.weight), ("attn_k", keys)):
        decoded = tensors[f"blk.1.{name}.weight"] * tensors.get(f"blk.1.{name}.scale", 1)
        np.testing.assert_allclose(decoded, expected, rtol=2e-7 * (scheme == "nvfp4"), atol=0)


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "iq4_nl", "int4", "mix"])
@runs_in(LLAMA_CPP, lambda case: ("llama", case.scheme))
def test_llama_cpp_gives_our_logits(tmp_path, scheme):
    wanted = scheme
    if scheme != "mix":
        scheme = SCHEMES[scheme]
    else:
        names = [name for name, _ in original(TINY_LLAMA).named_parameters() if "_proj" in name]
        scheme = dict(zip(names, ["mxfp4", "nvfp4", "iq4_nl:scale=absmax", "int4", "int8", None] * 4, strict=False))
        wanted = Plan(schemes=scheme)
    logits, tokens = logits_in_llama_cpp(export(TINY_LLAMA, wanted, tmp_path / "out.gguf", include="*_proj").path)
    expected, unquantized = (
        model(tokens).logits[0, -1] for model in (simulated(TINY_LLAMA, scheme, searches=True), original(TINY_LLAMA))
    )
    # llama.cpp rounds activations to 8 bits.
    assert gap(logits, expected) < 0.2 * gap(unquantized, expected)


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL_LENGTH = {"original_max_position_embeddings": 64}


@pytest.mark.quick_cases("llama-settings0")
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
    logits, tokens = logits_in_llama_cpp(export(source, "q8_0", tmp_path / "out.gguf", include="*_proj").path)
    assert gap(logits, simulated(source, "q8_0")(tokens).logits[0, -1]) < 0.03
    if "rope_parameters" in settings:
        edit_json(source / "config.json", rope_parameters={"rope_theta": settings["rope_parameters"]["rope_theta"]})
        assert gap(logits, simulated(source, "q8_0")(tokens).logits[0, -1]) > 0.1


@pytest.mark.slow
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


def test_without_llama_cpp_the_printed_kl_is_that_of_the_decoded_file(tmp_path, text, monkeypatch):
    monkeypatch.setattr("fewbits._engines.llama_cpp.process.find_spec", lambda name: None)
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
    assert written.kl == pytest.approx(
        divergence(original(TINY_LLAMA), model, tokens_of(TINY_LLAMA, text, count=SHORT["samples"])), rel=1e-3
    )


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (
            lambda folder: random_model(folder, "olmo"),
            "is olmo, a family .* --llama-cpp .*, after: ",
        ),
        (lambda folder: random_model(folder, hidden_size=96, intermediate_size=96), "multiple of 64 values for nvfp4"),
        (lambda folder: edited_llama(folder, rope_parameters={"rope_type": "longrope"}), "rope scaling 'longrope'"),
        (lambda folder: edited_llama(folder, hidden_act="gelu"), "hidden_act='gelu'"),
        (lambda folder: edited_llama(folder, num_hidden_layers=4), "lacks layer 3"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(tmp_path, make, cause):
    with pytest.raises(ValueError, match=cause):
        export(make(tmp_path / "source"), "nvfp4", tmp_path / "out.gguf", target="gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
