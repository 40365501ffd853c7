"""A report as Graphviz dot: a live model's data flow, coloured by error. Stored tensors have no edges."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fewbits._report import findings
from fewbits._report.palette import COLOURS, slots
from fewbits._report.rows import Row, decibels, label, quality
from fewbits._words import printable

if TYPE_CHECKING:
    from fewbits._report.report import Report

#: Differences among outputs that are this much better than the worst are not worth a colour.
_COLOURED_RANGE = 45


def render(report: Report) -> str:
    kind, scheme = findings.primary_kind(report), report.rows[0]["scheme"]
    found: dict[tuple[str, int | None], dict[str, Row]] = {}
    for row in sorted((row for row in report.rows if row["scheme"] == scheme), key=quality, reverse=True):
        found.setdefault((row["name"], row["call"]), {})[row["kind"]] = row
    listed = [{"name": row["name"], "call": row["call"]} for row in report.rows if row["scheme"] == scheme]
    graph = report.graph or {"nodes": listed, "edges": []}
    figures = [rows[kind]["sqnr"] for rows in found.values() if kind in rows and rows[kind]["sqnr"] is not None]
    worst = min(figures, default=0)
    ranges = slots(min(max(max(figures, default=0), worst + 1), worst + _COLOURED_RANGE), worst)

    caption = [findings.title(report), f"SQNR{f' with {scheme}' if scheme else ''}; darker is worse"]
    lines = [
        f"label={_quoted(caption)}; labelloc=t; fontname=Helvetica;",
        'node [shape=box, style="filled,rounded", fontname=Helvetica, fontsize=11];',
    ]
    for index, node in enumerate(graph["nodes"]):
        rows = found.get((node["name"], node["call"]), {})
        shown = [name for name in (kind, "accumulated") if name in rows]
        texts = [label(node), *(f"{f'{name}: ' * (kind == 'alone')}{_figure(rows[name])}" for name in shown)]
        lines.append(f"n{index} [label={_quoted(texts)}, {_paint(rows.get(kind), ranges)}];")
    lines += [f"n{source} -> n{target};" for source, target in graph["edges"]]
    return "digraph fewbits {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _figure(row: Row) -> str:
    return decibels(row) + ("" if row["sqnr"] is None else " dB")


def _paint(row: Row | None, ranges: list[tuple[float, float]]) -> str:
    if row is None or row["exact"]:
        return f'fillcolor="{"#eeeeee" if row is None else "#ffffff"}"'
    slot = next((index for index, (_, end) in enumerate(ranges) if quality(row) >= end), len(COLOURS) - 1)
    return f'fillcolor="{COLOURS[slot]}", fontcolor="{"white" if slot > 5 else "black"}"'


def _quoted(lines: list[str]) -> str:
    """Graphviz reads backslash escapes and HTML entities even between quotes."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "<": "&lt;", ">": "&gt;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'
