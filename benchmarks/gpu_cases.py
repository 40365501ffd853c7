"""The calls that gpu_check.py compares with the CPU and times. Between them they run every Triton kernel."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

import fewbits
from fewbits.compat import fbgemm

ROW = 4096


class Case(NamedTuple):
    #: Takes `prepare`'s results. Torch's own does too, if there is one.
    ours: Callable
    torchs: Callable | None = None
    #: From two matrices on the device, to the operands.
    prepare: Callable = lambda x, y: (x,)
    #: Relative, for sums, whose order differs. Otherwise every bit must agree.
    tolerance: float = 0
    reads_operands: bool = True


def half(x, y):
    return (x.bfloat16(),)


def both(x, y):
    return x, y


def figures(stats):
    return torch.tensor(
        [stats.count, stats.nonfinite, stats.finite.sqnr, stats.finite.max_error, stats.finite.zeroed],
        dtype=torch.float64,
    )


def gradient(loss, x, y):
    return torch.autograd.grad(loss(x := x.detach().requires_grad_(), y), x)[0]


def draw(law, parameters, x):
    return getattr(fewbits.random.Generator(3, device=x.device), law)(*parameters, size=x.shape)


def quantizing(scheme, prepare=half, **options):
    return Case(partial(fewbits.quantize, scheme=scheme, **options), prepare=prepare)


def decoding(scheme):
    return Case(fewbits.dequantize, prepare=lambda x, y: (fewbits.quantize(x.bfloat16(), scheme),))


def sampling(law, *parameters, torchs=None):
    return Case(partial(draw, law, parameters), torchs, lambda x, y: (x[: max(1, len(x) // 8)],), reads_operands=False)


CASES = {
    "quantize mxfp4, bfloat16": quantizing("mxfp4"),
    "quantize mxfp4, float32": quantizing("mxfp4", lambda x, y: (x,)),
    "quantize nvfp4, given its tensor scale": quantizing("nvfp4", tensor_scale=2.0**-4 / 3),
    "quantize nvfp4": quantizing("nvfp4"),
    **{f"quantize {scheme}": quantizing(scheme) for scheme in ("fp8_e4m3", "mxfp8", "int4")},
    **{f"dequantize {scheme}": decoding(scheme) for scheme in ("mxfp4", "nvfp4", "fp8_e4m3", "int4")},
    **{
        f"quantize {scheme}": quantizing(scheme, seed=5)
        for scheme in (
            "mxfp6_e2m3",
            "uint4",
            "nf4",
            "int8:block=tensor",
            "nvfp4:scale=search",
            "mxfp4:rounding=stochastic",
        )
    },
    "quantize mxfp4, rows of 4095": quantizing("mxfp4", lambda x, y: (x[:, 1:].contiguous(),)),
    "fake_quantize nvfp4": Case(partial(fewbits.fake_quantize, scheme="nvfp4"), prepare=half),
    "fp32_to_mx4": Case(fbgemm.fp32_to_mx4),
    "measure mxfp4": Case(lambda x: figures(fewbits.measure(x, "mxfp4")), tolerance=1e-9),
    "measure, with NaN": Case(
        lambda x: figures(fewbits.measure(x, "mxfp4")), None, lambda x, y: (x.where(x != x[0, 0], torch.nan),), 1e-9
    ),
    "compare": Case(lambda x, y: figures(fewbits.compare(x, y)), functional.mse_loss, both, 1e-9),
    "cast to bfloat16": Case(partial(fewbits.cast, dtype=torch.bfloat16), torch.Tensor.bfloat16),
    "cast to float8": Case(partial(fewbits.cast, dtype=torch.float8_e4m3fn), lambda x: x.to(torch.float8_e4m3fn)),
    "search in one row": Case(fewbits.searchsorted, torch.searchsorted, lambda x, y: (y[0].sort().values, x)),
    "search in rows, with a sorter": Case(
        *(lambda x, y, order, f=f: f.searchsorted(x, y, sorter=order) for f in (fewbits, torch)),
        lambda x, y: (x, y, x.argsort(stable=True)),
    ),
    "smooth-L1 mean": Case(fewbits.smooth_l1_loss, functional.smooth_l1_loss, both, 1e-5),
    "smooth-L1 of each": Case(
        *(partial(f.smooth_l1_loss, reduction="none") for f in (fewbits, functional)), both, 1e-6
    ),
    "smooth-L1 and its gradient": Case(
        *(partial(gradient, f.smooth_l1_loss) for f in (fewbits, functional)), both, 1e-6
    ),
    "uniform": sampling("uniform", torchs=torch.rand_like),
    "normal": sampling("normal", torchs=torch.randn_like),
    "exponential": sampling("exponential", torchs=lambda x: torch.empty_like(x).exponential_()),
    "gamma": sampling("gamma", 2.5, torchs=lambda x: torch._standard_gamma(torch.full_like(x, 2.5))),
    "Poisson, 4": sampling("poisson", 4, torchs=lambda x: torch.poisson(torch.full_like(x, 4))),
    "Poisson, 100": sampling("poisson", 100, torchs=lambda x: torch.poisson(torch.full_like(x, 100))),
    "negative binomial": sampling("negative_binomial", 5, 0.3),
}
