"""Writing and reading a report's JSON. Reading checks all that renderers rely on, and keeps unknown fields."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewbits._files import read_json_object, render_json
from fewbits._report.headline import headline
from fewbits._report.rows import METRICS, Row
from fewbits._version import __version__

if TYPE_CHECKING:
    from fewbits._report.comparison import Comparison
    from fewbits._report.report import Report

VERSION = 1
#: A report on the largest models, with six schemes, has half a gigabyte.
_LARGEST = 4_000_000_000

_Check = Callable[[Any], bool]


def render(report: Report) -> str:
    return render_json({"version": VERSION, "fewbits": __version__, **_fields_of(report)})


def render_comparison(comparison: Comparison) -> str:
    """`files` is the table, for other programs. It is worked out from `reports`, and so is not read back."""
    reports = [_fields_of(report) for report in comparison.reports]
    fields = {"source": comparison.source, "files": comparison.records(), "reports": reports}
    return render_json({"version": VERSION, "fewbits": __version__, **fields})


def _fields_of(report: Report) -> dict[str, Any]:
    return {"headline": headline(report), **vars(report)}


def read_document(path: Path) -> dict[str, Any]:
    return read_json_object(path, largest=_LARGEST)


def is_comparison(document: dict[str, Any]) -> bool:
    return "reports" in document and "rows" not in document


def compared_fields(document: dict[str, Any], path: Path) -> list[dict[str, Any]]:
    """Return the keyword arguments of each `Report` in a comparison."""
    if not document["reports"] or not _list_of(_a(dict))(document["reports"]):
        raise ValueError(f"{path} has no valid reports")
    reports = [report_fields(each | {"version": document.get("version")}, path) for each in document["reports"]]
    if not all(report.get("actual") is not None and report.get("totals") for report in reports):
        raise ValueError(f"{path} holds a report that is no diff of checkpoints")
    return reports


def report_fields(document: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the keyword arguments of `Report`."""
    if "tensors" in document and "rows" not in document:
        raise ValueError(f"{path} is a plan, not a report. Use it with: fewbits quantize MODEL --plan {path} -o OUT")
    if is_comparison(document):
        raise ValueError(f"{path} is a comparison of several files, which only show and Comparison.load open")
    version = document.get("version")
    if _is_count(version) and document["version"] > VERSION:
        raise ValueError(f"{path} is a version {version} report, but this fewbits reads up to {VERSION}. Upgrade it.")
    if version != VERSION or not isinstance(document.get("rows"), list):
        raise ValueError(f"{path} is not a fewbits report: it lacks a version or rows")
    fields = {key: document[key] for key in (*_REPORT, "rows") if key in document}
    _check(fields, {}, _REPORT, str(path))
    for key, (required, optional) in _ENTRIES.items():
        for number, entry in enumerate(fields.get(key, ()), 1):
            name = f" ({entry['name']})" if isinstance(entry, dict) and "name" in entry else ""
            _check(entry, required, optional, f"{path}: entry {number} of {key}{name}")
    if fields.get("score") is not None:
        _check_score(fields["score"], f"{path}: the score")
    if fields.get("advice") is not None:
        _check_advice(fields["advice"], f"{path}: the advice")
    if not fields["rows"]:
        raise ValueError(f"{path} has no rows")
    fields["rows"] = [row | {key: None for key in _IDENTITY if key not in row} for row in fields["rows"]]
    return {"source": path.stem} | fields


def _check_score(score: Row, where: str) -> None:
    required = ("cosine", "worst_cosine") if "cosine" in score else ("kl", "kl_p99", "kl_max", "same_top")
    _check(score, dict.fromkeys(required, _FIGURE), _SCORE, where)


def _check_advice(advice: Any, where: str) -> None:
    _check(advice, _ADVICE, {}, where)
    for number, ladder in enumerate(advice["ladders"], 1):
        in_ladder = f"{where}'s ladder {number}"
        _check(ladder, _LADDER, {}, in_ladder)
        for rung in ladder["rungs"]:
            _check(rung, _RUNG, {}, f"{in_ladder} has a rung that")
        for tensor in ladder["worst"]:
            _check(tensor, _WORST_TENSOR, {}, f"{in_ladder} has a worst tensor that")
        if ladder["recommended"] is None:
            if ladder["reason"] is None:
                raise ValueError(f"{in_ladder} recommends nothing, and gives no reason")
        elif ladder["recommended"] not in [rung["name"] for rung in ladder["rungs"]]:
            raise ValueError(f"{in_ladder} recommends {ladder['recommended']!r}, which is none of its rungs")


def _check(entry: Any, required: dict[str, _Check], optional: dict[str, _Check], where: str) -> None:
    if not isinstance(entry, dict):
        raise ValueError(f"{where} is not an object")
    for key, is_valid in (optional | required).items():
        if not (is_valid(entry[key]) if key in entry else key not in required):
            raise ValueError(f"{where} has no valid {key}")
    for key, value in entry.items():
        if isinstance(value, float) and not _is_number(value):
            raise ValueError(f"{where} has {value} for {key}; a figure that is not finite must be null")


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= 1.7976931348623157e308


def _a(kind: type) -> _Check:
    return lambda value: isinstance(value, kind)


def _or_null(check: _Check) -> _Check:
    return lambda value: value is None or check(value)


def _list_of(check: _Check) -> _Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _is_shares(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_is_number, value.values()))


def _is_graph(graph: Any) -> bool:
    def is_node(node: Row) -> bool:
        return isinstance(node, dict) and isinstance(node.get("name"), str) and _is_count(node.get("call"))

    def is_edge(edge: Any) -> bool:
        return _list_of(_is_count)(edge) and len(edge) == 2 and max(edge) < len(graph["nodes"])

    return isinstance(graph, dict) and _list_of(is_node)(graph.get("nodes")) and _list_of(is_edge)(graph.get("edges"))


_TEXT, _FIGURE = _or_null(_a(str)), _or_null(_is_number)
_REPORT: dict[str, _Check] = {
    "source": _a(str),
    "actual": _TEXT,
    "totals": _a(list),
    "skipped": _a(list),
    "differences": _a(list),
    "notes": _list_of(_a(str)),
    "include": _list_of(_a(str)),
    "exclude": _list_of(_a(str)),
    "revision": _TEXT,
    "model_type": _TEXT,
    "activations": _TEXT,
    "seed": _or_null(_a(int)),
    "kl": _FIGURE,
    "score": _or_null(_a(dict)),
    "actual_bytes": _or_null(_is_count),
    "actual_bits": _FIGURE,
    "source_bytes": _or_null(_is_count),
    "graph": _or_null(_is_graph),
    "advice": _or_null(_a(dict)),
}
_SCORE = dict.fromkeys(
    ("kl", "kl_p99", "kl_max", "same_top", "standard_error", "perplexity", "original_perplexity", "worst_cosine"),
    _FIGURE,
)
_ADVICE = {"rule": _a(str), "ladders": _a(list)}
_LADDER = {
    "target": _a(str),
    "runtime": _a(str),
    "recommended": _TEXT,
    "reason": _TEXT,
    "rungs": _a(list),
    "worst": _a(list),
    "notes": _list_of(_a(str)),
}
_LOSS = {"error": _FIGURE, "kl": _FIGURE}
_RUNG = {"name": _a(str), "bytes": _is_count, "bits": _is_number, "types": _is_shares, "command": _a(str), **_LOSS}
_WORST_TENSOR = {"name": _a(str), "type": _a(str), "share": _is_number, **_LOSS}
_IDENTITY = {"scheme": _TEXT, "call": _or_null(_is_count), "output": _or_null(lambda value: type(value) in (str, int))}
_IN_A_GRAPH = {"operator": _TEXT, "layer": _TEXT}
_ERRORS = {"count": _is_count, "nonfinite": _is_count, "exact": _a(bool), "sqnr": _FIGURE}
_FIGURES = dict.fromkeys((*METRICS, "bits", "bytes", "finite_sqnr", "input_sqnr", "sample_mse", "scale"), _FIGURE)
#: For the entries of each list: the required fields, and the optional ones.
_ENTRIES = {
    "rows": (
        {"name": _a(str), "kind": _a(str), "shape": _list_of(_is_count), **_ERRORS},
        _IDENTITY
        | _FIGURES
        | _IN_A_GRAPH
        | {"type": _TEXT, "cause": _TEXT, "output_name": _TEXT, "samples": _is_count},
    ),
    "totals": ({"scheme": _TEXT, **_ERRORS}, _FIGURES),
    "skipped": ({"name": _a(str), "reason": _a(str)}, _IDENTITY | _IN_A_GRAPH),
    "differences": ({"name": _a(str), "status": _a(str), "detail": _a(str)}, {}),
}
