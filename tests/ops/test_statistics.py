import math
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fewbits import ErrorStats, compare, dequantize, measure, quantize
from tests.support import DTYPES, assert_statistics, gaussian

ERROR_FIGURES = ("mse", "tae", "max_error", "mpeir", "sqnr", "cosine")


def noisy_pair(count, seed=0):
    reference = gaussian(count, dtype=np.float64, seed=seed) * 8 + 1
    reference[1::7] = 0
    return reference, (reference + gaussian(count, seed=seed + 1)).round()


@pytest.mark.parametrize("second", [*DTYPES, np.int8, np.int32, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize("first", DTYPES)
def test_every_pair_of_dtypes(first, second):
    reference, actual = noisy_pair(1003)
    reference, actual = reference.astype(first), actual.astype(second)
    assert_statistics(compare(reference, actual), reference, actual)


@given(st.integers(2, 100) | st.integers(131_000, 300_000), st.integers(1, 100))
def test_any_length_and_any_split(count, cut):
    reference, actual = (side.astype(np.float32) for side in noisy_pair(count))
    assert_statistics(compare(reference, actual), reference, actual)
    halves = [compare(reference[:cut], actual[:cut]), compare(reference[cut:], actual[cut:])]
    assert_statistics(sum(halves), reference, actual)
    assert halves[0] + halves[1] == halves[1] + halves[0] == pickle.loads(pickle.dumps(sum(halves)))


def test_sides_with_different_strides_and_kinds():
    reference, actual = (side.reshape(600, 500) for side in noisy_pair(300_000))
    assert_statistics(compare(np.asfortranarray(reference), torch.from_numpy(actual)), reference, actual)
    assert_statistics(compare(reference[::-1], actual.astype(">f4")[::-1]), reference, actual)


@pytest.mark.parametrize("value", [0, 1, np.inf])
def test_equal_arrays_are_exact(value):
    stats = compare(np.full(5, value), np.full(5, value))
    assert (stats.exact, stats.mse, stats.mpeir, stats.sqnr, stats.cosine) == (True, 0, 0, math.inf, 1)
    assert stats.nonfinite == 5 * math.isinf(value)


def test_against_zeros():
    lost, invented = compare(np.ones(4), np.zeros(4)), compare(np.zeros(4), np.ones(4))
    assert (lost.sqnr, lost.cosine, lost.zeroed, lost.mpeir, lost.srmse(0.5)) == (0, 0, 1, pytest.approx(1e6), 2)
    assert (invented.sqnr, invented.exact, invented.zeroed) == (-math.inf, False, 0)


def test_integers_neither_wrap_nor_round():
    assert compare(np.full(4, 100, np.uint8), np.full(4, 101, np.uint8)).sqnr == pytest.approx(40)
    assert compare(np.int64([2**62 + 1, -(2**63)]), np.int64([2**62, 3 - 2**63])).tae == 4
    assert compare(np.uint64([2**64 - 1]), np.float64([2**64])).tae == 1
    assert compare(np.array([True, False]), np.array([True, True])).tae == 1


@pytest.mark.parametrize(("dtype", "exponent"), [("f4", -140), ("f4", 120), ("f8", -1060), ("f8", -520), ("f8", 1015)])
def test_no_intermediate_overflows_or_underflows(dtype, exponent):
    reference, actual = (side.round().astype(dtype) for side in noisy_pair(1000))
    plain, moved = compare(reference, actual), compare(np.ldexp(reference, exponent), np.ldexp(actual, exponent))
    for stats in (moved, moved + moved):
        assert (stats.sqnr, stats.cosine, stats.zeroed) == pytest.approx((plain.sqnr, plain.cosine, plain.zeroed))
        assert stats.srmse(2.0**exponent) == pytest.approx(plain.srmse(1))
        assert stats.max_error == math.ldexp(plain.max_error, exponent)


def test_the_ends_of_float64():
    opposite = compare(np.array([1e308, -1e308]), np.array([-1e308, 1e308]))
    assert (opposite.sqnr, opposite.cosine, opposite.mpeir) == pytest.approx((-6.0206, -1, 1), rel=1e-5)
    assert opposite.max_error == math.inf
    slight = compare(np.array([1e300, 1e-300]), np.array([1e300, 0]))
    assert (slight.exact, slight.sqnr) == (False, pytest.approx(12000))
    part = compare(np.array([1.2e154]), np.array([1.0]))
    assert (part + part + part).mse == pytest.approx(1.44e308)
    assert measure(np.full(32, 1e-200), "mxfp4").sqnr == measure(np.full(32, 1e200), "mxfp4").sqnr == 0


@pytest.mark.parametrize("pair", [(np.nan, 1), (1, np.nan), (np.nan, np.nan), (np.inf, 1), (np.inf, -np.inf)])
@pytest.mark.parametrize("place", [0, 199_999])
def test_nonfinite_values_are_counted_and_never_look_good(pair, place):
    reference, actual = noisy_pair(200_000)
    reference[place], actual[place] = pair
    stats = compare(reference, actual)
    assert (stats.count, stats.nonfinite, stats.exact) == (200_000, 1, False)
    assert all(math.isnan(getattr(stats, name)) for name in ERROR_FIGURES)
    assert_statistics(stats.finite, np.delete(reference, place), np.delete(actual, place))


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "int4:rounding=stochastic", "mxfp4:block=24"])
def test_measure_with_nan_equals_comparing_the_decoded_values(scheme):
    x = gaussian(3000, 70)
    x[0, 0], x[-1, -1] = np.inf, np.nan
    decoded = dequantize(quantize(x, scheme, seed=1), dtype=np.float64)
    stats, kept = measure(x, scheme, seed=1), np.isfinite(decoded)
    assert stats.nonfinite == (~kept).sum()
    assert_statistics(stats.finite, x[kept], decoded[kept])


@pytest.mark.parametrize("scheme", ["mxfp4:scale=search", "mx4", "mxfp8_e5m2", "mxint8", "mxfp4:rounding=stochastic"])
@pytest.mark.parametrize("exponent", [-131, -126, 0, 124])
def test_measure_keeps_its_accuracy_where_values_vanish_or_clip(scheme, exponent):
    x = np.ldexp(gaussian(64, 96) * 2.0 ** np.tile(np.arange(-23, 1), 4), exponent).astype(np.float32)
    x[0, 0] = -1.999 * 2.0 ** (exponent + 3)
    assert_statistics(measure(x, scheme, seed=1), x, dequantize(quantize(x, scheme, seed=1), dtype=np.float64))


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"shape \(2,\).*shape \(2, 1\)"):
        compare(np.ones(2), np.ones((2, 1)))
    with pytest.raises(TypeError, match="complex"):
        compare(np.ones(2, np.complex64), np.ones(2))
    with pytest.raises(ValueError, match="positive"):
        ErrorStats().srmse(0)
