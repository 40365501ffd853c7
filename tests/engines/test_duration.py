"""The time that each stage is expected to take, against what it then takes."""

import types
from collections import Counter
from contextlib import contextmanager

import pytest
import torch

import fewbits
from fewbits._checkpoints import open_source, timing
from fewbits._engines.run_options import RunOptions, text_named
from fewbits._engines.transformers.opening import open_folder_on_text
from fewbits._progress import Forecast, Stage, forecast
from tests.support import TINY_LLAMA
from tests.support.families import save_family
from tests.support.language_models import CT
from tests.support.llama_cpp import wide_model


class Watcher(Forecast):
    def __init__(self):
        super().__init__()
        self.expected = {}

    def expect(self, seconds):
        self.expected |= seconds
        super().expect(seconds)


@contextmanager
def watched():
    token = forecast.set(Watcher())
    try:
        yield forecast.get()
    finally:
        forecast.reset(token)


def test_a_small_piece_predicts_each_stage(tmp_path, monkeypatch):
    """On a machine where a token takes a second to pass a down projection, and all else next to no time."""
    mlp_width = open_source(TINY_LLAMA).config["intermediate_size"]
    taken = Counter()
    multiply = torch.nn.Linear.forward

    def slowly(linear, inputs):
        if linear.in_features == mlp_width:
            taken[watcher.stage] += inputs.shape[:-1].numel()
        return multiply(linear, inputs)

    def clock():
        taken["ticks"] += 2**-20
        return taken.total()

    monkeypatch.setattr(torch.nn.Linear, "forward", slowly)
    monkeypatch.setattr("fewbits._engines.solver_time.time", types.SimpleNamespace(perf_counter=clock))
    monkeypatch.setattr("fewbits._engines.own_text._MOST_HOURS", 100)
    with watched() as watcher:
        fewbits.export(TINY_LLAMA, "int4", tmp_path / "out", target=CT, text="auto", samples=16, seq_len=64)
    for stage in (Stage.OWN_TEXT, Stage.GRADIENTS, Stage.CALIBRATE, Stage.SCORE):
        assert watcher.expected[stage] == pytest.approx(taken[stage], rel=0.1), stage


@pytest.mark.quick_cases("qwen3_moe")
@pytest.mark.parametrize("name", ["qwen3_moe", "gemma3n_text", "opt"])
def test_every_stage_is_timed_on_unusual_layers(tmp_path, text, name):
    stages = (Stage.PREDICT, Stage.GRADIENTS, Stage.CALIBRATE, Stage.SCORE)
    source = open_source(save_family(tmp_path, name))
    with watched() as watcher:
        open_folder_on_text(source, text_named(text, 2, 32), RunOptions(lambda done, total: None, stages=stages))
    # The gradients come from the backward pass that predicts.
    assert [stage for stage in stages if not watcher.expected[stage]] == [Stage.GRADIENTS]


@pytest.mark.parametrize(("calibrates", "stage", "searches"), [(False, Stage.WRITE, 1), (True, Stage.CALIBRATE, 4)])
def test_a_budget_that_will_take_lattices_counts_their_search(tmp_path, text, monkeypatch, calibrates, stage, searches):
    def seconds_to_quantize(tensors, schemes, device=None):
        return 1000 * sum(scheme.format._is_lattice for scheme in schemes)

    def stop(*arguments):
        raise InterruptedError

    monkeypatch.setattr(timing, "seconds_to_quantize", seconds_to_quantize)
    monkeypatch.setattr("fewbits._export.pipeline.menus_of", stop)
    source = wide_model(tmp_path / "model", "llama", num_hidden_layers=1)
    options = {"text": text, "samples": 2, "seq_len": 32} if calibrates else {}
    with watched() as watcher, pytest.raises(InterruptedError):
        fewbits.export(source, path=tmp_path / "out.gguf", bits=3.4, **options)
    assert watcher.expected[stage] == pytest.approx(1000 * searches, rel=0.1)
