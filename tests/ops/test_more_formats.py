"""Unsigned integers, plain FP8, codebooks, and one scale for a row or a tensor."""

import gguf
import numpy as np
import pytest
import torch

import fewbits
from fewbits import dequantize, fake_quantize, measure, quantize
from tests.reference import quantizing
from tests.support import DTYPES, assert_same, assert_same_bytes, assert_statistics, awkward, gaussian

NF4 = np.float32([-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0, 0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1])  # fmt: skip  # noqa: E501
IQ4_NL = np.array(gguf.quants.IQ4_NL.kvalues)
SCHEMES = [
    *("uint4", "uint8", "uint8:block=32", "uint4:block=row", "fp8_e4m3", "fp8_e5m2:block=tensor", "fp8_e4m3:block=32"),
    *("nf4", "iq4_nl", "iq4_nl:block=tensor", "int8:block=row", "int4:block=tensor", "mxfp6_e2m3:block=row"),
    *("mxfp4:block=tensor", "nvfp4:block=row"),
]


def with_option(scheme, option):
    return f"{scheme}{',' if ':' in scheme else ':'}{option}"


def unpacked(q):
    bits = q.scheme.format.element.bits
    each_bit = np.unpackbits(q.codes, axis=-1, bitorder="little").reshape(*q.codes.shape[:-1], -1, bits)
    return (each_bit.astype(int) << np.arange(bits)).sum(axis=-1)[..., : q.shape[-1]]


def for_each_value(q, part):
    block = q.scheme.format.block
    spread = part if isinstance(block, str) else np.repeat(part, block, axis=-1)[..., : q.shape[-1]]
    return np.broadcast_to(spread, q.shape).astype(np.float64)


def elements_of(q):
    """Every element that each value could have become, in rising order, and the one that its code stands for."""
    name, codes = q.scheme.format.name, unpacked(q)
    if name.startswith("uint"):
        zero = for_each_value(q, q.zero_points)
        return np.arange(2 ** int(name[4:])) - zero[..., None], codes - zero
    if name in ("nf4", "iq4_nl"):
        table = (NF4 if name == "nf4" else IQ4_NL).astype(np.float64)
        return table, table[codes]
    if name.startswith("int"):
        half = 2 ** (int(name[3:]) - 1)
        return np.arange(-half, half), (codes + half) % (2 * half) - half
    grid = quantizing.SPECS[f"mx{name}"].grid
    return np.concatenate([-grid[::-1], grid]), np.where(codes > 127, -1, 1) * grid[codes % 128]


@pytest.mark.each_value
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scheme", SCHEMES[:12])
def test_codes_are_the_nearest_and_decode_as_documented(scheme, dtype):
    for x in (awkward("mxfp8_e4m3", dtype)[:-1:2, :77], gaussian(9, 131, dtype=dtype)):
        q, wide = quantize(x, scheme), x.astype(np.float64)
        scales, (possible, chosen) = for_each_value(q, q.scales), elements_of(q)
        assert_same(dequantize(q, dtype=np.float64), chosen * scales)
        assert (abs(wide - chosen * scales) <= abs(wide[..., None] - possible * scales[..., None]).min(axis=-1)).all()
        assert_same(dequantize(q), quantizing.narrow(chosen * scales, dtype))
        assert_same(fake_quantize(x, scheme), dequantize(q))
        assert_statistics(measure(x, scheme), x, chosen * scales)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_large_views_zeros_nan_and_empties(scheme):
    x = gaussian(333, 1024)
    x[:, 5] = x[7] = 0
    for view in (x, x.T):
        q = quantize(view.T, scheme, axis=0)
        assert_same_bytes(q, quantize(view.copy(), scheme))
        assert_statistics(measure(view, scheme), view, dequantize(q, dtype=np.float64).T)
    assert not fake_quantize(x * 0, scheme).any()
    x[3, 0] = -np.nan
    block = fewbits.Scheme(scheme).format.block
    spoiled = {"row": 1024, "tensor": x.size}.get(block, block)
    assert np.isnan(dequantize(quantize(x, scheme))).sum() == measure(x, scheme).nonfinite == spoiled
    for shape in [(0, 5), (5, 0), ()]:
        assert dequantize(quantize(np.ones(shape), scheme)).shape == shape


@pytest.mark.parametrize("scheme", SCHEMES)
def test_search_is_never_worse(scheme):
    x, importance = gaussian(40, 128), gaussian(128, seed=1) ** 4
    for weights in (None, importance):
        errors = [
            ((x - dequantize(q, dtype=np.float64)) ** 2 * (1 if weights is None else weights)).sum(axis=1)
            for q in (quantize(x, with_option(scheme, "scale=search"), importance=weights), quantize(x, scheme))
        ]
        assert errors[0].sum() < errors[1].sum() or (
            scheme.startswith(("mx", "uint8")) and errors[0].sum() == errors[1].sum()
        )
        assert "tensor" in scheme or scheme == "uint8" or (errors[0] <= errors[1] * (1 + 1e-9)).all()


@pytest.mark.parametrize("scheme", ["uint4", "uint8", "fp8_e5m2", "nf4", "iq4_nl", "int4:block=tensor"])
def test_stochastic_rounding_is_unbiased(scheme):
    row = gaussian(64)
    row[:2] = 3, -2.95
    rounded = fake_quantize(np.tile(row, (20_000, 1)), with_option(scheme, "rounding=stochastic"), seed=0).astype(float)
    assert (abs(rounded.mean(axis=0) - row) <= 5 * rounded.std(axis=0) / 20_000**0.5 + 1e-4).all()


def test_one_random_scale_for_the_whole_tensor():
    x = np.full((100, 40), 7, np.float32)
    results = [fake_quantize(x, "mxfp4:block=tensor,scale=stochastic", seed=seed) for seed in range(20)]
    assert {tuple(np.unique(result)) for result in results} == {(6,), (8,)}


@pytest.mark.parametrize(
    ("rounding", "values"), [("half_even", [1, 25, -22]), ("half_away", [13, 25, -22]), ("half_zero", [1, 13, -10])]
)
def test_codebook_ties(rounding, values):
    assert fake_quantize(np.float32([-127, 7, 19, -16]), f"iq4_nl:rounding={rounding}")[1:].tolist() == values


def test_a_range_beyond_the_largest_scale_saturates_on_both_sides():
    assert fake_quantize(np.float32([2e7, -1e7, 0]), "uint4").tolist() == [10 * 65504, -5 * 65504, 0]
    assert fake_quantize(np.float32([2e7, 0]), "uint4").tolist() == [15 * 65504, 0]
    assert np.sign(fake_quantize(np.array([1.7e308, -1.7e308]), "uint8")).tolist() == [1, -1]


def test_nf4_blocks():
    q = quantize(np.float32([1] * 64 + [0.25]), "nf4")
    assert (q.scales.tolist(), dequantize(q).tolist()) == ([1, 0.25], [1] * 64 + [0.25])


def test_gguf_decodes_our_iq4_nl():
    x = gaussian(16, 32)
    q = quantize(x, "iq4_nl")
    codes = unpacked(q).astype(np.uint8)
    records = np.hstack([q.scales.view(np.uint8), codes[:, :16] | codes[:, 16:] << 4])
    assert_same(gguf.dequantize(records, gguf.GGMLQuantizationType.IQ4_NL), dequantize(q))
    assert_same(q.scales, (np.take_along_axis(x, abs(x).argmax(axis=1)[:, None], 1) / -127).astype(np.float16))


@pytest.mark.parametrize("scheme", ["uint4", "uint8", "uint8:block=32"])
def test_unsigned_values_come_back_within_half_a_step(scheme):
    for x in (
        np.float32([10, 11, 13, 15]),
        np.float32([3] * 4),
        np.float32([-3, -1]),
        gaussian(500, 32),
        gaussian(50, 32) * 1e-5,
    ):
        q = quantize(x, scheme)
        assert (abs(dequantize(q, dtype=np.float64) - x) <= for_each_value(q, q.scales) / 2).all()


@pytest.mark.filterwarnings("ignore:.*(quantiz|reduce_range)")
def test_against_torch():
    x = torch.from_numpy(gaussian(32, 100)) + 1
    observer = torch.ao.quantization.MinMaxObserver()
    observer(x)
    (scale, zero_point), q = observer.calculate_qparams(), quantize(x, "uint8")
    assert (q.scales.item(), q.zero_points.item()) == (pytest.approx(scale.item(), rel=2e-7), zero_point.item())
    assert torch.equal(
        q.codes, torch.quantize_per_tensor(x, q.scales.item(), q.zero_points.item(), torch.quint8).int_repr()
    )
    for name, dtype in [("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]:
        q, scales = quantize(x, name), x.abs().amax(1, keepdim=True) / torch.finfo(dtype).max
        assert torch.equal(q.scales, scales) and torch.equal(q.codes, (x / scales).to(dtype).view(torch.uint8))
    q = quantize(x, "int8:block=row")
    assert torch.equal(q.scales, x.abs().amax(1, keepdim=True) / 127)
    assert torch.equal(q.codes.view(torch.int8), (x / q.scales).round().to(torch.int8))


def test_zero_points_are_part_of_a_quantized():
    x = gaussian(4, 64)
    q = quantize(x, "uint4")
    assert_same(quantize(x, "uint4", out=quantize(x + 3, "uint4")).zero_points, q.zero_points)
    with pytest.raises(ValueError, match="needs its zero_points"):
        fewbits.Quantized(q.codes, q.scales, shape=x.shape, scheme="uint4")
    rows = fewbits.analyze({"w": x}, ["uint4", "uint8", "fp8_e4m3", "nf4"]).rows
    assert [row["bits"] for row in rows] == [4.75, 8 + 40 / 256, 8.5, 4.5]


@pytest.mark.pairwise
@pytest.mark.parametrize("rounding", ["half_even", "half_away", "half_zero"])
@pytest.mark.parametrize("name", ["fp8_e4m3", "fp8_e5m2", "nf4"])
def test_beside_every_tie_of_a_float32_scale(backend, name, rounding):
    """float64 holds each tie times its scale exactly. Scales run from subnormal to the largest."""
    grid = NF4.astype(np.float64) if name == "nf4" else quantizing.SPECS[f"mx{name}"].grid
    ties, rng = (grid[:-1] + grid[1:]) / 2, np.random.default_rng(0)
    peaks = np.float32([*np.geomspace(1e-38, 3e38, 40), *(grid[-1] * rng.integers(1, 256, 8) / 64)])[:, None]
    scales = quantize(peaks, f"{name}:block=row").scales.astype(np.float64)
    near = [(ties * scales).astype(np.float32)]
    near += [np.nextafter(near[0], side, dtype=np.float32) for side in (-np.inf, np.inf)]
    x = np.hstack([peaks, *near])
    codes = unpacked(backend.quantize(x, f"{name}:block=row,rounding={rounding}"))
    goes_up = {"half_even": np.arange(len(ties)) % 2 == 1, "half_away": ties > 0, "half_zero": ties < 0}[rounding]
    values, limits = (x if name == "nf4" else abs(x))[..., None], (ties * scales)[:, None]
    expected = ((values > limits) | ((values == limits) & goes_up)).sum(-1)
    np.testing.assert_array_equal(codes % 128, expected)
