"""Reading and storing modules' outputs in one forward pass, to compare them with those of another."""

import mmap
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fewbits._arrays import Array, as_array, memory_order
from fewbits._engines.modules.structures import arrays_in
from fewbits._ops.decoding import decoded

_CHUNK_BYTES = 1 << 23
_ALIGNMENT = 64
_PARALLEL_COPY_SIZE = 1 << 16


class OutputKey(NamedTuple):
    """Identifies one tensor that one call of a module returned."""

    name: str
    call: int
    output: str | None


class Output(NamedTuple):
    array: Array
    scale: float | None


class _LastRead(NamedTuple):
    value: Any
    #: Torch counts a tensor's changes in place. None where it does not.
    version: int | None
    output: Output


class OutputReader:
    """Turns what modules return into views of real values.

    A block often returns its last module's output untouched. That gives the very same `Output` again, so that the
    work done on it can be reused.
    """

    def __init__(self, *models: nn.Module) -> None:
        # Only stock modules: a write through `.data`, as hand-made quantizers do it, does not change `_version`.
        self._pass_through = {
            module
            for model in models
            for module in model.modules()
            if type(module) in (nn.Identity, nn.Sequential) and not module._forward_hooks
        }
        self._last: _LastRead | None = None

    def pass_over(self) -> None:
        """Note that a module ran whose output is not wanted."""
        self._last = None

    def outputs_in(self, name: str, call: int, module: nn.Module, returned: Any) -> list[tuple[OutputKey, Output]]:
        """Return the floating and quantized tensors in `returned`. Ids, masks and the like are skipped."""
        # A bare tensor is by far the most common, so it skips the walk.
        arrays = [(None, returned)] if type(returned) is torch.Tensor else arrays_in(returned)
        outputs = []
        for path, value in arrays:
            if isinstance(value, torch.Tensor) and not value.is_floating_point() and not value.is_quantized:
                continue
            outputs.append((OutputKey(name, call, path), self._read(value, name, module)))
        return outputs

    def _read(self, value: Any, name: str, module: nn.Module) -> Output:
        has_version = isinstance(value, torch.Tensor) and not value.is_inference()
        version = value._version if has_version else None
        last = self._last
        if has_version and module in self._pass_through and last and last.value is value and last.version == version:
            return last.output
        self._last = _LastRead(value, version, _output_of(value, name))
        return self._last.output


def _output_of(value: Any, name: str) -> Output:
    what = f"the output of {name or 'the model'}"
    is_float32 = type(value) is torch.Tensor and value.dtype is torch.float32
    if is_float32 and value.is_cpu and value.layout is torch.strided:
        return Output(as_array(value, what), None)
    values, scale = decoded(value)
    return Output(as_array(values, what), scale)


class OutputStore:
    """Copies outputs before a later in-place operation can change them.

    Fresh pages cost more than the copy itself, so every batch reuses the same few large chunks of memory.
    """

    def __init__(self) -> None:
        self.kept: dict[OutputKey, Output] = {}
        #: The last output that was kept, and its copy.
        self._last: tuple[Output, Output] | None = None
        self._chunks: list[NDArray[np.uint8]] = []
        #: The chunk that is being filled, and how many of its bytes are taken.
        self._current = 0
        self._used = 0

    def start_batch(self) -> None:
        self.kept = {}
        self._last = None
        self._current = 0
        self._used = 0

    def keep(self, key: OutputKey, output: Output) -> None:
        if self._last is None or self._last[0] is not output:
            data, dtype, is_torch = output.array
            copy = Output(Array(self._copy(data), dtype, is_torch), output.scale)
            self._last = (output, copy)
        self.kept[key] = self._last[1]

    def _copy(self, data: NDArray[Any]) -> NDArray[Any]:
        """The copy has its axes in the same order in memory."""
        buffer = self._allocate(data.nbytes)
        if data.flags.c_contiguous:
            copy = np.ndarray(data.shape, data.dtype, buffer)
        else:
            order = memory_order(data)
            copy = np.ndarray([data.shape[axis] for axis in order], data.dtype, buffer)
            copy = copy.transpose([order.index(axis) for axis in range(data.ndim)])
        # Torch's threads are awake already, but it takes only NumPy's own dtypes.
        if data.size >= _PARALLEL_COPY_SIZE and data.dtype.isbuiltin == 1 and torch.get_num_threads() > 1:
            torch.from_numpy(copy).copy_(torch.from_numpy(data))
        else:
            np.copyto(copy, data)
        return copy

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        if self._used and self._used + size > self._chunks[self._current].size:
            self._current += 1
            self._used = 0
        if self._current == len(self._chunks):
            self._chunks.append(_new_chunk(max(size, _CHUNK_BYTES)))
        elif size > self._chunks[self._current].size:
            self._chunks[self._current] = _new_chunk(max(size, _CHUNK_BYTES))
        start = self._used
        padding = -size % _ALIGNMENT
        self._used += size + padding
        return self._chunks[self._current][start : start + size]


def _new_chunk(size: int) -> NDArray[np.uint8]:
    # Pages are asked for all at once, which halves their cost. NumPy would ask for huge ones, which a virtual machine
    # can be several times slower to supply.
    options = {"flags": mmap.MAP_PRIVATE | mmap.MAP_POPULATE} if hasattr(mmap, "MAP_POPULATE") else {}
    return np.frombuffer(mmap.mmap(-1, size, **options), np.uint8)
