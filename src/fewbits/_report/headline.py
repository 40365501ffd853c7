"""What a diff says before any figure: what differs besides the tensors, and what it did not compare."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fewbits._report import gaps
from fewbits._report.rows import Row
from fewbits._words import counted, first_few, printable

if TYPE_CHECKING:
    from fewbits._report.report import Report

_MOST_NAMES = 6


def headline(report: Report) -> list[str]:
    """It is empty if the rows tell the whole story."""
    if report.actual is None:
        return []
    return [*alarms(report), *_skipped_on_request(report)]


def alarms(report: Report) -> list[str]:
    """The sentences of the headline that mean that a gate fails."""
    if report.actual is None:
        return []
    return [*_differs(report), *_incomplete(report)]


def described(difference: Row) -> str:
    return printable(f"{difference['name']}: {difference['detail']}.")


def harmless(report: Report) -> str | None:
    entries = gaps.differences_with(report, gaps.HARMLESS)
    if not entries:
        return None
    listed = first_few([f"{entry['name']} ({entry['detail']})" for entry in entries], _MOST_NAMES)
    return printable(f"Other differences, which fail no gate: {listed}.")


def _differs(report: Report) -> list[str]:
    names = _names(report, gaps.DIFFERS)
    return [f"Not the same model: it differs in {first_few(names, _MOST_NAMES)}."] if names else []


def _incomplete(report: Report) -> list[str]:
    weights = gaps.uncompared_weights(report)
    causes = [f"{counted(len(names), _noun(report))} {cause}" for cause, names in weights.items()]
    causes += [f"the unknown quantization method {printable(method)}" for method in gaps.unknown_methods(report)]
    if others := _names(report, gaps.NOT_COMPARED):
        causes.append(f"{first_few(others, _MOST_NAMES)} not compared")
    if not causes:
        return []
    sentence = f"Incomplete: {'; '.join(causes)}."
    if tensors := [name for names in weights.values() for name in names]:
        sentence += f" Not compared: {first_few(tensors)}."
    return [sentence]


def _skipped_on_request(report: Report) -> list[str]:
    skipped = _names(report, gaps.EXCLUDED)
    if count := len(gaps.skipped_for(report, gaps.NOT_INCLUDED, gaps.EXCLUDED)):
        total = len({entry["name"] for entry in (*report.rows, *report.skipped)})
        skipped.insert(0, f"{count:,} of {counted(total, _noun(report))}")
    return [f"Skipped on request: {', '.join(skipped)}."] if skipped else []


def _names(report: Report, status: str) -> list[str]:
    return list(dict.fromkeys(printable(entry["name"]) for entry in gaps.differences_with(report, status)))


def _noun(report: Report) -> str:
    return "tensor" if report.rows[0]["kind"] == "tensor" else "output"
