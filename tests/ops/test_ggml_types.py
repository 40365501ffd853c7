"""ggml's block types as arrays. gguf-py decodes the bytes, and ggml's encoder is the peer for error."""

import pickle

import gguf
import numpy as np
import pytest
import torch

import fewbits
from tests.support import DTYPES, assert_statistics, gaussian
from tests.support.ggml_encoder import LATTICES, TYPES, ggml_round_trip, kind_of

each_type = pytest.mark.parametrize("name", TYPES + LATTICES)


def rows_of_many_kinds():
    rows = gaussian(24, 512)
    rows[1] = 0
    rows[2], rows[3], rows[4] = abs(rows[2]), -abs(rows[3]) - 5, 3
    rows[5, 32:] = 0
    rows[6, ::50] *= 100
    rows[7:19] *= np.float32(10.0) ** np.arange(-8, 4)[:, None]
    return rows


@each_type
def test_gguf_py_decodes_the_bytes_to_our_values(name):
    x = rows_of_many_kinds()
    q = fewbits.quantize(x, name)
    decoded = gguf.dequantize(q.codes, kind_of(name))
    for ours in (fewbits.dequantize(pickle.loads(pickle.dumps(q))), fewbits.fake_quantize(x, name)):
        np.testing.assert_array_equal(ours, decoded)
    assert not decoded[1].any() and q.nbytes == q.codes.nbytes
    assert_statistics(fewbits.measure(x, name), x, decoded)


@pytest.mark.slow_cases("False-*", "*-iq1_*", "*-iq2_*")
@each_type
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_error_is_at_most_ggmls(name, is_weighted):
    random = np.random.default_rng(0)
    x = random.standard_t(5, (64, 1024)).astype(np.float32) / 50
    importance = random.lognormal(0, 1.5, 1024).astype(np.float32) if is_weighted else None
    # Given no importance, ggml aborts on some of these.
    for_ggml = np.ones(1024) if name in LATTICES and not is_weighted else importance
    decoded = fewbits.fake_quantize(x, name, importance=importance), ggml_round_trip(x, name, for_ggml)
    ours, theirs = (np.sum(np.square(each - x) * (importance if is_weighted else 1)) for each in decoded)
    assert ours < theirs


@pytest.mark.quick_cases("*-q4_k", "0.03-iq3_xxs")
@pytest.mark.parametrize("name", ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs", *LATTICES])
@pytest.mark.parametrize("size", [0.03, 1])
def test_the_error_is_below_ggmls_when_one_column_has_nearly_all_the_importance(name, size):
    random = np.random.default_rng(0)
    x, importance = random.standard_t(5, (256, 512)).astype(np.float32) / 50, np.ones(512, np.float32)
    x[:, 77], importance[77] = x[:, 77] * size, 1e6
    decoded = fewbits.fake_quantize(x, name, importance=importance), ggml_round_trip(x, name, importance)
    ours, theirs = (np.sum(np.square(each - x, dtype=float) * importance) for each in decoded)
    assert ours < theirs


@pytest.mark.parametrize("name", LATTICES)
def test_any_bytes_of_a_lattice_decode_as_in_gguf_py(name):
    record_bytes = gguf.GGML_QUANT_SIZES[kind_of(name)][1]
    records = np.random.default_rng(0).integers(0, 256, (500, record_bytes), np.uint8)
    with np.errstate(invalid="ignore"):
        expected = gguf.dequantize(records, kind_of(name))
    is_finite = np.isfinite(expected).all(axis=1)
    q = fewbits.Quantized(records, np.empty((500, 0), np.float16), shape=(500, 256), scheme=name)
    np.testing.assert_array_equal(fewbits.dequantize(q)[is_finite], expected[is_finite])


@pytest.mark.parametrize("name", ["iq3_s", "iq2_s"])
def test_no_entry_of_the_grid_is_much_nearer_than_the_chosen_one(name):
    """The float16 is refitted after the entries are chosen, which moves the scale a little."""
    random = np.random.default_rng(0)
    x = gaussian(16, 256)
    importance = random.lognormal(0, 1, 256).astype(np.float32)
    decoder = getattr(gguf.quants, name.upper())
    decoder.init_grid()
    grid = decoder.grid[0, 0]
    q = fewbits.quantize(x, name, importance=importance)
    decoded = gguf.dequantize(q.codes, kind_of(name))

    # With every entry set to the first, whose levels are all the lowest, the values show their scales.
    flattened = q.codes.copy()
    flattened[:, 2 : 34 if name == "iq2_s" else 66] = 0
    flattened[:, 66:74] = 0
    scales = abs(gguf.dequantize(flattened, kind_of(name))) / grid[0, 0]

    shape = 16, -1, 1, grid.shape[1]
    errors = np.square(abs(x).reshape(shape) - scales.reshape(shape) * grid) * importance.reshape(shape[1:])
    least = errors.sum(axis=-1).min(axis=-1).sum()
    assert least <= np.sum(np.square(decoded - x) * importance) * 1.00001 < least * 1.003


@each_type
def test_a_block_that_is_not_finite_decodes_to_nan_and_overflow_saturates(name):
    block = gguf.GGML_QUANT_SIZES[kind_of(name)][0]
    x = gaussian(4, 2 * block)
    clean = fewbits.fake_quantize(x, name)
    x[0, 3], x[1, block - 1], x[2, 0], x[2, 1], x[3, :block] = np.nan, -np.inf, 3e38, -3e38, 1e-44
    decoded = fewbits.fake_quantize(x, name)
    assert np.isnan(decoded[:2, :block]).all() and np.isfinite(decoded[2:]).all()
    assert decoded[2, 0] > 6e4 and abs(decoded[3, :block]).max() <= 2.0**-24
    np.testing.assert_array_equal(decoded[:, block:], clean[:, block:])


@pytest.mark.parametrize("name", ["q5_1", "q3_k", "iq4_xs", "iq2_xs"])
def test_the_result_depends_on_neither_layout_nor_threads(name, monkeypatch):
    x = gaussian(300, 1000)
    expected = fewbits.fake_quantize(x, name)
    assert fewbits.measure(x[:, 768:], name).sqnr == pytest.approx(fewbits.measure(x[:, :768], name).sqnr, abs=0.3)
    np.testing.assert_array_equal(fewbits.fake_quantize(x.T, name, axis=0), expected.T)
    np.testing.assert_array_equal(fewbits.fake_quantize(x[7:12, 256:], name), expected[7:12, 256:])
    np.testing.assert_array_equal(fewbits.dequantize(fewbits.quantize(torch.from_numpy(x), name)), expected)
    monkeypatch.setenv("FEWBITS_NUM_THREADS", "3")
    np.testing.assert_array_equal(fewbits.fake_quantize(x, name), expected)
    assert fewbits.fake_quantize(x[:0], name).shape == (0, 1000)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_codes_depend_on_the_values_and_not_their_dtype(dtype):
    x = np.round(gaussian(5, 256) * 20) / 16
    np.testing.assert_array_equal(fewbits.quantize(x.astype(dtype), "q3_k").codes, fewbits.quantize(x, "q3_k").codes)
    assert fewbits.fake_quantize(x.astype(dtype), "q3_k").dtype == dtype


def test_a_gpu_backend_goes_through_the_cpu(triton):
    x = gaussian(3, 256)
    q = triton.quantize(x, "q3_k")
    np.testing.assert_array_equal(
        triton.fake_quantize(x, "q3_k"), gguf.dequantize(np.asarray(q.codes), kind_of("q3_k"))
    )
    # The others still run in Triton, which the fixture checks.
    np.testing.assert_array_equal(triton.fake_quantize(x, "mxfp4"), fewbits.fake_quantize(x, "mxfp4"))


@pytest.mark.parametrize("option", ["block=64", "rounding=stochastic", "scale=absmax"])
def test_the_types_take_no_options(option):
    with pytest.raises(ValueError, match="q4_k"):
        fewbits.Scheme(f"q4_k:{option}")
