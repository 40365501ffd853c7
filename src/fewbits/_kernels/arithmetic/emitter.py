"""The interface through which traced arithmetic emits a backend's instructions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

if TYPE_CHECKING:
    from fewbits._kernels.arithmetic.vector import Vector


class Emitter(Protocol):
    """A method emits code, and returns the `value` of the resulting `Vector`. Operands agree in dtype and lanes."""

    @property
    def converts_float16(self) -> bool: ...

    @property
    def is_tiled(self) -> bool:
        """Whether a vector stands for a GPU's tile. Its lanes have no numbers, and no case is rare among so many."""

    def constant(self, numbers: Sequence[int | float], dtype: np.dtype[Any]) -> Any: ...

    def broadcast(self, scalar: Vector, lanes: int) -> Any: ...

    def operate(self, symbol: str, left: Vector, right: Vector) -> Any: ...

    def compare(self, symbol: str, left: Vector, right: Vector) -> Any: ...

    def function(self, name: str, *operands: Vector) -> Any:
        """fneg, fabs, copysign, sqrt or fmuladd, as LLVM defines them."""

    def select(self, condition: Vector, chosen: Vector, otherwise: Vector) -> Any: ...

    def convert(self, vector: Vector, dtype: np.dtype[Any]) -> Any: ...

    def reinterpret(self, vector: Vector, dtype: np.dtype[Any], lanes: int) -> Any: ...

    def shuffle(self, first: Vector, second: Vector, lanes: Sequence[int]) -> Any:
        """Only for the CPU's own loops: a GPU's lanes are not numbered."""

    def lane_mask(self, condition: Vector) -> Any: ...

    def variable(self, initial: Vector) -> Any:
        """A place for `read` and `write`."""

    def read(self, place: Any, lanes: int) -> Any: ...

    def write(self, place: Any, vector: Vector) -> None: ...

    def when(self, condition: Vector, likely: bool | None) -> AbstractContextManager[None]: ...

    def as_long_as(self, condition: Callable[[], Vector]) -> AbstractContextManager[None]: ...


#: Where instructions go while a kernel is being traced.
emitter: ContextVar[Emitter] = ContextVar("emitter")
