"""Samples on their way through a graph. Their activations wait in files, so the system decides what stays in memory."""

import itertools
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._engines.llama_cpp.graph import Operand
from fewbits._files import writing_to

#: By ggml's number for the type.
DTYPES = {0: np.float32, 1: np.float16, 26: np.int32}
_SCRATCH_PREFIX = "fewbits-"


class Content:
    """What a storage holds. It never changes, so lanes can share it, and its file goes when the last one lets go."""

    def __init__(self, path: Path) -> None:
        self.path = path
        weakref.finalize(self, _remove, path)

    def mapped(self) -> NDArray[np.uint8]:
        return np.memmap(self.path, np.uint8, "r") if self.path.stat().st_size else np.empty(0, np.uint8)


@contextmanager
def scratch_folder(spill: Path | None) -> Iterator[Path]:
    """Make it outside llama.cpp's process, which may be killed."""
    with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=spill, ignore_cleanup_errors=True) as folder:
        yield Path(folder).absolute()


def remove_scratch_folders(spill: Path) -> None:
    """Remove those that a killed run has left. No other run may be using `spill`."""
    for folder in spill.glob(f"{_SCRATCH_PREFIX}*"):
        shutil.rmtree(folder, ignore_errors=True)


#: One sample at one cut: the content of each storage that is still needed, weights aside.
Lane = dict[int, Content]


class ContentFolder:
    """A private folder that nothing else writes to."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._numbers = itertools.count()

    def put(self, array: NDArray[Any]) -> Content:
        return self.put_all([array])

    def put_all(self, arrays: Iterable[NDArray[Any]]) -> Content:
        content = Content(self._path / str(next(self._numbers)))
        with writing_to(self._path), content.path.open("wb") as file:
            for array in arrays:
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return content


def values_of(operand: Operand, lane: Lane) -> NDArray[Any]:
    """Return a read-only view, with four axes in NumPy's order."""
    content = lane[operand.storage].mapped()
    return np.ndarray(operand.shape[::-1], DTYPES[operand.type], content, operand.offset, operand.strides[::-1])


def rows_of(operand: Operand, lane: Lane) -> NDArray[Any]:
    return values_of(operand, lane).reshape(-1, operand.shape[0])


def _remove(path: Path) -> None:
    # Windows cannot while it is mapped. Then it goes with its folder.
    with suppress(OSError):
        path.unlink()
