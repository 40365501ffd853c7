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
_PARALLEL_COPY_SIZE = 1 << 16


class OutputKey(NamedTuple):
    """Identifies one tensor that one call of a module returned."""

    name: str
    call: int
    output: str | None


class Output(NamedTuple):
    array: Array
    scale: float | None


class OutputReader:
    """Turns what modules return into views of real values.

    A block often returns its last module's output untouched. That gives the very same `Output` again, so that the
    work done on it can be reused.
    """

    def __init__(self, *models: nn.Module) -> None:
        # Only stock modules: a write through `.data`, as hand-made quantizers do it, does not change `_version`.
        self._passing = {
            module
            for model in models
            for module in model.modules()
            if type(module) in (nn.Identity, nn.Sequential) and not module._forward_hooks
        }
        self._last: tuple[Any, int, Output] | None = None

    def pass_over(self) -> None:
        """Note that a module ran whose output is not wanted."""
        self._last = None

    def outputs_in(self, name: str, call: int, module: nn.Module, returned: Any) -> list[tuple[OutputKey, Output]]:
        """Return the floating and quantized tensors in `returned`. Ids, masks and the like are skipped."""
        outputs = []
        for path, value in [(None, returned)] if type(returned) is torch.Tensor else arrays_in(returned):
            is_tensor = isinstance(value, torch.Tensor)
            if is_tensor and not value.is_floating_point() and not value.is_quantized:
                continue
            version, last = value._version if is_tensor and not value.is_inference() else -1, self._last
            if not (last and last[0] is value and last[1] == version >= 0 and module in self._passing):
                last = self._last = value, version, _output_of(value, name)
            outputs.append((OutputKey(name, call, path), last[2]))
        return outputs


def _output_of(value: Any, name: str) -> Output:
    is_plain = type(value) is torch.Tensor and value.dtype is torch.float32
    values, scale = (value, None) if is_plain and value.is_cpu and value.layout is torch.strided else decoded(value)
    return Output(as_array(values, f"the output of {name or 'the model'}"), scale)


class OutputStore:
    """Copies outputs before a later in-place operation can change them.

    Fresh pages cost more than the copy itself, so every batch reuses the same few large chunks of memory.
    """

    def __init__(self) -> None:
        self.kept: dict[OutputKey, Output] = {}
        self._last: tuple[Output, Output] | None = None
        self._chunks: list[NDArray[np.uint8]] = []
        self._chunk = self._used = 0

    def start_batch(self) -> None:
        self.kept, self._last, self._chunk, self._used = {}, None, 0, 0

    def keep(self, key: OutputKey, output: Output) -> None:
        if self._last is None or self._last[0] is not output:
            (data, dtype, is_torch), scale = output
            self._last = output, Output(Array(self._copy(data), dtype, is_torch), scale)
        self.kept[key] = self._last[1]

    def _copy(self, data: NDArray[Any]) -> NDArray[Any]:
        if data.flags.c_contiguous:
            copy = np.ndarray(data.shape, data.dtype, self._allocate(data.nbytes))
        else:
            order = memory_order(data)
            copy = np.ndarray([data.shape[axis] for axis in order], data.dtype, self._allocate(data.nbytes))
            copy = copy.transpose([order.index(axis) for axis in range(data.ndim)])
        if (
            data.size >= _PARALLEL_COPY_SIZE and data.dtype.isbuiltin == 1 and torch.get_num_threads() > 1
        ):  # Torch's threads are awake already.
            torch.from_numpy(copy).copy_(torch.from_numpy(data))
        else:
            np.copyto(copy, data)
        return copy

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        if self._chunks and self._used + size > self._chunks[self._chunk].size:
            self._chunk, self._used = self._chunk + bool(self._used), 0
        if self._chunk == len(self._chunks) or size > self._chunks[self._chunk].size:
            self._chunks[self._chunk : self._chunk + 1] = [_new_chunk(max(size, _CHUNK_BYTES))]
        start, self._used = self._used, self._used + size + -size % 64
        return self._chunks[self._chunk][start : start + size]


def _new_chunk(size: int) -> NDArray[np.uint8]:
    # Pages are asked for all at once, which halves their cost. NumPy would ask for huge ones, which a virtual machine
    # can be several times slower to supply.
    options = {"flags": mmap.MAP_PRIVATE | mmap.MAP_POPULATE} if hasattr(mmap, "MAP_POPULATE") else {}
    return np.frombuffer(mmap.mmap(-1, size, **options), np.uint8)
