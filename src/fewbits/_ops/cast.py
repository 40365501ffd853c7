"""The public `cast`, which narrows an array to a small float dtype."""

import sys
from typing import Any

from fewbits._arrays import as_floats, caller_dtype, dtype_name
from fewbits._formats import FLOAT_TYPES, ROUNDINGS, FloatType, one_of
from fewbits._kernels.arithmetic.narrowing import Findings
from fewbits._ops.backends import Backend, backend_for
from fewbits._ops.eager.quantize import with_straight_through
from fewbits._ops.options import seed_for

_OVERFLOWS = ("saturate", "inf", "raise")


def cast(
    x: Any, dtype: Any, *, overflow: str = "saturate", rounding: str = "half_even", seed: int | None = None
) -> Any:
    """`x` in a narrower float dtype, each value rounded once. In torch, the gradient passes straight through.

    NaN stays NaN. An infinity stays, or becomes NaN in a dtype that has none. float6 and float4 have neither, and
    refuse both.

    Args:
        x: a NumPy array or torch tensor of float64, float32, float16 or bfloat16.
        dtype: float32, float16, bfloat16 or a float8 type; for NumPy also float6 or float4. A dtype, or its name.
        overflow: what a finite value that rounds beyond the largest does: "saturate", "inf" or "raise".
        rounding: "half_even", "half_away", "half_zero" or "stochastic".
        seed: for stochastic rounding. By default fresh entropy, or torch's generator for a tensor.
    """
    backend, is_plain = backend_for(x), (overflow, rounding, seed) == ("saturate", "half_even", None)
    if backend.repeated and is_plain:
        result = backend.repeated(_cast, (x,), backend, dtype, overflow, rounding, seed)
    else:
        result = _cast(x, backend, dtype, overflow, rounding, seed)
    needs_gradient = getattr(x, "requires_grad", False) and sys.modules["torch"].is_grad_enabled()
    return with_straight_through(x, result) if needs_gradient else result


def _cast(x: Any, backend: Backend, dtype: Any, overflow: str, rounding: str, seed: int | None) -> Any:
    data, source, is_torch = as_floats(x, "x", backend.view)
    to, overflow, rounding = _checked_options(dtype, overflow, rounding, is_torch)
    seed, words = seed_for(seed, rounding == "stochastic", is_torch), f"int{max(8, to.bits)}"
    codes = backend.empty(data.shape, words)
    _check_findings(backend.cast(data, source, to, overflow, rounding, seed, codes), to, overflow)

    return backend.for_caller(codes, words, is_torch).view(caller_dtype(to.name, is_torch))


def _checked_options(dtype: Any, overflow: str, rounding: str, is_torch: bool) -> tuple[FloatType, str, str]:
    to = _float_type(dtype, is_torch)
    overflow, rounding = one_of(overflow, _OVERFLOWS, "overflow policy"), one_of(rounding, ROUNDINGS, "rounding")
    if overflow == "inf" and not to.has_infinity:
        raise ValueError(f'{to.name} has no infinity: use overflow="saturate" or "raise"')
    return to, overflow, rounding


def _check_findings(found: Findings, to: FloatType, overflow: str) -> None:
    if to.nan_code is None and (found.nan or found.infinity):
        raise ValueError(f"x holds {'NaN' if found.nan else 'an infinity'}, which {to.name} has no code for")
    if overflow == "raise" and (found.overflow or (found.infinity and not to.has_infinity)):
        raise ValueError(f"x holds values that overflow {to.name}, whose largest is {to.max:g}")


def _float_type(dtype: Any, is_torch: bool) -> FloatType:
    name = dtype if isinstance(dtype, str) and dtype.startswith(("float", "bfloat")) else dtype_name(dtype)
    valid = [each for each in FLOAT_TYPES if not is_torch or hasattr(sys.modules["torch"], each)]
    if name not in valid:
        raise TypeError(f"cannot cast {'a tensor' if is_torch else 'an array'} to {name}; valid: {', '.join(valid)}")
    return FLOAT_TYPES[name]
