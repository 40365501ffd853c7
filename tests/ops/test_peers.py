"""Against other people's implementations, where they are right."""

import gfloat
import gguf
import numpy as np
import pytest
import torch
from gfloat import formats
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import fewbits
from tests.support import awkward, gaussian

GFLOAT = {
    "mxfp4": formats.format_info_mxfp4_e2m1,
    "mxfp6_e2m3": formats.format_info_mxfp6_e2m3,
    "mxfp6_e3m2": formats.format_info_mxfp6_e3m2,
    "mxfp8_e4m3": formats.format_info_mxfp8_e4m3,
    "mxfp8_e5m2": formats.format_info_mxfp8_e5m2,
    "mxint8": formats.format_info_mxint8,
}
TORCHAO = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8_e4m3": torch.float8_e4m3fn, "mxfp8_e5m2": torch.float8_e5m2}


@pytest.mark.parametrize("name", GFLOAT)
def test_gfloat(name):
    x = awkward(name, np.float32).astype(np.float64).reshape(-1, 32)
    expected = [gfloat.quantize_block(GFLOAT[name], row, gfloat.compute_scale_amax) for row in x]
    np.testing.assert_array_equal(fewbits.fake_quantize(x, name), expected)


@pytest.mark.pairwise
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", ["floor", "ceil", "even", "rceil"])
@pytest.mark.parametrize("name", TORCHAO)
def test_torchao_mx_bytes(name, rule, dtype):
    x = torch.from_numpy(gaussian(256, 256)).to(dtype)
    scales, codes = to_mx(x, TORCHAO[name], 32, ScaleCalculationMode[rule.upper()])
    q = fewbits.quantize(x, f"{name}:scale={rule}")
    assert torch.equal(q.scales, scales.view(torch.uint8))
    assert torch.equal(q.codes, codes.view(torch.uint8))


def test_torchao_nvfp4_bytes():
    x = torch.from_numpy(gaussian(64, 256))
    theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()))
    q = fewbits.quantize(x, "nvfp4")
    assert q.tensor_scale == theirs.per_tensor_scale
    assert torch.equal(q.scales, theirs.scale.view(torch.uint8))
    assert torch.equal(q.codes, theirs.qdata.view(torch.uint8))


def test_gguf_mxfp4_values():
    x = torch.from_numpy(gaussian(64, 256)).bfloat16().float().numpy()
    kind = gguf.GGMLQuantizationType.MXFP4
    expected = gguf.dequantize(gguf.quantize(x, kind), kind)
    np.testing.assert_array_equal(fewbits.fake_quantize(x, "mxfp4:rounding=half_zero"), expected)
