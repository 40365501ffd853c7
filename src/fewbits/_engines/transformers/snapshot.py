"""Saving activations between two layers, so that a run that is cut off can go on from there."""

import io
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._engines.transformers.hidden_states import HiddenStates

_PREFIX = "snapshot-"


class Snapshot:
    """It is one file among the layers' results: a line of JSON, and then the hidden states of each batch."""

    def __init__(self, kept: KeptFiles | None, all_states: Sequence[HiddenStates]) -> None:
        # What layers have left for one another cannot be saved.
        can_be_saved = not any(states.shares_state for states in all_states)
        self._kept = kept if can_be_saved else None
        self._entries = [(states.hidden, batch) for states in all_states for batch in states.batches]

    def save(self, progress: dict[str, Any]) -> None:
        """The results that were written since the last snapshot become finished together with this one."""
        if self._kept is None:
            return
        earlier = snapshots_in(self._kept)
        # Under a new name, so that the earlier one holds until this one is whole.
        number = int(earlier[0].removeprefix(_PREFIX)) + 1 if earlier else 0
        self._kept.write(f"{_PREFIX}{number}", self._chunks(progress))
        self._kept.commit(obsolete=earlier)

    def restore(self, device: torch.device) -> dict[str, Any]:
        """Put back any saved hidden states, and return the progress that was saved with them."""
        if self._kept is None or not (saved := snapshots_in(self._kept)):
            return {}
        with (self._kept.folder / saved[0]).open("rb") as file:
            progress: dict[str, Any] = json.loads(file.readline())
            for store, batch in self._entries:
                store[batch] = torch.from_numpy(np.load(file)).to(device)
        return progress

    def _chunks(self, progress: dict[str, Any]) -> Iterator[bytes]:
        yield json.dumps(progress).encode() + b"\n"
        for store, batch in self._entries:
            content = io.BytesIO()
            np.save(content, store[batch].cpu().numpy())
            yield content.getvalue()


def snapshots_in(kept: KeptFiles) -> list[str]:
    """List the names of the snapshots, of which there is at most one."""
    return [name for name in kept.names if name.startswith(_PREFIX)]
