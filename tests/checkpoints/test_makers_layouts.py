"""GPTQ, AWQ, AutoRound, ModelOpt and bitsandbytes checkpoints, from bytes that their makers' own code packed."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from compressed_tensors.compressors.mxfp6.helpers import pack_fp6_to_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file

from fewbits._checkpoints import open_source
from fewbits._cli import run
from tests.checkpoints.test_quantized_sources import written
from tests.support import TINY_LLAMA
from tests.support.language_models import edited_llama

PACKED = load_file(Path(__file__).parents[1] / "data" / "packed_by_makers.safetensors")
CASES = sorted({name.partition("/")[0] for name in PACKED})


def parts_of(case):
    parts = {"up." + name.partition("/")[2]: tensor for name, tensor in PACKED.items() if name.startswith(f"{case}/")}
    return parts, parts.pop("up.decoded").numpy()


def settings_of(case):
    method, *more = case.split()
    if method == "gptq":
        layout = {"checkpoint_format": "gptq_v2"} if more[1] == "2" else {}
        return {"quant_method": method, "bits": int(more[0]), "group_size": 32, "desc_act": "desc_act" in more} | layout
    if method == "auto-round":
        return {"quant_method": method, "bits": 4, "group_size": 32, "packing_format": more[0]}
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


def test_a_layer_with_a_group_size_of_its_own(tmp_path):
    """Two groups of 64 cover 96 columns, and so would two of 48."""
    parts, _ = parts_of("auto-round auto_round")
    parts["up.qweight"] = torch.full_like(parts["up.qweight"], 0x11111111)
    parts |= {"up.qzeros": parts["up.qzeros"][:2] * 0, "up.scales": torch.tensor([[1.0], [2]]).expand(2, 32)}
    settings = settings_of("auto-round auto_round") | {"extra_config": {"up": {"group_size": 64}}}
    assert open_source(written(tmp_path, parts, **settings))["up.weight"].read().data[0].tolist() == [1] * 64 + [2] * 32


def test_compressed_tensors_mxfp6(tmp_path):
    levels = torch.tensor([0, 0.125, -1.25, 7.5, -3, 2.25])
    values = levels[torch.randint(6, (5, 64), generator=torch.Generator().manual_seed(0))]
    scales = torch.arange(122, 132, dtype=torch.uint8).view(5, 2)
    written(tmp_path, {"up.weight_packed": pack_fp6_to_uint8(values), "up.weight_scale": scales})
    expected = values * 2.0 ** (scales.repeat_interleave(32, 1) - 127.0)
    np.testing.assert_array_equal(open_source(tmp_path)["up.weight"].read().data, expected)


def test_an_order_of_columns_that_names_no_group_is_refused(tmp_path):
    parts = {"weight": torch.ones(4, 8).char(), "weight_scale": torch.ones(4, 2), "weight_g_idx": torch.arange(8)}
    with pytest.raises(ValueError, match="g_idx does not put each of 8 columns in one of 2 groups"):
        open_source({f"up.{name}": part for name, part in parts.items()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("[" * 100_000 + "]" * 100_000, "has 200,000 bytes"),
        ("[" * 1500 + "]" * 1500, "nested more than 64 deep"),
        ("[]", "not a JSON object"),
        ({"blocksize": 2**28}, "block size 268435456"),
        ({"nested_blocksize": 10**30}, "block size 1000"),
        ({"nested_offset": 10**400}, "nested_offset"),
        ({"shape": [1] * 100 + [32, 96]}, "no valid shape"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_hostile_bitsandbytes_state_is_refused(change, message):
    parts, _ = parts_of("bitsandbytes nested")
    name = "up.weight.quant_state.bitsandbytes__nf4"
    state = change if isinstance(change, str) else json.dumps(json.loads(parts[name].numpy().tobytes()) | change)
    with pytest.raises(ValueError, match=rf"cannot decode up\.weight: .*{message}"):
        open_source(parts | {name: np.frombuffer(state.encode(), np.uint8)})
