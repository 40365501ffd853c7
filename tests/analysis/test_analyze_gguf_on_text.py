"""`analyze model.gguf --text`. The oracle is llama.cpp's KL of a file in which only that tensor is rounded."""

import pytest

from fewbits import analyze, export
from tests.support import TINY_LLAMA, output_of
from tests.support.converted_families import converted
from tests.support.llama_cpp import types_of

ENOUGH = {"samples": 32, "seq_len": 128}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return export(TINY_LLAMA, "bf16", tmp_path_factory.mktemp("tiny") / "tiny.gguf").path


@pytest.mark.slow
def test_predictions_are_near_what_each_tensor_really_costs(tmp_path, tiny, text):
    predicted = {row["name"]: row["kl"] for row in analyze(tiny, "q4_1", text=text, **ENOUGH).rows}
    for name in ("blk.0.attn_q.weight", "blk.0.attn_v.weight", "blk.1.attn_output.weight", "blk.1.ffn_down.weight"):
        alone = export(tiny, "q4_1", tmp_path / f"{name}.gguf", include=name, eval_text=text, samples=8, seq_len=128)
        assert 0.5 < predicted[name] / alone.kl < 2


@pytest.mark.quick_cases("gemma4")
@pytest.mark.parametrize("family", ["gemma4", "qwen3.5-experts"])
def test_they_add_up_to_about_the_kl_of_the_file(tmp_path, family, text):
    few = {"samples": 2, "seq_len": 64}
    report = analyze(converted(family), ["q4_1", "Q3_K_M", "Q5_K_M"], text=text, **few)
    written = export(converted(family), "q4_1", tmp_path / "out.gguf", eval_text=text, **few)
    types = types_of(written.path)
    rows = [row for row in report.rows if row["scheme"] == "q4_1" and types[row["name"]] == "Q4_1"]
    # The prediction leaves out that errors change the choice of experts, which with random routers is much.
    assert 0.35 < sum(row.get("kl") or 0 for row in rows) / written.kl < 2
    ((smaller, larger),) = (ladder["rungs"] for ladder in report.advice["ladders"])
    assert smaller["kl"] > 4 * larger["kl"] > 0 and "--text" in smaller["command"]
    assert any("no token reaches" in note for note in report.notes) == (family != "gemma4")


def test_an_embedding_model_gets_cosines_and_no_kl(text):
    report = analyze(converted("bert"), text=text, samples=2, seq_len=32)
    assert all(row.get("kl") is None for row in report.rows)
    losses = {row["scheme"]: row["cosine_loss"] for row in report.rows if row["name"] == "blk.0.ffn_up.weight"}
    assert 0 < 5 * losses["mxfp8_e4m3"] < losses["mxfp4"]
    assert all(rung["kl"] is None for ladder in report.advice["ladders"] for rung in ladder["rungs"])
    assert "1 - cosine" in str(report)


def test_it_needs_no_torch(tiny, text):
    program = f"import sys, fewbits; report = fewbits.analyze({str(tiny)!r}, text='auto', samples=2, seq_len=16)"
    assert output_of(f"{program}; print(report.totals[0]['kl'] > 0, 'torch' in sys.modules)") == "True False"


def test_activations_are_refused(tiny, text):
    with pytest.raises(ValueError, match="--activations is for vLLM"):
        analyze(tiny, text=text, activations="int8")
