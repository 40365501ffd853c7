"""The conformance suite's other half: more schemes, statistics, cast, search, losses and samplers, on every backend.

Where the oracle is the CPU backend, its own tests hold it to an independent one.
"""

import ml_dtypes
import numpy as np
import pytest
import torch

import fewbits
from fewbits.compat import fbgemm
from tests.reference.searching import counted, edges_of
from tests.support import DTYPES, assert_same, assert_same_bytes, assert_statistics, awkward, gaussian
from tests.support.backends import GPU, Backend, as_numpy

CPU = Backend()
SEARCHED = [
    np.dtype(name)
    for name in (
        "int8",
        "uint8",
        "int16",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "float16",
        "float32",
        ml_dtypes.bfloat16,
    )
]


def assert_like_the_cpu(backend, x, scheme, **options):
    expected, q = (each.quantize(x, scheme, seed=2**64 - 3, **options) for each in (CPU, backend))
    assert_same_bytes(q, expected)
    np.testing.assert_array_equal(q.zero_points, expected.zero_points)
    assert_same(backend.dequantize(q), fewbits.dequantize(expected))
    assert_same(backend.fake_quantize(x, scheme, seed=2**64 - 3, **options), fewbits.dequantize(expected))
    assert_same_figures(*(each.measure(x, scheme, seed=2**64 - 3, **options) for each in (backend, CPU)))


def assert_same_figures(stats, expected):
    assert (stats.count, stats.nonfinite, stats.exact) == (expected.count, expected.nonfinite, expected.exact)
    for name in ("sqnr", "mse", "tae", "max_error", "mpeir", "cosine", "zeroed"):
        assert getattr(stats.finite, name) == pytest.approx(getattr(expected.finite, name), rel=1e-9, abs=0), name


@pytest.mark.each_value
@pytest.mark.parametrize("options", ["rounding=half_even", "scale=search", "rounding=stochastic"])
@pytest.mark.parametrize("name", ["uint4", "uint8", "fp8_e4m3", "fp8_e5m2", "nf4", "iq4_nl"])
def test_the_other_formats(triton, name, options):
    x = awkward("mxfp4", np.float32)
    x[3, 5] = np.nan
    for part in (x, x[48:-1:3]):
        assert_like_the_cpu(triton, part, f"{name}:{options}")


@pytest.mark.quick_cases("mxfp4", "nvfp4", "int4")
@pytest.mark.parametrize(
    "scheme", ["mxfp4", "mx4", "mxfp8", "nvfp4", "int4", "mxfp4:rounding=stochastic", "int8:block=200"]
)
def test_the_scale_search(triton, scheme):
    scheme, x = fewbits.Scheme(scheme, scale="search"), awkward("mxfp4", np.float32)
    assert_like_the_cpu(triton, x, scheme)
    assert_like_the_cpu(triton, gaussian(7, 310, dtype=ml_dtypes.bfloat16), scheme, importance=gaussian(310) ** 2)


@pytest.mark.parametrize(
    ("block", "dtype", "tensor_scale"), [(16, np.float32, None), (16, np.float32, 40.0), (48, np.float64, 3e-3)]
)
def test_the_shortlist_of_nvfp4(triton, block, dtype, tensor_scale):
    x = gaussian(24, 96, dtype=dtype) * np.geomspace(0.05, 20, 24, dtype=dtype)[:, None]
    x[0, :16], x[1, 3] = 0, np.nan
    assert_like_the_cpu(triton, x, f"nvfp4:scale=search,block={block}", tensor_scale=tensor_scale)


@pytest.mark.parametrize(
    "scheme",
    [
        "int8:block=row",
        "uint4:block=row",
        "mxfp6_e3m2:block=tensor,scale=stochastic",
        "mxfp4:block=8200,rounding=stochastic",
    ],
)
def test_long_blocks(triton, scheme):
    assert_like_the_cpu(triton, gaussian(3, 9001), scheme)


@pytest.mark.parametrize(("shape", "axis"), [((), -1), ((33, 5, 3), 0), ((8191,), 0), ((8192,), 0), ((8193,), 0)])
def test_axes_and_the_ends_of_tiles(triton, shape, axis):
    for scheme in ("nvfp4", "uint8"):
        assert_like_the_cpu(triton, np.asarray(gaussian(*shape)), scheme, axis=axis)
        for empty in (np.zeros((0, 5), np.float32), np.zeros((5, 0), np.float32)):
            assert_like_the_cpu(triton, empty, scheme)


@pytest.mark.parametrize("options", [{}, {"group_size": 8, "rounding_mode": "even"}, {"ebits": 3, "mbits": 0}])
def test_fbgemms_layout(triton, options):
    x = awkward("mx4", np.float32)[:, :90]
    packed = triton.call(fbgemm.fp32_to_mx4, x, **options)
    assert_same(packed, fbgemm.fp32_to_mx4(x, **options))
    options.pop("rounding_mode", None)
    assert_same(triton.call(fbgemm.mx4_to_fp32, packed, **options), fbgemm.mx4_to_fp32(packed, **options))


@pytest.mark.parametrize(
    ("first", "second", "scale"),
    [
        ("float32", ml_dtypes.bfloat16, 1e30),
        ("float16", "int8", 20),
        ("float64", "float64", 1e-200),
        ("int64", "float64", 1e18),
    ],
)
def test_compare(triton, first, second, scale):
    x = gaussian(9001, dtype=np.float64) * scale
    x, y = x.astype(first), (x * 0.99).astype(second)
    stats, expected = triton.compare(x, y), fewbits.compare(x, y)
    assert_same_figures(stats, expected)
    if first == "float32":
        x[:3], y[:3] = [np.inf, np.inf, 1], [np.inf, 1, np.nan]
        assert_statistics(triton.compare(x, y).finite, x[3:], y[3:])
        assert (triton.compare(x, y).nonfinite, triton.compare(x[:1], y[:1]).exact) == (3, True)


@pytest.mark.each_value
@pytest.mark.parametrize("rounding", ["half_even", "half_zero", "stochastic"])
@pytest.mark.parametrize("to", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2fnuz"])
def test_cast(triton, to, rounding):
    for dtype in (np.float32, np.float64):
        x = awkward("mxfp8_e4m3", dtype)
        x[0, :3] = np.nan, np.inf, -np.inf
        assert_same(*(each.cast(x, to, rounding=rounding, seed=9) for each in (triton, CPU)))
    with pytest.raises(ValueError, match="overflow"):
        triton.cast(x, to, overflow="raise")
    assert triton.cast(np.float32([1.5]), to, overflow="raise").tolist() == [1.5]


@pytest.mark.parametrize("dtype", SEARCHED, ids=str)
def test_search_at_the_edges_of_each_dtype(searcher, dtype):
    for boundaries in (edges_of(dtype), edges_of(dtype)[::5], edges_of(dtype)[-1:]):
        for right in (False, True):
            found = searcher.searchsorted(boundaries, edges_of(dtype), right=right)
            assert found.tolist() == counted(boundaries, edges_of(dtype), right)


def test_search_among_subnormals(searcher):
    values = np.int32([-(2**31) + 2, -(2**31) + 1, -(2**31), 0, 1, 2]).view(np.float32)
    assert searcher.searchsorted(values, values).tolist() == [0, 1, 2, 2, 4, 5]


@pytest.mark.pairwise
@pytest.mark.parametrize("has_sorter", [False, True])
@pytest.mark.parametrize(("rows", "length", "count"), [((), 1000, 8193), ((2, 3), 37, 50), ((300,), 1, 1)])
def test_search_in_batches(searcher, rows, length, count, has_sorter):
    boundaries, keys = gaussian(*rows, length).round(1), gaussian(*rows, count, seed=1).round(1)
    for options in ({"right": False, "out_int32": True}, {"right": True}):
        expected = torch.searchsorted(torch.from_numpy(np.sort(boundaries)), torch.from_numpy(keys), **options).numpy()
        given, sorter = (boundaries, boundaries.argsort()) if has_sorter else (np.sort(boundaries), None)
        assert_same(searcher.searchsorted(given, keys, sorter=sorter, **options), expected)
    assert searcher.searchsorted(boundaries[..., :0], keys).max() == 0


def test_a_sorter_out_of_range_is_refused_or_clamped(searcher):
    arguments, sorter = (np.float32([1, 2, 3]), np.float32([0, 2.5, 9])), np.array([-(2**40), 1, 2**40])
    if searcher.device is None:
        with pytest.raises(ValueError, match="out of range"):
            searcher.searchsorted(*arguments, sorter=sorter)
    else:
        assert searcher.searchsorted(*arguments, sorter=sorter).tolist() == [0, 2, 3]


@pytest.mark.each_value
@pytest.mark.parametrize("dtype", ["uint8", "int64", "uint64", "float32"])
def test_search_across_dtypes(backend, dtype):
    boundaries = edges_of(np.dtype(dtype))
    for right in (False, True):
        for keys in (edges_of(np.dtype(other)) for other in ("int64", "uint64", "float16", "float64")):
            assert backend.searchsorted(boundaries, keys, right=right).tolist() == counted(boundaries, keys, right)
        for number in (-1, 2**64 - 1, 2.0):
            assert backend.searchsorted(boundaries, number, right=right) == fewbits.searchsorted(
                boundaries, number, right=right
            )


@pytest.mark.pairwise
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses_and_their_gradients(backend, dtype, reduction):
    arrays = gaussian(91, 91, dtype=dtype), gaussian(91, dtype=dtype, seed=1)
    tolerance = {
        "rtol": 4 * float(ml_dtypes.finfo(dtype).eps),
        "atol": float(ml_dtypes.finfo(dtype).smallest_subnormal),
    }
    for name, options in (
        ("smooth_l1_loss", {"beta": 0.0}),
        ("smooth_l1_loss", {"beta": 0.7}),
        ("huber_loss", {"delta": 2.0}),
    ):
        ours = [backend.put(array).expand(91, 91).clone().requires_grad_() for array in arrays]
        theirs = [tensor.detach().cpu().double().requires_grad_() for tensor in ours]
        losses = [
            getattr(f, name)(*given, reduction=reduction, **options)
            for f, given in ((fewbits, ours), (torch.nn.functional, theirs))
        ]
        for loss in losses:
            (loss * 2).sum().backward()
        for found, expected in [losses, *((a.grad, b.grad) for a, b in zip(ours, theirs, strict=True))]:
            torch.testing.assert_close(found.cpu().double(), expected, **tolerance)


@pytest.mark.parametrize(
    ("x", "y", "beta"),
    [
        ([3e38] * 9, [-3e37] * 9, 1.0),
        ([1e-22] * 9, [0] * 9, 1e-6),
        ([np.nan, 1], [0, 0], 1.0),
        ([np.inf], [0], 1.0),
        ([2], [0], 1e-46),
        ([], [], 1.0),
    ],
)
def test_losses_at_the_extremes(triton, x, y, beta):
    for reduction in ("mean", "sum"):
        for given in ((np.float32(x), np.float32(y)), (np.float64(x) * 5e269, np.float64(y) * 5e269)):
            found, expected = (each.smooth_l1_loss(*given, beta=beta, reduction=reduction) for each in (triton, CPU))
            np.testing.assert_allclose(found, expected, rtol=1e-6)


LAWS = [
    ("uniform", (-2.0, 3e38)),
    ("uniform", (0.5, gaussian(999) ** 2 + 1)),
    ("normal", (1.0, 2.0)),
    ("exponential", (gaussian(999) ** 2,)),
    ("gamma", (2.5,)),
    ("gamma", (np.geomspace(1e-3, 1e8, 999), 3.0)),
    ("poisson", (4.0,)),
    ("poisson", (100.0,)),
    ("poisson", (np.geomspace(1e-3, 1e15, 999),)),
    ("negative_binomial", (5.0, 0.3)),
    ("generalized_negative_binomial", (40.0, np.linspace(0, 2, 999))),
]


@pytest.mark.quick_cases("uniform-parameters0", "normal-*", "gamma-parameters4", "poisson-parameters6")
@pytest.mark.parametrize(("law", "parameters"), LAWS)
def test_samplers_give_the_cpus_bits(triton, law, parameters):
    is_counting = "poisson" in law or "binomial" in law
    for dtype, offset in (("float32", 2**34 - 4001), ("float64", 2**64 - 9000), ("bfloat16", 0))[
        : 1 if is_counting else 3
    ]:
        options = {"seed": 2**63 + 11, "offset": offset, "size": (9, 999), "dtype": None if is_counting else dtype}
        assert_same(triton.draw(law, *parameters, **options), CPU.draw(law, *parameters, **options))


@pytest.mark.slow
@pytest.mark.parametrize("law", ["normal", "exponential"])
def test_tails_get_their_low_words(triton, law):
    """About one word in 30,000 does."""
    assert_same(*(each.draw(law, seed=1, offset=0, size=150_000) for each in (triton, CPU)))


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_offsets_past_two_to_the_31():
    x = torch.zeros(2**31 + 4096, dtype=torch.bfloat16, device=GPU)
    x[-8192:] = torch.randn(8192, device=GPU)
    assert_same(
        as_numpy(fewbits.quantize(x, "mxfp4").codes[-4096:]), fewbits.quantize(as_numpy(x[-8192:]), "mxfp4").codes
    )
