"""Every format, dtype, scale rule and rounding on every backend, against the reference definitions, bit for bit."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import fewbits
from tests.reference import quantizing
from tests.support import DTYPES, FORMATS, assert_matches_reference, assert_same, assert_statistics, awkward, gaussian

MX_FORMATS = [name for name in FORMATS if name.startswith("mx")]


@pytest.mark.slow_cases("triton-*16", "triton-*-float64")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FORMATS)
def test_defaults(backend, name, dtype):
    x = awkward(name, dtype)
    assert_matches_reference(x, name, backend=backend)
    if name == "nvfp4":  # The extremes would leave all other rows at the smallest scale.
        assert_matches_reference(x[48:-1], name, backend=backend)
        assert_matches_reference(x, name, tensor_scale=1.0, backend=backend)
        for row in x[:48:3]:
            assert_matches_reference(row, name, backend=backend)


@pytest.mark.pairwise
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("scale", ["floor", "ceil", "rceil", "even", "nearest", "stochastic"])
@pytest.mark.parametrize("name", MX_FORMATS)
def test_scale_rules(backend, name, scale, dtype):
    assert_matches_reference(awkward(name, dtype), name, scale=scale, seed=2**63 + 5, backend=backend)


@pytest.mark.pairwise
@pytest.mark.parametrize("rounding", ["half_even", "half_away", "half_zero", "stochastic"])
@pytest.mark.parametrize("name", FORMATS)
def test_roundings(backend, name, rounding):
    tensor_scale = 0.25 if name == "nvfp4" else None
    assert_matches_reference(
        awkward(name, np.float32), name, rounding=rounding, tensor_scale=tensor_scale, seed=7, backend=backend
    )


@pytest.mark.parametrize("rounding", ["half_away", "half_zero", "stochastic"])
def test_roundings_from_float64(backend, rounding):
    assert_matches_reference(awkward("mxfp4", np.float64), "mxfp4", rounding=rounding, backend=backend)


@pytest.mark.pairwise
@pytest.mark.parametrize("block", [4, 8, 16, 24, 64, 100, 256])
@pytest.mark.parametrize("name", ["mxfp4", "mxfp6_e2m3", "nvfp4", "int8"])
def test_block_lengths(backend, name, block):
    assert_matches_reference(gaussian(5, 301), name, block=block, backend=backend)


def test_random_bits_of_a_block_that_is_not_whole_vectors(backend):
    assert_matches_reference(
        gaussian(5, 301), "mxfp4", block=24, rounding="stochastic", scale="stochastic", seed=3, backend=backend
    )


@pytest.mark.each_value
@pytest.mark.parametrize("tensor_scale", [1 / 3, 0.7e-3, 1e-38, 3e-44, 1e35])
def test_nvfp4_beside_every_tie_of_every_scale(backend, tensor_scale):
    """A tie times both scales needs 31 bits, so float32 holds only its neighbours."""
    tensor_scale = float(np.float32(tensor_scale))
    ties = np.array([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] * 2) * quantizing.E4M3[1:, None] * tensor_scale
    bits = ties.astype(np.float32).view(np.int32) + np.arange(-12, 13, dtype=np.int32)[:, None, None]
    x = np.maximum(bits, 0).view(np.float32)
    # One tie to a block, too: a neighbour must not be what sends it to the exact path.
    alone = np.where(np.eye(16, dtype=bool)[1:8, None, None] | (np.arange(16) == 0), x[::3], 0)
    alone[..., 0] *= np.float32(0.99)
    assert_matches_reference(x, "nvfp4", tensor_scale=tensor_scale, backend=backend)
    assert_matches_reference(alone, "nvfp4", tensor_scale=tensor_scale, backend=backend)


@pytest.mark.pairwise
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FORMATS)
def test_nonfinite_blocks_decode_to_nan_and_spare_their_neighbours(backend, name, dtype):
    x = gaussian(4, 96, dtype=dtype)
    x[0, 1], x[1, 40], x[2, 95], x[3, 64:] = np.nan, np.inf, -np.inf, np.nan
    assert_matches_reference(x, name, backend=backend)


@pytest.mark.pairwise
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FORMATS)
def test_decoding_every_code_under_every_kind_of_scale(backend, name, dtype):
    spec = quantizing.SPECS[name]
    codes = np.arange(256) % 2**spec.bits
    if spec.integer:
        elements = ((codes + 2 ** (spec.bits - 1)) % 2**spec.bits - 2 ** (spec.bits - 1)) * spec.grid[1]
    else:
        beyond = [np.inf, np.nan, np.nan, np.nan] if name == "mxfp8_e5m2" else [np.nan]
        magnitudes = np.concatenate([spec.grid, beyond])[: 2 ** (spec.bits - 1)]
        elements = np.concatenate([magnitudes, -magnitudes])[codes]
    scale_codes = np.arange(255) if spec.scales is None else np.arange(0, len(spec.scales), len(spec.scales) // 100)
    tensor_scale = float(np.float32(0.3)) if name == "nvfp4" else None
    expected = np.outer([quantizing.scale_value(spec, code, tensor_scale or 1) for code in scale_codes], elements)

    scales = np.repeat(scale_codes[:, None], 256 // spec.block, axis=1)
    scales = scales.astype(np.uint16).view(np.float16) if name.startswith("int") else scales.astype(np.uint8)
    packed = np.tile(quantizing.pack(codes, spec.bits), (len(scales), 1))
    q = fewbits.Quantized(packed, scales, shape=expected.shape, scheme=name, tensor_scale=tensor_scale)
    narrowed = np.where(np.isinf(expected), expected, quantizing.narrow(expected, dtype).astype(np.float64))
    assert_same(backend.dequantize(q, dtype=dtype), narrowed.astype(dtype))


@pytest.mark.pairwise
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FORMATS)
def test_measure_is_the_error_of_the_unnarrowed_values(backend, name, dtype):
    for x in (gaussian(9, 70, dtype=dtype), np.abs(gaussian(9, 70, dtype=dtype)), awkward(name, dtype)[:-1]):
        assert_statistics(backend.measure(x, name), x, quantizing.quantize(x, name).decoded)


@pytest.mark.slow_cases("triton")
@given(
    arrays(np.float32, array_shapes(max_dims=3, max_side=40), elements=st.floats(width=32)),
    st.sampled_from(FORMATS),
)
def test_any_float32_array(backend, x, name):
    assert_matches_reference(x[..., :3, :] if x.ndim > 1 else x, name, backend=backend)


@pytest.mark.slow_cases("triton")
@given(arrays(np.float64, st.integers(1, 70), elements=st.floats()), st.sampled_from(FORMATS))
def test_any_float64_row(backend, x, name):
    assert_matches_reference(x, name, backend=backend)
