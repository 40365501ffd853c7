"""Each sampler against SciPy's law. Seeds are fixed, and a right sampler fails a check once in 10,000 seeds."""

import zlib

import numpy as np
import pytest
from scipy import stats

from fewbits.random import Generator

SIZE = 2_000_000
LEVEL = 1e-4
TAIL = np.array([2e-5, 1e-4, 1e-3, 4e-3])
QUANTILES = np.r_[TAIL, np.linspace(0.01, 0.99, 99), 1 - TAIL[::-1]]


@pytest.fixture
def rng(request):
    return Generator(zlib.crc32(request.node.name.encode()))


def assert_fits(samples, law, edges=None, half_step=lambda edges: 0):
    """Chi-square over bins that close in on both tails, and each tail by itself."""
    edges = np.unique(law.ppf(QUANTILES) if edges is None else edges)
    below = np.searchsorted(np.sort(samples), edges, side="right")
    chances = law.cdf(edges + half_step(edges))
    expected, observed = np.diff(np.r_[0, chances, 1]) * samples.size, np.diff(np.r_[0, below, samples.size])
    kept = expected > 5
    assert stats.chi2.sf(((observed - expected)[kept] ** 2 / expected[kept]).sum(), kept.sum() - 1) > LEVEL
    for end in (0, -1):
        assert stats.binomtest(int(observed[end]), samples.size, expected[end] / samples.size).pvalue > LEVEL


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_uniform_normal_and_exponential(rng, dtype):
    assert_fits(rng.uniform(-1.5, 3, SIZE, dtype=dtype), stats.uniform(-1.5, 4.5))
    assert_fits(rng.normal(10, 0.5, SIZE, dtype=dtype), stats.norm(10, 0.5))
    assert_fits(rng.exponential(4, SIZE, dtype=dtype), stats.expon(scale=4))


def test_normal_tails_pass_six_sigma():
    rng, room, far = Generator(0), np.empty(1 << 22, np.float32), []
    for _ in range(400):
        rng.normal(out=room)
        far.append(room[(room > 4.5) | (room < -4.5)])
    far = np.abs(np.concatenate(far))
    assert far.max() > 6
    for sigma in (4.5, 5, 5.5, 5.8):
        assert stats.binomtest(int((far > sigma).sum()), rng.offset, 2 * stats.norm.sf(sigma)).pvalue > LEVEL


@pytest.mark.each_value
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [1e-3, 0.01, 0.5, 0.999, 1, 2.5, 30, 1e4, 1e8])
def test_gamma(rng, shape, dtype):
    law = stats.gamma(shape, scale=3)
    edges = law.ppf(QUANTILES).clip(1e-36 if dtype == "float32" else 1e-300).astype(dtype)
    assert_fits(rng.gamma(shape, 3, SIZE, dtype=dtype), law, edges, lambda edges: np.spacing(edges).astype("f8") / 2)


def test_small_gamma_values_underflow_only_when_they_must(rng):
    assert (rng.gamma(0.01, size=SIZE) == 0).mean() == pytest.approx(0.356, abs=0.002)
    # Here P(X < x) = x^shape / Gamma(shape + 1).
    assert (rng.gamma(1e-3, 1e200, SIZE, dtype="float64") < 1e-300).mean() == pytest.approx(0.3164, abs=0.002)


@pytest.mark.quick_cases("4", "32", "100000000.0")
@pytest.mark.parametrize("rate", [1e-4, 0.5, 4, 31.99, 32, 32.5, 100, 2000, 2**20, 2**20 + 0.5, 1e8])
def test_poisson(rng, rate):
    assert_fits(rng.poisson(rate, SIZE), stats.poisson(rate))


@pytest.mark.parametrize("rate", [5e9, 1e13, 1e15, 4e15])
def test_huge_rates_keep_their_variance_and_their_last_digits(rng, rate):
    counts = rng.poisson(rate, SIZE)
    assert_fits((counts - int(rate)) / rate**0.5, stats.norm())
    assert (counts - int(rate)).var() / rate == pytest.approx(1, abs=0.004)
    assert stats.chisquare(np.bincount(counts % 64)).pvalue > LEVEL


@pytest.mark.quick_cases("5-0.3", "0.05-0.01")
@pytest.mark.parametrize(("n", "p"), [(5, 0.3), (2.5, 0.2), (0.05, 0.01), (32, 0.5), (1e6, 0.999), (3, 1e-9)])
def test_negative_binomial(rng, n, p):
    assert_fits(rng.negative_binomial(n, p, SIZE), stats.nbinom(n, p))


@pytest.mark.parametrize(("mu", "alpha"), [(2, 0.3), (40, 2), (7, 0), (70, 1e-300)])
def test_generalized_negative_binomial(rng, mu, alpha):
    law = stats.nbinom(1 / alpha, 1 / (1 + mu * alpha)) if alpha > 1e-9 else stats.poisson(mu)
    assert_fits(rng.generalized_negative_binomial(mu, alpha, SIZE), law)


def assert_independent(first, second):
    cells = [np.searchsorted(np.unique(np.quantile(x, [0.01, 0.2, 0.4, 0.6, 0.8, 0.99])), x) for x in (first, second)]
    assert stats.chi2_contingency(stats.contingency.crosstab(*cells).count).pvalue > LEVEL


@pytest.mark.parametrize(
    ("law", "parameters"),
    [
        ("uniform", ()),
        ("normal", ()),
        ("exponential", ()),
        ("gamma", (0.7,)),
        ("poisson", (9,)),
        ("poisson", (40,)),
        ("negative_binomial", (5, 0.3)),
    ],
)
def test_neighbours_seeds_children_and_other_laws_are_independent(law, parameters):
    def draw(rng):
        return getattr(rng, law)(*parameters, size=200_000)

    samples = draw(Generator(41))
    for start, lag in ((0, 1), (1, 1), (0, 2), (0, 4), (3, 32)):
        assert_independent(samples[start:-lag:8], samples[start + lag :: 8])
    for other in (Generator(42), Generator(41 + 2**32), *Generator(41).spawn(1)):
        assert_independent(samples, draw(other))
    assert_independent(samples, Generator(41).uniform(size=200_000, dtype="float64"))
    assert_independent(samples, Generator(41).generalized_negative_binomial(9, 0.2, 200_000))
