"""What a kernel does besides arithmetic: indices, memory, and moving values between lanes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fewbits._kernels.arithmetic.emitter import emitter
from fewbits._kernels.arithmetic.vector import LANES, Operand, Vector, full
from fewbits._kernels.triton.source import Shape, Source


class Buffer(NamedTuple):
    """A tensor's items. Indices are int64."""

    name: str
    dtype: np.dtype[Any]

    def load(self, index: Operand = 0, mask: Vector | None = None) -> Vector:
        """Load items, giving zero where masked."""
        address, shape = self._address(index, mask)
        masked = "" if mask is None else f", {mask.value}, other=0"
        return Vector(_source().fresh(f"tl.load({address}{masked})", shape), self.dtype, LANES if shape else 1)

    def store(self, index: Operand, values: Vector, mask: Vector | None = None) -> None:
        """Store the values' bits, which must be as wide as an item."""
        self._update("store", index, values.view(self.dtype), mask)

    def combine(self, operation: str, index: Operand, values: Vector) -> None:
        """Update an item atomically, with "max" or "or"."""
        self._update(f"atomic_{operation}", index, values, None)

    def _update(self, function: str, index: Operand, values: Vector, mask: Vector | None) -> None:
        address, shape = self._address(index, mask)
        masked = "" if mask is None else f", {_source().spread(mask, shape)}"
        _source().line(f"tl.{function}({address}, {_source().spread(values, shape)}{masked})")

    def _address(self, index: Operand, mask: Vector | None) -> tuple[str, Shape]:
        index = index if isinstance(index, Vector) else full(1, index, np.int64)
        shape = np.broadcast_shapes(index.value.shape, () if mask is None else mask.value.shape)
        return f"{self.name} + {_source().spread(index, shape)}", shape


@contextmanager
def shaped(*shape: int) -> Iterator[None]:
    """Variables and lane masks have this shape."""
    outer, _source().tile = _source().tile, shape
    yield
    _source().tile = outer


def program() -> Vector:
    return Vector(_source().pure("tl.program_id(0).to(tl.int64)"), np.int64, 1)


def indices(*shape: int, axis: int = 0) -> Vector:
    """0, 1, 2 and so on along one axis. The others have length 1."""
    spread = "" if len(shape) == 1 else f"[{', '.join(':' if each == axis else 'None' for each in range(len(shape)))}]"
    return Vector(_source().pure(f"tl.arange(0, {shape[axis]}).to(tl.int64){spread}", shape=shape), np.int64, LANES)


def flat_tile(size: int, count: Vector) -> tuple[Vector, Vector]:
    """This program's share of `count` items, and which of them exist."""
    _source().tile = (size,)
    index = indices(size) + program() * size
    return index, index < count


def weak(vector: Vector) -> Vector:
    """As a scalar, which takes the dtype of the vector that it meets: a block's scale is one to its values."""
    return Vector(vector.value, vector.dtype, 1)


def quotient(dividend: Vector, divisor: Vector) -> Vector:
    return dividend._with(_source().pure("{} // {}", dividend, divisor))


def reduced(operation: str, vector: Vector, axis: int | None = None) -> Vector:
    """ "sum", "min" or "max": of the whole tile, or along an axis that then has length 1."""
    if axis is None:
        whole = vector._with(_source().spread(vector, _source().tile))
        return Vector(_source().pure(f"tl.{operation}({{}})", whole, shape=()), vector.dtype, 1)
    shape = tuple(1 if each == axis else length for each, length in enumerate(vector.value.shape))
    return vector._with(_source().pure(f"tl.{operation}({{}}, {axis}, keep_dims=True)", vector, shape=shape))


def reshaped(vector: Vector, *shape: int) -> Vector:
    return vector._with(_source().pure(f"tl.reshape({{}}, {list(shape)})", vector, shape=shape))


def interleaved(parts: Sequence[Vector]) -> Vector:
    """Along the last axis, a value of each part in turn. There are 1, 2 or 4."""
    if len(parts) == 1:
        return parts[0]
    even, odd = interleaved(parts[::2]), interleaved(parts[1::2])
    *rows, length = even.value.shape
    return even._with(_source().pure("tl.interleave({}, {})", even, odd, shape=(*rows, 2 * length)))


def side_by_side(parts: Sequence[Vector]) -> Vector:
    """Matrices joined along their rows, with no value leaving its thread. Their number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    left, right = side_by_side(parts[: len(parts) // 2]), side_by_side(parts[len(parts) // 2 :])
    rows, length = left.value.shape
    joined = _source().pure("tl.permute(tl.join({}, {}), 0, 2, 1)", left, right, shape=(rows, 2, length))
    return reshaped(left._with(joined), rows, 2 * length)


def dealt(vector: Vector, count: int) -> list[Vector]:
    """The inverse of `interleaved`."""
    if count == 1:
        return [vector]
    *rows, length = vector.value.shape
    pairs = reshaped(vector, *rows, length // 2, 2)
    even, odd = (
        dealt(half, count // 2) for half in results_of("tl.split({})", [pairs], 2, (*rows, length // 2), vector.dtype)
    )
    return [part for pair in zip(even, odd, strict=True) for part in pair]


def results_of(template: str, operands: Sequence[Vector], count: int, shape: Shape, dtype: DTypeLike) -> list[Vector]:
    """Call a Triton function that returns several tiles, and return them."""
    return [Vector(code, dtype, LANES) for code in _source().several(template, operands, count, shape)]


def _source() -> Source:
    source = emitter.get()
    assert isinstance(source, Source)
    return source
