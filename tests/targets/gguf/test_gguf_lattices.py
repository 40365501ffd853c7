"""The IQ1, IQ2 and IQ3 types in an export: their names, and where importance lets a budget choose them."""

import re

import gguf
import numpy as np
import pytest

from fewbits import Plan, analyze, export, plan
from tests.support import gaussian
from tests.support.gguf_files import layers_of, save_gguf
from tests.support.llama_cpp import fields_of, imatrix_of, llama, logits_in_llama_cpp, types_of, wide_model

NEEDY = {"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S"}
LAYERS = layers_of(2)
UNCOVERED = "blk.1.attn_q.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return wide_model(tmp_path_factory.mktemp("wide") / "model", "llama", num_hidden_layers=1)


@pytest.fixture(scope="module")
def source(folder):
    return export(folder, "f16", folder.with_name("f16.gguf")).path


@pytest.fixture(scope="module")
def imatrix(source, text):
    return imatrix_of(source, text)


def imatrix_on(path, names):
    entry = {"in_sum2": np.ones((1, 256), np.float32), "counts": np.ones((1, 1), np.float32)}
    return save_gguf(path, {f"{name}.{end}": values for name in names for end, values in entry.items()})


def smallest_export(source, path, **options):
    with pytest.raises(ValueError, match="cannot be reached") as refusal:
        export(source, path=path, size=1000, **options)
    least = int(re.search(r"\(([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))
    return export(source, path=path, size=least, **options).path, str(refusal.value)


@pytest.mark.quick_cases("IQ3_XXS")
@pytest.mark.parametrize("name", ["IQ2_S", "IQ3_XXS"])
def test_a_mix_has_llama_quantizes_size_and_label(tmp_path, source, imatrix, name):
    theirs = tmp_path / "theirs.gguf"
    llama("llama-quantize", "--imatrix", imatrix, source, theirs, name, 1)
    ours = export(source, name, tmp_path / "ours.gguf", imatrix=imatrix)
    assert 0.98 * theirs.stat().st_size < ours.nbytes <= theirs.stat().st_size
    assert fields_of(ours.path)["general.file_type"] == fields_of(theirs)["general.file_type"]
    assert logits_in_llama_cpp(ours.path)[0].isfinite().all()


def test_analyze_advises_on_a_mix_of_them(source, imatrix):
    (ladder,) = analyze(source, ["IQ2_M", "IQ3_XS"], imatrix=imatrix).advice["ladders"]
    rungs = ladder["rungs"]
    assert [rung["name"] for rung in rungs] == ["IQ2_M", "IQ3_XS"]
    assert rungs[0]["error"] > rungs[1]["error"]


@pytest.mark.parametrize(("name", "expected"), [("IQ2_S", "IQ2_S"), ("IQ2_M", "IQ2_S"), ("IQ3_XS", "IQ3_S")])
def test_pure_gives_a_types_name_that_type_and_a_mixs_its_base(tmp_path, name, expected):
    source = save_gguf(tmp_path / "m.gguf", LAYERS)
    written = export(source, name, tmp_path / "out.gguf", pure=True, imatrix=imatrix_on(tmp_path / "i", LAYERS))
    assert set(types_of(written.path).values()) == {expected}


def test_narrow_rows_fall_back_to_iq4_nl(tmp_path):
    source = save_gguf(tmp_path / "m.gguf", LAYERS | {UNCOVERED: gaussian(16, 288)})
    written = export(source, "IQ3_XXS", tmp_path / "out.gguf", pure=True)
    assert types_of(written.path) == dict.fromkeys(LAYERS, "IQ3_XXS") | {UNCOVERED: "IQ4_NL"}


@pytest.mark.parametrize(
    ("wanted", "options"),
    [
        ("IQ2_XXS", {"pure": True}),
        ("Q4_K_M", {"tensor_types": {"*ffn_up*": "iq1_m"}}),
        (Plan(schemes={UNCOVERED: "iq2_xs"}), {}),
    ],
)
def test_a_type_that_needs_importance_is_refused_before_the_model_is_opened(tmp_path, wanted, options):
    with pytest.raises(ValueError, match=r"useless without importance\. Give --text"):
        export(tmp_path / "never opened", wanted, tmp_path / "out.gguf", **options)


def test_so_is_a_mix_that_is_built_on_one(tmp_path, source):
    with pytest.raises(ValueError, match="the mix IQ2_S is useless without importance"):
        export(source, "IQ2_S", tmp_path / "out.gguf")
    # llama-quantize gives this one's q and k IQ2_S, which a mix of that size can do without.
    assert not NEEDY & set(types_of(export(source, "IQ3_XXS", tmp_path / "out.gguf").path).values())


def test_a_ladder_with_such_a_mix_is_refused_before_any_work(tmp_path, source, monkeypatch):
    monkeypatch.setattr("fewbits._export.pipeline.largest_magnitudes", None)
    with pytest.raises(ValueError, match="the mix IQ2_M is useless without importance"):
        export(source, ["Q4_K_M", "IQ2_M"], tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_size_chooses_none_without_importance(tmp_path, source):
    written, refusal = smallest_export(source, tmp_path / "out.gguf")
    assert set(types_of(written).values()) == {"Q2_K", "F32"}
    assert "With --text or --imatrix there are smaller types" in refusal


def test_nor_where_the_imatrix_does_not_reach(tmp_path):
    source = save_gguf(tmp_path / "m.gguf", LAYERS | {"token_embd.weight": gaussian(16, 256)})
    imatrix = imatrix_on(tmp_path / "i", [*LAYERS.keys() - {UNCOVERED}, "token_embd.weight"])
    written, refusal = smallest_export(source, tmp_path / "out.gguf", imatrix=imatrix)
    assert types_of(written) == dict.fromkeys(LAYERS, "IQ1_S") | {UNCOVERED: "Q2_K", "token_embd.weight": "Q2_K"}
    assert "smaller types" not in refusal

    with pytest.raises(ValueError, match=f"the imatrix has nothing on {UNCOVERED}. Pin"):
        export(source, "IQ1_M", tmp_path / "pure.gguf", pure=True, imatrix=imatrix)
    export(source, "IQ1_M", tmp_path / "pure.gguf", pure=True, imatrix=imatrix, tensor_types={UNCOVERED: "q2_k"})


def test_a_plan_from_a_report_spares_the_embedding_too(tmp_path):
    source = save_gguf(tmp_path / "m.gguf", LAYERS | {"token_embd.weight": gaussian(16, 256)})
    report = analyze(source, ["iq1_s", "q2_k"])
    with pytest.raises(ValueError, match="is impossible"):
        plan(report, bits=1.6)
    chosen = {name: str(scheme) for name, scheme in plan(report, bits=1.72).schemes.items()}
    assert chosen == dict.fromkeys(LAYERS, "iq1_s") | {"token_embd.weight": "q2_k"}


def test_a_draft_layer_needs_no_importance_for_a_named_type(tmp_path):
    tensors = LAYERS | {"blk.1.nextn.eh_proj.weight": gaussian(16, 256)}
    source = save_gguf(tmp_path / "m.gguf", tensors, {"glm4moe.nextn_predict_layers": 1}, "glm4moe")
    imatrix = imatrix_on(tmp_path / "i", layers_of(1))
    assert (
        types_of(export(source, "IQ2_XS", tmp_path / "out.gguf", pure=True, imatrix=imatrix).path)[UNCOVERED] in NEEDY
    )


@pytest.mark.slow
def test_gradients_choose_among_them_too(tmp_path, folder, text):
    written = export(folder, path=tmp_path / "out.gguf", bits=2.4, text=text, samples=2, seq_len=64, effort="fast")
    assert NEEDY & set(types_of(written.path).values())
    assert written.plan.kl > 0


def test_a_mix_of_them_has_the_label_of_its_bits(tmp_path):
    mix = Plan(schemes=dict(zip(LAYERS, ["q2_k", "q2_k", "iq3_s", "iq3_s", "iq3_xxs", "iq4_xs"], strict=True)))
    path = export(save_gguf(tmp_path / "m.gguf", LAYERS), mix, tmp_path / "out.gguf").path
    assert fields_of(path)["general.file_type"] == gguf.LlamaFileType.MOSTLY_IQ3_XS


def test_below_four_bits_only_the_error_counts(tmp_path):
    source = save_gguf(tmp_path / "m.gguf", layers_of(1, ("attn_q",)))
    assert set(types_of(export(source, path=tmp_path / "out.gguf", bits=3.5).path).values()) == {"IQ3_S"}
