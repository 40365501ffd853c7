"""Scores from llama.cpp, against llama-perplexity, transformers and float64."""

import math
from functools import partial
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import transformers
from scipy.special import log_softmax

from fewbits import export
from fewbits._checkpoints import open_source
from fewbits._engines.llama_cpp import log_probabilities
from fewbits._engines.llama_cpp.divergence import as_llama_perplexity, score
from fewbits._engines.llama_cpp.gguf_file import gguf_file_of
from fewbits._engines.llama_cpp.process import in_llama_cpp
from tests.support import TINY_LLAMA, gaussian
from tests.support.converted_families import converted, folder_of
from tests.support.gguf_files import edited_gguf, save_t5, weights_in, with_nan, with_noise
from tests.support.llama_cpp import fields_of, llama
from tests.support.llama_logits import mean_kl, read_logits

Value = gguf.GGUFValueType
TOKENS = np.random.default_rng(0).integers(10, 200, (2, 48))


def scores(reference, *actuals, tokens=TOKENS, progress=lambda done, total: None, **options):
    first, *others = (gguf_file_of(open_source(path)) for path in (reference, *actuals))
    return score(first, others, tokens, options.pop("spill", None), progress, **options)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return {kind: export(TINY_LLAMA, kind, folder / f"{kind}.gguf").path for kind in ("f16", "q8_0", "q4_0")}


def test_the_kl_is_llama_perplexitys(tiny, text, tmp_path):
    for kind, path in tiny.items():
        saving = "--kl-divergence-base", tmp_path / kind
        llama("llama-perplexity", "-m", path, "-f", text, "-c", 128, "--chunks", 4, "-t", 1, *saving)
    tokens = read_logits(tmp_path / "f16")[0].reshape(4, 128)
    steps = []
    options = {"positions": as_llama_perplexity(128), "progress": lambda done, total: steps.append(done / total)}
    same, *found = scores(tiny["f16"], *tiny.values(), tokens=tokens, **options)
    assert (same.kl, same.kl_max, same.same_top, same.perplexity) == (0, 0, 1, same.original_perplexity)
    for each, kind in zip(found, ("q8_0", "q4_0"), strict=True):
        assert each.kl == pytest.approx(mean_kl(tmp_path / "f16", tmp_path / kind), rel=0.02)
        assert each.tokens == 4 * 63 and each.kl < each.kl_p99 < each.kl_max
    assert steps == sorted(steps) and steps[-1] == 1


def test_every_position_is_scored_as_transformers_would(tiny, text, tmp_path):
    """Samples longer than a batch, so that the cache carries over."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY_LLAMA)
    tokens = torch.tensor(tokenizer(text.read_text()[:9000], verbose=False).input_ids[:1200]).view(2, 600)
    model = transformers.AutoModelForCausalLM.from_pretrained(TINY_LLAMA, dtype=torch.float32).requires_grad_(False)
    noisy = with_noise(tiny["f16"], tmp_path / "noisy.gguf", "blk.1.ffn_down.weight")
    before = model(tokens, labels=tokens)
    model.model.layers[1].mlp.down_proj.weight.copy_(torch.tensor(weights_in(noisy)["blk.1.ffn_down.weight"]))
    after = model(tokens, labels=tokens)
    original, changed = before.logits.double().log_softmax(-1), after.logits.double().log_softmax(-1)
    kl = (original.exp() * (original - changed)).sum(-1)

    (found,) = scores(tiny["f16"], noisy, tokens=tokens.numpy())
    expected = kl.mean(), kl.quantile(0.99), kl.max(), before.loss.exp(), after.loss.exp()
    figures = found.kl, found.kl_p99, found.kl_max, found.original_perplexity, found.perplexity
    assert figures == pytest.approx([each.item() for each in expected], rel=0.02) and found.tokens == 1200
    same_top = original.argmax(-1) == changed.argmax(-1)
    assert found.same_top == pytest.approx(same_top.numpy().mean(), abs=0.01)


@pytest.mark.parametrize("noise", [0.014, 3])
def test_sixteen_bits_hold_a_small_kl_and_a_large_one(noise):
    original = 3 * gaussian(40, 50_000) + 20
    original[:, :5] = -np.inf
    actual = original + noise * gaussian(40, 50_000, seed=1)
    first, second = map(log_probabilities.predictions_from, (original, actual))
    kl = log_probabilities.compare(first.codes, first.top_tokens, second, np.full(40, 7))[0]
    log_p, log_q = (log_softmax(each[:, 5:].astype(np.float64), axis=1) for each in (original, actual))
    assert kl.mean() == pytest.approx((np.exp(log_p) * (log_p - log_q)).sum(axis=1).mean(), rel=0.005)


@pytest.mark.parametrize("family", ["qwen3.5-experts", "gemma4", "nemotron-h"])
def test_samples_leave_no_state_behind(family, tmp_path):
    noisy = with_noise(converted(family), tmp_path / "noisy.gguf", "blk.0.attn_norm.weight")
    (once,) = scores(converted(family), noisy, tokens=TOKENS[:1])
    (twice,) = scores(converted(family), noisy, tokens=TOKENS[[0, 0]])
    assert once.kl > 1e-5 and twice.kl == pytest.approx(once.kl, rel=1e-6)


def test_logits_that_are_not_finite_are_no_score(tiny, tmp_path):
    broken = with_nan(tiny["f16"], tmp_path / "broken.gguf", "output_norm.weight")
    found, after = scores(tiny["f16"], broken, tiny["q8_0"])
    assert all(map(math.isnan, (found.kl, found.kl_p99, found.kl_max, found.perplexity))) and found.same_top == 0
    assert 0 < after.kl < 0.1
    with pytest.raises(ValueError, match=r"broken\.gguf gives logits that are not finite"):
        scores(broken, tiny["f16"])


def with_vocabulary(source, path, tokens):
    embedding = np.resize(weights_in(source)["token_embd.weight"].astype(np.float16), (len(tokens), 128))
    keys = {
        "tokenizer.ggml.tokens": (tokens, Value.ARRAY, Value.STRING),
        "tokenizer.ggml.token_type": ([1] * len(tokens), Value.ARRAY, Value.INT32),
        "llama.vocab_size": (len(tokens), Value.UINT32),
    }
    return edited_gguf(source, path, {"token_embd.weight": embedding}, keys)


def test_other_vocabularies_are_refused_before_any_work(tiny, tmp_path):
    tokens = fields_of(tiny["f16"])["tokenizer.ggml.tokens"]
    longer = with_vocabulary(tiny["f16"], tmp_path / "longer.gguf", [*tokens, "<more>"])
    reversed_ = with_vocabulary(tiny["f16"], tmp_path / "reversed.gguf", tokens[::-1])
    for other, cause in ((longer, "has 513 tokens, not 512"), (reversed_, r"token \d+ is")):
        with pytest.raises(ValueError, match=f"{other.name} cannot be scored .* {cause}"):
            scores(tiny["f16"], tiny["q8_0"], other, progress=lambda *_: pytest.fail("a model ran"))
    with pytest.raises(ValueError, match=r"bert\.gguf gives embeddings"):
        scores(tiny["f16"], converted("bert"))


def test_a_disk_without_room_is_refused(tiny, tmp_path, monkeypatch):
    def with_a_small_disk(label, work, progress):
        program = "import shutil; shutil.disk_usage = lambda folder: usage; work()"
        return in_llama_cpp(label, partial(exec, program, {"usage": SimpleNamespace(free=50_000), "work": work}))

    monkeypatch.setattr("fewbits._engines.llama_cpp.divergence.in_llama_cpp", with_a_small_disk)
    with pytest.raises(OSError, match=r"needs 98\.3 kB of disk, and 50 kB is free"):
        scores(tiny["f16"], tiny["q8_0"], spill=tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_abort_names_the_file_that_was_running(tiny, monkeypatch):
    def aborting_at_the_first_actual(label, work, progress):
        program = "import os, fewbits._engines.llama_cpp.logit_scores as m; m.compare = lambda *_: os.abort(); work()"
        return in_llama_cpp(label, partial(exec, program, {"work": work}))

    monkeypatch.setattr("fewbits._engines.llama_cpp.divergence.in_llama_cpp", aborting_at_the_first_actual)
    with pytest.raises(ValueError, match=r"aborted on \S+q8_0\.gguf"):
        scores(*tiny.values())


def test_the_cosine_is_that_of_transformers_pooled_embeddings(tmp_path):
    bert = converted("bert")
    noisy = with_noise(bert, tmp_path / "noisy.gguf", "blk.1.ffn_down.weight")
    marked = torch.tensor([[2, *TOKENS[0, :8], 3]])
    model = transformers.AutoModel.from_pretrained(folder_of("bert")).requires_grad_(False)
    before = model(marked).last_hidden_state.mean(1)
    model.encoder.layer[1].output.dense.weight.copy_(torch.tensor(weights_in(noisy)["blk.1.ffn_down.weight"]))
    expected = torch.cosine_similarity(before, model(marked).last_hidden_state.mean(1)).item()
    (found,) = scores(bert, noisy, tokens=marked.numpy())
    assert (found.embeddings, found.tokens) == (1, 10) and 1 - found.cosine == pytest.approx(1 - expected, rel=0.02)

    broken = with_nan(bert, tmp_path / "broken.gguf", "blk.1.layer_output_norm.weight")
    same, found, not_finite = scores(bert, bert, noisy, broken)
    assert (same.cosine, same.worst_cosine) == (1, 1) and found.worst_cosine < found.cosine < 1
    assert found.embeddings > len(TOKENS) and math.isnan(not_finite.cosine) and math.isnan(not_finite.worst_cosine)


@pytest.mark.parametrize("pooling", [gguf.PoolingType.NONE, gguf.PoolingType.RANK])
def test_without_a_pooled_vector_each_token_counts(pooling, tmp_path):
    keys = {"bert.pooling_type": (int(pooling), Value.UINT32)}
    source = edited_gguf(converted("bert"), tmp_path / "source.gguf", keys=keys)
    (found,) = scores(source, with_noise(source, tmp_path / "noisy.gguf", "blk.1.ffn_down.weight"))
    assert found.embeddings == found.tokens and 0.5 < found.cosine < 1
    assert found.leaves_out_head == (pooling == gguf.PoolingType.RANK)
    with pytest.raises(ValueError, match="pooling or width"):
        scores(source, converted("bert"))


@pytest.mark.parametrize("architecture", ["t5", "t5encoder"])
def test_an_error_in_t5s_encoder_shows(architecture, tiny, tmp_path):
    source = save_t5(tmp_path / "source.gguf", architecture, tiny["f16"])
    same, found = scores(source, source, with_noise(source, tmp_path / "noisy.gguf", "enc.blk.0.ffn_down.weight"))
    if architecture == "t5":
        assert same.kl == 0 and found.kl > 1e-4 and found.tokens == TOKENS.size // 2
    else:
        assert same.cosine == 1 and 0.5 < found.cosine < 0.9999
