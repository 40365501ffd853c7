import ml_dtypes
import numpy as np
import pytest
import torch

import fewbits
from tests.reference import philox
from tests.support import DTYPES, assert_same, gaussian

NAMES = [
    "float16",
    "bfloat16",
    *(f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3", "e3m4", "e4m3fnuz", "e4m3b11fnuz", "e5m2fnuz")),
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
]


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def grid_of(name):
    """Every finite value from 0 up, as ml_dtypes decodes the codes."""
    dtype = dtype_of(name)
    with np.errstate(invalid="ignore"):
        values = np.arange(1 << (ml_dtypes.finfo(dtype).bits - 1), dtype=f"u{dtype.itemsize}").view(dtype).astype("f8")
    return values[np.isfinite(values)]


def rounded(x, grid, rounding):
    magnitude = np.minimum(np.abs(x.astype("f8")), grid[-1])
    lower = np.searchsorted(grid, magnitude, side="right").clip(max=len(grid) - 1) - 1
    middle = (grid[lower] + grid[lower + 1]) / 2
    tie_goes_up = {"half_even": lower % 2 == 1, "half_away": True, "half_zero": False}[rounding]
    return np.copysign(grid[lower + ((magnitude > middle) | (magnitude == middle) & tie_goes_up)], x.astype("f8"))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("source", "rounding"),
    [*((dtype, "half_even") for dtype in DTYPES), (np.float32, "half_away"), (np.float64, "half_zero")],
)
def test_every_value_every_tie_and_their_neighbours(name, source, rounding):
    grid, top = grid_of(name), float(ml_dtypes.finfo(source).max)
    x = np.r_[grid, (grid[1:] + grid[:-1]) / 2, grid[-1] * 1.5, top].clip(max=top).astype(source)
    x = np.concatenate([x, np.nextafter(x, source(0)), np.nextafter(x, source(top))])
    x = np.concatenate([x, -x])
    expected = rounded(x, grid, rounding).astype(dtype_of(name))
    result = fewbits.cast(x, dtype_of(name), rounding=rounding)
    assert (result.dtype, result.tobytes()) == (expected.dtype, expected.tobytes())


def test_float64_is_rounded_once():
    assert fewbits.cast(np.array([1.0625 + 2**-30]), "float8_e4m3fn") == 1.125
    assert fewbits.cast(np.array(2.5 + 2**-30), "float4_e2m1fn") == 3
    x = np.array([1 + 2**-24, 1e300, 1e-45])
    assert fewbits.cast(x, "float32").tolist() == [1, np.finfo("f4").max, 2**-149]
    assert fewbits.cast(x, "float32", rounding="half_away", overflow="inf").tolist() == [1 + 2**-23, np.inf, 2**-149]


@pytest.mark.parametrize("name", NAMES)
def test_overflow_and_values_that_are_not_finite(name):
    grid, special = grid_of(name), np.tile([np.inf, -np.inf, np.nan, 1], 5)
    beyond = np.array([grid[-1] + (grid[-1] - grid[-2]) * share for share in (0.49, 0.51)])
    has_infinity = name in ("float16", "bfloat16", "float8_e5m2", "float8_e4m3", "float8_e3m4")
    assert fewbits.cast(beyond[:1], name, overflow="raise").astype("f8") == grid[-1]
    with pytest.raises(ValueError, match=f"overflow {name}"):
        fewbits.cast(-beyond, name, overflow="raise")
    if has_infinity:
        assert fewbits.cast(-beyond, name, overflow="inf").astype("f8").tolist() == [-grid[-1], -np.inf]
    else:
        with pytest.raises(ValueError, match="no infinity"):
            fewbits.cast(beyond, name, overflow="inf")
    if name.startswith(("float4", "float6")):
        for value in special[1:3]:
            with pytest.raises(ValueError, match="no code for"):
                fewbits.cast(np.array([1, value]), name)
    else:
        expected = special if has_infinity else np.where(np.isinf(special), np.nan, special)
        for rounding in ("half_even", "half_zero"):
            assert_same(fewbits.cast(special, name, rounding=rounding).astype("f8"), expected)


def test_stochastic_rounding_is_unbiased_and_follows_its_counters():
    x = np.repeat(np.float32([0.1, 2.5, 4.5, -4.5, 3, 7]), 100_000).reshape(6, -1)
    result = fewbits.cast(x, "float4_e2m1fn", rounding="stochastic", seed=1).astype("f4")
    assert (abs(result) > abs(x)).mean(axis=1) == pytest.approx([0.2, 0.5, 0.25, 0.25, 0, 0], abs=0.006)
    assert [set(row) for row in result] == [{0, 0.5}, {2, 3}, {4, 6}, {-4, -6}, {3}, {6}]
    chances = (philox.words(1, 3, 50).ravel() >> 8 | 1) / 2**24
    assert_same(result[0, :200] > 0, chances < x[0, 0] * 2)
    small_steps = fewbits.cast(np.full(1_000_000, 1 + 2**-12, "f4"), "bfloat16", rounding="stochastic", seed=2)
    assert small_steps.astype("f8").mean() == pytest.approx(1 + 2**-12, abs=6e-6)


def test_any_layout_gives_the_result_of_a_dense_copy():
    x = gaussian(701, 333)
    for view in (x.T, x[::-1, ::2], x.astype(">f4"), np.broadcast_to(x[0], (500, 333)), x[:0]):
        results = (fewbits.cast(a, "bfloat16", rounding="stochastic", seed=3) for a in (view, view.astype("f4", "C")))
        assert_same(*results)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2fnuz])
def test_tensors_match_torch_and_pass_their_gradient(dtype):
    x = torch.from_numpy(gaussian(5, 99)).requires_grad_()
    result = fewbits.cast(x, dtype)
    assert result.dtype == dtype
    assert torch.equal(result.float(), x.to(dtype).float())
    assert torch.equal(torch.autograd.grad(result.float().sum(), x)[0], torch.ones_like(x))


def test_torchs_seed_repeats_stochastic_rounding():
    def rounded_after(seed):
        torch.manual_seed(seed)
        return fewbits.cast(torch.full((999,), 1.003), torch.bfloat16, rounding="stochastic")

    assert torch.equal(rounded_after(0), rounded_after(0))
    assert not torch.equal(rounded_after(0), rounded_after(1))


def test_bad_arguments():
    for error, x, dtype, options in [
        (TypeError, torch.ones(2), "float4_e2m1fn", {}),
        (TypeError, np.ones(2), np.int8, {}),
        (TypeError, np.ones(2), "float8_e8m0fnu", {}),
        (TypeError, np.ones(2, int), "float16", {}),
        (ValueError, np.ones(2), "float16", {"overflow": "wrap"}),
        (ValueError, np.ones(2), "float16", {"rounding": "up"}),
    ]:
        with pytest.raises(error):
            fewbits.cast(x, dtype, **options)
