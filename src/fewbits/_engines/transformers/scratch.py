"""Activations that wait for their turn: in memory up to a budget, and on disk beyond it."""

import os
import tempfile
import weakref
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import torch

from fewbits._files import writing_to


class Scratch:
    """The memory that all of a run's `Activations` share, and the folder for those that do not fit in it."""

    def __init__(self, budget: float, folder: Path | None = None, layer_inputs_budget: float = 0) -> None:
        self.budget = budget
        self.folder = folder
        self.stores = weakref.WeakSet["Activations"]()
        self._layer_inputs_budget = layer_inputs_budget

    def for_layer_inputs(self) -> "Scratch":
        """A backward pass keeps every layer's. With a budget of their own, they do not crowd out the others."""
        return Scratch(self._layer_inputs_budget, self.folder)

    def has_room(self, size: int) -> bool:
        return sum(store.bytes_in_memory for store in self.stores) + size <= self.budget


class _Spilled(NamedTuple):
    offset: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Activations:
    """Tensors by key. Each is copied on its way in and out, since layers may change their inputs in place."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._entries: dict[Hashable, torch.Tensor | _Spilled] = {}
        self._file: IO[bytes] | None = None
        self.bytes_in_memory = 0
        scratch.stores.add(self)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable) -> torch.Tensor | None:
        return self[key] if key in self._entries else None

    def __setitem__(self, key: Hashable, tensor: torch.Tensor) -> None:
        tensor = tensor.detach()
        old = self._entries.pop(key, None)
        if isinstance(old, torch.Tensor):
            self.bytes_in_memory -= old.nbytes
        if self._scratch.has_room(tensor.nbytes):
            self._entries[key] = tensor.clone()
            self.bytes_in_memory += tensor.nbytes
        else:
            self._entries[key] = self._spill(tensor, old)

    def _spill(self, tensor: torch.Tensor, old: torch.Tensor | _Spilled | None) -> _Spilled:
        """Write the tensor over the one that it replaces if it fits there, and otherwise at the end of the file."""
        with writing_to(self._scratch.folder or tempfile.gettempdir()):
            if self._file is None:
                # It has no name, so no other user can open it, and not even a kill leaves it behind.
                self._file = tempfile.TemporaryFile(dir=self._scratch.folder)  # noqa: SIM115
                weakref.finalize(self, _discard, self._file)
            if isinstance(old, _Spilled) and old.shape == tensor.shape and old.dtype == tensor.dtype:
                offset = self._file.seek(old.offset)
            else:
                offset = self._file.seek(0, os.SEEK_END)
            self._file.write(_bytes_of(tensor.cpu().contiguous()))
            self._file.flush()
        return _Spilled(offset, tensor.shape, tensor.dtype, tensor.device)

    def __getitem__(self, key: Hashable) -> torch.Tensor:
        entry = self._entries[key]
        if isinstance(entry, torch.Tensor):
            return entry.clone()
        assert self._file is not None
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        self._file.seek(entry.offset)
        self._file.readinto(_bytes_of(tensor))  # type: ignore[attr-defined]
        return tensor.to(entry.device)


def _discard(file: IO[bytes]) -> None:
    # On a full disk, closing fails again to write what it could not before.
    with suppress(OSError):
        file.close()


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
