"""NVFP4 in a GGUF has the error that `analyze` reports, and llama.cpp runs those values. Or it is refused."""

import numpy as np
import pytest

from fewbits import analyze, export, measure, plan
from tests.support import gaussian
from tests.support.families import save_family
from tests.support.gguf_files import decibels, edited_gguf, layers_of, save_gguf, stored_in, weights_in
from tests.support.llama_cpp import fields_of, gap, logits_in_llama_cpp, types_of
from tests.support.runtimes import LLAMA_CPP, runs_in

#: As small as most trained weights. Without a tensor scale they lose over 2 dB.
SMALL = {"initializer_range": 0.01}
WHOLE = {
    "llama": {"mlp_bias": False},
    "qwen3": {},
    "qwen3_moe": {"norm_topk_prob": True, "moe_intermediate_size": 64},
    "mixtral": {},
}
ATTENTION_ONLY = {name: {} for name in ("llama", "qwen2", "gemma3_text", "phi3", "granite", "granitemoe", "gpt2")}
ATTENTION_ONLY["gpt_oss"] = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}


def assert_runs_as_written(path, reference):
    """Compared with its own values as floats, llama.cpp only rounds the activations."""
    names = [name for name, kind in types_of(path).items() if kind == "NVFP4"]
    weights, exact = weights_in(path), weights_in(reference)
    assert min(decibels(exact[name], weights[name]) for name in names) > 20
    floats = edited_gguf(reference, path.with_name("floats.gguf"), {name: weights[name] for name in names})
    assert gap(logits_in_llama_cpp(path)[0], logits_in_llama_cpp(floats)[0]) < 0.02
    fields = fields_of(path)
    assert fields["general.tensor_extra.name"] == names
    assert fields["general.tensor_extra.prec_a4"] == [False] * len(names)


@pytest.mark.quick_cases("llama", "qwen3_moe")
@pytest.mark.parametrize("family", WHOLE)
@runs_in(LLAMA_CPP, lambda case: (case.family, "nvfp4"))
def test_every_projection_gets_a_tensor_scale(tmp_path, family):
    folder = save_family(tmp_path / "source", family, **SMALL, **WHOLE[family])
    half = export(folder, "f16", tmp_path / "half.gguf").path
    for number, source in enumerate([folder, half]):
        written = export(source, "nvfp4", tmp_path / f"{number}.gguf")
        assert [*types_of(written.path).values()].count("NVFP4") == 14
        assert_runs_as_written(written.path, half)


@pytest.mark.quick_cases("llama", "gpt2")
@pytest.mark.parametrize("family", ATTENTION_ONLY)
@runs_in(LLAMA_CPP, lambda case: (case.family, "nvfp4"))
def test_small_weights_are_refused_where_llama_cpp_would_ignore_their_scale(tmp_path, family):
    folder = save_family(tmp_path / "source", family, **SMALL, **ATTENTION_ONLY[family])
    with pytest.raises(ValueError, match=r"would lose \d.\d dB in .*(mlp|moe).* Use iq4_nl"):
        export(folder, "nvfp4", tmp_path / "out.gguf")
    written = export(folder, "nvfp4", tmp_path / "out.gguf", include="*attn*")
    assert_runs_as_written(written.path, export(folder, "f16", tmp_path / "half.gguf").path)


def test_large_weights_need_no_tensor_scale(tmp_path):
    small = layers_of(1)
    with pytest.raises(ValueError, match="of a novel model"):
        export(save_gguf(tmp_path / "small.gguf", small, architecture="novel"), "nvfp4", tmp_path / "out.gguf")
    large = {name: 10 * weight for name, weight in small.items()}
    path = export(save_gguf(tmp_path / "large.gguf", large, architecture="novel"), "nvfp4", tmp_path / "out.gguf").path
    assert stored_in(path).keys() == large.keys()
    for name, weight in weights_in(path).items():
        assert decibels(large[name], weight) == pytest.approx(measure(large[name], "nvfp4:scale=search").sqnr, abs=0.2)


def test_a_models_own_scale_is_not_taken_for_a_tensor_scale(tmp_path):
    tensors = {"blk.0.attn_q.weight": gaussian(8, 64), "blk.0.attn_q.scale": np.float32([3])}
    with pytest.raises(ValueError, match=r"has its own blk\.0\.attn_q\.scale"):
        export(save_gguf(tmp_path / "m.gguf", tensors), "nvfp4", tmp_path / "out.gguf")


def test_a_plan_takes_nvfp4_only_where_it_can_be_exported(tmp_path):
    folder = save_family(tmp_path / "source", "qwen2", **SMALL)
    chosen = plan(analyze(folder, ["mxfp4", "nvfp4"]), bits=4.5, target="gguf")
    types = types_of(export(folder, chosen, tmp_path / "out.gguf").path)
    assert (types["blk.0.attn_q.weight"], types["blk.0.ffn_up.weight"]) == ("NVFP4", "MXFP4")
