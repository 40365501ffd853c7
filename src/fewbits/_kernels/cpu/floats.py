"""Reading and writing the four float dtypes. The 16-bit ones travel as words, and are widened in registers."""

import numpy as np

from fewbits._formats import FLOAT16, FLOAT32
from fewbits._kernels.cpu.grid import (
    Grid,
    decode_magnitude,
    encode_magnitude,
    grid_of,
    round_down_to_grid,
    round_to_grid,
)
from fewbits._kernels.cpu.simd import Operand, Pointer, Vector, copysign, load, maximum, minimum, store, target, where

#: Values worked on at a time: one AVX-512 register of float32, two of AVX2, four of NEON. It is the same on every
#: machine because it fixes the order in which the scale search adds.
LANES = 16

#: Far enough to hide the latency of memory on Zen 3, and near enough to stay in the first-level cache.
_PREFETCH_BYTES = 4096

_STORED_AS = {"float64": np.float64, "float32": np.float32, "float16": np.uint16, "bfloat16": np.uint16}
_LARGEST = {"float32": float(np.finfo(np.float32).max), "float16": FLOAT16.max, "bfloat16": (2 - 2.0**-7) * 2.0**127}
_GRIDS = {"float16": grid_of(FLOAT16), "bfloat16": Grid(7, 2.0**-126)}
_FLOAT16_INFINITY = 0x7C00


def widened(dtype: str) -> type[np.floating]:
    return np.float64 if dtype == "float64" else np.float32


def advance(dtype: str, source: Pointer, index: Operand) -> Pointer:
    return source.of(_STORED_AS[dtype]) + index


def load_floats(dtype: str, source: Pointer, index: Operand, lanes: int = LANES) -> Vector:
    return from_bits(dtype, load(advance(dtype, source, index), 0, lanes).bits)


def magnitude_bits(dtype: str, source: Pointer, index: Operand, side: int = 0) -> Vector:
    """Magnitudes as integers of the stored width. NaN is then the largest, where a float maximum would drop it.

    With a `side` of 1 or -1, values of the other sign come out negative.
    """
    bits = load(advance(dtype, source, index), 0, LANES).bits
    limits = np.iinfo(bits.dtype)
    return bits if side > 0 else bits ^ int(limits.min) if side < 0 else bits & int(limits.max)


def from_bits(dtype: str, bits: Vector) -> Vector:
    if dtype == "bfloat16":
        return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return _from_float16(bits.view(np.uint16)) if dtype == "float16" else bits.view(dtype)


def prefetch_floats(dtype: str, source: Pointer, index: Operand) -> None:
    """Ask for what a loop that is now at `index` will need soon."""
    pointer = advance(dtype, source, index)
    for offset in range(0, LANES * pointer.dtype.itemsize, 64):
        pointer.prefetch(_PREFETCH_BYTES + offset)


def saturate(dtype: str, values: Vector) -> Vector:
    """Bring values, infinite ones too, into the dtype's finite range. NaN stays."""
    if dtype == "float64":
        return values
    return maximum(-_LARGEST[dtype], minimum(_LARGEST[dtype], values))


def round_down(dtype: str, values: Vector) -> Vector:
    """float64 values, saturated and rounded down to values of the dtype."""
    grid = _GRIDS.get(dtype, grid_of(FLOAT32))
    return values if dtype == "float64" else round_down_to_grid(saturate(dtype, values), grid)


def store_saturated(dtype: str, destination: Pointer, index: Operand, values: Vector) -> None:
    """Finite values saturate; infinite ones stay."""
    store_floats(dtype, destination, index, where(abs(values) < np.inf, saturate(dtype, values), values))


def store_floats(dtype: str, destination: Pointer, index: Operand, values: Vector) -> None:
    """Round once and store. Finite values must lie in the dtype's range."""
    if dtype in _GRIDS and values.dtype == np.float64:
        # On the way through float32 they would be rounded twice.
        rounded = round_to_grid(minimum(abs(values), _LARGEST[dtype]), _GRIDS[dtype])
        values = where(abs(values) < np.inf, copysign(rounded, values), values)
    values = values.astype(widened(dtype))
    if dtype in _GRIDS:
        values = _to_float16(values) if dtype == "float16" else _to_bfloat16(values)
    store(advance(dtype, destination, index), 0, values)


def _from_float16(words: Vector) -> Vector:
    if target().converts_float16:
        return words.view(np.float16).astype(np.float32)
    code = words.astype(np.int32) & 0x7FFF
    special = ((code << 13) | 0x7F800000).view(np.float32)
    magnitude = where(code < _FLOAT16_INFINITY, decode_magnitude(code, _GRIDS["float16"]), special)
    return copysign(magnitude, (words.astype(np.uint32) << 16).view(np.float32))


def _to_float16(values: Vector) -> Vector:
    if target().converts_float16:
        return values.astype(np.float16).view(np.uint16)
    code = encode_magnitude(minimum(abs(values), 65536.0), _GRIDS["float16"])
    return (where(values == values, code, 0x7E00) | ((values.bits >> 16) & 0x8000)).astype(np.uint16)


def _to_bfloat16(values: Vector) -> Vector:
    bits = values.view(np.uint32)
    return where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0).astype(np.uint16)
