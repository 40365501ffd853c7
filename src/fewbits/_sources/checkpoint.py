"""What every reader returns, and the pieces that they share."""

import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array
from fewbits._words import size_in_words


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Array]
    #: The size of one step, if it was stored as integers that `read` decodes.
    scale: float | None = None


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


def map_array(
    path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], order: Literal["C", "F"] = "C"
) -> NDArray[Any]:
    """Map just this array, so that its pages leave memory when it does."""
    size, slack = math.prod(shape) * dtype.itemsize, offset % mmap.ALLOCATIONGRANULARITY
    if not size:
        return np.empty(shape, dtype)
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
