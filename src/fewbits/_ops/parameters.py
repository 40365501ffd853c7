"""Checking a sampler's parameters, before anything is drawn."""

import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from fewbits._arrays import as_reals, as_tensor, check_storage, is_tensor, outline
from fewbits._kernels.cpu import LARGEST_RATE

#: A float, or an array or tensor of them.
Parameter: TypeAlias = Any

_ANY = (-math.inf, math.inf, "finite")
#: Each range is open at both ends.
_BELOW_ZERO = -math.ulp(0)
_NOT_NEGATIVE = (_BELOW_ZERO, math.inf, "finite and not negative")
_RATE = (_BELOW_ZERO, math.nextafter(LARGEST_RATE, math.inf), f"from 0 to {LARGEST_RATE:g}")
_RANGES: dict[str, dict[str, tuple[float, float, str]]] = {
    "uniform": {"low": _ANY, "high": _ANY},
    "normal": {"loc": _ANY, "scale": _NOT_NEGATIVE},
    "exponential": {"scale": _NOT_NEGATIVE},
    "gamma": {"shape": _NOT_NEGATIVE, "scale": _NOT_NEGATIVE},
    "poisson": {"lam": _RATE},
    "negative_binomial": {
        "n": (0, math.inf, "finite and above 0"),
        "p": (0, math.nextafter(1, 2), "above 0 and at most 1"),
    },
    "generalized_negative_binomial": {"mu": _RATE, "alpha": _NOT_NEGATIVE},
}


def checked_parameters(
    law: str, given: Sequence[Any], names: Sequence[str] = (), device: Any = None
) -> tuple[list[Parameter], tuple[int, ...]]:
    """Return the parameters and the shape that they broadcast to. `law` names the distribution.

    `names` replaces the parameters' own names in errors. With a `device`, arrays become tensors there.
    """
    names = names or list(_RANGES[law])
    parameters = [as_parameter(value, name, device) for value, name in zip(given, names, strict=True)]
    for parameter, name, bounds in zip(parameters, names, _RANGES[law].values(), strict=True):
        check_range(parameter, name, *bounds)
    shapes = [tuple(parameter.shape) for parameter in parameters if not isinstance(parameter, float)]
    try:
        shape = np.broadcast_shapes(*shapes) if shapes else ()
    except ValueError:
        raise ValueError(
            f"{' and '.join(names)} have shapes {shapes[0]} and {shapes[1]}, which do not broadcast"
        ) from None
    if law == "uniform":
        low, high = _widened(*parameters) if len(shapes) == 1 else parameters
        if (low > high).any() if shapes else low > high:
            raise ValueError(f"{names[0]} must not be above {names[1]}")
    elif law.endswith("binomial") and math.prod(shape) and not _highest_rate(law, *parameters) <= LARGEST_RATE:
        raise ValueError(f"with these values of {names[0]} and {names[1]}, counts could pass {LARGEST_RATE:g}")
    # One distribution is quicker as scalars, whatever its shape.
    return [p.item() * 1.0 if not isinstance(p, float) and math.prod(p.shape) == 1 else p for p in parameters], shape


def as_parameter(value: Any, name: str, device: Any = None) -> Parameter:
    if isinstance(value, int | float):
        try:
            return float(value)
        except OverflowError:
            raise ValueError(f"{name} is too large for a float64") from None
    if device is not None:
        if is_tensor(value):
            as_reals(outline(value, name), name)
            check_storage(value, name)
        elif isinstance(value := as_parameter(value, name), float):
            return value
        return as_tensor(value, device).detach().double() if value.ndim else float(value.detach())
    array = as_reals(np.asarray(value) if isinstance(value, list | tuple | range) else value, name)
    is_plain = array.dtype in ("float32", "float64")
    data = array.data if is_plain else array._replace(data=np.atleast_1d(array.data)).widened()
    return data if array.data.ndim else float(data.item())


def check_range(parameter: Parameter, name: str, above: float, below: float, wording: str) -> None:
    ends = (
        (parameter,)
        if isinstance(parameter, float)
        else (parameter.min(), parameter.max())
        if all(parameter.shape)
        else ()
    )
    for end in ends:
        if not above < float(end) < below:
            shown = end if isinstance(end, np.generic) else float(end)
            raise ValueError(f"{name} must be {wording}, but {'is' if len(ends) == 1 else 'holds'} {shown}")


def checked_size(size: Any) -> tuple[int, ...]:
    try:
        shape = tuple(map(operator.index, size if np.iterable(size) else (size,)))
    except TypeError:
        raise TypeError(f"size must be an integer or a sequence of integers, not {size!r}") from None
    if min(shape, default=0) < 0:
        raise ValueError(f"size must not be negative, but is {size}")
    return shape


def _widened(*parameters: Parameter) -> Sequence[Parameter]:
    """NumPy would narrow a number to the dtype of an array. Tensors are float64 already."""
    return parameters if any(map(is_tensor, parameters)) else [np.asarray(each, np.float64) for each in parameters]


def _highest_rate(law: str, first: Parameter, second: Parameter) -> float:
    """Return a Poisson rate that the gamma variate exceeds with a chance below 2^-64."""
    first, second = _widened(first, second)
    with np.errstate(over="ignore", invalid="ignore"):
        if law == "negative_binomial":
            return float(((first + 10 * first**0.5 + 50) * ((1 - second) / second)).max())
        return float((first + 10 * second**0.5 * first + 50 * (second * first)).max())
