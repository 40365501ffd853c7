"""Distilling a GGUF's block scales, with `--effort max`."""

import gguf
import numpy as np
import pytest

from fewbits import export, quantize
from fewbits._calibration import distilling, loop, solving
from fewbits._calibration.gptq import round_weight
from fewbits._checkpoints.quantizing import tensor_of_codes
from fewbits._checkpoints.rescaled import rescaled
from fewbits._checkpoints.tensor import Encoding
from fewbits._formats.records import RECORDS
from tests.support.llama_cpp import wide_model

FEW = {"effort": "max", "samples": 2, "seq_len": 64, "pure": True}


def decoded(records, name):
    return gguf.quants.dequantize(records, gguf.GGMLQuantizationType[name.upper()])


@pytest.mark.parametrize("name", RECORDS)
def test_a_factor_multiplies_its_whole_block_in_gguf_pys_decoder(name):
    random = np.random.default_rng(0)
    plain = quantize(random.standard_normal((4, 512), np.float32), name, importance=np.ones(512, np.float32))
    block = plain.scheme.format.block
    factors = random.uniform(0.5, 2, (4, 512 // block)).astype(np.float32)
    tensor = tensor_of_codes("weight", (4, 512), Encoding(plain.scheme), plain._rows)

    found = decoded(rescaled(tensor, lambda: factors).read_codes(1, 4).codes, name)
    expected = decoded(plain.codes, name) * factors.repeat(block, 1)
    np.testing.assert_allclose(found, expected[1:], atol=0.01)


def test_a_scale_stays_finite():
    plain = quantize(np.full((1, 32), 4e5, np.float32), "q4_0")
    tensor = tensor_of_codes("weight", (1, 32), Encoding(plain.scheme), plain._rows)
    found = rescaled(tensor, lambda: np.full((1, 1), 2, np.float32)).read().data
    np.testing.assert_array_equal(found, 8 * 65504)


def tensors_of(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


@pytest.fixture(scope="module", autouse=True)
def scales_that_are_too_small():
    """A random model's rounding errors have no pattern to learn, so the solver is given one."""

    def shrunk(weight, *arguments):
        return round_weight(0.8 * weight, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(solving, "round_weight", shrunk)
        yield


@pytest.fixture(scope="module", params=["llama", "qwen3_moe"])
def folder(request, tmp_path_factory):
    sizes = {"moe_intermediate_size": 256, "norm_topk_prob": True} if request.param == "qwen3_moe" else {}
    return wide_model(tmp_path_factory.mktemp("wide") / "model", request.param, num_hidden_layers=1, **sizes)


@pytest.fixture(scope="module")
def undistilled(folder, text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "blocks_to_distill", lambda *_: {})
        return export(folder, "q2_k", folder.with_name("undistilled.gguf"), text=text, **FEW)


def test_it_lowers_the_kl_and_changes_only_scales(tmp_path, folder, text, undistilled):
    distilled = export(folder, "q2_k", tmp_path / "out.gguf", text=text, **FEW)
    assert distilled.kl < undistilled.kl

    plain = tensors_of(undistilled.path)
    changed = {name: data for name, data in tensors_of(distilled.path).items() if (data != plain[name]).any()}
    assert len(changed) == 7 and all(name.startswith("blk.0.") for name in changed)
    for name, data in changed.items():
        # A block of Q2_K ends in its two float16s.
        np.testing.assert_array_equal(data.reshape(-1, 84)[:, :80], plain[name].reshape(-1, 84)[:, :80])


@pytest.mark.parametrize("folder", ["llama"], indirect=True)
def test_factors_that_do_harm_are_dropped(tmp_path, monkeypatch, folder, text, undistilled):
    monkeypatch.setattr(distilling, "_LEARNING_RATE", -0.1)
    written = export(folder, "q2_k", tmp_path / "out.gguf", text=text, **FEW)
    np.testing.assert_equal(tensors_of(written.path), tensors_of(undistilled.path))


@pytest.mark.parametrize("folder", ["llama"], indirect=True)
def test_a_run_that_is_cut_off_goes_on_from_its_layers(tmp_path, monkeypatch, folder, text):
    unbroken = export(folder, "q2_k", tmp_path / "unbroken.gguf", text=text, **FEW)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(distilling, "finish", interrupt)
        export(folder, "q2_k", tmp_path / "out.gguf", text=text, **FEW)
    monkeypatch.delattr(loop, "solve")
    resumed = export(folder, "q2_k", tmp_path / "out.gguf", text=text, **FEW)
    np.testing.assert_equal(tensors_of(resumed.path), tensors_of(unbroken.path))
