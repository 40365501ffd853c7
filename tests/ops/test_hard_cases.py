"""Small inputs that broke other libraries, with the right values written out."""

import ml_dtypes
import numpy as np
import pytest

from fewbits import Quantized, dequantize, fake_quantize, quantize
from tests.support import FORMATS, block

LARGEST = float(np.finfo(np.float32).max)
BELOW_1024 = np.nextafter(np.float32(1024), np.float32(0))


def step(value, toward):
    return np.nextafter(np.float32(value), np.float32(toward))


@pytest.mark.parametrize(
    ("scheme", "values", "byte", "decoded"),
    [
        ("mxfp4", [2.0**-125, 2.0**-126, 2.0**-127], 0, None),
        ("mxfp4", [2.0**-126, 2.0**-127], 0, None),
        ("mxfp8", [2.0**-120], 0, None),
        ("mxfp8", [500, -470, 1], 127, [448, -448, 1]),
        ("mxfp4", [BELOW_1024, 64], 134, [768, 64]),
        ("mxfp4", [4, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -1.75], 127, [4, 0, 1, 1, 2, 2, 4, 4, -2]),
        ("mx4", [4, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -1.75], 127, [4, 0.5, 1, 1.5, 2, 3, 4, 6, -2]),
        ("mxfp4:rounding=half_zero", [4, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], 127, [4, 0, 0.5, 1, 1.5, 2, 3, 4]),
        ("mxfp4", [4, step(0.25, 1), step(2.5, 3), step(0.75, 0)], 127, [4, 0.5, 3, 0.5]),
        ("mx4:scale=even", [7], 127, [6]),
        ("mxfp4:scale=even", [7], 128, [8]),
        ("mxint8", [-1.999, 1.999], 127, [-2, 127 / 64]),
        ("mxint8", [-LARGEST], 254, None),
        ("mxint8:scale=ceil", [2.0**-127], 0, None),
    ],
)
def test_one_block(scheme, values, byte, decoded):
    q = quantize(block(*values), scheme)
    assert q.scales.tolist() == [byte]
    assert dequantize(q).tolist() == block(*(decoded or values)).tolist()


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("floor", [127] * 4),
        ("even", [127, 127, 127, 128]),
        ("rceil", [127, 127, 128, 128]),
        ("ceil", [127, 128, 128, 128]),
    ],
)
def test_where_each_rule_steps_up(rule, expected):
    x = np.stack([block(peak, 0.5) for peak in (4, 5, 6.5, 7)])
    assert quantize(x, f"mxfp4:scale={rule}").scales.ravel().tolist() == expected


@pytest.mark.parametrize("rule", ["floor", "ceil", "rceil", "even", "nearest", "stochastic", "search"])
def test_the_largest_float32_stays_finite(rule):
    assert dequantize(quantize(block(LARGEST), f"mxfp4:scale={rule}"), dtype=np.float64)[0] == 6 * 2.0**125


def test_the_largest_float16_saturates_only_when_narrowed():
    q = quantize(block(65504, dtype=np.float16), "mxfp4:scale=ceil")
    assert (dequantize(q)[0], dequantize(q, dtype=np.float32)[0]) == (65504, 65536)


def test_float64_is_rounded_once():
    assert fake_quantize(block(256, 1.0625 + 2**-30, dtype=np.float64), "mxfp8")[1] == 1.125
    assert fake_quantize(block(4, 2.5 + 2**-30, dtype=np.float64), "mxfp4")[1] == 3


def test_float64_beyond_float32_uses_the_top_bytes():
    assert fake_quantize(block(6 * 2.0**127, dtype=np.float64), "mxfp4")[0] == 6 * 2.0**127


def test_decoding_to_bfloat16_rounds_once():
    # The true product lies just below a bfloat16 tie. float32 would round it onto the tie, which then goes up.
    tie = 1 + 7 * 2.0**-8
    multiplier = np.float32(tie / 1.5)
    assert 1.5 * float(multiplier) < tie == np.float32(1.5) * multiplier
    codes = block(3, length=8, dtype=np.uint8)
    q = Quantized(codes, np.uint8([0x38]), shape=[1], scheme="nvfp4", tensor_scale=multiplier)
    assert float(dequantize(q, dtype=ml_dtypes.bfloat16)[0]) == tie - 2.0**-8


def test_scale_bytes_decode():
    codes = np.tile(block(2, length=16, dtype=np.uint8), (4, 1))
    q = Quantized(codes, np.uint8([[0], [127], [140], [255]]), shape=(4, 2), scheme="mxfp4")
    np.testing.assert_array_equal(dequantize(q), [[2.0**-127, 0], [1, 0], [8192, 0], [np.nan, np.nan]])


@pytest.mark.parametrize("name", FORMATS)
def test_zeros_stay_zeros_and_leave_neighbours_alone(name):
    zeros, small = block(), np.full(32, 0.01, np.float32)
    assert not fake_quantize(zeros, name).any()
    assert not quantize(zeros, name).scales.any()
    assert (
        fake_quantize(np.concatenate([zeros, small]), name).tolist() == [0] * 32 + fake_quantize(small, name).tolist()
    )


def test_only_mx4_drops_the_sign_of_zero():
    x = block(4, -0.1)
    assert quantize(x, "mx4").codes[0] == quantize(x, "mxfp4").codes[0] == 0x86
    assert np.signbit([fake_quantize(x, "mx4")[1], fake_quantize(x, "mxfp4")[1]]).tolist() == [False, True]


def test_packed_bytes():
    q = quantize(block(0.5, 1, 1.5, 2, 3, 4, 6), "mxfp4")
    assert (q.scales.tolist(), q.codes[:4].tolist()) == ([127], [33, 67, 101, 7])
    assert quantize(block(0.125, 0.25, -0.375, 7.5), "mxfp6_e2m3").codes[:3].tolist() == [0x81, 0x30, 0x7E]
    assert quantize(block(7, -1, -7, 2), "int4").codes[:2].tolist() == [0xF7, 0x29]


def test_nvfp4_tensor_scale_is_a_multiplier_from_the_finite_values():
    assert quantize(block(5376, *[0] * 15, np.inf, np.nan), "nvfp4").tensor_scale == 2


def test_nvfp4_finds_the_largest_value_wherever_it_lies():
    for length in range(16, 161, 16):
        for place in range(0, length, 5):
            values = np.ones(length + 16, np.float32)
            values[place], values[length:] = -5376, 1e9
            assert quantize(values[:length], "nvfp4").tensor_scale == 2


def test_nvfp4_saturates_under_a_fixed_tensor_scale():
    q = quantize(np.full(16, 6000, np.float32), "nvfp4", tensor_scale=1)
    assert (q.scales.tolist(), dequantize(q).tolist()) == ([0x7E], [2688] * 16)


def test_nvfp4_uses_subnormal_scales():
    x = np.float32([2688] * 16 + [6 * 2**-9, 3 * 2**-9] * 8)
    assert (quantize(x, "nvfp4").scales.tolist(), fake_quantize(x, "nvfp4").tolist()) == ([0x7E, 1], x.tolist())


def test_nvfp4_divides_rather_than_multiplying_by_a_reciprocal():
    assert (fake_quantize(1.875 * np.float32([6, 1.25, 2.5, 5]), "nvfp4", tensor_scale=1) / 1.875).tolist() == [
        6,
        1,
        2,
        4,
    ]


@pytest.mark.parametrize(
    ("name", "values"),
    [("int4", [10, 11, 13, 15]), ("int4", [3] * 4), ("int8", [1e-8, -5e-9]), ("int8", [127 * 1.4 * 2**-24])],
)
def test_integers_come_back_within_half_a_step(name, values):
    q = quantize(block(*values), name)
    assert np.abs(dequantize(q) - block(*values)).max() <= float(q.scales[0]) / 2
