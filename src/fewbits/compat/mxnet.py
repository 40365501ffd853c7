"""MXNet's samplers, with its names, defaults and shape rule, on NumPy arrays or torch tensors. See docs/compat.md."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from fewbits._arrays import as_array, as_output, float_name, for_caller, is_tensor
from fewbits._ops import cast
from fewbits._ops.parameters import as_parameter, check_range, checked_size
from fewbits.random import _COUNTING_LAWS, Generator

__all__ = [
    "random_exponential",
    "random_gamma",
    "random_generalized_negative_binomial",
    "random_negative_binomial",
    "random_normal",
    "random_poisson",
    "random_uniform",
    "sample_exponential",
    "sample_gamma",
    "sample_generalized_negative_binomial",
    "sample_negative_binomial",
    "sample_normal",
    "sample_poisson",
    "sample_uniform",
    "seed",
]

_generator = Generator()
_is_seeded = False


def seed(seed_state: int, ctx: Any = "all") -> None:
    """Start the module's stream again: from here on it is that of `fewbits.random.Generator(seed_state)`."""
    global _generator, _is_seeded
    if not isinstance(seed_state, int | np.integer):
        raise TypeError(f"seed_state must be an integer, not {type(seed_state).__name__}")
    _check_context(None if ctx == "all" else ctx)
    _generator, _is_seeded = Generator(int(seed_state) % (1 << 64)), True


def _after_fork() -> None:
    global _generator
    # Workers that nobody seeded should not repeat each other.
    _generator = _generator if _is_seeded else Generator()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def random_uniform(
    low: float = 0, high: float = 1, shape: Any = None, ctx: Any = None, dtype: Any = None, out: Any = None
) -> Any:
    """From `low` up to, but not including, `high`."""
    return _random("uniform", {"low": low, "high": high}, shape, ctx, dtype, out)


def random_normal(
    loc: float = 0, scale: float = 1, shape: Any = None, ctx: Any = None, dtype: Any = None, out: Any = None
) -> Any:
    """`scale` is the standard deviation."""
    return _random("normal", {"loc": loc, "scale": scale}, shape, ctx, dtype, out)


def random_exponential(lam: float = 1, shape: Any = None, ctx: Any = None, dtype: Any = None, out: Any = None) -> Any:
    """`lam` is the rate: the mean is 1 / lam."""
    return _random("exponential", {"lam": lam}, shape, ctx, dtype, out)


def random_gamma(
    alpha: float = 1, beta: float = 1, shape: Any = None, ctx: Any = None, dtype: Any = None, out: Any = None
) -> Any:
    """`alpha` is the shape and `beta` the scale."""
    return _random("gamma", {"alpha": alpha, "beta": beta}, shape, ctx, dtype, out)


def random_poisson(lam: float = 1, shape: Any = None, ctx: Any = None, dtype: Any = None, out: Any = None) -> Any:
    """Counts, as floats, with mean `lam`."""
    return _random("poisson", {"lam": lam}, shape, ctx, dtype, out)


def random_negative_binomial(
    k: float = 1, p: float = 1, shape: Any = None, ctx: Any = None, dtype: Any = None, out: Any = None
) -> Any:
    """Counts, as floats, with mean k (1 - p) / p."""
    return _random("negative_binomial", {"k": k, "p": p}, shape, ctx, dtype, out)


def random_generalized_negative_binomial(
    mu: float = 1, alpha: float = 1, shape: Any = None, ctx: Any = None, dtype: Any = None, out: Any = None
) -> Any:
    """Counts, as floats, with mean `mu` and variance `mu + alpha * mu**2`."""
    return _random("generalized_negative_binomial", {"mu": mu, "alpha": alpha}, shape, ctx, dtype, out)


def sample_uniform(low: Any, high: Any, shape: Any = None, dtype: Any = None, out: Any = None) -> Any:
    """`shape` samples of `random_uniform` for each element of the parameters."""
    return _sample("uniform", {"low": low, "high": high}, shape, dtype, out)


def sample_normal(mu: Any, sigma: Any, shape: Any = None, dtype: Any = None, out: Any = None) -> Any:
    """`shape` samples of `random_normal` for each element of the parameters."""
    return _sample("normal", {"mu": mu, "sigma": sigma}, shape, dtype, out)


def sample_exponential(lam: Any, shape: Any = None, dtype: Any = None, out: Any = None) -> Any:
    """`shape` samples of `random_exponential` for each rate."""
    return _sample("exponential", {"lam": lam}, shape, dtype, out)


def sample_gamma(alpha: Any, beta: Any, shape: Any = None, dtype: Any = None, out: Any = None) -> Any:
    """`shape` samples of `random_gamma` for each element of the parameters."""
    return _sample("gamma", {"alpha": alpha, "beta": beta}, shape, dtype, out)


def sample_poisson(lam: Any, shape: Any = None, dtype: Any = None, out: Any = None) -> Any:
    """`shape` samples of `random_poisson` for each rate."""
    return _sample("poisson", {"lam": lam}, shape, dtype, out)


def sample_negative_binomial(k: Any, p: Any, shape: Any = None, dtype: Any = None, out: Any = None) -> Any:
    """`shape` samples of `random_negative_binomial` for each element of the parameters."""
    return _sample("negative_binomial", {"k": k, "p": p}, shape, dtype, out)


def sample_generalized_negative_binomial(
    mu: Any, alpha: Any, shape: Any = None, dtype: Any = None, out: Any = None
) -> Any:
    """`shape` samples of `random_generalized_negative_binomial` for each element of the parameters."""
    return _sample("generalized_negative_binomial", {"mu": mu, "alpha": alpha}, shape, dtype, out)


def _check_context(ctx: Any) -> None:
    if ctx is not None and not str(ctx).startswith("cpu"):
        raise ValueError(f"ctx must be the CPU, not {ctx}")


def _random(law: str, given: dict[str, Any], shape: Any, ctx: Any, dtype: Any, out: Any) -> Any:
    _check_context(ctx)
    parameters = {name: as_parameter(value, name) for name, value in given.items()}
    if arrays := [name for name, value in parameters.items() if not isinstance(value, float)]:
        raise TypeError(f"random_{law} takes a number for {arrays[0]}; for arrays use sample_{law}")
    size = checked_size(shape) if shape is not None else (1,) if out is None else as_array(out, "out").data.shape
    return _draw(law, parameters, size, dtype, out, is_tensor(out))


def _sample(law: str, given: dict[str, Any], shape: Any, dtype: Any, out: Any) -> Any:
    arrays = {name: np.asarray(as_parameter(value, name)) for name, value in given.items()}
    own, *others = (array.shape for array in arrays.values())
    if others and others != [own]:
        raise ValueError(f"{' and '.join(given)} must have one shape, not {own} and {others[0]}")
    each = () if shape is None else checked_size(shape)
    columns = {name: array.reshape(own + (1,) * len(each)) for name, array in arrays.items()}
    return _draw(law, columns, own + each, dtype, out, any(map(is_tensor, (*given.values(), out))))


def _draw(law: str, given: dict[str, Any], size: Sequence[int], dtype: Any, out: Any, is_torch: bool) -> Any:
    if dtype is None or dtype == "None":
        dtype = "float32" if out is None else as_array(out, "out").dtype
    dtype = float_name(dtype)
    target = None if out is None else as_output(out, "out", tuple(size), dtype, is_torch)
    parameters = _in_numpys_meaning(law, given)
    if law in _COUNTING_LAWS:
        counts = _generator._draw(law, parameters, size, None, None, list(given)).astype(np.float64)
        samples = counts if dtype == "float64" else cast(counts, dtype)
    else:
        samples = _generator._draw(law, parameters, size, dtype, None, list(given))
    data = as_array(samples, "samples").data
    if target is None:
        return for_caller(data, dtype, is_torch)
    target.data[...] = data
    return out


def _in_numpys_meaning(law: str, given: dict[str, Any]) -> list[Any]:
    if law == "exponential":
        check_range(as_parameter(given["lam"], "lam"), "lam", 1e-308, math.inf, "finite and above 0")
        return [1 / np.asarray(given["lam"], np.float64)]
    if law == "negative_binomial":
        # MXNet allows k = 0, which always gives 0. So does the least k above it.
        return [np.where(np.equal(given["k"], 0), np.float64(math.ulp(0)), given["k"]), given["p"]]
    return list(given.values())
