"""The samplers against NumPy, torch and, where it is installed, Intel MKL; and `cast` against torch and ml_dtypes."""

from functools import partial

import ml_dtypes
import numpy as np
import torch

import fewbits
from figures import Table
from timing import best_times, use_threads

try:
    import mkl_random
except ImportError:
    mkl_random = None

SIZE = 4_000_000
ours, numpy = fewbits.random.Generator(0), np.random.default_rng(0)
spread = numpy.uniform(0.5, 1.5, SIZE)


def tensor(parameter):
    return torch.as_tensor(parameter, dtype=torch.float32).expand(SIZE)


def negative_binomial_in_torch(n, p):
    return partial(torch.distributions.NegativeBinomial(tensor(n), 1 - tensor(p), validate_args=False).sample)


def cases():
    """Name, law, parameters, NumPy's quickest call, and torch's."""
    single = {"size": SIZE, "dtype": np.float32}
    yield "uniform", "uniform", (0, 1), partial(numpy.random, **single), partial(torch.rand, SIZE)
    yield "normal", "normal", (0, 1), partial(numpy.standard_normal, **single), partial(torch.randn, SIZE)
    exponential = partial(numpy.standard_exponential, **single)
    yield "exponential", "exponential", (1,), exponential, lambda: torch.empty(SIZE).exponential_()
    for name, shape in {"2.5": 2.5, "0.5": 0.5, "an array near 2.5": 2.5 * spread}.items():
        peers = partial(numpy.standard_gamma, shape, **single), partial(torch._standard_gamma, tensor(shape))
        yield f"gamma, {name}", "gamma", (shape,), *peers
    rates = {"4": 4, "100": 100, "an array near 4": 4 * spread, "an array near 100": 100 * spread}
    for name, rate in rates.items():
        peers = partial(numpy.poisson, rate, SIZE), partial(torch.poisson, tensor(rate))
        yield f"Poisson, {name}", "poisson", (rate,), *peers
    for name, n in {"5": 5, "an array near 5": 5 * spread}.items():
        peers = partial(numpy.negative_binomial, n, 0.3, SIZE), negative_binomial_in_torch(n, 0.3)
        yield f"negative binomial, {name} and 0.3", "negative_binomial", (n, 0.3), *peers
    loc, scale = spread.astype(np.float32), spread[::-1].astype(np.float32)
    peers = partial(numpy.normal, loc, scale), partial(torch.normal, tensor(loc), tensor(scale))
    yield "normal, two arrays", "normal", (loc, scale), *peers
    peers = partial(numpy.uniform, -loc, scale), torch.distributions.Uniform(tensor(-loc), tensor(scale)).sample
    yield "uniform, two arrays", "uniform", (-loc, scale), *peers


def on_threads(threads, function):
    fewbits.set_num_threads(threads)
    return function()


def mkl_time(law, parameters):
    """Its quickest generator's. It draws float64 and int32."""
    states = {name: mkl_random.MKLRandomState(0, brng=name) for name in ("MT19937", "SFMT19937", "PHILOX4X32X10")}
    draws = {name: partial(getattr(state, law), *parameters, size=SIZE) for name, state in states.items()}
    return min(best_times(draws, rounds=3).values())


def nanoseconds(seconds):
    return f"{seconds / SIZE * 1e9:.2f}"


def sampler_cells(law, parameters, by_numpy, by_torch):
    draw = partial(getattr(ours, law), *parameters, size=SIZE)
    calls = {threads: partial(on_threads, threads, draw) for threads in (1, 2)}
    is_scalar = all(map(np.isscalar, parameters))
    times = best_times(calls | {"numpy": by_numpy, "torch": by_torch}, rounds=20 if is_scalar else 5)
    cells = [nanoseconds(times[key]) for key in (1, "numpy", "torch")]
    if mkl_random:
        cells.append(nanoseconds(mkl_time(law, parameters)) if is_scalar else "")
    ratio = min(times["numpy"], times["torch"]) / times[1]
    return [*cells, f"{ratio:.1f}", f"{times[1] / times[2]:.2f}"]


def cast_rows():
    fewbits.set_num_threads(1)
    x = numpy.standard_normal(SIZE, dtype=np.float32)
    for name in ("float16", "bfloat16", "float8_e4m3fn"):
        calls = (
            partial(fewbits.cast, x, name),
            partial(fewbits.cast, x, name, rounding="stochastic"),
            partial(x.astype, getattr(ml_dtypes, name, name)),
            partial(torch.from_numpy(x).to, getattr(torch, name)),
        )
        yield [name, *map(nanoseconds, best_times(dict(enumerate(calls))).values())]


if __name__ == "__main__":
    use_threads(1)
    peers = ["NumPy", "torch", "MKL"] if mkl_random else ["NumPy", "torch"]
    table = Table("samplers")
    # The label names the columns, which differ once MKL is installed.
    rows = [[name, *table.measure(f"{name} against {peers}", sampler_cells, *case)] for name, *case in cases()]
    table.finish(["ns a sample", "fewbits", *peers, "times as fast", "gain from two threads"], rows)
    Table("cast").finish(["ns a value, from float32", "`cast`", "stochastic", "`astype`", "torch"], list(cast_rows()))
