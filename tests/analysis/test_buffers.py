"""Stored masks and position tables are not weights, so they must not move a headline."""

import numpy as np

from fewbits import analyze
from tests.support import gaussian

WEIGHTS = {"h.0.attn.c_attn.weight": gaussian(32, 96) / 50}
BUFFERS = {
    "h.0.attn.bias": np.tril(np.ones((1, 1, 64, 64), np.float32)),
    "h.0.attn.rotary_emb.cos_cached": gaussian(64, 32, seed=1),
}


def test_analyze_skips_buffers_unless_they_are_named():
    report = analyze(WEIGHTS | BUFFERS, "mxfp4")
    assert report.totals[0]["sqnr"] == analyze(WEIGHTS, "mxfp4").totals[0]["sqnr"]
    assert {entry["name"] for entry in report.skipped} == BUFFERS.keys()
    assert [row["name"] for row in analyze(BUFFERS, "mxfp4", include="h.0.attn.bias").rows] == ["h.0.attn.bias"]
