"""The memory and disk that this machine has for a run with text."""

import ctypes
import errno
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fewbits._words import size_in_words

#: Activations beyond this go to disk, where the system still caches them if it has the room.
_MOST_ACTIVATIONS = 300e6
#: Fewer leave the matrix products short of their speed, and more only take memory.
BATCH_TOKENS = 2048
#: Logits held at a time.
LOGITS = 1 << 22
#: Values of a head that the solver takes at a time, where it can.
HEAD_PART = 1 << 23
#: A gradient's second moments have the square of the output's width, so only blocks of this many rows are kept.
GRADIENT_BLOCK = 2048
_OUT_OF_MEMORY = re.compile(r"out of memory|not enough memory|can(no|')t allocate|bad_alloc|MemoryError", re.IGNORECASE)


class Needs(NamedTuple):
    """What a run needs, in bytes."""

    #: The largest layer with the work on it, or else the head. It grows with neither depth nor the number of samples.
    memory: float
    #: Activations that wait for their turn, in memory or on disk.
    activations: float
    #: What always goes to disk: each layer's inputs for a backward pass, and what a resumed run starts from.
    disk: float

    def disk_with(self, budget: float) -> float:
        """Return the disk, with the activations that spill if `budget` bytes of them may stay in memory."""
        spilled = max(0, self.activations - budget)
        return max(0, self.disk + spilled)


def activation_budget(needs: Needs, spill: Path, device: Any = None) -> float:
    """Return the bytes of activations that may stay in memory. Refuse a run for which memory or disk is too small."""
    check_memory(needs.memory, device)
    budget = min(_MOST_ACTIVATIONS, (available_memory(device) - needs.memory) / 2)
    disk = needs.disk_with(budget)
    free = shutil.disk_usage(spill).free
    if disk > free:
        cause = (
            f"this run needs about {size_in_words(disk)} of disk, and {size_in_words(free)} is free. Lower --samples."
        )
        raise OSError(errno.ENOSPC, cause, str(spill))
    return budget


def check_memory(needed: float, device: Any = None) -> None:
    available = available_memory(device)
    if needed > available:
        raise ValueError(
            f"this model needs about {size_in_words(needed)} of memory, and {size_in_words(available)} is free. "
            "Lower --seq-len, or go without --text."
        )


def says_out_of_memory(message: str) -> bool:
    """On a CPU, torch raises a plain RuntimeError, so only the words tell."""
    return _OUT_OF_MEMORY.search(message) is not None


def release_freed_memory() -> None:
    """glibc keeps freed tensors' pages where a small allocation lies between them, more of them with every layer."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def available_memory(device: Any = None) -> float:
    import psutil

    if device is not None and device.type == "cuda":
        return float(sys.modules["torch"].cuda.mem_get_info(device)[0])
    limits = [psutil.virtual_memory().available]
    # psutil sees the host's memory, and not a container's limit.
    with suppress(OSError, ValueError):  # No such control group, or the word "max".
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return float(min(limits))
