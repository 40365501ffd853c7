"""MLX's affine formats as arrays. MLX decodes the bytes, and its own quantizer is the peer for error."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import fewbits
from fewbits import Scheme
from tests.reference import affine
from tests.support import assert_statistics, gaussian

mx = pytest.importorskip("mlx.core")

BITS = (2, 3, 4, 5, 6, 8)


def rows_of_many_kinds(length=256):
    rows = gaussian(21, length)
    rows[1] = 0
    rows[2] = abs(rows[2])
    rows[3] = -abs(rows[3]) - 500
    rows[4] = 3
    rows[5, 32:] = 0
    rows[6, ::50] *= 100
    rows[7:19] *= np.float32(10.0) ** np.arange(-8, 4)[:, None]
    return rows


def decoded_by_mlx(q):
    """This splits the records as docs/formats.md says."""
    format = q.scheme.format
    records = q.codes.reshape(len(q.codes), -1, format.block * format.element.bits // 8 + 4)
    weight = mx.array(records[..., :-4].reshape(len(records), -1).copy().view(np.uint32))
    lines = mx.array(records[..., -4:].copy()).view(getattr(mx, format.scale_type.name)).astype(mx.float32)
    return np.array(mx.dequantize(weight, lines[..., 0], lines[..., 1], format.block, format.element.bits))


def squared_errors(decoded, x, block=64):
    return np.square(decoded.astype(np.float64) - x).reshape(-1, block).sum(1)


@pytest.mark.each_value
@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("block", [64, 32, 128])
@pytest.mark.parametrize("scale_type", ["bfloat16", "float16"])
def test_the_plain_rule_is_the_references_and_mlx_decodes_it(bits, block, scale_type):
    scheme = f"mlx{bits}:block={block},scale_type={scale_type}"
    x = rows_of_many_kinds()
    expected = affine.round_trip(x, bits, block, scale_type)
    q = fewbits.quantize(x, scheme)
    np.testing.assert_array_equal(decoded_by_mlx(q), expected)
    np.testing.assert_array_equal(fewbits.dequantize(pickle.loads(pickle.dumps(q))), expected)
    np.testing.assert_array_equal(fewbits.fake_quantize(x, scheme), expected)
    assert_statistics(fewbits.measure(x, scheme), x, expected)
    assert q.nbytes == q.codes.nbytes == x.size * (bits + 32 / block) / 8


@pytest.mark.quick_cases("3-bfloat16", "8-float16")
@pytest.mark.parametrize("scale_type", ["bfloat16", "float16"])
@pytest.mark.parametrize("bits", BITS)
def test_the_search_is_no_worse_in_any_block_and_beats_mlx(bits, scale_type):
    x = rows_of_many_kinds(1024)
    plain = Scheme(f"mlx{bits}:scale_type={scale_type}")
    q = fewbits.quantize(x, Scheme(plain, scale="search"))
    searched = decoded_by_mlx(q)
    np.testing.assert_array_equal(fewbits.dequantize(q), searched)
    assert (squared_errors(searched, x) <= 1.001 * squared_errors(fewbits.fake_quantize(x, plain), x)).all()

    weights = mx.array(gaussian(64, 1024) / 50).astype(getattr(mx, scale_type))
    x = np.array(weights.astype(mx.float32))
    codes, scales, biases = mx.quantize(weights, 64, bits)
    theirs = np.array(mx.dequantize(codes, scales.astype(mx.float32), biases.astype(mx.float32), 64, bits))
    ours = fewbits.fake_quantize(x, q.scheme)
    assert squared_errors(ours, x).sum() < 0.9 * squared_errors(theirs, x).sum()


def test_importance_guides_the_search():
    x = gaussian(64, 256)
    importance = np.random.default_rng(0).lognormal(0, 2, 256).astype(np.float32)
    guided, unguided = (fewbits.fake_quantize(x, "mlx3:scale=search", importance=each) for each in (importance, None))
    assert np.sum(importance * (guided - x) ** 2) < 0.7 * np.sum(importance * (unguided - x) ** 2)


@pytest.mark.parametrize("scheme", ["mlx3", "mlx3:scale=search"])
@pytest.mark.parametrize("exponent", [-100, 100, 126])
def test_scaling_by_a_power_of_two_changes_nothing_else(scheme, exponent):
    x = gaussian(4, 128).clip(-3, 3)
    expected = np.ldexp(fewbits.fake_quantize(x, scheme), exponent)
    np.testing.assert_array_equal(fewbits.fake_quantize(np.ldexp(x, exponent), scheme), expected)


@pytest.mark.parametrize("scheme", ["mlx3", "mlx3:scale=search"])
def test_the_whole_range_stays_finite(scheme):
    x = (np.linspace(-1, 1, 64) * np.finfo(np.float32).max).astype(np.float32)
    error = fewbits.fake_quantize(x, scheme).astype(np.float64) - x
    assert abs(error).max() < 0.15 * float(x.max())


def test_float16_scales_saturate():
    decoded = fewbits.fake_quantize(np.linspace(-1e9, 1e9, 64, dtype=np.float32), "mlx2:scale_type=float16")
    assert (decoded.min(), decoded.max()) == (-65504, 2 * 65504)


@pytest.mark.parametrize("scheme", ["mlx3", "mlx3:scale=search"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_spoils_its_own_block(scheme, bad):
    x = gaussian(64, 128)
    expected = fewbits.fake_quantize(x, scheme)
    np.fill_diagonal(x, bad)
    expected[:, :64] = np.nan
    np.testing.assert_array_equal(fewbits.fake_quantize(x, scheme), expected)


@pytest.mark.parametrize("shape", [(3, 70), (2500, 70), (2, 200_001), (1, 1)])
def test_padding_does_not_widen_a_short_block(shape):
    x = gaussian(*shape) + 100
    assert abs(fewbits.fake_quantize(x, "mlx3:scale=search") - x).max() < 2
    tail = slice(shape[1] // 64 * 64, None)
    ours = fewbits.dequantize(fewbits.quantize(x, "mlx3"))
    np.testing.assert_array_equal(ours[-3:, tail], affine.round_trip(x[-3:, tail], 3, 64, "bfloat16"))


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_any_dtype_and_axis(dtype):
    x = gaussian(40, 128).astype(dtype)
    expected = affine.round_trip(x, 4, 64, "bfloat16").astype(dtype)
    decoded = fewbits.dequantize(fewbits.quantize(x.T, "mlx4", axis=0))
    assert decoded.dtype == dtype and np.array_equal(decoded.T, expected)


def test_empty_in_empty_out():
    for shape in ((0, 64), (3, 0)):
        assert fewbits.dequantize(fewbits.quantize(np.ones(shape, np.float32), "mlx3:scale=search")).shape == shape


@pytest.mark.parametrize(
    ("spelling", "cause"),
    [
        ("mlx4:block=16", "use 32, 64 or 128"),
        ("mlx4:block=row", "use 32, 64 or 128"),
        ("mlx4:rounding=stochastic", "takes no rounding"),
        ("mlx4:scale_type=float32", "valid ones: bfloat16, float16"),
        ("mlx4:scale_fits=bfloat16", "not for mlx4"),
        ("int4:scale_type=float16", "scale_type is for mlx2 to mlx8"),
    ],
)
def test_options_that_mlx_lacks_are_refused(spelling, cause):
    with pytest.raises(ValueError, match=cause):
        Scheme(spelling)


def test_a_scheme_keeps_its_options():
    scheme = Scheme("mlx4:scale_type=float16,block=32")
    assert str(Scheme(scheme.format, scale="search", block=128)) == "mlx4:scale=search,block=128,scale_type=float16"
    assert str(Scheme("mlx4:scale_type=bfloat16,block=64")) == "mlx4"
