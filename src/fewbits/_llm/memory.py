"""Whether a run with text will fit, judged before the model is loaded."""

import ctypes
import math
import re
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fewbits._architectures import Architecture, Role
from fewbits._words import size_in_words

#: torch, transformers and the logits of one chunk.
_BASE = 0.9e9
#: Activations beyond this go to disk, where the system still caches them if it has the room.
_MOST_ACTIVATIONS = 512e6
_BATCH_TOKENS = 2048


def bytes_needed(
    shapes: Mapping[str, tuple[int, ...]], architecture: Architecture, seq_len: int, calibrating: bool
) -> float:
    """The largest layer with the work on it, or else the head. Neither grows with depth, or with more samples."""
    layers, widths, widest, largest, ends = Counter[str](), Counter[str](), 0, 0, 0
    for name, shape in shapes.items():
        role, layer = architecture.role(name), re.search(r"\.(\d+)\.", name)
        if role in (Role.EMBEDDING, Role.HEAD):
            ends = max(ends, math.prod(shape))
        elif layer and role is not Role.VISION and len(shape) > 1:
            layers[layer[1]] += math.prod(shape)
            widths[layer[1]] += 0 if role is Role.EXPERT else sum(shape)
            widest, largest = max(widest, shape[-1]), max(largest, math.prod(shape[-2:] if calibrating else shape))
    batch = max(seq_len, _BATCH_TOKENS) * max(widths.values(), default=0)
    work = 5 * widest**2 + 4 * largest if calibrating else 2 * largest
    return _BASE + 4 * max(max(layers.values(), default=0) + work + batch, ends)


def check_memory(needed: float) -> None:
    if needed > (available := _available()):
        raise ValueError(
            f"this model needs about {size_in_words(needed)} of memory, and {size_in_words(available)} is free. "
            "Lower --seq-len, or go without --text."
        )


def activation_budget(needed: float) -> float:
    return max(0, min(_MOST_ACTIVATIONS, (_available() - needed) / 2))


def release_freed_memory() -> None:
    """glibc keeps freed tensors' pages where a small allocation lies between them, more of them with every layer."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _available() -> float:
    import psutil

    limits = [psutil.virtual_memory().available]
    # psutil sees the host's memory, and not a container's limit.
    with suppress(OSError, ValueError):  # No such control group, or the word "max".
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return float(min(limits))
