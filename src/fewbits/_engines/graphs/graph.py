"""A model as operators and tensors, in the same terms for every format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._engines.graphs.grid import DynamicGrid, Grid

#: Arrays by their tensors' names.
Values = dict[str, NDArray[Any]]
#: Runs some operators. Any thread may call it.
Run = Callable[[Values], Values]


class RunFailed(ValueError):
    """A runtime refused the values that it was given."""


class Role(Enum):
    """What an operator does, as far as comparing two graphs needs to know."""

    #: Quantizes, dequantizes or casts: its output is its first input in another form.
    CONVERSION = "conversion"
    #: A convolution or a matrix product.
    PRODUCT = "product"
    #: Relu or Clip, which a quantizer may leave to the ends of a grid.
    CLAMP = "clamp"
    #: Adds or multiplies, and so may be folded into the product before it.
    AFFINE = "affine"
    #: Reads only its input's shape.
    SHAPE = "shape"
    RANDOM = "random"
    OTHER = "other"


@dataclass(frozen=True, eq=False)
class Operator:
    #: As the format spells it, such as "QLinearConv".
    type: str
    #: The same for an operator and its quantized forms, such as "Conv".
    kind: str
    role: Role
    name: str
    #: The module that it came from, if the file says.
    scope: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: The format's own record of it.
    node: Any
    #: The grid to which it rounds its first input, if it quantizes dynamically.
    dynamic_grid: DynamicGrid | None = None
    #: Whether it is a product that no bias can be folded into.
    lacks_bias: bool = False


class Tensor(NamedTuple):
    #: Of the arrays that the runtime takes and gives for it. None if it has no such arrays of numbers.
    dtype: np.dtype[Any] | None
    grid: Grid | None = None
    #: Whether it is a float that means nothing alone, such as a dynamic scale.
    is_scratch: bool = False

    @property
    def holds_codes(self) -> bool:
        return self.grid is not None and self.dtype is not None and self.dtype.kind in "iu"

    @property
    def is_real(self) -> bool:
        """Whether it stands for real numbers, and not for indices, masks or sizes."""
        return self.dtype is not None and not self.is_scratch and (self.dtype.kind == "f" or self.holds_codes)

    @np.errstate(all="ignore")
    def decoded(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return the numbers that one of the runtime's arrays stands for."""
        if self.grid is not None and self.holds_codes:
            return self.grid.decoded(array)
        return array.astype(np.float32) if array.dtype == np.float16 else array

    @np.errstate(all="ignore")
    def encoded(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return numbers as the runtime takes them."""
        if self.grid is not None and self.holds_codes:
            values = self.grid.encoded(values)
        return np.asarray(values, self.dtype)

    def rounded(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return the nearest numbers that it can hold."""
        if self.grid is not None:
            return self.grid.rounded(values)
        return self.decoded(self.encoded(self.clipped(values)))

    def clipped(self, values: NDArray[Any]) -> NDArray[Any]:
        """Cut off what lies beyond its range. Floats can hold infinities."""
        if self.grid is not None:
            return self.grid.clipped(values)
        if self.dtype != np.float16:
            return values
        largest = float(np.finfo(np.float16).max)
        return np.where(np.isinf(values), values, np.clip(values, -largest, largest))


class Port(NamedTuple):
    """An input or an output of a model."""

    tensor: str
    #: What users call it: its name in the model's signature, or else the tensor's.
    name: str
    #: With None for a length that may vary, or None if the rank may too.
    shape: tuple[int | None, ...] | None


class RunSettings(NamedTuple):
    threads: int = 1
    #: Whether the runtime may take kernels that sum in another order.
    may_optimize: bool = False


class Graph(ABC):
    label: str
    #: In an order in which they can run.
    operators: list[Operator]
    tensors: Mapping[str, Tensor]
    inputs: list[Port]
    outputs: list[Port]
    #: The shape of each tensor whose values are stored.
    constants: Mapping[str, tuple[int, ...]]
    #: The signatures of the file that are other graphs than this one.
    other_signatures: Sequence[str] = ()

    @abstractmethod
    def stored_values(self, name: str) -> NDArray[Any] | None:
        """Return a constant as real numbers, or None if it holds none, or its layout is unknown."""

    @abstractmethod
    def compiled(self, operators: list[Operator], inputs: list[str], outputs: list[str], settings: RunSettings) -> Run:
        """Hand some of the operators to the runtime, as a model of their own."""


def operators_behind(
    outputs: Iterable[str], producers: Mapping[str, Operator], known: Container[str] = ()
) -> set[Operator]:
    """Find the operators that compute `outputs`, going back no further than the `known` tensors."""
    found = set()
    waiting = list(outputs)
    while waiting:
        operator = producers.get(waiting.pop())
        if operator is not None and operator not in found:
            found.add(operator)
            waiting += [name for name in operator.inputs if name not in known]
    return found


def producers_in(operators: Iterable[Operator]) -> dict[str, Operator]:
    return {name: operator for operator in operators for name in operator.outputs}
