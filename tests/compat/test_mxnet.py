import numpy as np
import pytest
import torch

from fewbits.compat import mxnet
from fewbits.random import Generator
from tests.support import assert_same

#: MXNet's own test parameters, and the mean and variance that they stand for.
LAWS = {
    "uniform": (([0, 2.5, -9.75, -1], [1, 3.7, 4.2, 10.5]), lambda a, b: ((a + b) / 2, (b - a) ** 2 / 12)),
    "normal": (([0, 2.5, -9.75, -7], [1, 3.7, 4.2, 1.5]), lambda mu, sigma: (mu, sigma**2)),
    "exponential": (([1, 8.5, 2.7, 0.5],), lambda lam: (1 / lam, lam**-2)),
    "gamma": (([0.1, 2.5, 9.75, 11], [1, 0.7, 0.5, 0.3]), lambda a, b: (a * b, a * b * b)),
    "poisson": (([25, 8.5, 2.7, 0.5],), lambda lam: (lam, lam)),
    "negative_binomial": (([3, 4, 5, 6], [0.4, 0.77, 0.5, 0.84]), lambda k, p: (k * (1 - p) / p, k * (1 - p) / p**2)),
    "generalized_negative_binomial": (([2, 2.5, 1.3, 1.9], [1, 0.1, 0.2, 0.5]), lambda mu, a: (mu, mu + a * mu * mu)),
}


@pytest.mark.parametrize("law", LAWS)
def test_moments_shapes_and_seeding(law):
    parameters, moments = [np.reshape(each, (2, 2)) for each in LAWS[law][0]], LAWS[law][1]
    sample, random = getattr(mxnet, f"sample_{law}"), getattr(mxnet, f"random_{law}")
    mxnet.seed(128)
    drawn = sample(*parameters, shape=(500, 500))
    assert (drawn.shape, drawn.dtype) == ((2, 2, 500, 500), np.float32)
    np.testing.assert_allclose([drawn.mean((2, 3), "f8"), drawn.var((2, 3), "f8")], moments(*parameters), 0.04, 0.01)
    mxnet.seed(128)
    assert_same(random(*(each[0, 0] for each in parameters), shape=(500, 500)), drawn[0, 0])
    assert (random().shape, sample(*parameters).shape) == ((1,), (2, 2))
    assert sample(*map(torch.tensor, parameters), 3, "float64").dtype == torch.float64


def test_defaults_keywords_and_out():
    mxnet.seed(7, ctx="all")
    out = np.empty((2, 3))
    assert mxnet.random_normal(loc=1, scale=2, out=out) is out
    assert_same(out, Generator(7).normal(1, 2, (2, 3), dtype="float64"))
    assert not mxnet.random_negative_binomial(shape=9).any()
    assert not mxnet.random_negative_binomial(k=0, p=0.5, shape=9).any()
    assert mxnet.random_poisson(1e6, dtype="float16") == 65504
    assert mxnet.sample_normal(mu=np.zeros(2), sigma=np.ones(2), shape=()).shape == (2,)


def test_errors_use_mxnets_names():
    for error, named, call in [
        (ValueError, "one shape", lambda: mxnet.sample_gamma(np.ones(2), np.ones(1))),
        (ValueError, "sigma", lambda: mxnet.sample_normal(np.ones(2), -np.ones(2))),
        (ValueError, "lam", lambda: mxnet.random_exponential(0)),
        (ValueError, "k must", lambda: mxnet.random_negative_binomial(-1)),
        (ValueError, "ctx", lambda: mxnet.random_uniform(ctx="gpu(0)")),
        (TypeError, "sample_poisson", lambda: mxnet.random_poisson(np.ones(2))),
        (TypeError, "dtype", lambda: mxnet.random_poisson(dtype="int32")),
    ]:
        with pytest.raises(error, match=named):
            call()
