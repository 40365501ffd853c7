"""The comparison that dumps, torch modules and graphs all feed: many tensors, a sample at a time."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from fewbits._analysis.samples import Samples
from fewbits._report import Row, quality
from fewbits._stats import ErrorStats

#: A tensor's name. For a module's, also which call returned it, and where in what it returned.
Place = tuple[str, int | None, str | None]


class Compared(NamedTuple):
    """One tensor of one sample."""

    place: Place
    shape: tuple[int, ...]
    stats: ErrorStats
    #: The step of the actual's grid, if it has one.
    scale: float | None = None


class OutputErrors:
    def __init__(self) -> None:
        self.of: dict[Place, Samples] = {}

    def add(self, sample: Iterable[Compared]) -> None:
        for place, shape, stats, scale in sample:
            if place not in self.of:
                self.of[place] = Samples(shape)
            self.of[place].add(stats, scale)

    def row(self, place: Place, kind: str, actual_name: str) -> Row:
        name, call, output = place
        row = self.of[place].row(name, kind, None, call, output)
        if actual_name != name:
            row["actual_name"] = actual_name
        return row


def add_input_errors(rows: list[Row], graph: dict[str, Any]) -> None:
    """Give each row in the data flow the worst error that reached it, so that a report can tell where error grows."""
    by_call: dict[tuple[str, int], list[Row]] = {}
    for row in rows:
        by_call.setdefault((row["name"], row["call"]), []).append(row)
    feeders: dict[int, list[int]] = {}
    for source, target in graph["edges"]:
        feeders.setdefault(target, []).append(source)
    # For each node, the row of the worst error that leaves it.
    passed_on: list[Row | None] = []
    for index, node in enumerate(graph["nodes"]):
        arriving = [fed for source in feeders.get(index, ()) if (fed := passed_on[source]) is not None]
        worst = min(arriving, key=quality, default=None)
        own = by_call.get((node["name"], node["call"]), [])
        for row in own:
            row["input_exact"] = worst is None or worst["exact"]
            row["input_sqnr"] = None if worst is None else worst["sqnr"]
        passed_on.append(min(own, key=quality, default=worst))
