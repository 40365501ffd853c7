import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewbits import Plan, Report, analyze, diff, export, plan
from fewbits._cli import run
from fewbits._planning import knapsack
from tests.support import TINY_LLAMA, gaussian
from tests.support.language_models import CT, divergence, original, simulated, tokens_of


@pytest.fixture(scope="module")
def report(text):
    return analyze(TINY_LLAMA, ["mxfp4", "nvfp4", "iq4_nl", "mxfp6_e2m3", "int8"], text=text, samples=24, seq_len=64)


@given(
    st.lists(st.lists(st.tuples(st.integers(0, 30), st.floats(0, 9)), min_size=1, max_size=4), min_size=1, max_size=6),
    st.integers(0, 60),
)
def test_the_knapsack_equals_brute_force(groups, spare):
    budget = sum(min(group)[0] for group in groups) + spare
    totals = [np.sum(options, axis=0) for options in itertools.product(*groups)]
    cost, loss = np.sum([group[i] for group, i in zip(groups, knapsack.choose(groups, budget), strict=True)], axis=0)
    assert cost <= budget and loss == pytest.approx(min(loss for cost, loss in totals if cost <= budget))


@pytest.mark.parametrize("target", [CT, "gguf"])
@pytest.mark.parametrize("bits", [4.25, 5, 9])
def test_a_plan_predicts_its_export(report, tmp_path, target, bits):
    chosen = plan(report, bits=bits, target=target)
    written = export(TINY_LLAMA, chosen, tmp_path / "out", target=target)
    assert min(bits, 8.5) - 0.1 < written.bits == pytest.approx(chosen.bits) and written.bits <= bits
    files = written.path.iterdir() if target == CT else [written.path]
    assert chosen.nbytes == sum(file.stat().st_size for file in files)
    if target == "gguf":
        assert chosen.schemes["model.embed_tokens.weight"] is not None
        return
    assert chosen.schemes["model.embed_tokens.weight"] is None
    for parts in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
        assert all(
            len({chosen.schemes[f"model.layers.{n}.{part}_proj.weight"] for part in parts}) == 1 for n in range(3)
        )


def test_kl_plans_better_than_sqnr(report, text):
    without, tokens = (
        replace(report, rows=[row | {"kl": None} for row in report.rows]),
        tokens_of(TINY_LLAMA, text, 30, 16),
    )
    by_kl, by_sqnr = (simulated(TINY_LLAMA, plan(each, bits=5.5).schemes) for each in (report, without))
    assert divergence(original(TINY_LLAMA), by_kl, tokens) < 0.9 * divergence(original(TINY_LLAMA), by_sqnr, tokens)


def test_max_kl_gives_the_smallest_plan(report):
    chosen = plan(report, max_kl=0.02)
    assert chosen.kl <= 0.02 < plan(report, bits=chosen.bits - 1e-3).kl
    assert "without calibration" in str(chosen) and "file size" in str(chosen)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bits": 4}, "impossible: these schemes give from 4.25 to 8.5"),
        ({"size": 1000}, "cannot be reached.* Only the report's schemes count"),
        ({"max_kl": 0}, r"impossible: these schemes give from \S+ to 0\."),
        ({"bits": float("nan")}, "finite"),
        ({}, "either bits or max_kl"),
        ({"bits": 5, "max_kl": 1}, "either bits or max_kl"),
        ({"bits": 5, "exclude": "*"}, "no projection left"),
    ],
)
def test_impossible_budgets(report, options, cause):
    with pytest.raises(ValueError, match=cause):
        plan(report, **options)


def test_reports_that_give_no_plan():
    weights = {"a.weight": gaussian(2, 32)}
    for report, options, cause in (
        (analyze(weights), {"max_kl": 1}, "--text"),
        (analyze(weights, "nf4"), {"bits": 9, "target": "gguf"}, "cannot hold nf4"),
        (analyze({"a.weight": np.full((2, 32), np.nan)}), {"bits": 9}, "NaN"),
        (diff(weights, weights), {"bits": 9}, "is a diff"),
    ):
        with pytest.raises(ValueError, match=cause):
            plan(report, **options)


def test_from_report_to_checkpoint_by_commands_with_an_edit(report, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    report.save("report.json")
    assert run(["plan", "report.json", "--bits", "5", "--target", "gguf", "-o", "plan.json"]) == 0
    assert Plan.load("plan.json") == plan(Report.load("report.json"), bits=5, target="gguf")
    document = json.loads((tmp_path / "plan.json").read_text())
    assert document["version"] == 2
    document["tensors"][0]["scheme"] = " INT8 "
    (tmp_path / "plan.json").write_text(json.dumps(document), encoding="utf-16")
    assert run(["quantize", str(TINY_LLAMA), "--plan", "plan.json", "--target", "gguf", "-o", "out.gguf"]) == 0
    out = capsys.readouterr().out
    assert "Quantized 22 tensors" in out and max(map(len, out.splitlines())) <= 80
    assert run(["plan", "report.json", "--bits", "5", "-o", "./report.json"]) == 2
    assert Report.load("report.json") == report


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"version": 3, "tensors": []}, "version 3 plan"),
        ({"version": 1, "rows": []}, "make one from this report"),
        ({"version": 1, "tensors": [{"name": "a"}]}, "entry 1 of tensors needs"),
        ({"version": 1, "tensors": [{"name": "a", "scheme": "fp5"}]}, "a: unknown format 'fp5'"),
        ({"version": 1, "tensors": [{"name": "a", "scheme": None}] * 2}, "a is listed twice"),
    ],
)
def test_a_bad_edit_is_named(tmp_path, document, cause):
    (tmp_path / "plan.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=cause):
        Plan.load(tmp_path / "plan.json")
