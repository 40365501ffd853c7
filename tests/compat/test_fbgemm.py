"""`compat.fbgemm` against FBGEMM's own bytes.

The recordings are outputs of `fp32_to_mx4` and `mx4_to_fp32` in fbgemm-gpu-cpu 1.8.0, on CPU tensors. The excerpt in
tests/data holds some of the cases unchanged, and always runs. The full recording runs too where it is present.

    <case>.x                the float32 input
    <case>.g<G>.packed      FBGEMM's bytes at group size G; axis 0 is the rounding mode, as in `mode_values`
    <case>.g<G>.decoded     what FBGEMM decodes them to
    <case>.g<G>.exact       the groups in which FBGEMM follows its own rules exactly; only those are compared
    decode_only.*           all 16 codes under every scale byte, at group size 16
"""

from enum import Enum

import numpy as np
import pytest
import torch

from fewbits.compat.fbgemm import RoundingMode, fp32_to_mx4, mx4_to_float, mx4_to_fp32
from tests.reference import quantizing
from tests.support import ROOT, block, gaussian

EXCERPT = ROOT / "tests" / "data" / "fbgemm_mx4_excerpt.npz"
FULL = ROOT.parent / "shared" / "data" / "fbgemm_mx4.npz"
REPORTED = np.float32([-180.8454, 276.3368, 892.1324, 1101.1176, -502.5216, -302.0942, 2268.5430, -5960.6919])


needs_full = pytest.mark.skipif(not FULL.exists(), reason="the full recording is not beside this checkout")


@pytest.mark.parametrize(
    ("path", "count"), [(EXCERPT, 56), pytest.param(FULL, 400, marks=needs_full)], ids=["excerpt", "full"]
)
def test_recorded_bytes_and_values(path, count):
    vectors = dict(np.load(path))
    assert vectors["mode_values"].tolist() == [0, 1, 2, 4]
    checked = 0
    for key in (key.removesuffix(".packed") for key in vectors if ".g" in key and key.endswith(".packed")):
        case, group = key.split(".g")
        options = {"group_size": int(group)} | ({"ebits": 3, "mbits": 0} if case.startswith("e3m0") else {})
        for index, mode in enumerate(vectors["mode_values"]):
            theirs, record = vectors[f"{key}.packed"][index], int(group) // 2 + 1
            ours = fp32_to_mx4(vectors[f"{case}.x"], rounding_mode=mode, **options)
            exact = vectors[f"{key}.exact"][index] if f"{key}.exact" in vectors else slice(None)
            assert ours.shape == theirs.shape
            np.testing.assert_array_equal(ours.reshape(-1, record)[exact], theirs.reshape(-1, record)[exact], key)
            decoded, expected = mx4_to_fp32(theirs, **options), vectors[f"{key}.decoded"][index]
            assert decoded.shape == expected.shape
            assert decoded.reshape(-1, int(group))[exact].tobytes() == expected.reshape(-1, int(group))[exact].tobytes()
            checked += 1
    assert checked == count


def test_recorded_decoding_of_every_byte():
    vectors = dict(np.load(EXCERPT))
    decoded, largest = mx4_to_fp32(vectors["decode_only.packed"], 16), np.finfo(np.float32).max
    assert decoded[:255].tobytes() == vectors["decode_only.decoded"][:255].clip(-largest, largest).tobytes()
    assert np.isnan(decoded[255]).all()


@pytest.mark.parametrize("mode", RoundingMode)
def test_the_reported_example(mode):
    loses_it = mode.name in ("nearest", "ceil")
    packed = fp32_to_mx4(REPORTED, 8, rounding_mode=mode)
    assert packed.tobytes().hex() == ("081188d28a" if loses_it else "182299f489")
    assert mx4_to_fp32(packed, 8)[4] == (0 if loses_it else -512)


@pytest.mark.parametrize(
    ("argument", "variable", "byte"),
    [
        (None, None, 0x8A),
        (None, "Floor", 0x89),
        (None, "", 0x8A),
        (0, "floor", 0x8A),
        (1, "junk", 0x89),
        ("even", None, 0x89),
    ],
)
def test_argument_then_environment_then_nearest(monkeypatch, argument, variable, byte):
    if variable is not None:
        monkeypatch.setenv("MX4_QUANT_ROUNDING_MODE", variable)
    assert fp32_to_mx4(REPORTED, rounding_mode=argument)[-1] == byte


@pytest.mark.parametrize("group", [2, 6, 16, 32, 64, 128])
@pytest.mark.parametrize("shape", [(2, 3, 33), (3, 128), (1100, 250)])
def test_layout_and_padding(shape, group):
    x = gaussian(*shape)
    packed = fp32_to_mx4(torch.from_numpy(x), group).numpy()
    x, packed, decoded = x[-3:], packed[-3:], mx4_to_fp32(packed, group)[-3:]
    expected = quantizing.quantize(x, "mx4", block=group)
    records = np.concatenate([expected.codes.reshape(-1, group // 2), expected.scales.reshape(-1, 1)], axis=1)
    np.testing.assert_array_equal(packed, records.reshape(*x.shape[:-1], -1))
    assert decoded.shape[-1] == -(-shape[-1] // group) * group
    np.testing.assert_array_equal(decoded[..., : shape[-1]], expected.decoded)


def test_e3m0_flushes_and_rounds_ties_away():
    packed = fp32_to_mx4(block(12, 0.24, 0.25, 0.375, 0.75, -3, 5.9), ebits=3, mbits=0, rounding_mode=1)
    assert packed[-1] == 127
    assert mx4_to_fp32(packed, ebits=3, mbits=0)[:7].tolist() == [16, 0, 0.25, 0.5, 1, -4, 4]


@pytest.mark.parametrize("bits", [(2, 1), (3, 0)])
def test_stochastic_casting_is_unbiased(bits):
    row = block(4, 0.05, 0.3, 1, 2.5)
    torch.manual_seed(0)
    packed = fp32_to_mx4(torch.from_numpy(np.tile(row, (50_000, 1))), 32, *bits, RoundingMode.floor, True)
    np.testing.assert_allclose(mx4_to_fp32(packed, 32, True, *bits).mean(0), row, atol=0.015)


def test_output_dtypes_and_empty_input():
    sparse_type = Enum("SparseType", {"FP32": "fp32", "FP16": "fp16", "BF16": "bf16"})
    packed = fp32_to_mx4(torch.ones(32, dtype=torch.bfloat16))
    given = (None, sparse_type.FP32, sparse_type.BF16, torch.bfloat16)
    assert [mx4_to_float(packed, output_dtype=d).dtype for d in given] == [torch.float32] * 2 + [torch.bfloat16] * 2
    for wrong in (sparse_type.FP16, torch.float16, "int8"):
        with pytest.raises(ValueError, match="FP32 or BF16"):
            mx4_to_float(packed, output_dtype=wrong)
    assert mx4_to_fp32(fp32_to_mx4(torch.empty(0, 32))).shape == (0, 32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fp32_to_mx4(REPORTED, rounding_mode=5), ValueError, r"nearest \(0\), floor \(1\)"),
        (lambda: fp32_to_mx4(REPORTED, 7), ValueError, "even"),
        (lambda: fp32_to_mx4(REPORTED, ebits=3), ValueError, "valid pairs"),
        (lambda: fp32_to_mx4(np.float32(1)), ValueError, "one dimension"),
        (lambda: mx4_to_fp32(np.zeros(16, np.uint8)), ValueError, "takes 17"),
        (lambda: mx4_to_fp32(REPORTED), TypeError, "uint8"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
