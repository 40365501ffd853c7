"""What mlx-lm would not load, or would run wrongly without a word, is refused before anything is written."""

import pytest

import fewbits
from fewbits._checkpoints import Checkpoint
from fewbits._targets.mlx.layout import MlxLayout
from fewbits._targets.mlx.target import MlxTarget
from tests.support import TINY_LLAMA, families
from tests.support.language_models import SIZES, edited_llama
from tests.support.mlx_families import LONGROPE, PLAIN, YARN, save_family

WINDOWS = ["sliding_attention", "full_attention"]


@pytest.fixture(autouse=True)
def nothing_is_written(monkeypatch):
    monkeypatch.setattr(MlxLayout, "start_files", lambda *_: pytest.fail("the work began"))


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 2.0}}, "attention_factor"),
        ("llama", {"rope_parameters": PLAIN | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": "yarn"}, "rope_parameters"),
        ("llama", {"model_file": "model.py"}, "model_file"),
        ("mistral", {"sliding_window": 16}, "sliding_window.* set max_position_embeddings to 16"),
        ("gemma2", {"sliding_window": 16, "layer_types": WINDOWS}, "sliding_window"),
        ("gemma2", {"final_logit_softcapping": None}, "final_logit_softcapping"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 16, "layer_types": WINDOWS}, "sliding_window"),
        ("qwen3_moe", {"rope_parameters": YARN}, "rope_scaling of the type yarn"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("gemma3_text", {"layer_types": WINDOWS[::-1]}, "layer_types"),
        ("gemma4_text", {"layer_types": WINDOWS, "per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ("olmo3", {"rope_parameters": {"full_attention": PLAIN, "sliding_attention": YARN}}, "sliding_attention"),
        ("llama", {"rope_parameters": LONGROPE | {"short_factor": [1.0] * 4}}, "short_factor"),
        ("llama", {"rope_parameters": YARN | {"truncate": False}}, "truncate"),
        ("gpt_oss", {"rope_parameters": YARN | {"truncate": False, "attention_factor": 2.0}}, "attention_factor"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("llava", {"text_config": {"model_type": "gemma"}}, "gemma, as llama"),
        ("llama4", {"text_config": SIZES | {"num_hidden_layers": 4, "no_rope_layers": [1, 0, 1, 0]}}, "no_rope_layers"),
        ("gpt2", {"n_inner": 96}, "ignores n_inner"),
        ("falcon_h1", {}, "changes the values"),
    ],
)
def test_a_setting_that_mlx_lm_ignores_is_named(model_type, settings, named):
    with pytest.raises(ValueError, match=named):
        MlxTarget.check_config(Checkpoint("model", [], SIZES | settings | {"model_type": model_type}))


def test_an_export_checks_the_settings(tmp_path):
    with pytest.raises(ValueError, match='ignores that hidden_act is "relu"'):
        fewbits.export(edited_llama(tmp_path / "source", hidden_act="relu"), "mlx4", tmp_path / "out")


@pytest.mark.quick_cases("opt-*")
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("opt", "mlx-lm .* has no opt"),
        ("gemma3n_text", "mlx-lm .* has no gemma3n_text"),
        ("llama4_text", "neither experts nor chunked attention"),
        # It has no biases, which mlx-lm always builds.
        ("phimoe", "does not load this export .* Missing"),
    ],
)
def test_a_family_that_mlx_lm_lacks(tmp_path, name, cause):
    with pytest.raises(ValueError, match=cause):
        fewbits.export(families.save_family(tmp_path / "source", name), "mlx4", tmp_path / "out")


@pytest.mark.parametrize(("name", "is_tied"), [("cohere", False), ("glm4", True)])
def test_a_head_for_which_mlx_lm_has_no_room(tmp_path, name, is_tied):
    source = save_family(tmp_path / "source", name, tie_word_embeddings=is_tied)
    with pytest.raises(ValueError, match="mlx-lm ignores tie_word_embeddings"):
        fewbits.export(source, "mlx4", tmp_path / "out")


def test_a_loader_that_reorders_codes_without_their_scales(tmp_path, monkeypatch):
    def sanitize(model, weights):
        return {name: array[::-1] if name.endswith("q_proj.weight") else array for name, array in weights.items()}

    monkeypatch.setattr("mlx_lm.models.llama.Model.sanitize", sanitize)
    with pytest.raises(ValueError, match=r"q_proj\.weight without their scales"):
        fewbits.export(TINY_LLAMA, "mlx4", tmp_path / "out")


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("mxfp8", {"activations": "mxfp8"}, "mlx holds only weights. mlx-lm quantizes its cache"),
        ("mlx4", {"kv_cache": "fp8"}, "mlx holds only weights"),
        ("int4", {}, "mlx cannot hold int4; it takes mlx2"),
        ("W4A16", {}, "W4A16 is for compressed-tensors, and this output is mlx: give --target compressed-tensors"),
        ("mlx4:scale_type=float16", {}, "scales in the model's dtype"),
        (["mlx4", "mlx8"], {}, "Make one export for each"),
    ],
)
def test_what_the_target_does_not_take(tmp_path, scheme, options, message):
    with pytest.raises(ValueError, match=message):
        fewbits.export(TINY_LLAMA, scheme, tmp_path / "out", target="mlx", **options)


def test_a_gguf_is_no_source(tmp_path):
    gguf = fewbits.export(TINY_LLAMA, "f16", tmp_path / "model.gguf").path
    with pytest.raises(ValueError, match=r"is a GGUF, .* for mlx the original model's folder"):
        fewbits.export(gguf, "mlx4", tmp_path / "out")


@pytest.mark.slow
def test_a_budget_is_refused_before_the_text_is_run(tmp_path, monkeypatch, text):
    monkeypatch.setattr("fewbits._export.on_text.start_session", lambda *_: pytest.fail("the work began"))
    source = families.save_family(tmp_path / "source", "opt")
    with pytest.raises(ValueError, match="has no opt"):
        fewbits.export(source, None, tmp_path / "out", target="mlx", bits=5, text=text)
