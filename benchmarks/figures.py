"""Keep the benchmarks' tables in figures.json. Run this file to copy them into docs/performance.md.

The file has two parts. "tables" holds what is published, and a table is only ever replaced whole, so it has one
machine. "unfinished" holds the measurements of runs that have not ended.
"""

import argparse
import hashlib
import json
import os
import platform
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

ROOT = Path(__file__).resolve().parents[1]
FILE = ROOT / "benchmarks" / "figures.json"
PAGE = ROOT / "docs" / "performance.md"

#: These options name text files. Any will do, but one table never mixes two.
TEXT_OPTIONS = ("calibration", "evaluation", "code")
#: These leave a table as the page describes it. Any other option makes it another table, which is only printed.
NEUTRAL_OPTIONS = (*TEXT_OPTIONS, "only", "jobs", "peer_python")

Row = Sequence[str]


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the command line, and add `changed`: the options that make a table other than the page's."""
    options = parser.parse_args()
    options.changed = {
        name: value
        for name, value in vars(options).items()
        if name not in NEUTRAL_OPTIONS and value != parser.get_default(name)
    }
    return options


class Table:
    """One run's work on one table. With `publish=False` it is resumed and printed like any other, but not kept."""

    def __init__(self, name: str, options: argparse.Namespace | None = None, *, publish: bool = True) -> None:
        given = vars(options) if options else {}
        changed = given.get("changed", {})
        texts = [_digest(Path(given[option]).read_bytes()) for option in TEXT_OPTIONS if given.get(option)]
        self.name = name
        self._publishes = publish and not changed
        # A run goes on only from one that had all of these in common with it.
        conditions = [machine(), code_digest(), texts, changed, given.get("peer_python"), publish]
        self._run = _digest(repr(conditions).encode())

    def measure(self, label: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)` and save it, unless a cut run already has. JSON must be able to hold it."""
        saved = read()["unfinished"].get(self.name, {}).get(self._run, {})
        if label in saved:
            print(f"{label}: {saved[label]}, from a run that was cut", file=sys.stderr, flush=True)
            return saved[label]

        result = json.loads(json.dumps(function(*arguments)))
        with _editing() as figures:
            runs = figures["unfinished"].setdefault(self.name, {})
            runs.setdefault(self._run, {})[label] = result
        print(f"{label}: {result}", file=sys.stderr, flush=True)
        return result

    def finish(self, headings: Row, rows: Sequence[Row]) -> None:
        """Print the table and publish it. Its measurements are forgotten, so the next run starts afresh."""
        table = {"machine": machine(), "headings": headings, "rows": rows}
        print(f"\n{markdown(table)}", flush=True)
        with _editing() as figures:
            runs = figures["unfinished"].pop(self.name, {})
            runs.pop(self._run, None)
            if self._publishes:
                # What other cut runs left of this table goes too, or it would stay in the file for good.
                figures["tables"][self.name] = table
            elif runs:
                figures["unfinished"][self.name] = runs
        if not self._publishes:
            print("This is not the page's table, so it was not published.", flush=True)


@cache
def machine() -> str:
    from fewbits._kernels import cpu

    processor = cpu.processor()
    design = processor.cpu.replace("znver", "Zen ")
    cores = len(os.sched_getaffinity(0))
    versions = {"Python": platform.python_version()} | {name: version(name) for name in ("NumPy", "Numba", "torch")}
    software = ", ".join(f"{name} {'.'.join(number.split('.')[:2])}" for name, number in versions.items())
    return f"{cores} cores of {_processor_name()} ({design}, {processor.instruction_set}); {software}"


def _processor_name() -> str:
    found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


@cache
def code_digest() -> str:
    files = sorted([*ROOT.glob("src/**/*.py"), *ROOT.glob("benchmarks/*.py")])
    return _digest(b"".join(file.read_bytes() for file in files))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def read() -> dict[str, Any]:
    return json.loads(FILE.read_text(encoding="utf-8"))


@contextmanager
def _editing() -> Iterator[dict[str, Any]]:
    """Read, change and replace the file under a lock, since two benchmarks may run at once."""
    with FileLock(FILE.with_suffix(".lock")):
        figures = read()
        yield figures
        temporary = FILE.with_suffix(".partial")
        temporary.write_text(_as_json(figures), encoding="utf-8")
        temporary.replace(FILE)


def _as_json(figures: dict[str, Any]) -> str:
    """Put each innermost list on one line, so that a diff shows rows."""
    text = json.dumps(figures, indent=1, sort_keys=True)
    return re.sub(r"\[[^][{}]*\]", lambda row: re.sub(r"\n *", " ", row[0]), text) + "\n"


def markdown(table: dict[str, Any]) -> str:
    """A table's note is written by hand. It is about those very figures, so it goes when they are replaced."""
    rule = ["---"] * len(table["headings"])
    lines = [f"| {' | '.join(row)} |" for row in (table["headings"], rule, *table["rows"])]
    lines += ["", f"*Machine: {table['machine']}.*"]
    if "note" in table:
        lines += ["", table["note"]]
    return "\n".join(lines)


def filled(page: str, tables: dict[str, Any]) -> str:
    """Return the page with each table between its markers."""
    place = re.compile(r"<!-- table: (\S+) -->\n.*?<!-- end -->", re.DOTALL)
    homeless = set(tables) - set(place.findall(page))
    if homeless:
        raise ValueError(f"the page has no markers for {', '.join(sorted(homeless))}")

    def fill(found: re.Match[str]) -> str:
        name = found[1]
        content = markdown(tables[name]) if name in tables else "Not measured yet."
        return f"<!-- table: {name} -->\n\n{content}\n\n<!-- end -->"

    return place.sub(fill, page)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text(encoding="utf-8"), read()["tables"]), encoding="utf-8")
