"""What needs text: calibrated exports, and predicted KL."""

import gguf
import pytest
import torch
from scipy.stats import spearmanr

import fewbits
from fewbits import analyze, export
from fewbits._calibration.gptq import GptqOptions, blocking_for, round_weight
from fewbits._calibration.hessian import Blocking, HessianCholesky
from tests.support import TINY_LLAMA, gaussian
from tests.support.ggml_encoder import LATTICES, kind_of
from tests.support.language_models import (
    CT,
    SHORT,
    divergence,
    edited_llama,
    loaded,
    original,
    random_model,
    simulated,
    tokens_of,
)


def correlated(columns, seed=0):
    mixed = gaussian(400, 24, seed=seed) @ gaussian(24, columns, seed=seed + 1) + gaussian(400, columns, seed=seed + 2)
    return torch.from_numpy(mixed.T @ mixed / 400) + torch.eye(columns)


def plain_gptq(weight, moments, scales, grid):
    """The published algorithm in float64, with the scales given for each value."""
    weight, upper = weight.double().clone(), torch.linalg.cholesky(moments.double().inverse(), upper=True)
    for column in range(weight.shape[1]):
        options = scales[:, column, None] * grid
        rounded = options.gather(1, (options - weight[:, column, None]).abs().argmin(1, keepdim=True))[:, 0]
        weight[:, column:] -= ((weight[:, column] - rounded) / upper[column, column])[:, None] * upper[column, column:]
    return weight


def loss(weight, decoded, moments):
    error = weight.double() - torch.as_tensor(decoded).double()
    return ((error @ moments.double()) * error).sum().item()


def test_rounding_beats_plain_gptq():
    weight, moments = torch.from_numpy(gaussian(37, 320)), correlated(320)
    scales = 2.0 ** (torch.from_numpy(fewbits.quantize(weight.numpy(), "mxfp4:scale=search").scales).double() - 127)
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    peer = plain_gptq(weight, moments, scales.repeat_interleave(32, 1), torch.cat([grid, -grid]))
    ours = fewbits.dequantize(
        round_weight(
            weight, HessianCholesky(moments.clone(), Blocking(32)), GptqOptions(fewbits.Scheme("mxfp4"), None, 2)
        )
    )
    assert loss(weight, ours, moments) < 0.9 * loss(weight, peer, moments)


@pytest.mark.parametrize(
    "scheme", ["mxfp4", "nvfp4", "mxfp8", "int4", "int4:block=192", "iq4_nl", "int8:block=row", "fp8_e4m3"]
)
def test_rounding_in_every_format(scheme):
    weight, scheme = torch.from_numpy(gaussian(21, 384)), fewbits.Scheme(scheme, scale="search")
    scale = 2.0**-8 if scheme.format.has_tensor_scale else None
    nearest = fewbits.fake_quantize(weight, scheme, tensor_scale=scale)
    # Without correlation there is nothing to feed back. In nvfp4 the solver tries more scales than a plain search.
    uncorrelated = (0.995 if scheme.format.has_tensor_scale else 0.999, 1.001)
    for moments, (least, most) in ((torch.eye(384), uncorrelated), (correlated(384), (0.08, 0.12))):
        rounded = round_weight(
            weight, HessianCholesky(moments.clone(), blocking_for(scheme, 384)), GptqOptions(scheme, scale, 2)
        )
        assert least < loss(weight, fewbits.dequantize(rounded), moments) / loss(weight, nearest, moments) < most


@pytest.mark.quick_cases("iq3_xxs")
@pytest.mark.parametrize("name", LATTICES)
def test_feedback_lowers_a_lattices_loss_and_so_does_each_further_sweep(name):
    weight = torch.from_numpy(gaussian(21, 512))
    scheme = fewbits.Scheme(name)
    moments = correlated(512)
    hessian = HessianCholesky(moments.clone(), blocking_for(scheme, 512))
    losses = []
    for refinements in (0, 1):
        records = round_weight(weight, hessian, GptqOptions(scheme, None, refinements)).codes
        losses.append(loss(weight, gguf.dequantize(records, kind_of(name)), moments))
    weighted = fewbits.fake_quantize(weight, scheme, importance=moments.diagonal().clone())
    assert losses[1] < losses[0] < 0.3 * loss(weight, weighted, moments)


@pytest.mark.parametrize("scheme", ["q2_k", "q4_k", "iq3_s", "iq2_xs"])
def test_feedback_beats_importance_alone_when_one_input_is_huge(scheme):
    weight, scheme = torch.from_numpy(gaussian(128, 256)), fewbits.Scheme(scheme)
    moments = torch.eye(256)
    moments[77, 77] = 1e6
    weighted = fewbits.fake_quantize(weight, scheme, importance=moments.diagonal().clone())
    rounded = round_weight(
        weight, HessianCholesky(moments.clone(), blocking_for(scheme, 256)), GptqOptions(scheme, None, 0)
    )
    assert loss(weight, fewbits.dequantize(rounded), moments) <= loss(weight, weighted, moments)


@pytest.mark.quick_cases("nvfp4")
@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_calibration_halves_the_kl_that_transformers_measures(tmp_path, text, other_text, scheme):
    options = {"text": text, "eval_text": other_text, "samples": 32, "seq_len": 64}
    written = export(TINY_LLAMA, scheme, tmp_path / "out", target=CT, **options)
    reference, held_back = original(TINY_LLAMA), tokens_of(TINY_LLAMA, other_text, count=32)
    measured = divergence(reference, loaded(written.path), held_back)
    assert written.kl == pytest.approx(measured, rel=0.02) and f"{written.kl:.4g} nats" in str(written)
    assert measured < 0.5 * divergence(reference, simulated(TINY_LLAMA, scheme), held_back)


@pytest.mark.quick_cases("qwen3-*")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": torch.float16}),
        ("qwen2", {"dtype": torch.bfloat16}),
        ("qwen3", {"head_dim": 32}),
        ("mistral", {"sliding_window": 16}),
        ("phi3", {}),
        ("gemma2", {"head_dim": 16}),
    ],
)
def test_other_architectures(tmp_path, text, other_text, kind, settings):
    source = random_model(tmp_path / "source", kind, **settings)
    written = export(
        source, "mxfp4", tmp_path / "out", target=CT, text=text, eval_text=other_text, samples=16, seq_len=64
    )
    reference, held_back = original(source), tokens_of(source, other_text, count=16)
    assert written.kl == pytest.approx(divergence(reference, loaded(written.path), held_back), rel=0.01)
    assert written.kl < 0.85 * divergence(reference, simulated(source, "mxfp4"), held_back)
    assert [note for note in written.notes if not note.startswith("Copied from")] == []


@pytest.mark.slow
def test_dead_channels_and_too_few_tokens_for_the_covariance(tmp_path, text, other_text):
    def kill(weights):
        weights["model.layers.0.input_layernorm.weight"][::2] = 0
        weights["model.layers.1.post_attention_layernorm.weight"][:] = 0
        weights["model.layers.2.mlp.up_proj.weight"][:100] = 0

    source = edited_llama(tmp_path / "source", kill)
    for scheme in ("mxfp4", "nvfp4"):
        written = export(source, scheme, tmp_path / scheme, target=CT, text=text, samples=2, seq_len=8)
        calibrated, plain = (
            divergence(original(source), model, tokens_of(source, other_text, count=16))
            for model in (loaded(written.path), simulated(source, scheme))
        )
        # Sixteen tokens teach little, but must do next to no harm.
        assert calibrated < 1.15 * plain


def test_predictions_follow_the_measured_kl(text):
    report = analyze(TINY_LLAMA, ["mxfp4", "mxfp8"], text=text, samples=48, seq_len=64)
    predicted = {row["name"]: row["kl"] for row in report.rows if "kl" in row and row["scheme"] == "mxfp4"}
    reference, tokens = original(TINY_LLAMA), tokens_of(TINY_LLAMA, text, count=24)
    measured = [divergence(reference, simulated(TINY_LLAMA, {name: "mxfp4"}), tokens) for name in predicted]
    assert len(measured) == 21 and spearmanr([*predicted.values()], measured)[0] > 0.9
    assert report.totals[0]["kl"] == pytest.approx(sum(measured), rel=0.2)
    assert report.totals[1]["kl"] < report.totals[0]["kl"] / 8
    worst = str(report).partition("by predicted KL")[2].splitlines()[2]
    assert worst.split()[0].endswith(max(predicted, key=predicted.get)[-25:])


@pytest.mark.quick_cases("gpt2")
@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "qwen2"])
def test_predictions_on_other_architectures(tmp_path, text, kind):
    source = random_model(tmp_path, kind, head_dim=16)
    report, changed = analyze(source, "int4", text=text, samples=24, seq_len=64), original(source)
    for row in (row for row in report.rows if "kl" in row):
        weight = changed.get_parameter(row["name"])
        fewbits.fake_quantize(weight, "int4", axis=row["axis"], out=weight)
    assert report.totals[0]["kl"] == pytest.approx(
        divergence(original(source), changed, tokens_of(source, text, count=24)), rel=0.15
    )


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-16", "\r\n"), ("utf-32", "\r")])
def test_text_as_other_systems_save_it(tmp_path, text, encoding, newline):
    (other := tmp_path / "é.txt").write_text(text.read_text(encoding="utf-8"), encoding=encoding, newline=newline)
    first, second = (analyze(TINY_LLAMA, "mxfp4", text=path, samples=2, seq_len=64).rows for path in (text, other))
    assert first == second


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "too short: it has 0 tokens"),
        (b"a few words", "two samples need 128"),
        (b"caf\xe9 " * 99, "not UTF-8"),
        (b"a\0b\0" * 99, "UTF-16"),
    ],
)
def test_bad_text(tmp_path, content, cause):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        export(TINY_LLAMA, "mxfp4", tmp_path / "out", target=CT, text=tmp_path / "text", **SHORT)
    assert not (tmp_path / "out").exists()


def test_short_text_gives_fewer_samples_and_says_so(tmp_path, text):
    (tmp_path / "text").write_text(text.read_text(encoding="utf-8")[:600], encoding="utf-8")
    written = export(TINY_LLAMA, "mxfp4", tmp_path / "out", target=CT, text=tmp_path / "text", **SHORT)
    assert written.kl is None and "The text gives only" in str(written) and "not measured" in str(written)
