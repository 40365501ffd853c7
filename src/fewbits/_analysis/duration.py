"""Say what a pass that measures or compares a checkpoint will take, before it starts."""

from collections.abc import Iterable

from fewbits._checkpoints import Tensor, timing
from fewbits._formats import Scheme
from fewbits._kernels.cpu import num_threads
from fewbits._progress import Stage, announce, expect
from fewbits._words import count_in_words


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
