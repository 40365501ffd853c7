"""Roughly how long a pass over a checkpoint takes, and its memory. The rates are those of docs/performance.md."""

import math
from collections.abc import Iterable

from fewbits._checkpoints import Tensor
from fewbits._formats import E8M0, Scheme
from fewbits._kernels.cpu import num_threads
from fewbits._progress import Stage, announce, expect
from fewbits._words import count_in_words

#: Bytes a second.
_READING, _WRITING = 3e9, 0.5e9


def values_in(tensors: Iterable[Tensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)


def seconds_to_read(nbytes: float) -> float:
    return nbytes / _READING


def seconds_to_write(nbytes: float) -> float:
    return nbytes / _WRITING


def seconds_to_round(values: float, schemes: Iterable[Scheme]) -> float:
    """In each of the schemes."""
    return values * sum(map(_nanoseconds, schemes)) * 1e-9 / num_threads()


def streaming_memory() -> float:
    """Each thread holds a slab."""
    return 80e6 + 20e6 * num_threads()


def expect_pass(stage: Stage, tensors: list[Tensor], schemes: Iterable[Scheme], *, is_all: bool) -> None:
    """Of reading the tensors and rounding them, in a run of which that `is_all`, or only a part."""
    values = values_in(tensors)
    seconds = {stage: seconds_to_read(sum(tensor.nbytes for tensor in tensors)) + seconds_to_round(values, schemes)}
    if is_all:
        announce(f"{stage.value} {count_in_words(values)} values", seconds, streaming_memory(), 0)
    else:
        expect(seconds)


def _nanoseconds(scheme: Scheme) -> float:
    if scheme.format._is_ggml:
        return 15
    return 4 if scheme.scale == "search" and scheme.format.scale_type != E8M0 else 1
