"""The time left, and what a long run says in a log."""

import itertools
import re
import time

import pytest

from fewbits._checkpoints import timing
from fewbits._cli import progress, run
from fewbits._progress import Forecast, Stage
from tests.support import TINY_LLAMA


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.mark.parametrize("slowness", [0.25, 1, 4])
@pytest.mark.parametrize("resumed_at", [0, 40])
def test_the_time_left_learns_from_the_clock(slowness, resumed_at):
    forecast = Forecast(clock := Clock())
    forecast.expect({Stage.CALIBRATE: 100, Stage.SCORE: 50})
    assert forecast.seconds_left() == pytest.approx(150)
    forecast.begin(Stage.CALIBRATE)
    for done in range(resumed_at, 91):
        clock.now = (done - resumed_at) * slowness
        forecast.advance(done, 100)
    assert forecast.seconds_left() == pytest.approx(60 * slowness, rel=0.3, abs=9)
    clock.now += 1000
    assert forecast.seconds_left() > 0


@pytest.fixture
def slow_machine(monkeypatch):
    """Every piece of work is timed, and seems to take ten seconds."""
    monkeypatch.setattr(timing, "_FEWEST_PIECES", 1e-9)
    monkeypatch.setattr(timing, "perf_counter", itertools.count(step=10).__next__)
    monkeypatch.setattr(timing, "num_threads", lambda: 1)
    monkeypatch.setattr(timing, "_BYTES_TO_WRITE", 1 << 16)


def test_only_a_long_analysis_says_what_it_needs(request, capsys):
    assert run(["analyze", str(TINY_LLAMA), "-f", "mxfp4"]) == 0
    assert capsys.readouterr().err == ""
    request.getfixturevalue("slow_machine")
    assert run(["analyze", str(TINY_LLAMA), "-f", "mxfp4"]) == 0
    assert re.match(r"Measuring \S+ values: about \d+ minutes, \d+ MB of memory and no disk", capsys.readouterr().err)


@pytest.mark.usefixtures("slow_machine")
def test_a_long_export_says_what_it_needs_and_goes_forward_through_its_stages(tmp_path, monkeypatch, capsys):
    def slowly(self, stage, begin=Forecast.begin):
        begin(self, stage)
        time.sleep(0.1)

    monkeypatch.setattr(Forecast, "begin", slowly)
    monkeypatch.setattr(progress._Display, "interval", 0.005)
    monkeypatch.setattr(progress, "_GAP_FOR_A_NEW_STAGE", 0)
    assert run(["quantize", str(TINY_LLAMA), "--bits", "5", "-o", str(tmp_path / "out.gguf")]) == 0
    first, *lines = capsys.readouterr().err.splitlines()
    disk = re.fullmatch(r"Quantizing \S+ values: about \d+ minutes, \d+ MB of memory and (\d+) kB of disk\.", first)[1]
    assert int(disk) * 1000 == pytest.approx((tmp_path / "out.gguf").stat().st_size, rel=0.15)
    found = [re.fullmatch(r"(.+): after .+, (\d+)% done; about .+ left\.", line).groups() for line in lines]
    stages, shares = zip(*found, strict=True)
    assert stages[:4] == ("Checking the weights", "Measuring", "Quantizing", "Reading back")
    assert list(shares) == sorted(shares, key=int) and max(map(len, lines)) <= 80


def test_a_run_on_text_always_says_what_it_needs(text, capsys):
    assert (
        run(["analyze", str(TINY_LLAMA), "-f", "mxfp4", "--text", str(text), "--samples", "2", "--seq-len", "32"]) == 0
    )
    assert re.match(
        r"Running on 64 tokens: about \d+ seconds?, .+ of memory and .+ of disk\.\n", capsys.readouterr().err
    )
