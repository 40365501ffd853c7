"""The hidden states of each batch, as a snapshot."""

from collections.abc import Sequence
from typing import Any

import torch

from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._engines.snapshot import read_snapshot, save_snapshot
from fewbits._engines.transformers.hidden_states import HiddenStates


class Snapshot:
    def __init__(self, kept: KeptFiles | None, all_states: Sequence[HiddenStates]) -> None:
        # What layers have left for one another cannot be saved.
        can_be_saved = not any(states.shares_state for states in all_states)
        self._kept = kept if can_be_saved else None
        self._entries = [(states.hidden, batch) for states in all_states for batch in states.batches]

    def save(self, progress: dict[str, Any]) -> None:
        if self._kept is not None:
            save_snapshot(self._kept, progress, (store[batch].cpu().numpy() for store, batch in self._entries))

    def progress(self) -> dict[str, Any]:
        """Return what `restore` would, and leave the hidden states as they are."""
        return {} if self._kept is None else read_snapshot(self._kept)[0]

    def restore(self, device: torch.device) -> dict[str, Any]:
        """Put back any saved hidden states, and return the progress that was saved with them."""
        if self._kept is None:
            return {}
        progress, arrays = read_snapshot(self._kept)
        for array, (store, batch) in zip(arrays, self._entries, strict=False):
            store[batch] = torch.from_numpy(array).to(device)
        return progress
