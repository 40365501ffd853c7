"""Gates on checkpoints whose runtime scales or rotates a layer's inputs."""

import numpy as np

from fewbits import diff
from fewbits._cli import run
from support import gaussian
from test_transforms import rotated_gguf


def test_ggufs_that_are_rotated_alike_can_be_compared(tmp_path):
    first, second = (rotated_gguf(tmp_path / f"{name}.gguf", [1, -1] * 256) for name in "ab")
    other = rotated_gguf(tmp_path / "other.gguf", [-1, 1] * 256)
    assert run(["diff", first, second, "--min-sqnr", "20"]) == 0
    assert run(["diff", first, other, "--min-sqnr", "20"]) == 1


def test_a_stored_mask_does_not_lift_the_total():
    weight, mask = gaussian(8, 8), {"h.0.attn.bias": np.ones((1, 1, 64, 64), np.float32)}
    assert round(diff(mask | {"fc.weight": weight}, mask | {"fc.weight": weight * 0.9}).totals[0]["sqnr"]) == 20
