"""Reading and writing the four float dtypes."""

from fewbits._kernels.arithmetic.floats import STORED_AS, from_bits, narrowed, reach_bits, saturate_finite
from fewbits._kernels.arithmetic.vector import LANES, Operand, Vector
from fewbits._kernels.cpu.simd import Pointer, load, store

#: Far enough to hide the latency of memory on Zen 3, and near enough to stay in the first-level cache.
_PREFETCH_BYTES = 4096


def advance(dtype: str, source: Pointer, index: Operand) -> Pointer:
    return source.of(STORED_AS[dtype]) + index


def load_floats(dtype: str, source: Pointer, index: Operand, lanes: int = LANES) -> Vector:
    return from_bits(dtype, load(advance(dtype, source, index), 0, lanes).bits)


def magnitude_bits(dtype: str, source: Pointer, index: Operand, side: int = 0) -> Vector:
    return reach_bits(load(advance(dtype, source, index), 0, LANES).bits, side)


def prefetch_floats(dtype: str, source: Pointer, index: Operand) -> None:
    """Prefetch what a loop that is now at `index` will need soon."""
    pointer = advance(dtype, source, index)
    for offset in range(0, LANES * pointer.dtype.itemsize, 64):
        pointer.prefetch(_PREFETCH_BYTES + offset)


def store_floats(dtype: str, destination: Pointer, index: Operand, values: Vector) -> None:
    """Round once and store. Finite values must lie in the dtype's range."""
    store(advance(dtype, destination, index), 0, narrowed(dtype, values))


def store_saturated(dtype: str, destination: Pointer, index: Operand, values: Vector) -> None:
    store_floats(dtype, destination, index, saturate_finite(dtype, values))
