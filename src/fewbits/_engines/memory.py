"""The memory and disk that this machine has for a run with text."""

import ctypes
import errno
import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fewbits._words import size_in_words

#: On a CPU, activations beyond this go to disk, where the system still caches them if it has the room.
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


class ActivationBudget(NamedTuple):
    """The bytes that may stay in memory, of the `Needs` of the same names."""

    activations: float
    layer_inputs: float


class Needs(NamedTuple):
    """What a run needs, in bytes."""

    #: The largest layer with the work on it, or else the head. It grows with neither depth nor the number of samples.
    memory: float
    #: Activations that wait for their turn, in memory or on disk.
    activations: float
    #: What always goes to disk, such as what a resumed run starts from.
    disk: float
    #: Each layer's inputs, which wait for a backward pass. They grow with the model's depth.
    layer_inputs: float = 0

    def memory_with(self, budget: ActivationBudget) -> float:
        return self.memory + min(self.activations, budget.activations) + min(self.layer_inputs, budget.layer_inputs)

    def disk_with(self, budget: ActivationBudget) -> float:
        """Return the disk, with what spills from the budget."""
        spilled = max(0, self.activations - budget.activations) + max(0, self.layer_inputs - budget.layer_inputs)
        return max(0, self.disk + spilled)


def activation_budget(needs: Needs, spill: Path, device: Any = None) -> ActivationBudget:
    """Decide what may stay in the device's memory. Refuse a run for which memory or disk is too small."""
    check_memory(needs.memory, device)
    spare = (available_memory(device) - needs.memory) / 2
    if device is None or device.type == "cpu":
        budget = ActivationBudget(min(_MOST_ACTIVATIONS, spare), layer_inputs=0)
    else:
        # From a GPU the way to disk is long. Layers' inputs are read only once, so they get what the others leave.
        layer_inputs = min(needs.layer_inputs, max(0, spare - needs.activations))
        budget = ActivationBudget(spare - layer_inputs, layer_inputs)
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


def reuse_freed_memory() -> None:
    """Have glibc keep what a batch frees for the next, since fresh pages take as long as a pass over them.

    By itself it does so, except for the aligned memory of torch's huge pages, which our command switches on.
    """
    if os.environ.get("THP_MEM_ALLOC_ENABLE") != "1":
        return
    if sys.platform == "linux" and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_threshold = -1, -3
        # This is the most that glibc takes, and that it would come to by itself.
        set_option(mmap_threshold, 32 << 20)
        set_option(trim_threshold, 128 << 20)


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
