"""Whether a run with text will fit, judged before the model is loaded."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fewbits._words import size_in_words

#: torch, transformers and the logits of one chunk.
_BASE = 1.5e9


def bytes_needed(shapes: Mapping[str, tuple[int, ...]], stored: int, seq_len: int, calibrating: int) -> float:
    """For sensitivity or a comparison, or else for `calibrating` samples. `stored` is the size of the weights."""
    inner = {name: shape for name, shape in shapes.items() if len(shape) == 2 and re.search(r"\.\d+\.", name)}
    layers = len({re.findall(r"\.(\d+)\.", name)[0] for name in inner}) or 1
    widest = max((max(shape) for shape in inner.values()), default=0)
    #: Values that a token gives rise to in a layer: about each projection's input and output.
    activations = sum(map(sum, inner.values())) / layers
    widened = 4 * max(map(math.prod, shapes.values()))
    if not calibrating:
        return _BASE + stored + widened + 4 * seq_len * activations * layers
    codes = sum(map(math.prod, inner.values())) * 0.6
    return _BASE + stored + codes + max(widened, 4 * (calibrating * seq_len * activations + 5 * widest**2))


def check_memory(needed: float) -> None:
    if needed > (available := _available()):
        raise ValueError(
            f"this model needs about {size_in_words(needed)} of memory, and {size_in_words(available)} is free. "
            "Lower --seq-len or --samples, or go without --text."
        )


def _available() -> float:
    """Where the system does not say, there is taken to be enough."""
    limits = [math.inf]
    with suppress(OSError, IndexError):
        limits.append(1024 * int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0]))
    with suppress(OSError, ValueError):  # No such control group, or the word "max".
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
