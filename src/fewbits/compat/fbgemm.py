"""FBGEMM's MX4 functions, with its arguments and its bytes, for torch tensors and NumPy arrays.

One default differs: released FBGEMM rounds the shared exponent with `even`. See docs/compat.md.
"""

import operator
from enum import IntEnum
from functools import lru_cache
from typing import Any

from fewbits._arrays import float_name
from fewbits._formats import FORMATS, MX4_E3M0, Scheme, as_scheme
from fewbits._ops.interleaved import dequantize_interleaved, quantize_interleaved

__all__ = ["RoundingMode", "fp32_to_mx4", "mx4_to_float", "mx4_to_fp32"]

_FORMATS = {(2, 1): FORMATS["mx4"], (3, 0): MX4_E3M0}
_SPARSE_TYPES = {"fp32": "float32", "bf16": "bfloat16"}


class RoundingMode(IntEnum):
    """How a group's shared exponent is rounded. Elements always round to nearest, ties away from zero."""

    nearest = 0
    floor = 1
    even = 2
    stochastic = 3
    ceil = 4


def fp32_to_mx4(
    tensor: Any,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int | str | None = None,
    stochastic_casting: bool = False,
    use_triton: bool = True,
) -> Any:
    """Pack groups along the last axis into uint8: `group_size // 2` bytes of elements, then the exponent byte.

    The rounding mode is the argument, else `MX4_QUANT_ROUNDING_MODE`, else nearest. `stochastic_casting` rounds
    elements at random, without FBGEMM's bias. `use_triton` has no effect.
    """
    rule = as_scheme("mx4").scale if rounding_mode is None else _rule(rounding_mode)
    return quantize_interleaved(tensor, _scheme(group_size, ebits, mbits, rule, bool(stochastic_casting)))


def mx4_to_fp32(tensor: Any, group_size: int = 32, use_triton: bool = True, ebits: int = 2, mbits: int = 1) -> Any:
    """Decode to float32. Rows keep their padding, as in FBGEMM."""
    return mx4_to_float(tensor, group_size, use_triton, ebits, mbits)


def mx4_to_float(
    tensor: Any,
    group_size: int = 32,
    use_triton: bool = True,
    ebits: int = 2,
    mbits: int = 1,
    output_dtype: Any = None,
) -> Any:
    """Decode to float32 (the default) or bfloat16, given as a dtype or as FBGEMM's `SparseType`."""
    return dequantize_interleaved(tensor, _scheme(group_size, ebits, mbits, "floor", False), _output(output_dtype))


@lru_cache(maxsize=32, typed=True)
def _rule(mode: RoundingMode | int | str) -> str:
    try:
        return (RoundingMode[mode.strip().lower()] if isinstance(mode, str) else RoundingMode(mode)).name
    except (KeyError, ValueError):
        valid = ", ".join(f"{member.name} ({member.value})" for member in RoundingMode)
        raise ValueError(f"unknown rounding mode {mode!r}; valid ones: {valid}") from None


@lru_cache(maxsize=128, typed=True)
def _scheme(group_size: int, ebits: int, mbits: int, rule: str, stochastic_casting: bool) -> Scheme:
    if (ebits, mbits) not in _FORMATS:
        raise ValueError(f"ebits={ebits}, mbits={mbits} is not an MX4 element; valid pairs: (2, 1), (3, 0)")
    if operator.index(group_size) < 2 or group_size % 2:
        raise ValueError(f"group_size must be even and at least 2, not {group_size}")
    rounding = "stochastic" if stochastic_casting else None
    return Scheme(_FORMATS[ebits, mbits], scale=rule, rounding=rounding, block=group_size)


def _output(output_dtype: Any) -> str:
    if output_dtype is None:
        return "float32"
    given = getattr(output_dtype, "value", output_dtype)
    try:
        name = _SPARSE_TYPES.get(str(given).lower()) or float_name(given)
    except TypeError:
        name = None
    if name is None or name not in _SPARSE_TYPES.values():
        raise ValueError(f"output_dtype must be FP32 or BF16, not {output_dtype}")
    return name
