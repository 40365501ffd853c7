"""The thread pool that kernels run on. Numba's own threads kill forked children or abort under concurrent callers."""

from __future__ import annotations

import itertools
import math
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

_VARIABLE = "FEWBITS_NUM_THREADS"
_MOST_THREADS = 1024
_chosen_threads: int | None = None

#: Calls a function once on each thread of another library's pool, and returns when all have finished.
Team = Callable[[Callable[[], None]], None]
_lent_team: ContextVar[Team | None] = ContextVar("lent_team", default=None)


def set_num_threads(n: int) -> None:
    """Use at most `n` threads from now on. Results never depend on it.

    The default is `FEWBITS_NUM_THREADS`, or else the cores that this process may use.
    """
    global _chosen_threads
    if operator.index(n) < 1:
        raise ValueError(f"the number of threads must be at least 1, not {n}")
    _chosen_threads = operator.index(n)


def num_threads() -> int:
    if _chosen_threads is not None:
        return _chosen_threads
    text = os.environ.get(_VARIABLE, "").strip()
    if not text:
        return _usable_cores()
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{_VARIABLE} must be a whole number of at least 1, not {text!r}")
    return int(text)


@contextmanager
def lent_threads(team: Team) -> Iterator[None]:
    """Have this thread's calls of `run` use `team` instead of the pool."""
    token = _lent_team.set(team)
    try:
        yield
    finally:
        _lent_team.reset(token)


def run(work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """`[work(task) for task in tasks]`, shared between the calling thread and the pool."""
    threads = min(num_threads(), len(tasks)) if len(tasks) > 1 else 1
    if threads == 1:
        return [work(task) for task in tasks]
    results: dict[int, Result] = {}
    waiting = list(enumerate(tasks))[::-1]

    def drain() -> None:
        try:
            while True:
                try:
                    index, task = waiting.pop()
                except IndexError:
                    return
                results[index] = work(task)
        finally:
            waiting.clear()

    if team := _lent_team.get():
        seats = itertools.count()
        team(lambda: drain() if next(seats) < threads else None)
    else:
        _on_pool(drain, threads)
    return [results[index] for index in range(len(tasks))]


def run_large(work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """`run`, for tasks that call it themselves. If there are enough, each keeps to one thread."""
    if len(tasks) < 2 * num_threads():
        return [work(task) for task in tasks]

    def alone(task: Task) -> Result:
        with lent_threads(lambda drain: drain()):
            return work(task)

    return run(alone, tasks)


def _on_pool(drain: Callable[[], None], threads: int) -> None:
    helpers: list[Future[None]] = []
    try:
        # While the interpreter shuts down no thread can start, and the caller does it all.
        with suppress(RuntimeError):
            helpers.extend(_executor().submit(drain) for _ in range(threads - 1))
        drain()
    finally:
        # Waiting only for helpers that have started keeps nested and concurrent calls from blocking each other.
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()


@cache
def _executor() -> ThreadPoolExecutor:
    # Threads start on demand, so the limit costs nothing.
    return ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="fewbits")


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _container_quota())


@cache
def _container_quota() -> int:
    try:
        allowed, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(allowed) / int(period))
    except (OSError, ValueError):  # No such control group, or the word "max".
        return _MOST_THREADS


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_executor.cache_clear)
