"""The devices that `fewbits doctor` finds, each checked against the CPU's results on NumPy arrays."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fewbits import _ops
from fewbits._ops.backends import forces_triton, uses_triton
from fewbits._words import cause_of
from fewbits.random import Generator

_SCHEMES = ("mxfp4", "nvfp4", "mxfp8:rounding=stochastic", "mxfp6_e2m3:scale=search", "uint4", "nf4", "fp8_e4m3")
_LAWS = {"uniform": (), "normal": (), "gamma": (0.7,), "poisson": (50,), "negative_binomial": (5, 0.3)}


def devices() -> Iterator[tuple[str, str]]:
    """Each one's name for torch, and for people."""
    try:
        import torch
    except ImportError:
        return
    if forces_triton():
        yield from [] if torch.cuda.is_available() else [("cpu", "Triton's interpreter")]
    yield from ((f"cuda:{index}", torch.cuda.get_device_name(index)) for index in range(torch.cuda.device_count()))
    if torch.backends.mps.is_available():
        yield "mps", "Apple GPU"


def backend_of(device: str) -> str:
    import torch

    return "triton" if uses_triton(torch.device(device)) else "metal" if device == "mps" else "cpu"


def faults_on(device: str) -> list[str]:
    faults = []
    for name, check in _checks(device).items():
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "fewbits")
                faults += [] if check() else [name]
        except Exception as error:  # A broken driver or compiler is just what this command is for.
            faults.append(f"{name} ({type(error).__name__}: {cause_of(error)})")
    return faults


def _checks(device: str) -> dict[str, Callable[[], bool]]:
    import torch

    x, y = (
        Generator(seed).normal(size=(37, 130)) * np.float32(2) ** np.arange(-18, 19, dtype="f4")[:, None]
        for seed in (1, 2)
    )

    def agrees(function: Callable[..., Any], *arrays: Any, tolerance: float = 0) -> Callable[[], bool]:
        def check() -> bool:
            found = torch.as_tensor(function(*(torch.tensor(array, device=device) for array in arrays)))
            return np.allclose(found.cpu().numpy(), function(*arrays), rtol=tolerance, atol=0)

        return check

    def draws(law: str) -> Callable[[], bool]:
        def check() -> bool:
            found, expected = (
                getattr(Generator(3, offset=1, device=d), law)(*_LAWS[law], size=999) for d in (device, None)
            )
            return np.array_equal(found.cpu().numpy(), expected)

        return check

    def quantizing(scheme: str) -> dict[str, Callable[[], bool]]:
        return {
            f"quantize {scheme}": agrees(lambda x: _ops.quantize(x, scheme, seed=5).codes, x),
            f"dequantize {scheme}": agrees(lambda x: _ops.dequantize(_ops.quantize(x, scheme, seed=5)), x),
        }

    return {
        **{name: check for scheme in _SCHEMES for name, check in quantizing(scheme).items()},
        "measure": agrees(lambda x: _ops.measure(x, "mxfp4").sqnr, x, tolerance=1e-6),
        "cast": agrees(lambda x: _ops.cast(x, "float16"), x),
        "searchsorted": agrees(lambda x, y, order: _ops.searchsorted(x, y, sorter=order), x, y, x.argsort()),
        "smooth_l1_loss": agrees(_ops.smooth_l1_loss, x, y, tolerance=1e-5),
        **{law: draws(law) for law in _LAWS},
    }
