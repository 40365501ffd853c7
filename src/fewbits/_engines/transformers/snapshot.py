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
    """One file among the layers' results: a line of JSON, and then each flow's tensor for each batch."""

    def __init__(self, kept: KeptFiles | None, flows: Sequence[HiddenStates]) -> None:
        # What layers have left for one another cannot be saved.
        self._kept = None if any(flow.shares_state for flow in flows) else kept
        self._entries = [(flow.hidden, batch) for flow in flows for batch in flow.batches]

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
        """What was saved with the tensors, or nothing."""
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
    """There is at most one."""
    return [name for name in kept.names if name.startswith(_PREFIX)]
