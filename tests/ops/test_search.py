"""`scale=search` against trying every candidate in float64."""

import math

import numpy as np
import pytest
import safetensors.torch
import torch

import fewbits
from tests.reference import quantizing
from tests.support import DTYPES, FORMATS, TINY_LLAMA, assert_same_bytes, awkward, gaussian, scale_codes


def block_errors(x, q, weights=1.0):
    squares = weights * (x.astype(np.float64) - fewbits.dequantize(q, dtype=np.float64)) ** 2
    return squares.reshape(-1, q.scheme.format.block).sum(axis=1)


def least_nvfp4_errors(x, weights):
    """Under each of the 11 scales that a search with importance tries. This is `least_errors`, for many blocks."""
    start = quantizing.quantize(x, "nvfp4")
    magnitudes = np.abs(x.astype(np.float64)).reshape(-1, 16)
    errors = []
    for offset in range(-3, 8):
        codes = np.clip(start.scales.reshape(-1, 1) + offset, 1, 126)
        scales = quantizing.E4M3[codes] * start.tensor_scale
        elements = quantizing.E2M1[quantizing.nearest_index(magnitudes / scales, quantizing.E2M1)]
        errors.append((weights.reshape(-1, 16) * (magnitudes - elements * scales) ** 2).sum(axis=1))
    return np.min(errors, axis=0)


def sample_weights(kind):
    rng, shape = np.random.default_rng(0), (256, 256)
    if kind == "trained":
        tensors = safetensors.torch.load_file(TINY_LLAMA / "model.safetensors")
        weights = [tensor.flatten() for name, tensor in tensors.items() if name.endswith("proj.weight")]
        return torch.cat(weights)[: math.prod(shape)].float().numpy().reshape(shape)
    values = {
        "normal": rng.standard_normal(shape),
        "heavy-tailed": rng.standard_t(3, shape),
        "uniform": rng.uniform(-1, 1, shape),
        "subnormal scales": rng.standard_normal(shape),
    }[kind].astype(np.float32)
    if kind == "subnormal scales":
        values[0, :16] = 7e4
    return values


def least_errors(x, name, weights):
    spec = quantizing.SPECS[name]
    start = quantizing.quantize(x, name, scale="floor")
    offsets = {"nvfp4": range(-3, 8), "int4": range(-222, 223, 37), "int8": range(-12, 13, 2)}.get(name, (-1, 0, 1))
    least = []
    for values, weight, code in zip(
        x.reshape(-1, spec.block), weights.reshape(-1, spec.block), start.scales.flat, strict=True
    ):
        codes = [code + offset for offset in offsets if spec.scales is None or code + offset < len(spec.scales)]
        scales = [quantizing.scale_value(spec, code, start.tensor_scale) for code in codes]
        decoded = [quantizing.round_block(values.astype(np.float64), spec, scale, "half_even")[1] for scale in scales]
        least.append(min(weight @ (values - candidate) ** 2 for candidate in decoded))
    return least


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", ["normal", "heavy-tailed", "uniform", "subnormal scales", "trained"])
def test_nvfp4_is_within_a_fiftieth_of_a_decibel_of_the_least_error(kind, weighted):
    x = sample_weights(kind)
    importance = gaussian(x.shape[1], seed=1) ** 6 if weighted else None
    weights = np.broadcast_to(importance if weighted else 1.0, x.shape).astype(np.float64)
    q = fewbits.quantize(x, "nvfp4:scale=search", importance=importance)
    assert 10 * np.log10(block_errors(x, q, weights).sum() / least_nvfp4_errors(x, weights).sum()) <= 0.02


@pytest.mark.parametrize(
    ("name", "weighted"), [(name, True) for name in FORMATS] + [(name, False) for name in FORMATS if name != "nvfp4"]
)
def test_finds_the_least_error(name, weighted):
    x = gaussian(40, 128)
    importance = gaussian(128, seed=1) ** 6 if weighted else None
    weights = np.broadcast_to(importance if weighted else 1.0, x.shape).astype(np.float64)
    q = fewbits.quantize(x, f"{name}:scale=search", importance=importance)
    np.testing.assert_allclose(block_errors(x, q, weights), least_errors(x, name, weights), rtol=3e-6)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, np.float32) for name in FORMATS] + [(name, dtype) for name in ("mxfp4", "nvfp4") for dtype in DTYPES[1:]],
)
def test_is_never_worse_than_the_default(name, dtype):
    everything = awkward(name, dtype)
    for x in (everything[:-1] if dtype is np.float64 else everything, everything[48:-1]):
        searched = block_errors(x, fewbits.quantize(x, f"{name}:scale=search"))
        default = block_errors(x, fewbits.quantize(x, name))
        assert (searched <= default * (1 + 1e-12)).all()
    assert name == "mxint8" or searched.sum() < default.sum()


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_the_three_functions_choose_alike(name):
    x, options = gaussian(7, 100), {"scheme": f"{name}:scale=search", "importance": gaussian(100) ** 2}
    q = fewbits.quantize(x, **options)
    np.testing.assert_array_equal(fewbits.fake_quantize(x, **options), fewbits.dequantize(q))
    assert fewbits.measure(x, **options).mse == pytest.approx(
        np.mean((x - fewbits.dequantize(q, dtype=np.float64)) ** 2)
    )


@pytest.mark.parametrize("exponent", [-120, 120])
def test_the_choice_does_not_depend_on_magnitude(exponent):
    x = gaussian(40, 128).round(1)
    plain, moved = (fewbits.quantize(values, "mxfp4:scale=search") for values in (x, np.ldexp(x, exponent)))
    np.testing.assert_array_equal(moved.scales.astype(int) - exponent, plain.scales)


@pytest.mark.parametrize("exponent", [-135, -100, 120])
def test_the_choice_of_nvfp4_does_not_depend_on_the_exponent_of_its_tensor_scale(exponent):
    x, scheme = (gaussian(40, 128) * 64).round() / 64, "nvfp4:scale=search"
    plain = fewbits.quantize(x, scheme, tensor_scale=3 / 1024)
    moved = fewbits.quantize(np.ldexp(x, exponent), scheme, tensor_scale=3 / 1024 * 2.0**exponent)
    np.testing.assert_array_equal(moved.scales, plain.scales)


@pytest.mark.parametrize("factor", [2.0**-600, 2.0**-140, 2.0**125, 2.0**600])
def test_only_the_ratios_of_importance_matter(factor):
    x, importance = gaussian(40, 128), gaussian(128, seed=1, dtype=np.float64) ** 2
    scaled, plain = (fewbits.quantize(x, "mxfp4:scale=search", importance=w) for w in (importance * factor, importance))
    assert_same_bytes(scaled, plain)


def test_a_vector_of_importance_runs_along_the_blocked_axis():
    x, importance = gaussian(512, 512), gaussian(512, seed=1) ** 6
    expected = fewbits.quantize(x.T.copy(), "mxfp4:scale=search", importance=np.tile(importance, (512, 1)))
    assert_same_bytes(fewbits.quantize(x, "mxfp4:scale=search", axis=0, importance=importance), expected)
    assert_same_bytes(fewbits.quantize(x, "mxfp4:scale=search", axis=0, importance=importance[:, None]), expected)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "int4"])
def test_ties_zeros_and_nan_keep_the_default(name):
    x = gaussian(4, 64)
    x[0], x[1, 3] = 0, np.nan
    searched = fewbits.quantize(x, f"{name}:scale=search", importance=np.zeros(64))
    assert_same_bytes(searched, fewbits.quantize(x, name))
    assert scale_codes(fewbits.quantize(x, f"{name}:scale=search"))[1, 0] == scale_codes(searched)[1, 0]


def test_with_stochastic_rounding_the_expected_error_decides():
    x, scheme = gaussian(512, 512), "mxfp4:scale=search,rounding=stochastic"
    first, second = (fewbits.quantize(x, scheme, seed=seed) for seed in (1, 2))
    np.testing.assert_array_equal(first.scales, second.scales)
    assert (
        block_errors(x, first).sum() < block_errors(x, fewbits.quantize(x, "mxfp4:rounding=stochastic", seed=1)).sum()
    )


@pytest.mark.parametrize(
    ("scheme", "importance", "message"),
    [
        ("mxfp4", np.ones(32), "add scale=search"),
        ("mxfp4:scale=search", np.ones(31), r"shape \(31,\)"),
        ("mxfp4:scale=search", -np.ones(32), "holds -1"),
        ("mxfp4:scale=search", np.full(32, np.nan), "holds nan"),
        ("mxfp4:scale=search", np.full(32, np.inf), "holds inf"),
    ],
)
def test_bad_importance(scheme, importance, message):
    with pytest.raises(ValueError, match=message):
        fewbits.quantize(gaussian(2, 32), scheme, importance=importance)
