"""Recording the allocations and launches of one call, so that a like call can repeat them without deciding anything.

Checking arguments and choosing kernels takes several times as long as launching them. A call is repeated only if it
did nothing else: each tensor that its kernels got was an operand or came from `allocate`, and torch wrote to none.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
import triton


class Loaded(NamedTuple):
    """A compiled kernel's launcher, called as torch's own compiler calls it."""

    launcher: Callable[..., None]
    #: What it takes after the grid and the stream: the function, its metadata, and no profiler's hooks.
    description: tuple[Any, ...]

    @classmethod
    def of(cls, compiled: Any) -> "Loaded":
        return cls(compiled.run, (compiled.function, compiled.packed_metadata, None, None, None))

    def launch(self, programs: int, stream: int, words: list[int]) -> None:
        self.launcher(programs, 1, 1, stream, *self.description, *words)


class _Launch(NamedTuple):
    kernel: Loaded
    programs: int
    words: list[int]
    #: For each address among the words: its place there, the number of its buffer, and its offset into that.
    addresses: list[tuple[int, int, int]]


class Recording(NamedTuple):
    """Buffers are numbered through the operands, and then the allocations."""

    allocations: list[Callable[[], torch.Tensor]]
    launches: list[_Launch]
    results: list[int]

    def repeat(self, addresses: list[int], index: int) -> list[torch.Tensor] | None:
        """For operands at these addresses, on the device of this index. None if that is not the current device."""
        if (driver := triton.runtime.driver.active).get_current_device() != index:
            return None
        made = [make() for make in self.allocations]
        stream, operands = driver.get_current_stream(index), len(addresses)
        addresses = addresses + [tensor.data_ptr() for tensor in made]
        for kernel, programs, words, places in self.launches:
            words = words.copy()
            for place, buffer, offset in places:
                words[place] = addresses[buffer] + offset
            kernel.launch(programs, stream, words)
        return [made[number - operands] for number in self.results]


class Recorder:
    def __init__(self, operands: Sequence[torch.Tensor]) -> None:
        self._buffers, self._operands = list(operands), len(operands)
        self._zeroed = list[bool]()
        self._launches: list[_Launch] = []
        self._can_repeat = True

    def allocated(self, tensor: torch.Tensor, zeroed: bool) -> None:
        self._buffers.append(tensor)
        self._zeroed.append(zeroed)

    def launched(self, kernel: Loaded | None, programs: int, arguments: Sequence[Any], words: list[int]) -> None:
        """`arguments` are the ones that became `words`."""
        tensors = [(place, each) for place, each in enumerate(arguments) if isinstance(each, torch.Tensor)]
        places = [(place, *self._find(tensor)) for place, tensor in tensors]
        if kernel is None:
            self._can_repeat = False
        else:
            self._launches.append(_Launch(kernel, programs, words, places))

    def finish(self, results: Sequence[torch.Tensor]) -> Recording | None:
        numbers = [self._find(result)[0] for result in results]
        is_written = any(tensor._version for tensor in self._buffers[self._operands :])
        if is_written or not self._can_repeat or min(numbers) < self._operands:
            return None
        for number, result in zip(numbers, results, strict=True):
            if result.nbytes != self._buffers[number].nbytes or not result.is_contiguous():
                return None
            self._buffers[number] = result
        return Recording(list(map(_maker, self._buffers[self._operands :], self._zeroed)), self._launches, numbers)

    def _find(self, tensor: torch.Tensor) -> tuple[int, int]:
        """The one buffer that the tensor begins in, and how far in."""
        offsets = (tensor.data_ptr() - buffer.data_ptr() for buffer in self._buffers)
        found = [(number, at) for number, at in enumerate(offsets) if 0 <= at < self._buffers[number].nbytes]
        self._can_repeat &= len(found) == 1
        return found[0] if found else (0, 0)


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def allocate(shape: Sequence[int], dtype: torch.dtype, device: Any, *, zeroed: bool = False) -> torch.Tensor:
    tensor = (torch.zeros if zeroed else torch.empty)(size=shape, dtype=dtype, device=device)
    if (active := recorder.get()) is not None:
        active.allocated(tensor, zeroed)
    return tensor


def _maker(like: torch.Tensor, zeroed: bool) -> Callable[[], torch.Tensor]:
    # `empty_strided` has half as much to parse as `empty`.
    make = partial(torch.zeros, like.shape) if zeroed else partial(torch.empty_strided, like.shape, like.stride())
    return partial(make, dtype=like.dtype, device=like.device)
