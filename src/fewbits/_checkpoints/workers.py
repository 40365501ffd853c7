"""Work on named tensors: here, or on an executor whose workers see the same files."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import groupby
from typing import Any, NamedTuple

from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.tensor import SLAB
from fewbits._kernels.cpu import num_threads, run_large

#: A name for each checkpoint, and then the function's other arguments.
Task = tuple[Any, ...]

#: What this worker has opened for its latest runs. Reading every header again for each tensor would take n^2 time.
_opened: dict[bytes, list[Checkpoint]] = {}
_RUNS_KEPT = 4
_lock = threading.Lock()
#: A tensor of at most this many values goes to one thread. A larger one is shared between them.
_SMALL = 4 * SLAB


class Workers(NamedTuple):
    executor: Executor | None
    progress: Callable[[int, int], object]

    def run(self, function: Callable[..., Any], checkpoints: Sequence[Checkpoint], tasks: Sequence[Task]) -> list[Any]:
        """Call `function(*tensors, *arguments)` for each task, in order. A task may run twice if its worker dies."""
        sizes = [math.prod(checkpoints[0][names[0]].shape) for names, *_ in tasks]
        results: list[Any] = []
        done = 0
        total = sum(sizes)
        futures = []
        if self.executor is not None:
            futures = self._submit(self.executor, function, checkpoints, tasks)
        batches = [[number] for number in range(len(tasks))] if futures else _batches(sizes)

        def result(number: int) -> Any:
            return futures[number].result() if futures else _call(function, checkpoints, *tasks[number])

        try:
            self.progress(done, total)
            for batch in batches:
                results += run_large(result, batch)
                for number in batch:
                    done += sizes[number]
                    self.progress(done, total)
        finally:
            for future in futures[len(results) :]:
                future.cancel()
        return results

    @staticmethod
    def _submit(
        executor: Executor,
        function: Callable[..., Any],
        checkpoints: Sequence[Checkpoint],
        tasks: Sequence[Task],
    ) -> list[Any]:
        if not hasattr(executor, "submit"):
            raise TypeError(f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}")
        if isinstance(executor, ThreadPoolExecutor):
            return [executor.submit(_call, function, checkpoints, *task) for task in tasks]
        # A new mark for each run keeps a worker, and Dask's scheduler, from reusing what they have of an earlier one.
        run = os.urandom(16)
        openers = [checkpoint.reopening() for checkpoint in checkpoints]
        return [executor.submit(_Remote(run, openers, function, task).call) for task in tasks]


def _batches(sizes: Sequence[int]) -> Iterator[Sequence[int]]:
    """Yield task numbers in order: each large tensor alone, and small ones together, so that threads wait less."""
    # Progress is reported between batches, so they are kept short.
    longest = 16 * num_threads()
    for is_small, run in groupby(range(len(sizes)), lambda number: sizes[number] <= _SMALL):
        numbers = list(run)
        step = longest if is_small else 1
        for start in range(0, len(numbers), step):
            yield numbers[start : start + step]


class _Remote(NamedTuple):
    run: bytes
    openers: list[Any]
    function: Callable[..., Any]
    task: Task

    def call(self) -> Any:
        with _lock:
            if self.run not in _opened:
                _opened[self.run] = [opener(*arguments) for opener, *arguments in self.openers]
            checkpoints = _opened[self.run]
            for old in list(_opened)[:-_RUNS_KEPT]:
                del _opened[old]
        return _call(self.function, checkpoints, *self.task)


def _call(
    function: Callable[..., Any], checkpoints: Sequence[Checkpoint], names: Sequence[str], *arguments: Any
) -> Any:
    return function(*(each.get(name) for each, name in zip(checkpoints, names, strict=True)), *arguments)
