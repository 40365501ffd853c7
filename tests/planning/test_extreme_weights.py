"""Weights beyond the reach of float16 scales get a type that holds them, wherever fewbits chooses the types."""

import pytest
from safetensors.torch import load_file, save_file

from fewbits import analyze, diff, export, plan
from tests.support.gguf_files import decibels, layers_of, save_gguf, weights_in
from tests.support.llama_cpp import types_of, wide_model

DOWN = "blk.1.ffn_down.weight"


@pytest.fixture(scope="module", params=["mixtral", "mixtral-stacked"])
def with_a_tiny_expert(request, tmp_path_factory):
    """A folder, and the same as a GGUF."""
    folder = wide_model(tmp_path_factory.mktemp("tiny") / "model", request.param)
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith("layers.1.block_sparse_moe.experts.2.w2.weight"):
            weight *= 1e-7
        elif "layers.1." in name and name.endswith("experts.down_proj"):
            weight[2] *= 1e-7
    save_file(weights, folder / "model.safetensors")
    return folder, export(folder, "bf16", folder.with_name("bf16.gguf")).path


@pytest.mark.each_value
@pytest.mark.parametrize("wanted", [{"scheme_or_plan": "q4_k_m"}, {"size": "3MB"}, {"bits": 7}])
def test_one_tiny_expert_keeps_its_values(tmp_path, with_a_tiny_expert, wanted):
    name = "blk.1.ffn_down_exps.weight"
    exact = weights_in(with_a_tiny_expert[1])[name]
    assert 0 < abs(exact[2]).max() < 2e-8
    for number, source in enumerate(with_a_tiny_expert):
        written = weights_in(export(source, path=tmp_path / f"{number}.gguf", **wanted).path)[name]
        assert min(map(decibels, exact, written)) > 18


def test_each_expert_has_its_own_tensor_scale(tmp_path, with_a_tiny_expert):
    folder, exact = with_a_tiny_expert
    written = export(folder, "nvfp4", tmp_path / "out.gguf").path
    assert min(map(decibels, *(weights_in(path)["blk.1.ffn_down_exps.weight"] for path in (exact, written)))) > 20


def model_that_reaches(path, peak, columns=256):
    tensors = layers_of(2, shape=(16, columns))
    tensors[DOWN] *= peak / abs(tensors[DOWN]).max()
    return save_gguf(path, tensors)


@pytest.mark.pairwise
@pytest.mark.parametrize("columns", [256, 96])
@pytest.mark.parametrize("peak", [1e-8, 2e-5, 2.7e5, 3e9])
@pytest.mark.parametrize("wanted", [{"scheme_or_plan": "q2_k_s"}, {"scheme_or_plan": "q5_k_m"}, {"size": "1MB"}])
def test_a_tensor_of_any_magnitude_keeps_its_values(tmp_path, peak, columns, wanted):
    source = model_that_reaches(tmp_path / "m.gguf", peak, columns)
    written = export(source, path=tmp_path / "out.gguf", **wanted)
    least = {"q2_k_s": 11, "q5_k_m": 18, None: 30}[wanted.get("scheme_or_plan")]
    assert decibels(weights_in(source)[DOWN], weights_in(written.path)[DOWN]) > least
    assert written.nbytes == written.plan.nbytes


def test_a_super_block_reaches_further_than_its_float16(tmp_path):
    source = model_that_reaches(tmp_path / "m.gguf", 2.7e5)
    assert (
        min(row["sqnr"] for row in diff(source, export(source, "q2_k", tmp_path / "out.gguf", pure=True).path).rows)
        > 11
    )


def test_a_plan_keeps_what_no_scheme_of_its_report_holds(tmp_path):
    source = model_that_reaches(tmp_path / "m.gguf", 1e-8)
    chosen = plan(analyze(source, ["q4_0", "q8_0"]), size="1MB")
    types = types_of(export(source, chosen, tmp_path / "out.gguf").path)
    assert (types.pop(DOWN), set(types.values())) == ("F32", {"Q8_0"})


@pytest.mark.parametrize("peak", [1e-8, 2e-5, 3e9])
def test_a_budget_of_bits_holds_any_magnitude_too(tmp_path, peak):
    source = model_that_reaches(tmp_path / "m.gguf", peak)
    written = export(source, path=tmp_path / "out.gguf", bits=8.5)
    assert decibels(weights_in(source)[DOWN], weights_in(written.path)[DOWN]) > 18


def test_a_huge_value_that_the_sample_misses_is_found_by_the_scan(tmp_path):
    tensors = layers_of(2)
    tensors[DOWN][7, 3] = 3e9
    source = save_gguf(tmp_path / "m.gguf", tensors)
    written = export(source, "q4_k_m", tmp_path / "out.gguf")
    assert decibels(tensors[DOWN], weights_in(written.path)[DOWN]) > 15
    with pytest.raises(ValueError, match=f"cannot follow {DOWN}"):
        export(source, "q4_k_m", tmp_path / "pinned.gguf", tensor_types={DOWN: "q4_1"})
