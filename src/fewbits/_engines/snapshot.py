"""Saving activations between two layers, so that a run that is cut off can go on from there.

A snapshot is one file among the layers' results: a line of JSON that tells the progress, and then some arrays.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._checkpoints.kept_files import KeptFiles

_PREFIX = "snapshot-"
_DONE = "done"


def save_snapshot(kept: KeptFiles, progress: dict[str, Any], arrays: Iterable[NDArray[Any]]) -> None:
    """The results that were written since the last snapshot become finished together with this one."""
    earlier = _snapshots_in(kept)
    # Under a new name, so that the earlier one holds until this one is whole.
    number = int(earlier[0].removeprefix(_PREFIX)) + 1 if earlier else 0
    with kept.writing(f"{_PREFIX}{number}") as file:
        file.write(json.dumps(progress).encode() + b"\n")
        for array in arrays:
            np.save(file, array)
    kept.commit(obsolete=earlier)


def read_snapshot(kept: KeptFiles) -> tuple[dict[str, Any], Iterator[NDArray[Any]]]:
    """Return the progress, and the arrays one at a time. Both are empty if nothing was saved."""
    saved = _snapshots_in(kept)
    if not saved:
        return {}, iter(())
    path = kept.folder / saved[0]
    with path.open("rb") as file:
        return json.loads(file.readline()), _arrays_in(path, file.tell())


def finish(kept: KeptFiles, progress: dict[str, Any]) -> None:
    """Mark all the work as done, after which no snapshot is needed."""
    if _DONE not in kept.names:
        kept.write(_DONE, [json.dumps(progress).encode()])
    kept.commit(obsolete=_snapshots_in(kept))


def final_progress(kept: KeptFiles) -> dict[str, Any] | None:
    """Return what `finish` was given, or None if the work is not done."""
    if _DONE not in kept.names:
        return None
    progress: dict[str, Any] = json.loads((kept.folder / _DONE).read_bytes())
    return progress


def _snapshots_in(kept: KeptFiles) -> list[str]:
    """List the names of the snapshots, of which there is at most one."""
    return [name for name in kept.names if name.startswith(_PREFIX)]


def _arrays_in(path: Path, offset: int) -> Iterator[NDArray[Any]]:
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(offset)
        while file.tell() < size:
            yield np.load(file)
