"""The process that holds llama.cpp: it runs the functions that `process.py` sends, one after another."""

import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from typing import IO, Any, NoReturn

from fewbits._engines.llama_cpp.process import GREETING, missing_from_binding
from fewbits._kernels.cpu.pool import set_num_threads

_replies: IO[bytes] | None = None


def report_progress(done: int, total: int) -> None:
    _send("progress", (done, total))


def report_label(label: str) -> None:
    """Name the model that is to blame if llama.cpp aborts from now on."""
    _send("label", label)


def serve() -> NoReturn:
    global _replies
    # Whatever a library prints must not end up among the replies.
    _replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    _replies.write(GREETING)
    # Ctrl-C reaches the parent too, which decides.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        import resource

        # An abort would write the model, and the user's text, into a core file.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    requests: queue.SimpleQueue[tuple[bytes, int]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(_take_stdin(), requests), daemon=True).start()
    # The first call may be a while. It imports these again, and reports any failure.
    with suppress(ImportError):
        import_module("fewbits._engines.llama_cpp.gguf_file")
        import_module("fewbits._engines.llama_cpp.model")
    while True:
        _answer(*requests.get())


def _take_stdin() -> IO[bytes]:
    """On Windows, loading a library may look at stdin, and then waits for as long as a thread reads that."""
    pipe = os.fdopen(os.dup(0), "rb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return pipe


def _listen(pipe: IO[bytes], requests: "queue.SimpleQueue[tuple[bytes, int]]") -> None:
    """End the process as soon as the parent is gone, even in the middle of a call."""
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            requests.put(pickle.load(pipe))
    os._exit(0)


def _answer(pickled_function: bytes, threads: int) -> None:
    # Only this call's output can say why it aborted.
    os.ftruncate(2, 0)
    os.lseek(2, 0, os.SEEK_SET)
    set_num_threads(threads)
    try:
        result = pickle.loads(pickled_function)()
    except Exception as error:
        if isinstance(error, AttributeError) and getattr(error.obj, "__name__", None) == "llama_cpp":
            error = missing_from_binding(error.name)
        elif not isinstance(error, OSError | ValueError | ImportError | MemoryError):
            # A fault of ours. Pickling would drop the traceback.
            error = RuntimeError(f"in llama.cpp's process:\n{traceback.format_exc()}")
        _send("raised", error)
    else:
        _send("returned", result)


def _send(kind: str, content: Any) -> None:
    """Outside that process, nobody listens."""
    if _replies is not None:
        pickle.dump((kind, content), _replies)
        _replies.flush()
