"""What every reader returns, and the pieces that they share."""

import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array, item_bytes, numpy_dtype
from fewbits._ops.slabs import Slabs
from fewbits._words import size_in_words

#: Limits on what a file may claim. The largest real models have about 200,000 tensors, and headers of 20 MB.
LARGEST_HEADER, MOST_TENSORS = 100_000_000, 1_000_000
#: Values that a thread holds of a large tensor.
SLAB = 1 << 20


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Array]
    #: The size of one step, if it was stored as integers that `read` decodes.
    scale: float | None = None
    #: Whether `read` maps a file in C order, so that only what is touched takes memory.
    is_mapped: bool = False
    #: Decodes only some of the first axis.
    read_rows: Callable[[int, int], Array] | None = None
    #: The axis that meets the layer's input, where the file says so. It may count from the end.
    input_axis: int | None = None

    @property
    def nbytes(self) -> int:
        return math.ceil(math.prod(self.shape) * item_bytes(self.dtype))

    @property
    def can_be_cut(self) -> bool:
        return self.is_mapped or self.read_rows is not None

    def rows(self, start: int, stop: int) -> Array:
        if self.read_rows is not None:
            return self.read_rows(start, stop)
        whole = self.read()
        return whole._replace(data=whole.data[start:stop]) if self.shape else whole

    def rows_like(self, slab: Array, start: int) -> Array:
        """Those that another tensor's slab has."""
        return self.rows(start, start + (len(slab.data) if self.shape else 1))

    def held(self) -> "Tensor":
        """Read now, unless it can be read in slabs."""
        if self.can_be_cut:
            return self
        whole = self.read()
        return self._replace(read=lambda: whole)

    def slabs(self, together: int | None = 1, values: int = SLAB) -> Slabs:
        """Each but the last has a multiple of `together` rows. With None there is only one."""
        count = self.shape[0] if self.shape else 1
        if together is None or not self.can_be_cut or math.prod(self.shape) <= values:
            return Slabs(self.rows, [(0, count)])
        step = max(1, values // (math.prod(self.shape[1:]) * together)) * together
        return Slabs(self.rows, [(start, min(start + step, count)) for start in range(0, count, step)])

    def reshaped(self, *shape: int) -> "Tensor":
        def viewed(array: Array, *shape: int) -> Array:
            return array._replace(data=array.data.reshape(shape))

        read_rows = None
        if self.read_rows is not None and shape[:1] == self.shape[:1]:
            read_rows = lambda start, stop: viewed(self.rows(start, stop), stop - start, *shape[1:])  # noqa: E731
        return self._replace(shape=shape, read=lambda: viewed(self.read(), *shape), read_rows=read_rows)


@dataclass
class Checkpoint:
    label: str
    tensors: list[Tensor]
    #: The model's config.json, if it has one.
    config: dict[str, Any] = field(default_factory=dict)
    #: What the user should know about how the source was read.
    notes: list[str] = field(default_factory=list)
    #: For a hub model, the commit that was read.
    revision: str | None = None
    #: The folder whose model this is, with its configuration and tokenizer.
    folder: Path | None = None
    is_quantized: bool = False
    #: A GGUF file's metadata, without its arrays.
    gguf: dict[str, Any] | None = None
    #: A function and its arguments, with which another process gets the same tensors.
    reopen: tuple[Any, ...] | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


def stored_tensor(name: str, path: Path, offset: int, shape: tuple[int, ...], dtype: str) -> Tensor:
    """Little-endian values in a file, in C order."""

    def read() -> Array:
        stored = np.dtype(np.uint16) if dtype == "bfloat16" else numpy_dtype(dtype)
        return Array(map_array(path, offset, shape, stored if np.little_endian else stored.newbyteorder()), dtype)

    return Tensor(name, shape, dtype, read, is_mapped=True)


def tensor_by_rows(name: str, shape: tuple[int, ...], dtype: str, read_rows: Callable[[int, int], Array]) -> Tensor:
    return Tensor(name, shape, dtype, lambda: read_rows(0, shape[0] if shape else 1), read_rows=read_rows)


def check_inside(listing: Path, name: str) -> str:
    """`name`, which `listing` gives for a file beside it."""
    if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts or "\0" in name:
        raise ValueError(f"{listing} points outside its folder, to {name}")
    return name


def check_count(file: object, tensors: int) -> None:
    if tensors > MOST_TENSORS:
        raise ValueError(f"{file} claims {tensors:,} tensors; the limit is {MOST_TENSORS:,}")


def map_array(
    path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], order: Literal["C", "F"] = "C"
) -> NDArray[Any]:
    """Map just this array, so that its pages leave memory when it does."""
    size, slack = math.prod(shape) * dtype.itemsize, offset % mmap.ALLOCATIONGRANULARITY
    if not size:
        try:
            return np.empty(shape, dtype)
        except ValueError:
            raise ValueError(f"{path} is damaged: no array has the shape {shape}") from None
    check_length(path, path.stat().st_size, offset + size)
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), slack + size, access=mmap.ACCESS_READ, offset=offset - slack)
    return np.ndarray(shape, dtype, mapped, slack, order=order)


def check_length(file: object, actual: int, promised: int) -> None:
    if actual < promised:
        has, needs = size_in_words(actual), size_in_words(promised)
        if has == needs:
            has, needs = f"{actual:,} bytes", f"{promised:,}"
        raise ValueError(f"{file} is cut short: it ends after {has}, but its header promises {needs}. Copy it again.")
