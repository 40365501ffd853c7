"""`-f NAME` and `--pure` for a GGUF, against the files that llama-quantize writes under the same names."""

import shlex

import numpy as np
import pytest
from gguf import GGUFReader, dequantize

from fewbits import Plan, Scheme, export
from fewbits._cli import run
from tests.support import TINY_LLAMA
from tests.support.gguf_files import save_gguf
from tests.support.llama_cpp import fields_of, imatrix_of, llama, logits_in_llama_cpp, types_of, wide_model

K_MIXES = ("Q2_K", "Q3_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K", "Q4_K_S", "Q4_K_M", "Q5_K", "Q5_K_S", "Q5_K_M")
EMBEDDING_AND_HEAD = ("token_embd.weight", "output.weight")


def size_of(path):
    return path.stat().st_size


def in_f16(source, tmp_path):
    return export(source, "f16", tmp_path / "f16.gguf").path


def from_llama_quantize(source, name, *options):
    path = source.with_name("theirs.gguf")
    llama("llama-quantize", *options, source, path, name, 1)
    return path


def types_of_projections(path):
    return {type_name for name, type_name in types_of(path).items() if name.startswith("blk.")} - {"F32"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"num_hidden_layers": 8, "num_key_value_heads": 1}),
        ("qwen2", {"intermediate_size": 288}),
        ("mixtral", {"num_local_experts": 8}),
    ],
)
def test_a_mix_has_llama_quantizes_size(tmp_path, family, settings):
    source = in_f16(wide_model(tmp_path / "model", family, **settings), tmp_path)
    for name in (*K_MIXES, "IQ3_S", "IQ3_M", "IQ4_XS"):
        theirs = from_llama_quantize(source, name)
        ours = export(source, name, tmp_path / f"{name}.gguf").path
        assert 0.98 * size_of(theirs) < size_of(ours) <= size_of(theirs), name
        assert fields_of(ours)["general.file_type"] == fields_of(theirs)["general.file_type"], name
    assert logits_in_llama_cpp(ours)[0].isfinite().all()


@pytest.mark.parametrize(("glob", "pin"), [("token_embd", "q8_0"), ("ffn_up", "f16"), ("ffn_gate", "q2_k")])
def test_a_pin_changes_a_mixs_size_as_it_does_in_llama_quantize(tmp_path, glob, pin):
    source = in_f16(wide_model(tmp_path / "model", "llama"), tmp_path)
    theirs = size_of(from_llama_quantize(source, "Q4_K_M", "--tensor-type", f"{glob}={pin}"))
    ours = size_of(export(source, "Q4_K_M", tmp_path / "out.gguf", tensor_types={f"*{glob}*": pin}).path)
    assert 0.98 * theirs < ours <= theirs


@pytest.mark.slow
def test_with_an_imatrix_a_mix_has_the_size_that_llama_quantize_reaches_with_it(tmp_path, text):
    source = in_f16(wide_model(tmp_path / "model", "llama", num_hidden_layers=8), tmp_path)
    imatrix = imatrix_of(source, text)
    without = size_of(from_llama_quantize(source, "IQ4_XS"))
    theirs = size_of(from_llama_quantize(source, "IQ4_XS", "--imatrix", imatrix))
    ours = size_of(export(source, "IQ4_XS", tmp_path / "out.gguf", imatrix=imatrix).path)
    assert 0.98 * theirs < ours <= theirs < without


def test_narrow_rows_bring_every_iq_name_within_reach(tmp_path):
    source = in_f16(TINY_LLAMA, tmp_path)
    theirs = size_of(from_llama_quantize(source, "IQ3_S"))
    assert 0.98 * theirs < export(source, "IQ3_S", tmp_path / "3.gguf").nbytes <= theirs
    assert export(source, "IQ1_S", tmp_path / "1.gguf").nbytes <= theirs


@pytest.mark.slow
@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("width", [256, 288])
def test_a_type_gives_every_tensor_llama_quantizes_type(tmp_path, is_tied, width):
    folder = wide_model(tmp_path / "model", "llama", hidden_size=width, mlp_bias=False, tie_word_embeddings=is_tied)
    source = in_f16(folder, tmp_path)
    for name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q6_K", "Q8_0", "IQ4_NL", "int4", "int8"):
        theirs = from_llama_quantize(source, {"int4": "Q4_0", "int8": "Q8_0"}.get(name, name))
        for number, each in enumerate((folder, source)):
            ours = export(each, name, tmp_path / f"{name}-{number}.gguf").path
            assert types_of(ours) == types_of(theirs), name
            assert fields_of(ours)["general.file_type"] == fields_of(theirs)["general.file_type"], name

    theirs = types_of(from_llama_quantize(source, "MXFP4_MOE"))
    for name in ("MXFP4", "NVFP4") if width == 256 else ("MXFP4",):
        ours = export(folder, name, tmp_path / f"{name}.gguf").path
        assert types_of_projections(ours) == {name}
        assert all(types_of(ours).get(end) == theirs.get(end) for end in EMBEDDING_AND_HEAD)


def test_iq4_nl_is_as_accurate_as_llama_quantizes(tmp_path):
    def values_in(path):
        tensors = sorted(GGUFReader(path).tensors, key=lambda tensor: tensor.name)
        return np.concatenate([dequantize(each.data, each.tensor_type).ravel() for each in tensors])

    source = in_f16(TINY_LLAMA, tmp_path)
    theirs = values_in(from_llama_quantize(source, "IQ4_NL"))
    ours = values_in(export(source, "IQ4_NL", tmp_path / "out.gguf").path)
    assert np.linalg.norm(ours - values_in(source)) <= np.linalg.norm(theirs - values_in(source))


@pytest.mark.quick_cases("Q4_K_M", "Q8_0")
@pytest.mark.parametrize("name", ["Q2_K", "Q3_K_L", "Q4_K", "Q4_K_M", "IQ4_XS", "Q8_0"])
def test_pure_gives_the_projections_one_type(tmp_path, name):
    folder = wide_model(tmp_path / "model", "llama", intermediate_size=288, tie_word_embeddings=False)
    source = in_f16(folder, tmp_path)
    expected = types_of(from_llama_quantize(source, name, "--pure"))
    # The head is no projection, and keeps the type that it has without --pure.
    expected["output.weight"] = types_of(from_llama_quantize(source, name))["output.weight"]
    assert run(["quantize", str(source), "-f", name, "--pure", "-o", str(tmp_path / "out.gguf")]) == 0
    assert types_of(tmp_path / "out.gguf") == expected


def test_the_summary_says_where_a_type_fell_back(tmp_path):
    source = wide_model(tmp_path / "model", "llama", intermediate_size=288, num_hidden_layers=2)
    assert "q4_k fell back to q5_0 in 2 projections" in str(export(source, "Q4_K", tmp_path / "4.gguf", pure=True))
    assert "fell back" not in str(export(source, "Q4_0", tmp_path / "0.gguf"))


def test_a_scheme_object_is_a_type_and_no_mix(tmp_path):
    source = wide_model(tmp_path / "model", "llama")
    assert types_of_projections(export(source, Scheme("q2_k"), tmp_path / "out.gguf").path) == {"Q2_K"}


def test_a_falcons_head_is_q8_0(tmp_path):
    weights = {name: np.ones((2, 256), "f4") for name in ("blk.0.ffn_up.weight", *EMBEDDING_AND_HEAD)}
    source = save_gguf(tmp_path / "falcon.gguf", weights, architecture="falcon")
    assert types_of(export(source, "Q4_0", tmp_path / "out.gguf").path)["output.weight"] == "Q8_0"


@pytest.mark.parametrize("options", ["-f Q4_K", "-f Q4_K_S --pure", "-f int4", "-f int4:scale=search"])
def test_the_recipe_in_the_file_makes_it_again(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    wide_model(tmp_path / "model", "llama")
    assert run(["quantize", "model", *options.split(), "-o", "first.gguf"]) == 0
    assert run(shlex.split(fields_of("first.gguf")["fewbits.recipe"])[1:]) == 0
    assert (tmp_path / "OUT").read_bytes() == (tmp_path / "first.gguf").read_bytes()


@pytest.mark.parametrize(
    ("wanted", "name", "options", "cause"),
    [
        (None, "out.gguf", {"size": "1MB"}, "--pure .* takes no --size"),
        (None, "out.gguf", {"bits": 5}, "--pure .* takes no --size, --bits"),
        (Plan(schemes={}), "out.gguf", {}, "--pure .* or plan"),
        ("int4", "out", {}, "--pure is for GGUF"),
        ("Q4_K_M:block=32", "out.gguf", {}, "takes no options"),
    ],
)
def test_pure_is_refused_where_it_has_no_meaning(tmp_path, wanted, name, options, cause):
    with pytest.raises(ValueError, match=cause):
        export(tmp_path / "never opened", wanted, tmp_path / name, pure=True, **options)
