"""GPTQ, AWQ, ModelOpt and bitsandbytes checkpoints, from bytes that their makers' own code packed."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file

from fewbits._checkpoints import open_source
from fewbits._cli import run
from language_models import edited_llama
from support import TINY_LLAMA
from test_quantized_sources import written

PACKED = load_file(Path(__file__).parent / "data" / "packed_by_makers.safetensors")
CASES = sorted({name.partition("/")[0] for name in PACKED})


def parts_of(case):
    parts = {"up." + name.partition("/")[2]: tensor for name, tensor in PACKED.items() if name.startswith(f"{case}/")}
    return parts, parts.pop("up.decoded").numpy()


def settings_of(case):
    method, *more = case.split()
    if method == "gptq":
        layout = {"checkpoint_format": "gptq_v2"} if more[1] == "2" else {}
        return {"quant_method": method, "bits": int(more[0]), "group_size": 32, "desc_act": "desc_act" in more} | layout
    return {"quant_method": method} | ({"bits": 4, "group_size": 32, "version": "GEMM"} if method == "awq" else {})


@pytest.mark.parametrize("case", CASES)
def test_weights_are_those_that_the_maker_decodes(tmp_path, case):
    parts, expected = parts_of(case)
    checkpoint = open_source(written(tmp_path, parts, **settings_of(case)))
    assert [*checkpoint] == ["up.weight"]
    np.testing.assert_allclose(checkpoint["up.weight"].read().data, expected, rtol=3e-7)
    np.testing.assert_allclose(checkpoint["up.weight"].rows(3, 21).data, expected[3:21], rtol=3e-7)


def test_gptq_settings_in_a_file_of_their_own(tmp_path):
    parts, expected = parts_of("gptq 4 1 sorted")
    del parts["up.g_idx"]
    save_file(parts, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    np.testing.assert_array_equal(open_source(tmp_path)["up.weight"].read().data, expected)


@pytest.mark.parametrize("settings", [{}, {"quant_method": "gptq", "checkpoint_format": "marlin"}])
def test_a_layout_that_the_config_does_not_settle_is_not_guessed(tmp_path, settings):
    assert "up.weight" not in open_source(written(tmp_path, parts_of("gptq 4 1 sorted")[0], **settings))


def test_desc_act_without_its_order_is_refused(tmp_path):
    parts, _ = parts_of("gptq 4 2 desc_act")
    del parts["up.g_idx"]
    with pytest.raises(ValueError, match=r"up\.weight.*no g_idx"):
        open_source(written(tmp_path, parts, **settings_of("gptq 4 2 desc_act")))


@pytest.mark.parametrize("bits", range(2, 9))
def test_compressed_tensors_at_every_width(tmp_path, bits):
    codes = torch.randint(-(1 << bits - 1), 1 << bits - 1, (40, 96), generator=torch.Generator().manual_seed(0))
    zeros, scales = codes[:, :3].flip(0), torch.rand(40, 3)
    parts = {
        "up.weight_packed": pack_to_int32(codes.to(torch.int8), bits),
        "up.weight_zero_point": pack_to_int32(zeros.to(torch.int8), bits, packed_dim=0),
        "up.weight_scale": scales,
        "up.weight_shape": torch.tensor([40, 96]),
    }
    found = open_source(written(tmp_path, parts, quant_method="compressed-tensors"))["up.weight"].read().data
    np.testing.assert_array_equal(found, (codes - zeros.repeat_interleave(32, 1)) * scales.repeat_interleave(32, 1))


def test_an_unknown_method_is_named_and_fails_a_gate(tmp_path, capsys):
    theirs = edited_llama(tmp_path / "theirs", quantization_config={"quant_method": "quip"})
    gate = ["diff", str(TINY_LLAMA), str(theirs), "--min-sqnr", "20"]
    assert run(gate) == 1
    assert "does not know the quantization method quip" in capsys.readouterr().err
    assert run([*gate, "--exclude", "quip"]) == 0
