"""The command line. A command's module is imported only when it runs, so that `--help` is quick."""

import gc
import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

from fewbits._cli.arguments import parser
from fewbits._words import printable


def main() -> NoReturn:
    # NumPy's BLAS is not used here, and its idle threads would spin on the cores that the kernels need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Searching freshly imported modules for garbage, as they load and again at exit, is a tenth of a short run.
    gc.set_threshold(100_000)
    # So that an export that is told to stop clears up after itself.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    status = run(sys.argv[1:])
    gc.freeze()
    sys.exit(status)


def run(arguments: list[str]) -> int:
    """The exit status: 0 done, 1 a check failed, 2 bad usage or input."""
    try:
        options = vars(parser().parse_args(arguments))
        status: int = import_module(f"fewbits._cli.{options.pop('command')}").run(**options)
    except KeyboardInterrupt:
        return 130
    except MemoryError:
        print("error: out of memory", file=sys.stderr)
        return 2
    except (OSError, ValueError, ImportError) as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
        print(f"error: {printable(cause)}", file=sys.stderr)
        return 2
    return status
