"""Memory-map tensors in files, and check the limits that all readers share."""

import math
import mmap
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array, numpy_dtype
from fewbits._checkpoints.tensor import Tensor
from fewbits._words import size_in_words

#: Limits on what a file may claim. The largest real models have about 200,000 tensors, and headers of 20 MB.
LARGEST_HEADER = 100_000_000
MOST_TENSORS = 1_000_000


def stored_tensor(name: str, path: Path, offset: int, shape: tuple[int, ...], dtype: str) -> Tensor:
    """Return a tensor whose values lie in a file, little-endian and in C order."""

    def read() -> Array:
        stored = np.dtype(np.uint16) if dtype == "bfloat16" else numpy_dtype(dtype)
        if not np.little_endian:
            stored = stored.newbyteorder()
        return Array(map_array(path, offset, shape, stored), dtype)

    return Tensor(name, shape, dtype, read, is_mapped=True)


def check_inside(listing: Path, name: str) -> str:
    """Return `name`, which the file `listing` gives for another file. Refuse one outside its folder."""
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
    size = math.prod(shape) * dtype.itemsize
    if not size:
        try:
            return np.empty(shape, dtype)
        except ValueError:
            raise ValueError(f"{path} is damaged: no array has the shape {shape}") from None
    check_length(path, path.stat().st_size, offset + size)
    # A mapping can start only at a multiple of the granularity.
    slack = offset % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), slack + size, access=mmap.ACCESS_READ, offset=offset - slack)
    return np.ndarray(shape, dtype, mapped, slack, order=order)


def check_length(file: object, actual: int, promised: int) -> None:
    if actual < promised:
        has = size_in_words(actual)
        needs = size_in_words(promised)
        if has == needs:
            has = f"{actual:,} bytes"
            needs = f"{promised:,}"
        raise ValueError(f"{file} is cut short: it ends after {has}, but its header promises {needs}. Copy it again.")
