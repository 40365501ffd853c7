"""A report as one HTML file that opens offline, and as a summary for a notebook."""

from __future__ import annotations

import json
import re
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import jinja2

from fewbits._planning.choices import architecture_in, choices_in
from fewbits._planning.knapsack import frontier
from fewbits._report import findings
from fewbits._report.palette import COLOURS
from fewbits._report.rows import KINDS, METRICS, decibels, label, rank
from fewbits._version import __version__
from fewbits._words import printable

if TYPE_CHECKING:
    from fewbits._report.report import Report

#: The first number in a name is taken for its layer, and what surrounds it for its part of that layer.
_LAYER = re.compile(r"(.*?)(?<![0-9])([0-9]{1,9})(?:[./_](.*))")
_NOTEBOOK_ROWS = 10


def render(report: Report) -> str:
    from plotly.offline import get_plotlyjs

    metrics = {key: entry for key, entry in METRICS.items() if any(row.get(key) is not None for row in report.rows)}
    metrics = {"sqnr": METRICS["sqnr"]} | metrics
    kinds = {kind: KINDS.get(kind, "") for kind in dict.fromkeys(row["kind"] for row in report.rows)}
    data = {
        "colours": COLOURS,
        "metrics": {key: heading for key, (heading, _) in metrics.items()},
        "kind": findings.primary_kind(report),
        "totals": _totals(report),
        "plans": _best_mixes(report),
        "rows": [_row(row, metrics) for row in report.rows],
    }
    return _template("report.html").render(
        **_words(report),
        has_kl="kl" in metrics,
        metrics=metrics.values(),
        kinds=kinds,
        skipped=findings.skipped_by_reason(report),
        version=__version__,
        # No "<" may reach the page, even in a string: "</script>" would end the data there.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).translate(
            {ord(character): f"\\u{ord(character):04x}" for character in "<>&"}
        ),
        style=_asset("report.css"),
        script=_asset("report.js"),
        plotly=get_plotlyjs(),
    )


def notebook_summary(report: Report) -> str:
    """No script and no 5 MB of charts, so that a notebook stays small and shows it anywhere."""
    worst = sorted(findings.rows_of(report, findings.primary_kind(report)), key=rank)[:_NOTEBOOK_ROWS]
    rows = [(label(row), printable(row["scheme"] or ""), decibels(row)) for row in worst]
    return _template("notebook.html").render(**_words(report), rows=rows, count=len(report.rows))


def _words(report: Report) -> dict[str, Any]:
    notes = [printable(note) for note in report.notes]
    return {
        "title": findings.title(report),
        "extent": findings.size_summary(report),
        "findings": findings.findings(report) + notes,
    }


def _row(row: dict[str, Any], metrics: dict[str, Any]) -> dict[str, Any]:
    name = label(row)
    shown = {"name": name, "kind": row["kind"], "scheme": printable(row["scheme"] or ""), "shown": decibels(row)}
    if match := _LAYER.fullmatch(name):
        stack, layer, part = match.groups()
        shown |= {"stack": stack, "layer": int(layer), "part": part.removesuffix(".weight")}
    figures = {key: None if row.get(key) is None else float(f"{row[key]:.7g}") for key in (*metrics, "bits")}
    return shown | figures | {"shape": "x".join(map(str, row["shape"])), "nonfinite": row["nonfinite"]}


def _totals(report: Report) -> list[dict[str, Any]]:
    points = []
    for total in findings.scheme_totals(report):
        outputs = {
            kind: findings.model_output(report, total["scheme"], kind) for kind in KINDS if "accumulated" in kind
        }
        figures = {kind: row["sqnr"] for kind, row in outputs.items() if row is not None}
        figures["tensor"] = total["sqnr"] if total.get("finite_sqnr") is None else total["finite_sqnr"]
        points.append({"scheme": printable(total["scheme"]), "bits": total["bits"], "sqnr": figures})
    return points


def _best_mixes(report: Report) -> dict[str, Any] | None:
    """Mean bits and predicted KL of each scheme alone, and of the best plans."""
    if not findings.has_kl(report):
        return None
    try:
        groups = choices_in(report.rows, architecture_in(report.rows, report.model_type), None)
    except ValueError:  # An edited report, from which no plan can be made.
        return None
    count = sum(row["count"] for group in groups for row in group[0].rows)
    if not count:
        return None
    alone: dict[str, list[float]] = {}
    for choice in (choice for group in groups for choice in group):
        bits, kl = alone.get(scheme := printable(choice.rows[0]["scheme"]), (0, 0))
        alone[scheme] = [bits + 8 * choice.bytes / count, kl + choice.loss]
    mixes = frontier([[(8 * choice.bytes / count, choice.loss) for choice in group] for group in groups])
    return {"alone": alone, "mixes": list(mixes)}


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    return environment.from_string(_asset(name))
