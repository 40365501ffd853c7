"""A report as one HTML file that opens offline, and as a summary for a notebook."""

from __future__ import annotations

import json
import math
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import jinja2

from fewbits._planning.knapsack import frontier
from fewbits._report import findings
from fewbits._report.choices import architecture_in, choices_in
from fewbits._report.decision import Decision, decisions, exportable
from fewbits._report.gaps import is_partial
from fewbits._report.headline import alarms, headline
from fewbits._report.page.columns import packed_rows
from fewbits._report.palette import COLOURS, DARK_COLOURS
from fewbits._report.rows import KINDS, METRICS, decibels, label, nats, rank
from fewbits._version import __version__
from fewbits._words import printable, size_in_words

if TYPE_CHECKING:
    from fewbits._report.report import Report

_NOTEBOOK_ROWS = 10
#: In the order in which they need each other.
_SCRIPTS = ("rows.js", "table.js", "layers.js", "charts.js", "main.js")
#: Names listed for each reason to leave tensors out.
_MOST_LEFT_OUT = 2000


def render(report: Report) -> str:
    from plotly.offline import get_plotlyjs

    made, rows = decisions(report), packed_rows(report.rows)
    held = exportable(report, made)
    metrics = {key: METRICS[key] for key in METRICS if key in rows.columns}
    data = {
        "colours": COLOURS,
        "darkColours": DARK_COLOURS,
        "metrics": {key: heading for key, (heading, _) in metrics.items()},
        "kind": findings.primary_kind(report),
        "totals": _totals(report, held),
        "plans": _best_mixes(report, held),
        "scheme": next((printable(each.best.scheme) for each in made if each.best), None),
        "count": len(report.rows),
        "columns": rows.columns,
        "labels": rows.labels,
    }
    return _template("report.html").render(
        **_words(report, made),
        decisions=made,
        unheld=[printable(total["scheme"]) for total in findings.scheme_totals(report) if total["scheme"] not in held],
        is_partial=is_partial(report),
        has_activations=report.activations is not None,
        has_kl="kl" in metrics,
        metrics=metrics.values(),
        omitted=[METRICS[key][0] for key in rows.omitted],
        kinds={kind: KINDS.get(kind, "") for kind in dict.fromkeys(row["kind"] for row in report.rows)},
        skipped=findings.skipped_by_reason(report),
        most_left_out=_MOST_LEFT_OUT,
        version=__version__,
        # No "<" may reach the page, even in a string: "</script>" would end the data there.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        style=_asset("report.css"),
        script="\n".join(map(_asset, _SCRIPTS)),
        plotly=get_plotlyjs(),
    )


def notebook_summary(report: Report) -> str:
    """No script and no 5 MB of charts, so that a notebook stays small and shows it anywhere."""
    inexact = [row for row in findings.rows_of(report, findings.primary_kind(report)) if not row["exact"]]
    worst = sorted(inexact, key=rank)[:_NOTEBOOK_ROWS]
    rows = [(label(row), printable(row["scheme"] or ""), decibels(row)) for row in worst]
    return _template("notebook.html").render(**_words(report, decisions(report)), rows=rows, count=len(report.rows))


def _words(report: Report, made: list[Decision]) -> dict[str, Any]:
    return {
        "title": findings.title(report),
        "extent": findings.size_summary(report),
        "alarms": alarms(report),
        "flag": next((sentence.partition(":")[0] for sentence in headline(report)), None),
        "findings": findings.findings(report, made) + [printable(note) for note in report.notes],
    }


def _totals(report: Report, held: set[str]) -> list[dict[str, Any]]:
    points, kinds = [], {row["kind"] for row in report.rows if "accumulated" in row["kind"]}
    for total in findings.scheme_totals(report):
        outputs = {kind: findings.model_output(report, total["scheme"], kind) for kind in kinds}
        figures = {kind: row["sqnr"] for kind, row in outputs.items() if row is not None}
        figures["tensor"] = total["sqnr"] if total.get("finite_sqnr") is None else total["finite_sqnr"]
        identity = {"scheme": printable(total["scheme"]), "isHeld": total["scheme"] in held}
        points.append(identity | {"bits": total["bits"], "sqnr": figures})
    return points


def _best_mixes(report: Report, held: set[str]) -> dict[str, Any] | None:
    """Mean bits and predicted KL of each scheme alone, and of the best plans among those that can be exported."""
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
        bits, kl = alone.get(scheme := choice.rows[0]["scheme"], (0, 0))
        alone[scheme] = [bits + 8 * choice.bytes / count, kl + choice.loss]
    menus = [[(8 * c.bytes / count, c.loss) for c in group if c.rows[0]["scheme"] in held] for group in groups]
    mixes = list(frontier(menus)) if all(menus) else []
    # A chart has no room for more points than this.
    mixes = mixes[: -1 : 1 + len(mixes) // 1000] + mixes[-1:]
    return {"alone": {printable(scheme): point for scheme, point in alone.items()}, "mixes": mixes}


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "printable": printable,
        "size": size_in_words,
        "nats": lambda kl: nats({"kl": kl}),
        "decibels": lambda sqnr: "exact" if sqnr == math.inf else f"{sqnr:.2f}",
    }
    return environment.from_string(_asset(name))
