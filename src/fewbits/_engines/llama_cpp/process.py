"""Calling a function in the process that holds llama.cpp.

llama.cpp aborts on a file that it does not expect, and would take ours with it. `server.py` is the other end.
"""

import atexit
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, TypeVar

from fewbits._kernels.cpu.pool import num_threads

Result = TypeVar("Result")
Progress = Callable[[int, int], object]

INSTALL = "pip install 'fewbits[llama]'"
#: The replies start after this line. Before it, Python's own start may print, as a sitecustomize.py can.
GREETING = b"fewbits is listening\n"
#: A failed assertion starts with the source file, on the machine where llama.cpp was built.
_SOURCE_LINE = re.compile(r"^.*\.(?:c|cpp|h|cu|cuh|m):\d+: ")
#: Variables that a process reads once, so that it is of no use after they change.
_SETTING = re.compile(r"(GGML|LLAMA|FEWBITS|OMP)_\w+|\w+_VISIBLE_DEVICES")


class LlamaCppError(ValueError):
    """llama.cpp refused a file, failed on it, or aborted."""


class UnknownArchitectureError(LlamaCppError):
    """The installed llama.cpp lacks the file's architecture."""


def is_installed() -> bool:
    return find_spec("llama_cpp") is not None


def installed_version() -> str:
    from importlib.metadata import version

    return version("llama-cpp-python")


def check_installed(work: str) -> None:
    if not is_installed():
        raise ImportError(f"{work} needs llama.cpp. Install it with: {INSTALL}")


def missing_from_binding(name: str | None) -> ImportError:
    return ImportError(f"the installed llama-cpp-python has no {name}. Install one that fewbits knows with: {INSTALL}")


def start_early() -> None:
    """Let a process load llama.cpp in the background, for a call that comes later. That call reports any failure."""
    with suppress(OSError):
        _idle.append(_take_process())


def in_llama_cpp(label: str, function: Callable[[], Result], progress: Progress | None = None) -> Result:
    """Return `function()`, or raise what it raises. It must be picklable, so bind its arguments with `partial`.

    Paths must be absolute. `label` names the model if llama.cpp aborts. `progress` gets what the function passes to
    `server.report_progress`.
    """
    process = _take_process()
    try:
        kind, content = process.call(label, function, progress)
    except BaseException:
        process.stop()
        raise
    if kind == "raised":
        # It may have been cut off anywhere, and hold a whole model.
        process.stop()
        raise content
    _idle.append(process)
    return content  # type: ignore[no-any-return]


class _Process:
    def __init__(self) -> None:
        self.parent = os.getpid()
        self.settings = _settings()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        environment = os.environ | {
            # With -P, the working folder is not searched: it may be a model's, with code in it.
            "PYTHONPATH": os.pathsep.join(entry for entry in sys.path if entry and isinstance(entry, str)),
            "GGML_NO_BACKTRACE": "1",
            # NumPy's idle threads would spin on the cores that llama.cpp needs.
            "OPENBLAS_NUM_THREADS": "1",
        }
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", "from fewbits._engines.llama_cpp.server import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=environment,
        )
        self._has_greeted = False

    @property
    def is_usable(self) -> bool:
        return self.parent == os.getpid() and self._child.poll() is None

    def call(self, label: str, function: Callable[[], Any], progress: Progress | None) -> tuple[str, Any]:
        requests = self._child.stdin
        replies = self._child.stdout
        assert requests is not None and replies is not None
        # If the child is gone, reading its reply tells why.
        with suppress(BrokenPipeError):
            pickle.dump((pickle.dumps(function), num_threads()), requests)
            requests.flush()
        if not self._has_greeted:
            self._has_greeted = any(line.endswith(GREETING) for line in replies)
        while True:
            try:
                kind, content = pickle.load(replies)
            except (EOFError, pickle.UnpicklingError):
                raise self._why_it_ended(label) from None
            if kind == "label":
                label = content
            elif kind != "progress":
                return kind, content
            elif progress is not None:
                progress(*content)

    def stop(self) -> None:
        self._child.kill()
        self._child.wait()
        for stream in (self._child.stdin, self._child.stdout, self._output):
            with suppress(OSError):
                assert stream is not None
                stream.close()

    def _why_it_ended(self, label: str) -> LlamaCppError:
        status = self._child.wait()
        if os.name == "posix" and status == -signal.SIGKILL:
            return LlamaCppError(f"llama.cpp was killed while it ran {label}, most likely for lack of memory")
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        if lines:
            cause = _SOURCE_LINE.sub("", lines[-1]).strip()
        elif status < 0:
            cause = signal.strsignal(-status) or f"signal {-status}"
        else:
            cause = f"exit status {status}"
        return LlamaCppError(f"llama.cpp aborted on {label}: {cause}")


#: Starting one takes longer than many a call, so each is kept for the next.
_idle: list[_Process] = []


def _take_process() -> _Process:
    with suppress(IndexError):
        while True:
            process = _idle.pop()
            if not process.is_usable:
                continue
            if process.settings == _settings():
                return process
            process.stop()
    return _Process()


def _settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _SETTING.fullmatch(name)}


@atexit.register
def stop_idle_processes() -> None:
    while _idle:
        process = _idle.pop()
        if process.is_usable:
            process.stop()
