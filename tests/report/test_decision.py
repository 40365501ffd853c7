"""The report's decision, against the exports that its commands write."""

import shlex
from dataclasses import replace

import numpy as np
import pytest

from fewbits import analyze, diff, export
from fewbits._cli import run
from fewbits._report.decision import decisions
from tests.support import TINY_LLAMA, gaussian
from tests.support.families import save_family
from tests.support.language_models import random_model

SCHEMES = ["mxfp4", "nvfp4", "int4:block=128", "int8", "nf4", "q4_k", "q5_0", "q8_0"]


def tensor_bytes(written):
    return written.overall_bits / 8 * sum(np.prod(row["shape"]) for row in diff(written.path, written.path).rows)


@pytest.mark.parametrize("family", ["narrow", "qwen3_moe"])
def test_every_option_is_what_the_export_gives(tmp_path, family):
    if family == "narrow":
        source = random_model(tmp_path / "source", hidden_size=256, intermediate_size=96)
    else:
        source = save_family(tmp_path / "source", family, norm_topk_prob=True)
    for decision in decisions(analyze(source, SCHEMES)):
        assert decision.options and "nf4" not in [option.scheme for option in decision.options]
        for number, option in enumerate(decision.options):
            name = decision.target.name
            written = export(source, option.scheme, tmp_path / f"{name}{number}", target=name)
            assert option.nbytes == pytest.approx(tensor_bytes(written), rel=0.02), option
            rows = [row for row in diff(source, written.path).rows if not row["exact"]]
            noise = [row["mse"] * row["count"] for row in rows]
            sqnr = 10 * np.log10(np.dot(noise, [10 ** (row["sqnr"] / 10) for row in rows]) / sum(noise))
            assert option.sqnr == pytest.approx(sqnr, abs=1.5 if option.remarks or name == "gguf" else 0.2), option


def test_the_commands_run_and_take_the_analysis_globs(tmp_path, monkeypatch, capsys):
    (tmp_path / "my model").symlink_to(TINY_LLAMA)
    monkeypatch.chdir(tmp_path)
    for decision in decisions(analyze("my model", exclude="*.mlp.*")):
        assert run(shlex.split(decision.command)[1:]) == 0
        assert "Quantized 12 tensors" in capsys.readouterr().out


def test_what_cannot_be_written_is_not_recommended(tmp_path):
    def commands(report):
        return [decision.command is not None for decision in decisions(report)]

    report = analyze(TINY_LLAMA, "mxfp4")
    assert commands(report) == [True, True] and commands(analyze(TINY_LLAMA, "mxfp4", axis=0)) == [False, False]
    assert commands(replace(report, model_type="t5")) == [True, False]
    assert commands(analyze(export(TINY_LLAMA, "bf16", tmp_path / "a.gguf").path, "mxfp4")) == [False, True]
    assert commands(analyze({"fc.weight": gaussian(2, 32) * np.nan}, "mxfp4")) == [False, False]
    assert commands(analyze({"w": gaussian(2, 32)})) == commands(diff(TINY_LLAMA, TINY_LLAMA)) == []
