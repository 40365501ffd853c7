"""The command line. A command's module is imported only when it runs, so that `--help` is quick."""

import gc
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from fewbits._cli.arguments import parsed
from fewbits._words import printable

_STOPPING = [
    getattr(signal, name)
    for name in ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
    if hasattr(signal, name)
]


def main() -> NoReturn:
    # NumPy's BLAS is not used here, and its idle threads would spin on the cores that the kernels need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Have torch ask for huge pages, as NumPy does. Filling a new tensor is then seven times as fast.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Searching fresh modules and a vocabulary for garbage, as they load and again at exit, is a tenth of a short run.
    gc.set_threshold(500_000)
    # So that an export that is told to stop clears up, and says where its work is. Under nohup, SIGHUP stays ignored.
    for number in _STOPPING:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _stop)
    status = run(sys.argv[1:])
    gc.freeze()
    sys.exit(status)


def _stop(number: int, _: object) -> NoReturn:
    # A closing terminal sends SIGHUP twice, and the second must not cut the clearing up short.
    for each in _STOPPING:
        signal.signal(each, signal.SIG_IGN)
    sys.exit(128 + number)


def run(arguments: list[str]) -> int:
    """The exit status: 0 done, 1 a check failed, 2 bad usage or input, 3 a fault of ours."""
    try:
        options = parsed(arguments)
        status: int = import_module(f"fewbits._cli.{options.pop('command')}").run(**options)
    except (OSError, ValueError, ImportError, MemoryError) as error:
        _tell(f"error: {_cause_of(error)}", *_notes_on(error))
        return 2
    except KeyboardInterrupt as error:
        _tell(*_notes_on(error))
        return 130
    except SystemExit as error:
        _tell(*_notes_on(error))
        raise
    except BaseException:  # A panic in a Rust library is no Exception.
        # Python's own status would be 1, which CI would take for a failed gate.
        import traceback

        _tell(*traceback.format_exc().splitlines(), "fewbits crashed. This is a bug in fewbits, not a failed check.")
        return 3
    return status


def _tell(*lines: str) -> None:
    with suppress(OSError):  # The terminal may be gone.
        for line in lines:
            print(printable(line), file=sys.stderr)


def _notes_on(error: BaseException) -> list[str]:
    return getattr(error, "__notes__", [])


def _cause_of(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "out of memory"
    return f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
