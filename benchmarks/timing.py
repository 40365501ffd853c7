"""What the benchmarks share: alternating runs, and Markdown tables."""

import platform
import subprocess
import sys
import time

from fewbits._kernels import cpu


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


def run(*command):
    """Its output, and the seconds that it took."""
    start = time.perf_counter()
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout, time.perf_counter() - start


def against(figure, *, at_most=None, at_least=None):
    """The target's cell, which says so if the figure misses it."""
    if at_most is not None:
        return f"at most {at_most}" + ("" if figure <= at_most else " (missed)")
    return "" if at_least is None else f"at least {at_least}" + ("" if figure >= at_least else " (missed)")


def print_table(headings, rows):
    print()
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(row)} |")


def print_machine():
    print(f"{cpu.processor().cpu}, {cpu.processor().instruction_set}, Python {platform.python_version()}")
