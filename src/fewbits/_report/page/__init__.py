"""A report or a comparison as one HTML file that opens offline, and a report as a summary for a notebook."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import jinja2

from fewbits._report import advice, comparison_words, findings
from fewbits._report.exportable import exportable, fallbacks
from fewbits._report.headline import alarms, headline
from fewbits._report.page.columns import packed_rows
from fewbits._report.palette import COLOURS, DARK_COLOURS
from fewbits._report.rows import KINDS, METRICS, Row, decibels, full_label, rank
from fewbits._version import __version__
from fewbits._words import printable, size_in_words

if TYPE_CHECKING:
    from fewbits._report.comparison import Comparison
    from fewbits._report.report import Report

_NOTEBOOK_ROWS = 10
#: In the order in which they need each other.
_SCRIPTS = ("rows.js", "table.js", "layers.js", "charts.js", "advice.js", "main.js")
#: Names listed for each reason to leave tensors out.
_MOST_LEFT_OUT = 2000


def render(report: Report) -> str:
    rows = packed_rows(report.rows)
    held = exportable(report)
    metrics = {key: METRICS[key] for key in METRICS if key in rows.columns}
    data = {
        "colours": COLOURS,
        "darkColours": DARK_COLOURS,
        "metrics": {key: heading for key, (heading, _) in metrics.items()},
        "kind": findings.primary_kind(report),
        "totals": _totals(report, held),
        "ladders": _ladder_lines(report),
        "count": len(report.rows),
        "columns": rows.columns,
        "labels": rows.labels,
    }
    return _template("report.html").render(
        **_words(report),
        rule=report.advice["rule"] if report.advice else "",
        unheld=[printable(total["scheme"]) for total in findings.scheme_totals(report) if total["scheme"] not in held],
        metrics=metrics.values(),
        omitted=[METRICS[key][0] for key in rows.omitted],
        kinds={kind: KINDS.get(kind, "") for kind in dict.fromkeys(row["kind"] for row in report.rows)},
        skipped=findings.skipped_by_reason(report),
        most_left_out=_MOST_LEFT_OUT,
        **_frame(data, _SCRIPTS),
    )


def render_comparison(comparison: Comparison) -> str:
    names = comparison_words.short_names(comparison)
    columns = comparison_words.columns(comparison)
    cells = list(zip(*columns.values(), strict=True))
    records = comparison.records()
    figure, heights = _charted(records)
    is_decibels = figure == METRICS["sqnr"][0]
    points = []
    undrawn = []
    for name, line, record, height in zip(names, cells, records, heights, strict=True):
        # A logarithmic axis has no place for zero.
        if record["bytes"] is None or height is None or (height <= 0 and not is_decibels):
            undrawn.append(name)
            continue
        words = ", ".join(f"{heading} {cell}" for heading, cell in zip(columns, line, strict=True))
        points.append({"name": name, "bytes": record["bytes"], "figure": height, "words": f"{name}: {words}"})
    return _template("comparison.html").render(
        title=comparison_words.title(comparison),
        remarks=comparison_words.remarks(comparison),
        headings=list(columns),
        meanings=comparison_words.MEANINGS,
        lines=zip(names, map(findings.types_in_words, comparison.reports), cells, strict=True),
        figure=figure,
        has_chart=bool(points),
        undrawn=undrawn,
        **_frame({"figure": figure, "isDecibels": is_decibels, "files": points}, ("charts.js", "comparison.js")),
    )


def _charted(records: list[Row]) -> tuple[str, list[float | None]]:
    """Return the name of the figure that is drawn against size, and each file's."""
    if "kl" in records[0]:
        return "Mean KL", [record["kl"] for record in records]
    if "cosine" in records[0]:
        return "1 - cosine", [None if record["cosine"] is None else 1 - record["cosine"] for record in records]
    return METRICS["sqnr"][0], [record["sqnr"] for record in records]


def _frame(data: dict[str, Any], scripts: Sequence[str]) -> dict[str, str]:
    """Return what every page has around its content."""
    from plotly.offline import get_plotlyjs

    return {
        "version": __version__,
        # No "<" may reach the page, even in a string: "</script>" would end the data there.
        "data": json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        "style": _asset("report.css"),
        "script": "\n".join(map(_asset, scripts)),
        "plotly": get_plotlyjs(),
    }


def notebook_summary(report: Report) -> str:
    """No script and no 5 MB of charts, so that a notebook stays small and shows it anywhere."""
    inexact = [row for row in findings.rows_of(report, findings.primary_kind(report)) if not row["exact"]]
    worst = sorted(inexact, key=rank)[:_NOTEBOOK_ROWS]
    rows = [(full_label(row), printable(row["scheme"] or ""), decibels(row)) for row in worst]
    return _template("notebook.html").render(**_words(report), rows=rows, count=len(report.rows))


def _words(report: Report) -> dict[str, Any]:
    return {
        "title": findings.title(report),
        "extent": findings.size_summary(report),
        "alarms": alarms(report),
        "flag": next((sentence.partition(":")[0] for sentence in headline(report)), None),
        "ladders": advice.ladders(report),
        "findings": findings.findings(report) + [printable(note) for note in report.notes],
    }


def _totals(report: Report, held: set[str]) -> list[dict[str, Any]]:
    kinds = {row["kind"] for row in report.rows if "accumulated" in row["kind"]}
    falling_back = fallbacks(report)
    points = []
    for total in findings.scheme_totals(report):
        scheme = total["scheme"]
        outputs = {kind: findings.model_output(report, scheme, kind) for kind in kinds}
        figures = {kind: row["sqnr"] for kind, row in outputs.items() if row is not None}
        figures["tensor"] = total["sqnr"] if total.get("finite_sqnr") is None else total["finite_sqnr"]
        caveat = None
        if scheme not in held:
            caveat = "no export"
        elif scheme in falling_back:
            caveat = "falls back in a GGUF"
        point = {"scheme": printable(scheme), "caveat": caveat, "bits": total["bits"]}
        points.append(point | {"sqnr": figures, "kl": total.get("kl")})
    return points


def _ladder_lines(report: Report) -> list[dict[str, Any]]:
    """Return what the chart draws of each ladder that has rungs."""
    lines = []
    for ladder in advice.ladders(report):
        points = [
            {
                "name": printable(rung["name"]),
                "bytes": rung["bytes"],
                "error": rung["error"],
                "kl": rung["kl"],
                "isRecommended": rung["name"] == ladder["recommended"],
                "words": f"{printable(rung['name'])}: {size_in_words(rung['bytes'])}, {advice.loss(rung)}",
            }
            for rung in ladder["rungs"]
        ]
        if points:
            lines.append({"runtime": printable(ladder["runtime"]), "rungs": points})
    return lines


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "printable": printable,
        "size": size_in_words,
        "recommended": advice.recommended,
        "verdict": advice.verdict,
        "loss": advice.loss,
        "loss_heading": advice.loss_heading,
        "types_in_words": advice.types_in_words,
    }
    return environment.get_template(name)
