"""Opening a GGUF on text. The oracle is transformers, on the folder that the GGUF was made from."""

from functools import partial

import gguf
import numpy as np
import pytest
import torch
import transformers
from scipy.stats import chisquare

from fewbits import export
from fewbits._checkpoints import open_source
from fewbits._engines.llama_cpp import own_text
from fewbits._engines.llama_cpp.gguf_file import gguf_file_of
from fewbits._engines.llama_cpp.process import LlamaCppError, in_llama_cpp
from fewbits._engines.llama_cpp.tokenizer import GgufTokenizer
from fewbits._engines.opening import open_on_text
from fewbits._engines.run_options import RunOptions, text_named
from fewbits._engines.samples import TokenLimits, samples_of
from fewbits._engines.transformers.tokenizer import FolderTokenizer
from fewbits._progress import Stage
from fewbits._text.tokenizing import Packer
from tests.support import TINY_LLAMA
from tests.support.converted_families import converted, folder_of
from tests.support.gguf_files import edited_gguf, weights_in
from tests.support.language_models import original

CHATS = [
    [{"role": "user", "content": f"What is {n} é times {n}?"}, {"role": "assistant", "content": f"It is {n * n}."}]
    for n in range(60)
]
EVERY_FEATURE = """{{ bos_token }}{{ strftime_now('%Y') | length }}
{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% if message.role == 'nobody' %}{{ raise_exception('no such role') }}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% generation %}{% set inner = 1 %}{{ message.content }}{{ message.thinking }}{% endgeneration %}{{ inner }}
    {{ dict(message, turn=state.turns) | tojson(indent=1, sort_keys=true) }}{{ eos_token }}
{% endfor %}
{{ tools is none }}{{ add_generation_prompt }}"""


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return export(TINY_LLAMA, "bf16", tmp_path_factory.mktemp("tiny") / "tiny.gguf").path


def opened(path, text, samples=4, seq_len=32, progress=lambda done, total: None, **options):
    run = RunOptions(progress, stages=(Stage.CALIBRATE,), **options)
    return open_on_text(open_source(path), text_named(text, samples, seq_len), run)


def tokenizer_with(template, path):
    checkpoint = open_source(path)
    return GgufTokenizer(gguf_file_of(checkpoint), checkpoint.gguf | {"tokenizer.chat_template": template})


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4"])
@pytest.mark.parametrize("is_chat", [False, True])
def test_the_samples_are_the_folders(text, family, is_chat):
    given = CHATS if is_chat else text
    packer = Packer(FolderTokenizer(transformers.AutoTokenizer.from_pretrained(folder_of(family))))
    expected = samples_of(text_named(given, 4, 32), packer, TokenLimits(512), spread=True)
    found = opened(converted(family), given).samples
    np.testing.assert_array_equal(found.tokens, expected.tokens, strict=True)
    np.testing.assert_array_equal(found.held_back, expected.held_back, strict=True)


def test_a_template_renders_as_in_transformers():
    call = {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [{"name": "<é>"}]}
    messages = [{"role": "system", "content": "Be brief."}, *CHATS[0], call]
    theirs = transformers.AutoTokenizer.from_pretrained(folder_of("gemma4"), chat_template=EVERY_FEATURE)
    ours = tokenizer_with(EVERY_FEATURE, converted("gemma4"))
    assert ours.render(messages) == theirs.apply_chat_template(messages, tokenize=False)
    with pytest.raises(Exception, match="no such role"):
        ours.render([{"role": "nobody"}])


@pytest.mark.parametrize(
    "expression",
    ["messages.__class__.__base__", "messages.clear()", "dict.clear(messages[0])", "namespace(__html__=1)"],
)
def test_a_template_is_sandboxed(tmp_path, tiny, expression):
    path = edited_gguf(tiny, tmp_path / "m.gguf", keys={"tokenizer.chat_template": "{{ " + expression + " }}"})
    with pytest.raises(ValueError, match="the model's chat template refuses row 1"):
        opened(path, CHATS)


def test_an_encoders_samples_are_enclosed_and_fit_its_context():
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of("bert"))
    documents = [f"the {n} words of a document" for n in range(1000)]
    engine = opened(converted("bert"), documents, samples=2, seq_len=3000, own_samples=10)
    tokens = engine.samples.tokens
    assert tokens.shape == (2, 2048) and "added no text of its own" in str(engine.notes)
    assert (tokens[:, 0] == tokenizer.cls_token_id).all() and (tokens[:, -1] == tokenizer.sep_token_id).all()
    assert not np.isin(tokens[:, 1:-1], tokenizer.all_special_ids).any()
    assert str(tokens[0, 1:-1].tolist()).strip("[]") in str(tokenizer(" ".join(documents)).input_ids)
    with pytest.raises(ValueError, match=r"cannot write its own\. Give --text a file"):
        opened(converted("bert"), "auto")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"general.type": "mmproj"}, "is a projector"),
        ({"general.type": "imatrix"}, "is an imatrix"),
        ({"general.type": "adapter"}, "is an adapter"),
        ({"general.architecture": "eagle3"}, "is a draft model"),
        ({"tokenizer.ggml.model": "none"}, "has no tokenizer"),
        ({"prism.hadamard.version": 1}, "needs a llama.cpp that reads prism.hadamard"),
    ],
)
def test_what_the_header_shows_is_refused(tiny, text, keys, cause):
    checkpoint = open_source(tiny)
    checkpoint.gguf |= keys
    with pytest.raises(ValueError, match=cause):
        open_on_text(checkpoint, text_named(text, 2, 32), RunOptions(print, stages=(Stage.CALIBRATE,)))


@pytest.mark.parametrize(("module", "cause"), [("process", "needs llama.cpp"), ("opening", "needs torch")])
def test_a_missing_package_gets_the_line_that_installs_it(tiny, text, monkeypatch, module, cause):
    monkeypatch.setattr(f"fewbits._engines.llama_cpp.{module}.find_spec", lambda name: None)
    with pytest.raises(ImportError, match=rf"{cause}\. Install it with: pip install 'fewbits\[llama\]'"):
        opened(tiny, text)


def test_too_little_text_is_refused(tiny):
    with pytest.raises(ValueError, match="is too short"):
        opened(tiny, ["A few words."])


def test_a_file_that_was_replaced_is_tokenized_anew(tmp_path, tiny, text):
    path = tmp_path / "m.gguf"
    for source in (tiny, converted("gemma4")):
        path.write_bytes(source.read_bytes())
        tokens = opened(path, text).samples.tokens
    np.testing.assert_array_equal(tokens, opened(converted("gemma4"), text).samples.tokens)


def test_own_text_is_seeded_and_follows_the_models_predictions(tiny):
    tokens, again, other = (opened(tiny, "auto", 128, 16, seed=seed).samples.tokens for seed in (0, 0, 1))
    assert (tokens == again).all() and (tokens != other).any()
    # Where each token falls in the model's own distribution is uniform, if nothing was cut off or sharpened.
    tokens = torch.tensor(tokens)
    probabilities = original(TINY_LLAMA)(tokens).logits[:, :-1].double().softmax(-1)
    own = probabilities.gather(2, tokens[:, 1:, None])
    likelier = (probabilities * (probabilities > own)).sum(2, keepdim=True)
    places = likelier + own * torch.rand(own.shape, generator=torch.Generator().manual_seed(0))
    assert chisquare(places.histc(10, 0, 1)).pvalue > 1e-3


@pytest.mark.quick_cases("lfm2")
@pytest.mark.parametrize("family", ["qwen3.5", "lfm2", "nemotron-h", "gemma4"])
def test_sequences_that_do_not_fit_together_are_written_in_turns(monkeypatch, family):
    reports = []
    together = opened(converted(family), "auto", 3, 12, lambda *report: reports.append(report)).samples
    steps = len(reports)
    monkeypatch.setattr(own_text, "available_memory", lambda: 1)
    in_turns = opened(converted(family), "auto", 3, 12, lambda *report: reports.append(report)).samples
    assert together.held_back.shape == (4, 12) and len(reports) - steps == 7 * steps
    # Logits vary slightly with the batch size, which may flip a draw. So compare only tokens whose prefixes agree.
    is_same = in_turns.held_back == together.held_back
    has_same_past = np.logical_and.accumulate(is_same, axis=1)[:, :-1]
    assert is_same[:, 1:][has_same_past].mean() > 0.7


@pytest.mark.quick_cases("lfm2")
@pytest.mark.parametrize("family", ["qwen3.5", "lfm2", "nemotron-h", "gemma4"])
def test_a_turn_leaves_no_state_to_the_next(family):
    """Three turns with the same start and the same random numbers must write the same text."""
    file = gguf_file_of(open_source(converted(family)))
    one_by_one = own_text.Pace(gpu_layers=0, sequences=1, memory=0, step_seconds=0)
    uniform = np.random.default_rng(0).random(11, np.float32)
    write = partial(own_text._continued, file, one_by_one, np.ones((3, 1), np.int64), np.tile(uniform, (3, 1)))
    first, *later = in_llama_cpp(file.label, write).tolist()
    assert later == [first, first] and len(set(first)) > 3


def test_own_text_goes_on_from_its_last_batch(tmp_path, tiny):
    def stop(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    whole = opened(tiny, "auto", 200, 4).samples.tokens
    with pytest.raises(KeyboardInterrupt):
        opened(tiny, "auto", 200, 4, stop, own_text_folder=lambda: tmp_path)
    shares = []
    resumed = opened(tiny, "auto", 200, 4, lambda *at: shares.append(at[0] / at[1]), own_text_folder=lambda: tmp_path)
    assert (resumed.samples.tokens == whole).all() and min(shares) >= 0.5


def test_a_small_gpu_gets_fewer_layers_and_hours_are_refused(tiny, monkeypatch):
    tried = []

    def on_a_small_gpu(label, function, progress=None):
        if function is own_text.has_gpu:
            return True
        _, gpu_layers, *_ = function.args
        tried.append(gpu_layers)
        if gpu_layers != 0:
            raise LlamaCppError("out of memory")
        return own_text.Pace(gpu_layers, sequences=8, memory=0, step_seconds=3600)

    monkeypatch.setattr(own_text, "in_llama_cpp", on_a_small_gpu)
    with pytest.raises(ValueError, match=r"about 32 hours here\. Give --text a file"):
        opened(tiny, "auto")
    assert tried == [-1, 1, 0]


def test_a_model_that_gives_nan_cannot_write(tmp_path, tiny):
    norm = np.full_like(weights_in(tiny)["output_norm.weight"], np.nan)
    path = edited_gguf(tiny, tmp_path / "m.gguf", {"output_norm.weight": (norm, gguf.GGMLQuantizationType.F32)})
    with pytest.raises(ValueError, match="gives NaN or infinity"):
        opened(path, "auto")
