"""Each step of calibration earns its place, on every kind of layer. transformers gives the scores."""

import json
import math

import pytest
import torch
import transformers
from safetensors.torch import load_file
from scipy.stats import chisquare

import fewbits
from fewbits import analyze, diff, export
from fewbits._calibration.gptq import GptqOptions, round_weight
from fewbits._calibration.hessian import Blocking, HessianCholesky
from fewbits._calibration.row_feedback import RowFeedback
from fewbits._checkpoints import open_source
from fewbits._engines.run_options import OwnText, RunOptions
from fewbits._engines.transformers.attention import plain_attention
from fewbits._engines.transformers.opening import open_folder_on_text
from tests.calibration.test_calibration import correlated
from tests.support import TINY_LLAMA, gaussian
from tests.support.families import DEEPSEEK, load_family, save_family
from tests.support.language_models import CT, SHORT, divergence, edited_llama, loaded, original, random_model, tokens_of

MANY = {"samples": 48, "seq_len": 64}


def scored(source, name, folder, scoring, scheme="int4", **options):
    """Export, and return the KL on the first 24 samples of `scoring`, which calibration must not see."""
    written = export(source, scheme, folder, target=CT, **options)
    models = (load_family(each, name).float() for each in (source, written.path))
    return divergence(*models, tokens_of(source, scoring, count=24)), written


def test_feedback_across_rows_lowers_the_loss_that_it_is_for():
    weight, hessian, outputs = torch.from_numpy(gaussian(96, 128)), correlated(128), correlated(96, seed=7)

    def loss(across):
        rounded = round_weight(
            weight,
            HessianCholesky(hessian.clone(), Blocking(32)),
            GptqOptions(fewbits.Scheme("mxfp4"), None, 2),
            across,
        )
        error = weight - torch.from_numpy(fewbits.dequantize(rounded))
        return torch.trace(error.T @ outputs @ error @ hessian).item()

    assert loss(RowFeedback([outputs], 128)) < 0.5 * loss(None)
    assert loss(RowFeedback([torch.eye(40), torch.eye(56)], 128)) == pytest.approx(loss(None), rel=0.02)


@pytest.mark.slow
def test_more_effort_gives_less_error(tmp_path, text):
    kls = [
        scored(TINY_LLAMA, "llama", tmp_path / effort, text, text="auto", samples=24, seq_len=64, effort=effort)[0]
        for effort in ("fast", "default", "max")
    ]
    assert kls[2] < 0.9 * kls[1] < 0.9 * kls[0]


@pytest.mark.quick_cases("llama")
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "granite-4", "qwen2"])
def test_channel_scales_leave_the_function_as_it_is(tmp_path, text, other_text, name):
    """In 8 bits, whose own error would hide no wrong fold."""
    source = save_family(tmp_path / "source", name, torch.bfloat16)
    written = export(source, "int8", tmp_path / "out", target=CT, text=text, effort="max", samples=2, seq_len=64)
    plain = export(source, "int8", tmp_path / "plain", target=CT)
    reference, *exports = (
        load_family(folder, name, dtype=torch.float32) for folder in (source, written.path, plain.path)
    )
    norms = (model.model.layers[1].input_layernorm.weight for model in (reference, exports[0]))
    calibrated, uncalibrated = (divergence(reference, model, tokens_of(source, other_text)) for model in exports)
    assert not torch.equal(*norms) and calibrated < uncalibrated
    assert all(row["exact"] or row["sqnr"] > 35 for row in fewbits.diff(source, written.path).rows)


@pytest.mark.quick_cases("granite")
@pytest.mark.parametrize(
    "name", ["granite", "gemma3", "gemma2", "gpt_neox", "gpt2", "opt", "bloom", "mixtral", "deepseek_v3"]
)
def test_the_error_of_earlier_layers_is_repaired(tmp_path, text, other_text, monkeypatch, name):
    source, options = save_family(tmp_path / "source", name), {"effort": "fast", **MANY}
    kl, written = scored(source, name, tmp_path / "out", other_text, text=text, **options)
    monkeypatch.setattr("fewbits._calibration.repair._STEP", 0)
    unrepaired, _ = scored(source, name, tmp_path / "unrepaired", other_text, text=text, **options)
    # A token that goes to another expert moves the KL by several percent, and which ones do varies by processor.
    has_experts = name in ("mixtral", "deepseek_v3")
    assert kl < (0.99 if has_experts else 0.95) * unrepaired
    assert "did not repair" not in " ".join(written.notes)


@pytest.mark.quick_cases("bloom")
@pytest.mark.parametrize("name", ["granite", "bloom"])
def test_the_residual_streams_drift_is_repaired(tmp_path, text, other_text, monkeypatch, name):
    """Granite scales its branches, and BLOOM's add the residual themselves."""
    source = save_family(tmp_path / "source", name)
    options = {"text": text, "effort": "fast", **MANY}
    kl, _ = scored(source, name, tmp_path / "out", other_text, **options)
    # With the drift capped at zero, each branch aims only at its own original output.
    monkeypatch.setattr("fewbits._calibration.observing.cap_drift", lambda drift, _: drift.zero_())
    drifting, _ = scored(source, name, tmp_path / "drifting", other_text, **options)
    assert kl < 0.95 * drifting


@pytest.mark.quick_cases("qwen3_moe")
@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral-stacked", "phimoe", "llama4_text"])
def test_experts_are_calibrated_and_have_a_predicted_kl(tmp_path, text, other_text, name):
    source, only = save_family(tmp_path / "source", name), {"include": "*.experts.*"}
    plain = scored(source, name, tmp_path / "plain", other_text, "int4:scale=search", **only)[0]
    kl, written = scored(source, name, tmp_path / "out", other_text, text=text, **MANY, **only)
    assert kl < 0.85 * plain and "without calibration" not in " ".join(written.notes)
    report = analyze(source, "int4:scale=search", text=other_text, samples=24, seq_len=64, **only)
    # The prediction is smooth, so it misses tokens that a later router then sends elsewhere.
    assert all(row["kl"] >= 0 for row in report.rows) and 0.25 * plain < report.totals[0]["kl"] < 1.3 * plain


@pytest.mark.slow
def test_an_expert_that_sees_few_tokens_is_rounded_almost_plainly(tmp_path, text):
    source = save_family(tmp_path / "source", "qwen3_moe", num_experts=16)
    written = export(source, "int4", tmp_path / "out", target=CT, text=text, samples=2, seq_len=4)
    plain = export(source, "int4:scale=search", tmp_path / "plain", target=CT)
    ours, plains = (fewbits.diff(source, each.path, include="*.experts.*").rows for each in (written, plain))
    assert all(row["sqnr"] > other["sqnr"] - 0.5 for row, other in zip(ours, plains, strict=True))


@pytest.mark.quick_cases("qwen2-*")
@pytest.mark.parametrize(("name", "head"), [("llama", "lm_head.weight"), ("qwen2", "model.embed_tokens.weight")])
def test_the_head_is_calibrated_tied_or_not(tmp_path, text, other_text, name, head):
    source = save_family(tmp_path / "source", name)
    written = export(source, "int4", tmp_path / "out", target=CT, text=text, include=head, **MANY)
    reference, tokens = load_family(source, name), tokens_of(source, other_text, count=24)
    hidden, weight = reference.model(tokens).last_hidden_state, reference.lm_head.weight
    weights = load_family(written.path, name).lm_head.weight, fewbits.fake_quantize(weight, "int4:scale=search")
    calibrated, plain = ((hidden @ (each - weight).T).square().sum() for each in weights)
    assert calibrated < 0.85 * plain and "without calibration" not in " ".join(written.notes)


def test_the_score_is_what_transformers_measures_on_the_named_text(tmp_path, text):
    (other := tmp_path / "other.txt").write_text(json.__doc__ * 2)
    written = export(
        TINY_LLAMA, "mxfp4", tmp_path / "out", target=CT, text=text, eval_text=other, samples=8, seq_len=128
    )
    tokens = tokens_of(TINY_LLAMA, other, count=8, length=128)
    models = original(TINY_LLAMA), loaded(written.path)
    ours, theirs = (model(tokens).logits.double().log_softmax(-1) for model in models)
    by_token = (ours.exp() * (ours - theirs)).sum(-1)
    by_run = by_token.view(-1, 64).mean(1)
    perplexities = [model(tokens, labels=tokens).loss.exp().item() for model in models]
    same_top = (ours.argmax(-1) == theirs.argmax(-1)).double().mean().item()
    expected = by_run.mean().item(), by_run.std().item() / math.sqrt(16), same_top, *perplexities, 1024
    tail = by_token.quantile(0.99).item(), by_token.max().item()
    assert written.score == pytest.approx((*expected, *tail), rel=1e-3)
    assert "other.txt" in str(written) and "flatters" not in str(written)


@pytest.mark.parametrize("options", [{"effort": "max"}, {"text": "auto", "effort": "most"}])
def test_options_of_calibration_need_text(tmp_path, options):
    with pytest.raises(ValueError, match="effort"):
        export(TINY_LLAMA, "mxfp4", tmp_path / "out", target=CT, **options)


def own_text(seed, samples=256, seq_len=16):
    run = RunOptions(lambda done, total: None, seed)
    return open_folder_on_text(open_source(TINY_LLAMA), OwnText(samples, seq_len), run).samples.tokens


def test_the_models_own_text_is_seeded_and_follows_its_predictions():
    tokens = own_text(0)
    assert torch.equal(tokens, own_text(0)) and not torch.equal(tokens, own_text(1))
    # Where each token falls in the model's own distribution is uniform, if nothing was cut off or sharpened.
    probabilities = original(TINY_LLAMA)(tokens).logits[:, :-1].double().softmax(-1)
    own = probabilities.gather(2, tokens[:, 1:, None])
    likelier = (probabilities * (probabilities > own)).sum(2, keepdim=True)
    places = likelier + own * torch.rand(own.shape, generator=torch.Generator().manual_seed(0))
    assert chisquare(places.histc(10, 0, 1)).pvalue > 1e-3


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("duration.seconds_of", lambda *_: 1e4, r"about \d+ hours"),
        ("own_text.available_memory", lambda _: 1e3, "1 kB is free"),
    ],
)
def test_own_text_that_is_out_of_reach_is_refused_first(tmp_path, monkeypatch, name, value, cause):
    monkeypatch.setattr(f"fewbits._engines.transformers.{name}", value)
    with pytest.raises(ValueError, match=f"{cause}.* Give --text a file"):
        export(TINY_LLAMA, "mxfp4", tmp_path / "out", target=CT, text="auto", samples=2, seq_len=16)
    assert not list(tmp_path.iterdir())


def test_a_file_named_auto(tmp_path, text, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "auto").write_bytes(text.read_bytes())
    by_name = {
        name: analyze(TINY_LLAMA, "mxfp4", text=name, samples=2, seq_len=16).rows for name in ("./auto", "auto", text)
    }
    assert by_name["./auto"] == by_name[text] != by_name["auto"]


def test_too_little_disk_for_the_spill_is_refused_first(tmp_path, text, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 2e6}))
    with pytest.raises(OSError, match=r"needs about .* of disk, and 2 MB is free"):
        export(TINY_LLAMA, "mxfp4", tmp_path / "out", target=CT, text=text, **MANY)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("queries", "keys"), [(150, 150), (1, 70)])
def test_plain_attention_is_the_fused_kernels(queries, keys):
    inputs = [
        torch.from_numpy(gaussian(2, heads, n, 16, seed=heads + i))
        for i, (heads, n) in enumerate([(6, queries), (2, keys), (2, keys)])
    ]
    module = type("Attention", (), {"is_causal": True, "num_key_value_groups": 3})

    def attend(dtype):
        given = [each.to(dtype).detach().requires_grad_() for each in inputs]
        output = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"](module, *given, None, scaling=0.2)[0]
        return [output, *torch.autograd.grad(output.square().sum(), given)]

    with plain_attention():
        found = attend(torch.bfloat16)
    assert all(
        fewbits.compare(a.detach(), b.detach()).sqnr > 35 for a, b in zip(attend(torch.float32), found, strict=True)
    )


@pytest.mark.slow
def test_on_a_device_the_triton_kernels_round(tmp_path, text, triton, monkeypatch):
    """Without a GPU, in Triton's interpreter."""
    source = save_family(tmp_path / "source", "llama", num_hidden_layers=1, hidden_size=16, num_attention_heads=2)
    options = {"target": CT, "text": text, "effort": "fast", "samples": 4, "seq_len": 32, "include": "*o_proj*"}
    with monkeypatch.context() as patch:
        patch.setattr("fewbits._kernels.cpu.round_panel", None)
        theirs = export(
            source,
            "int4:block=4",
            tmp_path / "device",
            device="cuda" if torch.cuda.is_available() else "cpu",
            **options,
        )
    monkeypatch.delenv("FEWBITS_BACKEND", raising=False)
    assert theirs.kl == pytest.approx(export(source, "int4:block=4", tmp_path / "cpu", **options).kl, rel=0.1)


@pytest.mark.slow
def test_a_norm_with_a_reader_that_no_fold_lists_is_left_alone(tmp_path, text):
    """DeepSeek-V3.2's indexer reads it too, and matters only past `index_topk` tokens."""
    source = random_model(
        tmp_path / "source", "deepseek_v32", **DEEPSEEK, index_head_dim=16, index_n_heads=2, index_topk=48
    )
    options = {"text": text, "activations": "fp8_e4m3", "effort": "fast", "samples": 2, "seq_len": 64}
    written = export(source, "fp8_e4m3", tmp_path / "out", target=CT, **options)
    before, after = (load_file(folder / "model.safetensors") for folder in (source, written.path))
    first, second = (f"model.layers.0.{norm}_layernorm.weight" for norm in ("input", "post_attention"))
    assert torch.equal(before[first], after[first]) and not torch.equal(before[second], after[second])


@pytest.mark.slow
def test_an_attention_sink_does_not_spoil_the_other_tokens(tmp_path, text, other_text):
    counts = tokens_of(TINY_LLAMA, text, count=32).flatten().bincount()
    sink = int(counts.argsort(descending=True)[30])

    def plant(weights):
        """Only the sink has anything in channel 0, which the first MLP makes a thousand times the usual stream."""
        table, first = weights["model.embed_tokens.weight"], "model.layers.0."
        weights["lm_head.weight"] = table.clone()
        table[:, 0] = weights[f"{first}self_attn.o_proj.weight"][0] = 0
        table[sink, 0] = 10
        for name in ("gate_proj", "up_proj"):
            weights[f"{first}mlp.{name}.weight"][0] = 10 * torch.eye(128)[0]

    source = edited_llama(tmp_path / "source", plant, tie_word_embeddings=False)
    written = export(source, "mxfp4", tmp_path / "out", text=text, eval_text=other_text, effort="fast", **SHORT)
    plain = export(source, "mxfp4", tmp_path / "plain").path
    assert written.kl < 0.85 * diff(source, plain, text=other_text, **SHORT).kl


def test_a_budget_takes_its_sensitivities_and_gradients_from_one_backward_pass(tmp_path, text, monkeypatch):
    fed = []

    def feedback(blocks, columns):
        fed.append(blocks)
        return RowFeedback(blocks, columns)

    monkeypatch.setattr("fewbits._calibration.solving.RowFeedback", feedback)
    # Rounding would move some of the drawn labels.
    monkeypatch.setattr("fewbits._engines.precision.has_int16_products", lambda _: False)
    monkeypatch.setattr("fewbits._engines.precision.gains_from_bfloat16", lambda _: False)
    options = {"target": CT, "text": text, "include": "*.1.mlp.down_proj", **SHORT}
    export(TINY_LLAMA, "int4", tmp_path / "named", **options)
    monkeypatch.setattr("fewbits._calibration.gradients.backward_through", None)
    export(TINY_LLAMA, path=tmp_path / "budget", bits=5, **options)
    (own_pass,), (shared_pass,) = fed
    assert (own_pass - shared_pass).norm() < 0.002 * own_pass.norm()
