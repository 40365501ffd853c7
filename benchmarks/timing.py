"""Timing functions and whole commands."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import fewbits

FEWBITS = (sys.executable, "-m", "fewbits")
#: The same command, which then prints its peak memory for `Finished.peak_megabytes`.
FEWBITS_WITH_PEAK = (
    sys.executable,
    "-c",
    "import atexit, fewbits._cli as c; atexit.register(lambda: print(open('/proc/self/status').read())); c.main()",
)


def best_times(cases, rounds=15, calls=1):
    """Seconds for one call of each case: the best of `rounds`, taken in turn so that all see the same machine."""
    best = dict.fromkeys(cases, float("inf"))
    for case in cases.values():
        case()
    for _ in range(rounds):
        for name, case in cases.items():
            start = time.perf_counter()
            for _ in range(calls):
                case()
            best[name] = min(best[name], (time.perf_counter() - start) / calls)
    return best


def use_threads(count: int) -> None:
    """Set the threads of fewbits and torch, here and in every command that is run from now on."""
    for variable in ("FEWBITS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[variable] = str(count)
    fewbits.set_num_threads(count)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(count)


class Finished(NamedTuple):
    output: str
    seconds: float
    #: Those of all its threads and children.
    processor_seconds: float

    @property
    def peak_megabytes(self) -> float:
        """The peak of resident memory, mapped pages included, of a command that printed its /proc/self/status."""
        return int(re.search(r"VmHWM:\s*(\d+)", self.output)[1]) * 1024 / 1e6


def run(*command: object, **environment: str | Path) -> Finished:
    """Run a command to its end. If it fails, so does the benchmark."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        process = subprocess.Popen([*map(str, command)], stdout=output, stderr=errors, env=os.environ | environment)
        # Unlike getrusage, this counts no other command that runs at the same time.
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            errors.seek(0)
            sys.exit(f"{errors.read().decode(errors='replace')[-2000:]}\nA command ended with {process.returncode}.")
        output.seek(0)
        return Finished(output.read().decode(errors="replace"), seconds, usage.ru_utime + usage.ru_stime)
