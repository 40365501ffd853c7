"""`--scheduler`: an existing Dask cluster as an executor."""

import logging
import sys
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor
from contextlib import contextmanager
from typing import Any

_TIMEOUT_SECONDS = 10


@contextmanager
def cluster(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    # Given no address, Dask would start a cluster of its own.
    if not address.strip():
        raise ValueError("--scheduler needs the address of a running Dask scheduler, such as tcp://HOST:8786")
    try:
        import distributed
    except ImportError:
        raise ImportError("--scheduler needs Dask: install fewbits with its [cluster] extra") from None
    # Its tracebacks would bury the one line that names the cause.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        client: Any = distributed.Client(address, timeout=_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        raise ConnectionError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        if not client.nthreads():
            print(f"The cluster at {address} has no workers yet. Waiting for one.", file=sys.stderr)
        try:
            yield client.get_executor(pure=False)
        except (distributed.KilledWorker, CancelledError) as error:
            raise OSError(f"the cluster at {address} gave up on a task: {str(error) or 'it was cancelled'}") from None
