"""Converting between the four float dtypes. The 16-bit ones are stored as integers, and widened in registers."""

import numpy as np

from fewbits._formats import FLOAT16, FLOAT32
from fewbits._kernels.arithmetic.emitter import emitter
from fewbits._kernels.arithmetic.grid import (
    Grid,
    decode_magnitude,
    encode_magnitude,
    grid_of,
    round_down_to_grid,
    round_to_grid,
)
from fewbits._kernels.arithmetic.vector import Vector, copysign, maximum, minimum, where

STORED_AS = {"float64": np.float64, "float32": np.float32, "float16": np.uint16, "bfloat16": np.uint16}
_LARGEST = {"float32": float(np.finfo(np.float32).max), "float16": FLOAT16.max, "bfloat16": (2 - 2.0**-7) * 2.0**127}
#: Halfway from the largest value to the next power of two. From here on, rounding to nearest gives infinity.
_OVERFLOWS_AT = {"float32": (2 - 2.0**-24) * 2.0**127, "float16": 65520.0, "bfloat16": (2 - 2.0**-8) * 2.0**127}
_GRIDS = {"float16": grid_of(FLOAT16), "bfloat16": Grid(7, 2.0**-126)}
_FLOAT16_INFINITY = 0x7C00


def widened(dtype: str) -> type[np.floating]:
    return np.float64 if dtype == "float64" else np.float32


def from_bits(dtype: str, bits: Vector) -> Vector:
    if dtype == "bfloat16":
        return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return _from_float16(bits.view(np.uint16)) if dtype == "float16" else bits.view(dtype)


def reach_bits(bits: Vector, side: int) -> Vector:
    """Floats' magnitudes as integers. NaN is then the largest, where a float maximum would drop it.

    With a `side` of 1 or -1, values of the other sign come out negative.
    """
    limits = np.iinfo(bits.dtype)
    return bits if side > 0 else bits ^ int(limits.min) if side < 0 else bits & int(limits.max)


def saturate(dtype: str, values: Vector) -> Vector:
    """Bring values, infinite ones too, into the dtype's finite range. NaN stays."""
    if dtype == "float64":
        return values
    return maximum(-_LARGEST[dtype], minimum(_LARGEST[dtype], values))


def round_down(dtype: str, values: Vector) -> Vector:
    """float64 values, saturated and rounded down to values of the dtype."""
    grid = _GRIDS.get(dtype, grid_of(FLOAT32))
    return values if dtype == "float64" else round_down_to_grid(saturate(dtype, values), grid)


def saturate_finite(dtype: str, values: Vector) -> Vector:
    """Clamp finite values to the dtype's range. Infinite values stay."""
    return where(abs(values) < np.inf, saturate(dtype, values), values)


def overflow(dtype: str, values: Vector) -> Vector:
    """Make infinite the values that round beyond the dtype's range, so that `narrowed` does as IEEE 754 does."""
    if dtype == "float64" or values.dtype != np.float64:
        return values
    return where(abs(values) >= _OVERFLOWS_AT[dtype], values * np.inf, values)


def narrowed(dtype: str, values: Vector) -> Vector:
    """Round once, and return the values as they are stored. Finite values must lie in the dtype's range."""
    if dtype in _GRIDS and values.dtype == np.float64:
        # On the way through float32 they would be rounded twice.
        rounded = round_to_grid(minimum(abs(values), _LARGEST[dtype]), _GRIDS[dtype])
        values = where(abs(values) < np.inf, copysign(rounded, values), values)
    values = values.astype(widened(dtype))
    if dtype in _GRIDS:
        values = _to_float16(values) if dtype == "float16" else _to_bfloat16(values)
    return values


def _from_float16(words: Vector) -> Vector:
    if emitter.get().converts_float16:
        return words.view(np.float16).astype(np.float32)
    code = words.astype(np.int32) & 0x7FFF
    special = ((code << 13) | 0x7F800000).view(np.float32)
    magnitude = where(code < _FLOAT16_INFINITY, decode_magnitude(code, _GRIDS["float16"]), special)
    return copysign(magnitude, (words.astype(np.uint32) << 16).view(np.float32))


def _to_float16(values: Vector) -> Vector:
    if emitter.get().converts_float16:
        return values.astype(np.float16).view(np.uint16)
    code = encode_magnitude(minimum(abs(values), 65536.0), _GRIDS["float16"])
    return (where(values == values, code, 0x7E00) | ((values.bits >> 16) & 0x8000)).astype(np.uint16)


def _to_bfloat16(values: Vector) -> Vector:
    bits = values.view(np.uint32)
    return where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0).astype(np.uint16)
