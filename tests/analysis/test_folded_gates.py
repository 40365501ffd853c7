"""Gates on checkpoints whose runtime scales or rotates a layer's inputs."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from fewbits import diff
from fewbits._cli import run
from tests.checkpoints.test_transforms import rotated_gguf
from tests.support import gaussian
from tests.support.language_models import divergence, edit_json, original, random_model, tokens_of


def test_ggufs_that_are_rotated_alike_can_be_compared(tmp_path):
    first, second = (rotated_gguf(tmp_path / f"{name}.gguf", [1, -1] * 256) for name in "ab")
    other = rotated_gguf(tmp_path / "other.gguf", [-1, 1] * 256)
    assert run(["diff", first, second, "--min-sqnr", "20"]) == 0
    assert run(["diff", first, other, "--min-sqnr", "20"]) == 1


def test_a_stored_mask_does_not_lift_the_total():
    weight, mask = gaussian(8, 8), {"h.0.attn.bias": np.ones((1, 1, 64, 64), np.float32)}
    assert round(diff(mask | {"fc.weight": weight}, mask | {"fc.weight": weight * 0.9}).totals[0]["sqnr"]) == 20


def test_inputs_are_rounded_after_their_stored_scales(tmp_path, text):
    """The factors take half of the inputs beyond the reach of FP8, which clips them."""
    source, theirs = (random_model(tmp_path / name) for name in ("source", "theirs"))
    runtime, name = original(source), "model.layers.0.mlp.down_proj"
    factors, scale = torch.tensor([1.0, 64] * 64), torch.tensor(1 / 64)
    layer = runtime.get_submodule(name)
    codes = (layer.weight / factors * 512).to(torch.float8_e4m3fn)
    layer.weight.data = codes.float() / 512
    layer.register_forward_pre_hook(
        lambda _, inputs: (inputs[0] * factors / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
    )
    parts = {"weight": codes, "weight_scale": torch.tensor(1 / 512), "input_scale": scale, "pre_quant_scale": factors}
    tensors = load_file(source / "model.safetensors") | {f"{name}.{part}": tensor for part, tensor in parts.items()}
    save_file(tensors, theirs / "model.safetensors", {"format": "pt"})
    edit_json(theirs / "config.json", quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"})
    expected = divergence(original(source), runtime, tokens_of(source, text, count=2, length=32))
    assert diff(source, theirs, text=text, samples=2, seq_len=32).kl == pytest.approx(expected, rel=0.02)
