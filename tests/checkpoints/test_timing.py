"""Estimates from a piece of the work, on a clock that only the work moves."""

import logging
import os

import numpy as np
import pytest

from fewbits import Scheme
from fewbits._arrays import Array
from fewbits._checkpoints import Tensor, timing
from fewbits._checkpoints.tensor import tensor_by_rows

THREADS = 4
COMPILING_SECONDS = 30


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture(autouse=True)
def clock(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "fewbits")
    clock = Clock()
    monkeypatch.setattr(timing, "perf_counter", clock)
    monkeypatch.setattr(timing, "num_threads", lambda: THREADS)
    return clock


def ones(*shape):
    return Array(np.broadcast_to(np.float32(1), shape), "float32")


def tensor_of_ones(shape):
    return tensor_by_rows("weight", shape, "float32", lambda start, stop: ones(stop - start, *shape[1:]))


def never(*arguments):
    pytest.fail("this was not to be read")


@pytest.mark.parametrize("shape", [(4096, 4096), (4, 2048, 2048), (1 << 24,), (1, 1 << 24)])
def test_work_is_estimated_from_a_small_piece_without_its_compilation(clock, shape):
    sizes = []

    def work(rows):
        if not sizes:
            clock.now += COMPILING_SECONDS
        sizes.append(rows.data.size)
        clock.now += rows.data.size * 1e-6

    values = 100 << 24
    tensors = [tensor_of_ones(shape)] * 100
    assert timing.seconds_to_apply(work, tensors) == pytest.approx(values * 1e-6 / THREADS)
    assert sum(sizes) < values / 500


@pytest.mark.parametrize("disk_seconds", [0, 1e-7])
def test_threads_share_the_decoding_but_not_the_wait_for_a_cold_disk(clock, disk_seconds):
    cached = set()

    def on_disk(name):
        def read_rows(start, stop):
            if not cached:
                clock.now += COMPILING_SECONDS
            rows = {(name, row) for row in range(start, stop)}
            clock.now += 4096 * (len(rows - cached) * disk_seconds + len(rows) * 1e-8)
            cached.update(rows)
            return ones(stop - start, 4096)

        return tensor_by_rows(name, (400_000, 4096), "float32", read_rows)

    seconds = timing.seconds_to_read([on_disk("embedding")])
    assert seconds == pytest.approx(400_000 * 4096 * (disk_seconds + 1e-8 / THREADS))
    assert len(cached) < 1000


def test_writing_counts_the_wait_for_the_disk_and_leaves_nothing(clock, tmp_path, monkeypatch):
    def sync_at_100_megabytes_a_second(descriptor):
        clock.now += os.fstat(descriptor).st_size / 100e6

    monkeypatch.setattr(os, "fsync", sync_at_100_megabytes_a_second)
    assert timing.seconds_to_write(50e9, tmp_path) == pytest.approx(500)
    assert not list(tmp_path.iterdir())
    assert timing.seconds_to_write(50e9, tmp_path / "missing") < 10


@pytest.mark.parametrize("estimate", [timing.seconds_to_quantize, timing.seconds_to_measure])
def test_any_kind_of_scheme_can_be_timed_on_rows_that_its_blocks_do_not_divide(estimate, monkeypatch):
    monkeypatch.setattr(timing, "perf_counter", iter(range(100)).__next__)
    schemes = [Scheme(name) for name in ("nvfp4", "q4_k", "fp8_e4m3:block=128x128", "int8:block=tensor")]
    assert estimate([tensor_of_ones((100, 576))] * 400, schemes) == pytest.approx(400 / THREADS)


def test_nothing_is_read_for_short_work_or_where_a_piece_would_be_the_whole_or_when_nobody_looks(caplog):
    short = tensor_by_rows("short", (1024, 1024), "float32", never)
    compressed = Tensor("compressed", (1 << 16, 1 << 16), "float32", never)
    unwatched = tensor_by_rows("unwatched", (1 << 16, 1 << 16), "float32", never)
    for tensor, level in [(short, logging.INFO), (compressed, logging.INFO), (unwatched, logging.WARNING)]:
        caplog.set_level(level, "fewbits")
        assert timing.seconds_to_read([tensor]) + timing.seconds_to_apply(never, [tensor]) < 10
