"""A report as Graphviz dot: a model's data flow, coloured by error. Stored tensors have no edges."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from fewbits._report import culprits, findings
from fewbits._report.palette import COLOURS, slots
from fewbits._report.rows import EFFECT, Row, blame, decibels, effect_in_words, label, operator_and_layer, quality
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
    figures = [figure for rows in found.values() if kind in rows and math.isfinite(figure := _merit(rows[kind]))]
    worst = min(figures, default=0)
    ranges = slots(min(max(max(figures, default=0), worst + 1), worst + _COLOURED_RANGE), worst)

    measure = "Effect on the output" if culprits.has_effects(report) else f"SQNR{f' with {scheme}' if scheme else ''}"
    caption = [findings.title(report), f"{measure}; darker is worse"]
    lines = [
        f"label={_quoted(caption)}; labelloc=t; fontname=Helvetica;",
        'node [shape=box, style="filled,rounded", fontname=Helvetica, fontsize=11];',
    ]
    for index, node in enumerate(graph["nodes"]):
        rows = found.get((node["name"], node["call"]), {})
        shown = [name for name in (kind, "accumulated") if name in rows]
        texts = [label(node), *(f"{f'{name}: ' * (kind == 'alone')}{_figure(rows[name])}" for name in shown)]
        if kind in rows:
            texts += _graph_details(rows[kind])
        lines.append(f"n{index} [label={_quoted(texts)}, {_paint(rows.get(kind), ranges)}];")
    lines += [f"n{source} -> n{target};" for source, target in graph["edges"]]
    return "digraph fewbits {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _figure(row: Row) -> str:
    return decibels(row) + ("" if row["sqnr"] is None else " dB")


def _graph_details(row: Row) -> list[str]:
    details = [operator_and_layer(row)] if row.get("layer") else []
    if row.get("srmse") is not None and details:
        details.append(f"SRMSE {row['srmse']:.3g}")
    if EFFECT in row:
        details.append(", ".join(filter(None, (f"effect {effect_in_words(row)}", row.get("cause")))))
    return details


def _merit(row: Row) -> float:
    """Return the decibels that colour a row: the output's with only this layer's error, or else its own SQNR."""
    if EFFECT not in row:
        return quality(row)
    effect = blame(row) or 0
    return -20 * math.log10(effect) if effect > 0 else math.inf


def _paint(row: Row | None, ranges: list[tuple[float, float]]) -> str:
    if row is None or _merit(row) == math.inf:
        return f'fillcolor="{"#eeeeee" if row is None else "#ffffff"}"'
    slot = next((index for index, (_, end) in enumerate(ranges) if _merit(row) >= end), len(COLOURS) - 1)
    return f'fillcolor="{COLOURS[slot]}", fontcolor="{"white" if slot > 5 else "black"}"'


def _quoted(lines: list[str]) -> str:
    """Graphviz reads backslash escapes and HTML entities even between quotes."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "<": "&lt;", ">": "&gt;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'
