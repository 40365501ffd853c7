"""Say what a pass that measures or compares a checkpoint will take, before it starts."""

import math
from collections.abc import Iterable

from fewbits._checkpoints import Tensor, timing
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


def expect_pass(
    stage: Stage, tensors: list[Tensor], schemes: Iterable[Scheme], *, is_all: bool, device: str | None = None
) -> None:
    """Expect a pass that reads the tensors and measures the schemes. If that `is_all` of the run, announce it."""
    reading = timing.seconds_to_read(tensors)
    measuring = timing.seconds_to_measure(tensors, schemes, device)
    seconds = {stage: reading + measuring}
    if is_all:
        values = count_in_words(timing.values_in(tensors))
        announce(f"{stage.value} {values} values", seconds, streaming_memory(), 0)
    else:
        expect(seconds)


def _nanoseconds(scheme: Scheme) -> float:
    if scheme.format._is_ggml:
        return 15
    return 4 if scheme.scale == "search" and scheme.format.scale_type != E8M0 else 1
