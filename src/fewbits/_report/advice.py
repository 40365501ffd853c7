"""A report's advice in words, shared by its renderers. `_analysis/advice.py` makes it, as plain data."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fewbits._report.rows import Row, nats
from fewbits._words import printable, size_in_words

if TYPE_CHECKING:
    from fewbits._report.report import Report


def ladders(report: Report) -> list[Row]:
    """Return one for each runtime, those that have a recommendation first."""
    if report.advice is None:
        return []
    return sorted(report.advice["ladders"], key=lambda ladder: recommended(ladder) is None)


def recommended(ladder: Row) -> Row | None:
    return next((rung for rung in ladder["rungs"] if rung["name"] == ladder["recommended"]), None)


def verdict(ladder: Row) -> str:
    """Say in one sentence what to ship for this runtime, or why there is nothing."""
    rung = recommended(ladder)
    if rung is None:
        return printable(f"For {ladder['runtime']}, nothing is recommended: {ladder['reason']}")
    figures = f"{size_in_words(rung['bytes'])}, {loss_heading(rung)} {loss(rung)}"
    return printable(f"For {ladder['runtime']}, ship {rung['name']}: {figures}.")


def loss_heading(entry: Row) -> str:
    """Name the figure of a rung, or of one of its tensors."""
    return "error" if entry["kl"] is None else "predicted KL"


def loss(entry: Row) -> str:
    if entry["kl"] is not None:
        return nats(entry)
    if entry["error"] is not None:
        return f"{entry['error']:.1%}"
    return ""


def types_in_words(rung: Row) -> str:
    """List the schemes in a rung, the commonest first, with each one's share of the weights."""
    commonest_first = sorted(rung["types"].items(), key=lambda item: -item[1])
    shares = [f"{name} {share:.0%}" if share >= 0.01 else f"{name} <1%" for name, share in commonest_first]
    return printable(", ".join(shares))
