"""Saving activations between two layers, so that a run that is cut off can go on from there."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fewbits._llm.flow import Flow


class Snapshot:
    """One file, replaced whole: a line of JSON, and then each flow's tensor for each batch."""

    def __init__(self, path: Path | None, flows: Sequence[Flow]) -> None:
        # What layers have left for one another cannot be saved.
        self._path = None if any(flow.shares_state for flow in flows) else path
        self._entries = [(flow.hidden, batch) for flow in flows for batch in flow.batches]

    def save(self, progress: dict[str, Any]) -> None:
        if self._path is not None:
            with (partial := self._path.with_suffix(".partial")).open("wb") as file:
                file.write(json.dumps(progress).encode() + b"\n")
                for store, batch in self._entries:
                    np.save(file, store[batch].cpu().numpy())
            partial.replace(self._path)

    def restore(self, device: torch.device) -> dict[str, Any]:
        """What was saved with the tensors, or nothing."""
        if self._path is None or not self._path.exists():
            return {}
        with self._path.open("rb") as file:
            progress: dict[str, Any] = json.loads(file.readline())
            for store, batch in self._entries:
                store[batch] = torch.from_numpy(np.load(file)).to(device)
        return progress
