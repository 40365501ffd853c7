"""The generator: its stream, its arguments and its gradients. test_laws.py checks the distributions."""

import hashlib
import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import fewbits
from fewbits._kernels.arithmetic import laws
from fewbits._kernels.cpu.simd import Pointer, inlined, kernel, load, store
from fewbits.random import Generator
from tests.reference import sampling as reference
from tests.support import assert_same

SEED = 0xFEDCBA9876543210
CALLS = [
    ("uniform", (-1.5, 3.0)),
    ("normal", (10.0, 0.5)),
    ("exponential", (4.0,)),
    ("gamma", (0.3, 2.0)),
    ("gamma", (2.5, 1.0)),
    ("poisson", (4.0,)),
    ("poisson", (100.0,)),
    ("negative_binomial", (2.5, 0.1)),
    ("generalized_negative_binomial", (20.0, 0.3)),
]


def draw(call, size, seed=SEED, offset=0, **options):
    return getattr(Generator(seed, offset=offset), call[0])(*call[1], size=size, **options)


def defined(law, positions, *parameters, dtype="float32"):
    samples = (reference.Sample(SEED, reference.STREAMS[law], int(at), dtype == "float64") for at in positions)
    return np.array([getattr(reference, law)(sample, *parameters) for sample in samples])


@pytest.mark.parametrize("offset", [0, 2**34 - 77, 2**64 - 201])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_continuous_laws_follow_the_documented_counters(dtype, offset):
    positions, close = range(offset, offset + 201), 8 * np.finfo(dtype).eps
    for law, parameters, rtol, atol in [
        ("uniform", (), 0, 0),
        ("exponential", (), close, 0),
        ("normal", (), close, 2 * close),
        ("gamma", (1.0,), 100 * close, 0),
        ("gamma", (0.2,), 100 * close, 0),
    ]:
        drawn = draw((law, parameters), 201, offset=offset, dtype=dtype)
        np.testing.assert_allclose(drawn, defined(law, positions, *parameters, dtype=dtype), rtol=rtol, atol=atol)


@pytest.mark.parametrize("rate", [0.3, 31.9, 32, 100, 3e6])
def test_counts_follow_the_documented_counters(rate):
    offset = 2**32 - 150
    drawn = Generator(SEED, offset=offset).poisson(rate, 300)
    assert_same(drawn, defined("poisson", range(offset, offset + 300), rate))


@pytest.mark.parametrize(("law", "parameters"), [("exponential", ()), ("normal", ()), ("poisson", (20,))])
def test_tails_use_their_low_words(law, parameters):
    drawn = draw((law, parameters), 4_000_000)
    extremes = np.argsort(drawn)[np.r_[:20, -20:0]]
    np.testing.assert_allclose(drawn[extremes], defined(law, extremes, *parameters), rtol=1e-6)


def test_the_streams_are_frozen():
    """Users store seeds, so a change here breaks them."""
    digests = [hashlib.sha256(draw(call, 100_000, offset=5).tobytes()).hexdigest()[:12] for call in CALLS]
    assert digests == [
        "65fdd462e37e",
        "1e9d812adb7d",
        "33ae0ebb62da",
        "1daa69394369",
        "39783d3c3331",
        "4a4b7cf36706",
        "05ee855d4f72",
        "33bc9083d7a1",
        "1ec88c16e88c",
    ]
    assert [child.seed for child in Generator(1).spawn(2)] == [16324991306305204772, 17077026690573759022]


@pytest.mark.parametrize("call", CALLS, ids=str)
@given(offset=st.integers(0, 2**64 - 3000), cut=st.integers(0, 2500))
def test_a_draw_can_be_split_anywhere(call, offset, cut):
    whole, rng = draw(call, 2500, offset=offset), Generator(SEED, offset=offset)
    parts = [getattr(rng, call[0])(*call[1], size=size) for size in (cut, 2500 - cut)]
    assert_same(np.concatenate(parts), whole)
    assert rng.offset == offset + 2500


@pytest.mark.parametrize("call", CALLS, ids=str)
def test_arrays_and_threads_change_nothing(call):
    fewbits.set_num_threads(1)
    expected = draw(call, (3, 100_003), offset=7)
    fewbits.set_num_threads(3)
    assert_same(draw(call, (3, 100_003), offset=7), expected)
    columns = tuple(np.full((3, 1), value) for value in call[1])
    assert_same(draw((call[0], columns), (3, 100_003), offset=7), expected)
    assert_same(draw((call[0], (np.full((100_003, 3), call[1][0]).T, *call[1][1:])), None, offset=7), expected)


@pytest.mark.parametrize(("law", "values"), [("gamma", [0, 1e-3, 0.99, 1, 1e8]), ("poisson", [0, 5, 32, 1e3, 1e15])])
def test_a_sample_does_not_depend_on_its_neighbours_parameters(law, values):
    choice = np.random.default_rng(0).integers(len(values), size=50_000)
    alone = [draw((law, (value,)), 50_000) for value in values]
    assert_same(draw((law, (np.array(values)[choice],)), None), np.choose(choice, alone))


def test_shared_between_threads_no_sample_is_lost_or_repeated():
    rng = Generator(3)
    with ThreadPoolExecutor(4) as threads:
        parts = list(threads.map(lambda _: rng.normal(size=501), range(400)))
    assert_same(np.sort(np.concatenate(parts)), np.sort(Generator(3).normal(size=501 * 400)))


def test_pickles_and_children():
    rng = Generator(device="cpu")
    rng.uniform(size=5)
    first = rng.spawn(2)
    twin = pickle.loads(pickle.dumps(rng))
    later = rng.spawn(2)
    assert [child.seed for child in twin.spawn(2)] == [child.seed for child in later]
    assert len({each.seed for each in (rng, *first, *later, *later[0].spawn(2), Generator())}) == 8
    assert rng.offset == 5
    assert torch.equal(twin.normal(size=9), rng.normal(size=9))
    assert isinstance(first[0].poisson(size=1), torch.Tensor)


def test_shapes_kinds_and_out():
    rng = Generator(0)
    assert (type(rng.normal()), type(rng.poisson())) == (np.float32, np.int64)
    assert rng.normal([[0], [1]], [1, 2, 3]).shape == (2, 3)
    assert rng.gamma([2], size=(4, 0)).shape == rng.negative_binomial(np.ones((4, 0)), 0.5).shape == (4, 0)
    assert rng.uniform([0.0], dtype=float).dtype == np.float64
    assert rng.offset == 9
    assert rng.normal(torch.zeros(2, dtype=torch.bfloat16), dtype=torch.bfloat16).dtype == torch.bfloat16
    room = np.full(20, -1.0)
    assert Generator(0).uniform(out=room[1::2]).base is room
    assert_same(room[1::2], Generator(0).uniform(size=10, dtype="float64"))
    assert (room[::2] == -1).all()
    loc = np.arange(300_000, dtype=np.float32)
    expected = Generator(0).normal(loc[::-1].copy())
    assert_same(Generator(0).normal(loc[::-1], out=loc), expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_sixteen_bits_are_the_cast_of_float32(dtype):
    call = ("normal", (0, 3e4))
    assert_same(draw(call, 10_001, dtype=dtype), fewbits.cast(draw(call, 10_001), dtype))


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        *((dtype, *ends) for dtype in ("float16", "bfloat16") for ends in ((0, 1), (-1.3, -1.1), (-0.001, 0))),
        ("float32", 2**24, 2**24 + 4),
        ("float32", 0.7, 0.7000003),
        ("float32", -3e38, 3e38),
        ("float64", 2**53, 2**53 + 4),
        ("float64", -1.7e308, 1.7e308),
        ("float64", 0, 2e-323),
    ],
)
def test_uniform_stays_in_its_range_and_spreads_over_it(dtype, low, high):
    drawn = Generator(1).uniform(low, high, 300_000, dtype=dtype).astype(np.float64)
    assert low <= drawn.min() <= low * 0.75 + high * 0.25
    assert low / 2 + high / 2 <= drawn.max() < high


def test_degenerate_and_huge_parameters():
    rng = Generator(0)
    assert (rng.uniform(0.1, 0.1, 99) == np.float32(0.1)).all()
    assert (rng.normal(3, 0, 99) == 3).all()
    for zeros in (
        *(rng.gamma(shape, size=99) for shape in (0, -0.0, 5e-324)),
        rng.exponential(0, 99),
        rng.poisson(0, 99),
        rng.negative_binomial(3, 1, 99),
        rng.generalized_negative_binomial(0, 2, 99),
    ):
        assert not zeros.any()
    assert (rng.gamma(1e300, 1e-300, 99) == 1).all()
    assert (rng.normal(1e300, 1e60, 99) == np.finfo("f4").max).all()
    for dtype, top in (("float32", 3e38), ("float64", 1.7e308)):
        standard, limit = (Generator(0).normal(size=9999, dtype=dtype).astype("f8") - 1), np.finfo(dtype).max / top
        drawn = Generator(0).normal(-top, top, 9999, dtype=dtype)
        np.testing.assert_allclose(drawn / top, standard.clip(-limit, limit), atol=1e-6)
        assert np.isfinite([rng.gamma(5, top, 99, dtype=dtype), rng.exponential(top, 99, dtype=dtype)]).all()


@inlined
def _from_words(words, out):
    given = laws.Words([load(words.of(np.uint32), 0, 16)] * 4, lambda: [load(words.of(np.uint32), 16, 16)] * 4, False)
    radius, angle, *_ = given.uniforms(0)
    results = laws.standard_uniform(given), laws.standard_exponential(radius), laws.standard_normals(radius, angle)[0]
    for row, result in enumerate(results):
        store(out.of(np.float32), 16 * row, result)


@kernel
def from_words(variant, words: Pointer, out: Pointer):
    _from_words(words, out)


def test_the_most_extreme_words():
    words, out = np.zeros((2, 16), np.uint32), np.empty((3, 16), np.float32)
    words[0, 1:3] = words[1, 2:4] = 2**32 - 1
    from_words[None](words, out)
    uniform, exponential, normal = out
    assert (uniform.min(), uniform.max()) == (0, 1 - 2**-24)
    assert [exponential.min(), exponential.max()] == pytest.approx([2**-64, 64 * np.log(2)], rel=1e-6, abs=0)
    assert normal.max() == pytest.approx(9.419, abs=1e-3)


@pytest.mark.parametrize(
    ("law", "parameters", "named"),
    [
        *(("poisson", (rate,), "lam") for rate in (-1, np.nan, np.inf, 1e25, [1, np.nan, 3], 10**400)),
        ("uniform", ([0, 2], 1), "low must not be above high"),
        ("uniform", (np.float32([0.1, 0]), 0.1), "low must not be above high"),
        ("uniform", (0, np.inf), "high"),
        ("normal", (np.nan, 1), "loc"),
        ("normal", (0, torch.tensor([1, -1e-30])), "scale"),
        ("normal", ([1, 2], [1, 2, 3]), "do not broadcast"),
        ("exponential", (-1,), "scale"),
        ("gamma", (np.nan,), "shape"),
        ("negative_binomial", (0, 0.5), "n must"),
        *(("negative_binomial", (3, p), r"\bp\b") for p in (0, 1e-20, 5e-324, 1.01)),
        ("generalized_negative_binomial", (1, -1), "alpha"),
        ("generalized_negative_binomial", (1e10, 1e300), "mu and alpha"),
    ],
)
def test_bad_parameters_are_named_and_nothing_is_drawn(law, parameters, named):
    rng = Generator(0, offset=3)
    with pytest.raises(ValueError, match=named):
        getattr(rng, law)(*parameters)
    assert rng.offset == 3


def test_other_bad_arguments():
    rng = Generator(0, offset=2**64 - 5)
    for error, call in [
        (ValueError, lambda: rng.normal(size=6)),
        (ValueError, lambda: rng.normal(size=-1)),
        (ValueError, lambda: rng.normal([0, 1], size=3)),
        (ValueError, lambda: rng.normal(size=2, out=np.empty(3))),
        (TypeError, lambda: rng.normal(size=2.0)),
        (TypeError, lambda: rng.normal("1")),
        (TypeError, lambda: rng.normal(1j)),
        (TypeError, lambda: rng.normal(dtype=int)),
        (TypeError, lambda: rng.poisson(dtype="float32")),
        (ValueError, lambda: Generator(-1)),
        (ValueError, lambda: Generator(0, offset=-1)),
        (ValueError, lambda: Generator(0, device="nowhere")),
        (TypeError, lambda: Generator(0.5)),
    ]:
        with pytest.raises(error):
            call()
    assert rng.offset == 2**64 - 5


@pytest.mark.parametrize("law", ["uniform", "normal", "exponential", "gamma"])
def test_gradients_are_those_of_torch_distributions(law, monkeypatch):
    first, second = (torch.tensor(each, requires_grad=True) for each in ([[0.3], [2.5]], [3.0, 4.0, 9.0]))
    parameters, size = (second,) if law == "exponential" else (first, second), (50, 2, 3)
    ours = getattr(Generator(5), law)(*parameters, size=size)
    with torch.no_grad():
        assert torch.equal(ours, getattr(Generator(5), law)(*parameters, size=size))
        noise = getattr(Generator(5, device="cpu"), law)(*parameters[: law == "gamma"], size=size)

    distributions = torch.distributions
    monkeypatch.setattr(torch, "rand", lambda *_, **__: noise)
    monkeypatch.setattr(distributions.normal, "_standard_normal", lambda *_, **__: noise)
    monkeypatch.setattr(torch.Tensor, "exponential_", lambda _: noise)
    if law == "gamma":
        theirs = (
            noise + (first - first.detach()) * torch._standard_gamma_grad(first.detach().expand(size), noise)
        ) * second
    else:
        peer = {"uniform": distributions.Uniform, "normal": distributions.Normal}.get(law)
        theirs = (peer(first, second) if peer else distributions.Exponential(1 / second.expand(2, 3))).rsample((50,))
    torch.testing.assert_close(ours, theirs)
    gradients = (torch.autograd.grad(each.square().sum(), parameters) for each in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=0)


@pytest.mark.parametrize("shape", [1e-3, 0.1, 1, 7.5, 100, 1e4, 1e8])
def test_a_gamma_sample_keeps_its_quantile(shape):
    shapes = torch.full((2000,), shape, dtype=torch.float64, requires_grad=True)
    samples = Generator(0).gamma(shapes, dtype="float64")
    (gradient,) = torch.autograd.grad(samples.sum(), shapes)
    assert gradient.isfinite().all()
    kept, step = samples.detach().numpy() > 1e-200, 1e-6 * shape
    quantiles = stats.gamma.cdf(samples.detach().numpy()[kept], shape)
    moved = stats.gamma.ppf(quantiles, shape + step) - stats.gamma.ppf(quantiles, shape - step)
    np.testing.assert_allclose(gradient[kept], moved / (2 * step), rtol=4e-3)
