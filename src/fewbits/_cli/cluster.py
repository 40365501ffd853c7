"""`--scheduler`: an existing Dask cluster as an executor."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager


@contextmanager
def cluster(address: str | None) -> Iterator[Executor | None]:
    yield None
