"""The Triton emitter: traced arithmetic becomes a line of source for each operation, on tiles that broadcast."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import add, and_, lshift, mul, or_, rshift, sub, truediv, xor
from typing import Any, NamedTuple

import numpy as np

from fewbits._kernels.arithmetic.vector import Vector

Shape = tuple[int, ...]
_OPERATORS = dict(
    zip(
        ["+", "-", "*", "/", "&", "|", "^", "<<", ">>"],
        (add, sub, mul, truediv, and_, or_, xor, lshift, rshift),
        strict=True,
    )
)


class Code(NamedTuple):
    """The `value` of a vector: a name in the source."""

    name: str
    shape: Shape
    #: A NumPy scalar, if it is known while tracing.
    constant: Any = None

    def __str__(self) -> str:
        return self.name


def type_name(dtype: np.dtype[Any]) -> str:
    return "tl.int1" if dtype.kind == "b" else f"tl.{dtype.name}"


class Source:
    """The `Emitter` for Triton. Its own `/`, `sqrt`, `-x` and float constants are not exact, and are avoided."""

    converts_float16 = is_tiled = True

    def __init__(self) -> None:
        #: What a vector of many lanes covers.
        self.tile: Shape = ()
        self._lines: list[str] = []
        self._known = ChainMap[str, Code]()

    def text(self) -> str:
        """Return the source without the lines whose results go unused, which the interpreter would run."""
        kept, used = [], set[str]()
        for line in reversed(self._lines):
            result = re.match(r" *(v\d[\w, ]*) = ", line)
            if not result or not used.isdisjoint(result[1].split(", ")):
                kept.append(line)
                used.update(re.findall(r"v\d\w*", line))
        return "\n".join(reversed(kept))

    def line(self, statement: str) -> None:
        self._lines.append("    " * len(self._known.maps) + statement)

    def fresh(self, expression: str, shape: Shape, prefix: str = "v") -> Code:
        """For an expression whose value may change."""
        code = Code(f"{prefix}{len(self._lines)}", shape)
        self.line(f"{code} = {expression}")
        return code

    def pure(self, template: str, *operands: Vector, shape: Shape | None = None) -> Code:
        expression = template.format(*(operand.value for operand in operands))
        if expression not in self._known:
            shape = np.broadcast_shapes(*(operand.value.shape for operand in operands)) if shape is None else shape
            self._known[expression] = self.fresh(expression, shape)
        return self._known[expression]

    def several(self, template: str, operands: Sequence[Vector], count: int, shape: Shape) -> list[Code]:
        """The results of a function that returns several tiles."""
        expression, first = template.format(*(operand.value for operand in operands)), len(self._lines)
        codes = [Code(f"v{first}_{index}", shape) for index in range(count)]
        self.line(f"{', '.join(map(str, codes))} = {expression}")
        return codes

    def spread(self, vector: Vector, shape: Shape) -> Any:
        is_ready = vector.value.shape == shape
        return vector.value if is_ready else self.pure(f"tl.broadcast_to({{}}, {list(shape)})", vector, shape=shape)

    def constant(self, numbers: Sequence[int | float], dtype: np.dtype[Any]) -> Code:
        if dtype.kind == "b":
            return self.pure(f"tl.full([], {int(numbers[0])}, tl.int32) != 0")
        words = np.dtype(f"{'u' if dtype.kind == 'u' else 'i'}{dtype.itemsize}")
        with np.errstate(over="ignore"):
            exact = (
                np.array(numbers[0], dtype) if dtype.kind == "f" else np.array(int(numbers[0]) % (1 << 64), np.uint64)
            )
        bits = exact.view(words) if dtype.kind == "f" else exact.astype(words)
        as_float = f".to({type_name(dtype)}, bitcast=True)" if dtype.kind == "f" else ""
        code = self.pure(f"tl.full([], {int(bits)}, {type_name(words)}){as_float}")
        return code._replace(constant=bits.view(dtype)[()])

    def broadcast(self, scalar: Vector, lanes: int) -> Any:
        return scalar.value

    def operate(self, symbol: str, left: Vector, right: Vector) -> Code:
        if left.value.constant is not None and right.value.constant is not None:
            with np.errstate(all="ignore"):
                return self._folded(_OPERATORS[symbol](left.value.constant, right.value.constant))
        if left.dtype.kind == "b" and () in (shapes := (left.value.shape, right.value.shape)) and any(shapes):
            # The interpreter spreads a scalar comparison's result in the dtype of what was compared.
            return self.pure(f"({{}}.to(tl.int32) {symbol} {{}}.to(tl.int32)) != 0", left, right)
        is_rounded = symbol == "/" and left.dtype == np.float32
        return self.pure("tl.div_rn({}, {})" if is_rounded else f"{{}} {symbol} {{}}", left, right)

    def compare(self, symbol: str, left: Vector, right: Vector) -> Code:
        return self.pure(f"{{}} {symbol} {{}}", left, right)

    def function(self, name: str, *operands: Vector) -> Any:
        first = operands[0]
        sign = int(np.iinfo(f"i{first.dtype.itemsize}").min)
        if name == "fneg":
            return (first.bits ^ sign).view(first.dtype).value
        if name == "copysign":
            return (first.bits & ~sign | operands[1].bits & sign).view(first.dtype).value
        root = "tl.sqrt_rn({})" if first.dtype == np.float32 else "tl.sqrt({})"
        return self.pure({"fabs": "tl.abs({})", "sqrt": root, "fmuladd": "tl.fma({}, {}, {})"}[name], *operands)

    def select(self, condition: Vector, chosen: Vector, otherwise: Vector) -> Code:
        return self.pure("tl.where({}, {}, {})", condition, chosen, otherwise)

    def convert(self, vector: Vector, dtype: np.dtype[Any]) -> Any:
        if vector.value.constant is not None:
            with np.errstate(all="ignore"):
                return self._folded(vector.value.constant.astype(dtype))
        return vector.value if dtype == vector.dtype else self.pure(f"{{}}.to({type_name(dtype)})", vector)

    def reinterpret(self, vector: Vector, dtype: np.dtype[Any], lanes: int) -> Any:
        if vector.value.constant is not None:
            return self._folded(vector.value.constant.view(dtype))
        return (
            vector.value if dtype == vector.dtype else self.pure(f"{{}}.to({type_name(dtype)}, bitcast=True)", vector)
        )

    def shuffle(self, first: Vector, second: Vector, lanes: Sequence[int]) -> Any:
        raise TypeError("a tile's lanes are not numbered")

    def lane_mask(self, condition: Vector) -> Any:
        return self.spread(condition.astype(np.uint64), self.tile)

    def variable(self, initial: Vector) -> Code:
        shape = initial.value.shape if initial.lanes == 1 else self.tile
        return self.fresh(self.spread(initial, shape).name, shape, "variable")

    def read(self, place: Code, lanes: int) -> Code:
        return self.fresh(place.name, place.shape)

    def write(self, place: Code, vector: Vector) -> None:
        self.line(f"{place} = {self.spread(vector, place.shape)}")

    @contextmanager
    def when(self, condition: Vector, likely: bool | None) -> Iterator[None]:
        with self._indented(f"if {self._in_any_lane(condition)}:"):
            yield

    @contextmanager
    def as_long_as(self, condition: Callable[[], Vector]) -> Iterator[None]:
        goes_on = self.fresh(self._in_any_lane(condition()).name, (), "variable")
        with self._indented(f"while {goes_on}:"):
            yield
            self.line(f"{goes_on} = {self._in_any_lane(condition())}")

    def _folded(self, number: Any) -> Code:
        """A format's numbers are worked out here, which keeps a kernel's source short."""
        return self.constant([number], number.dtype)

    def _in_any_lane(self, condition: Vector) -> Any:
        if not condition.value.shape:
            return condition.value
        return self.pure("tl.max({}.to(tl.int32)) != 0", condition, shape=())

    @contextmanager
    def _indented(self, heading: str) -> Iterator[None]:
        self.line(heading)
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
