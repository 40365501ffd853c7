import json
import os
import pty
import re
import shlex
import subprocess
import sys
from contextlib import suppress

import pytest

import fewbits
from fewbits._analysis.analyze import DEFAULT_SCHEMES
from fewbits._cli import run
from fewbits._cli.arguments import parser
from tests.support import FORMATS, TINY_LLAMA, output_of, run_python

MODEL = str(TINY_LLAMA)


@pytest.fixture(autouse=True)
def eighty_columns(monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.chdir(tmp_path)


def screen(capsys):
    out, err = capsys.readouterr()
    lines = out.splitlines()
    assert (err, len(lines) <= 22, max(map(len, lines)) <= 80) == ("", True, True), out
    return lines


def test_the_summary_fits_a_screen_and_agrees_with_the_json(capsys, tmp_path):
    assert run(["analyze", MODEL, *(f"-f{scheme}" for scheme in DEFAULT_SCHEMES), "-o", "report.json"]) == 0
    lines, document = screen(capsys), json.loads((tmp_path / "report.json").read_text())
    assert len(document["totals"]) == 6
    for total, line in zip(document["totals"], lines[3:], strict=False):
        assert {total["scheme"], f"{total['bits']:.2f}", f"{total['sqnr']:.2f}"} <= set(line.split())
    assert lines[12].split()[0] == min(document["rows"], key=lambda row: row["sqnr"])["name"]
    assert lines[-2].startswith("Skipped 7 tensors: under 2 dimensions")


def test_every_format_at_once_still_fits(capsys):
    assert run(["analyze", MODEL, *(f"-f{name}" for name in FORMATS)]) == 0
    assert sum(line.startswith("#") for line in screen(capsys)) == len(FORMATS)


def test_flags_reach_the_analysis(tmp_path):
    scheme, flags = (
        "mxfp4:rounding=stochastic",
        ["--include", "*mlp*", "--exclude", "*.0.*", "--seed", "3", "--axis", "0"],
    )
    assert run(["analyze", MODEL, "-f", scheme, *flags, "-o", "a.json", "-o", "b.json"]) == 0
    expected = fewbits.analyze(MODEL, scheme, include="*mlp*", exclude="*.0.*", seed=3, axis=0).rows
    assert len(expected) == 6
    assert [json.loads(path.read_text())["rows"] for path in tmp_path.iterdir()] == [expected] * 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "COMMAND"),
        (["analyse"], "invalid choice"),
        (["analyze"], "SOURCE"),
        (["analyze", MODEL, "--bits", "4"], "--bits"),
        (["analyze", MODEL, "--seed", "-1"], "seed"),
        (["analyze", MODEL, "-f", "small"], "valid ones: mx4, mxfp4"),
        (["analyze", MODEL, "-f", "mxpf4"], "unknown format 'mxpf4'; did you mean mxfp4?"),
        (["analyze", MODEL, "-f", "FP8_DYNAMC"], "did you mean FP8_DYNAMIC?"),
        (["analyze", MODEL, "-f", "BF16"], "BF16 only converts"),
        (["analyze", MODEL, "-f", "W4A16:block=64"], "W4A16 takes no options"),
        (["quantize", MODEL, "-f", "nvpf4", "-o", "out"], "did you mean nvfp4?"),
        (["quantize", MODEL, "-f", "Q4KM", "-o", "out.gguf"], "did you mean Q4_K_M?"),
        (["quantize", MODEL, "-f", "int4", "--samples", "16", "-o", "out"], "to run on: give --text or --eval-text"),
        (["diff", MODEL, MODEL, "--seq-len", "64"], "--seq-len says how much of a text"),
        (["quantize", MODEL, "-f", "mxfp4:scale=rceil", "--text", "auto", "-o", "out"], "leave out scale=rceil"),
        (["quantize", MODEL, "-f", "mxfp4:scale=even", "--imatrix", "i", "-o", "out"], "scale=even, or --imatrix"),
        (["quantize", MODEL, "-f", "int4:rounding=stochastic", "--text", "auto", "-o", "out"], "leave out rounding="),
        (["analyze", MODEL, "--include", "mlp"], "matches 'mlp'"),
        (["analyze", MODEL, "--exclude", "*"], "excluded by '*'"),
        (["analyze", MODEL, "-o", "report.xls"], "valid suffixes: .json, .html, .csv, .dot"),
        (["analyze", MODEL, "-o", "nowhere/report.json"], "no folder nowhere"),
        (["analyze", "absent\n.safetensors"], "absent\\n.safetensors: No such file"),
        (["analyze", "./absent"], "No such file"),
        (["analyze", "C:\\models\\é"], "That is a Windows path"),
        (["analyze", MODEL, "--scheduler", " "], "needs the address"),
        (["diff", MODEL, MODEL, "--max-kl", "1"], "needs --text"),
        (["analyze", "."], "holds no safetensors"),
        (["analyze", f"{MODEL}/config.json"], "config.json is not a safetensors"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(capsys, tmp_path, arguments, cause):
    assert run(arguments) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), list(tmp_path.iterdir())) == ("", 1, [])
    assert err.startswith("error: ") and cause in err


def test_a_crash_is_not_taken_for_a_failed_gate(capsys, monkeypatch):
    monkeypatch.setattr("fewbits._cli.diff.diff", lambda *_, **__: {}["missing"])
    assert run(["diff", MODEL, MODEL, "--min-sqnr", "20"]) == 3
    err = capsys.readouterr().err
    assert "Traceback" in err and "KeyError: 'missing'" in err and "a bug in fewbits" in err


def test_formats(capsys):
    assert run(["formats"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[1:41]] == [
        *FORMATS,
        "uint4",
        "uint8",
        "fp8_e4m3",
        "fp8_e5m2",
        "nf4",
        "iq4_nl",
        *("mlx2", "mlx3", "mlx4", "mlx5", "mlx6", "mlx8"),
        *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs"),
        *("iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s"),
    ]
    assert len(lines) <= 80 and max(map(len, lines)) <= 80


def test_formats_says_which_target_takes_each_name(capsys):
    assert run(["formats"]) == 0
    _, for_vllm, for_gguf, for_mlx = (set(re.findall(r"\w+", part)) for part in capsys.readouterr().out.split("\n\n"))
    assert "mlx4" in for_mlx
    assert {"W4A16", "FP8_BLOCK", "NVFP4A16", "uint4"} <= for_vllm - for_gguf
    assert {"Q4_K_M", "IQ2_XXS", "q6_k", "bf16"} <= for_gguf - for_vllm
    assert "mxfp4" in for_vllm & for_gguf and "nf4" not in for_vllm | for_gguf


def test_doctor_passes_and_can_fail(capsys, monkeypatch):
    assert run(["doctor"]) == 0
    out = capsys.readouterr().out
    assert all(word in out for word in (fewbits.__version__, "numba", "instruction set", "threads", "cpu", "ok:"))
    monkeypatch.setattr("fewbits._cli.doctor.fake_quantize", lambda x, scheme: x)
    assert run(["doctor"]) == 1
    assert "FAILED: mxfp4 (fake_quantize)" in capsys.readouterr().out


def test_the_main_job_needs_neither_torch_nor_ml_dtypes():
    program = f"""
import sys
sys.modules.update(torch=None, ml_dtypes=None)
from fewbits._cli import run
from fewbits._cli.arguments import parser
print(run(["analyze", {MODEL!r}, "-f", "nvfp4"]))
"""
    assert output_of(program).endswith("\n0")


def test_progress_is_drawn_only_on_a_terminal():
    arguments = ["-m", "fewbits", "analyze", MODEL, "-f", "mxfp4"]
    assert run_python(*arguments).stderr == ""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=theirs, env=environment) as job:
        os.close(theirs)
        drawn = b""
        with suppress(OSError):  # How Linux says that the other side has closed.
            while chunk := os.read(ours, 4096):
                drawn += chunk
        os.close(ours)
        assert b"Measuring" in drawn and b" left" in drawn and b"Measuring" not in job.stdout.read()


@pytest.mark.parametrize("command", ["", "analyze", "diff", "plan", "quantize", "show"])
def test_help_starts_with_invocations_that_parse(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit):
        run([*command.split(), "--help"])
    shown = capsys.readouterr().out
    invocations = shown.removeprefix("usage:").partition("\n\n")[0].splitlines()
    assert 2 <= len(invocations) <= 3 and max(map(len, shown.splitlines())) <= 80
    for line in invocations:
        assert parser().parse_args(shlex.split(line, comments=True)[1:]).command.startswith(command)
