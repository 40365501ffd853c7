"""Keeping one pass's outputs, to compare another pass's with them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fewbits._arrays import Array, as_array, memory_order
from fewbits._models.structures import arrays_in
from fewbits._ops.decoding import decoded

#: Pages that are never touched cost nothing.
_SLAB_BYTES = 1 << 25
_SHARED_COPY = 1 << 16


class Place(NamedTuple):
    """One tensor that one call of a module returned."""

    name: str
    call: int
    output: str | None


class Output(NamedTuple):
    array: Array
    scale: float | None


class Reader:
    """Turns what modules return into views of real values.

    A block often returns its last module's output untouched. That gives the very same `Output` again, so that the
    work done on it can be reused.
    """

    def __init__(self, *models: nn.Module) -> None:
        # Only stock modules: a write through `.data`, as hand-made quantizers do it, leaves no mark on a tensor.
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

    def outputs_in(self, name: str, call: int, module: nn.Module, returned: Any) -> Iterator[tuple[Place, Output]]:
        """The floating and quantized tensors. Ids, masks and the like are passed over."""
        passes_on = module in self._passing
        for path, value in arrays_in(returned):
            is_tensor = isinstance(value, torch.Tensor)
            if is_tensor and not value.is_quantized and not value.is_floating_point():
                continue
            version = value._version if is_tensor and not value.is_inference() else -1
            if not (passes_on and self._last and self._last[0] is value and self._last[1] == version >= 0):
                values, scale = decoded(value)
                self._last = value, version, Output(as_array(values, f"the output of {name or 'the model'}"), scale)
            yield Place(name, call, path), self._last[2]


class Keeper:
    """Copies outputs before a later in-place operation can change them.

    Fresh pages cost more than the copy itself, so every batch reuses the same few large slabs.
    """

    def __init__(self) -> None:
        self.kept: dict[Place, Output] = {}
        self._last: tuple[Output, Output] | None = None
        self._slabs: list[NDArray[np.uint8]] = []
        self._slab = self._used = 0

    def start_batch(self) -> None:
        self.kept, self._last, self._slab, self._used = {}, None, 0, 0

    def keep(self, place: Place, output: Output) -> None:
        if self._last is None or self._last[0] is not output:
            self._last = output, Output(output.array._replace(data=self._copy(output.array.data)), output.scale)
        self.kept[place] = self._last[1]

    def _copy(self, data: NDArray[Any]) -> NDArray[Any]:
        order = memory_order(data)
        room = self._room(data.nbytes).view(data.dtype).reshape([data.shape[axis] for axis in order])
        room = room.transpose([order.index(axis) for axis in range(data.ndim)])
        if data.size >= _SHARED_COPY and data.dtype.isbuiltin == 1:  # Torch's threads are awake already.
            torch.from_numpy(room).copy_(torch.from_numpy(data))
        else:
            np.copyto(room, data)
        return room

    def _room(self, size: int) -> NDArray[np.uint8]:
        if self._slabs and self._used + size > self._slabs[self._slab].size:
            self._slab, self._used = self._slab + bool(self._used), 0
        if self._slab == len(self._slabs) or size > self._slabs[self._slab].size:
            self._slabs[self._slab : self._slab + 1] = [_slab(max(size, _SLAB_BYTES))]
        start, self._used = self._used, self._used + size + -size % 64
        return self._slabs[self._slab][start : start + size]


def _slab(size: int) -> NDArray[np.uint8]:
    # NumPy would ask for huge pages, which a virtual machine can be several times slower to supply.
    return torch.empty(size, dtype=torch.uint8, device="cpu").numpy()
