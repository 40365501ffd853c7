"""What a report leaves out, and which of that means that a diff cannot vouch for the model."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fewbits._report.report import Report

#: Reasons in a report's `skipped`. Stored reports have them, so they cannot change.
ONLY_REFERENCE, ONLY_ACTUAL = "only in the reference", "only in the actual"
NOT_NUMBERS, UNKNOWN_METHOD = "not plain real numbers", "quantized by a method that fewbits does not know"
NOT_INCLUDED, EXCLUDED = "not included", "excluded"


def uncompared_weights(report: Report) -> dict[str, list[str]]:
    """The selected weights of the reference that a gate cannot vouch for, by the cause."""
    causes = {
        "missing from the actual": [entry["name"] for entry in report.skipped if entry["reason"] == ONLY_REFERENCE],
        "that cannot be decoded": [entry["name"] for entry in report.skipped if entry["reason"] == NOT_NUMBERS],
        "stored as integers with no known scale": [row["name"] for row in report.rows if row.get("raw_codes")],
    }
    return {cause: names for cause, names in causes.items() if names}


def unknown_methods(report: Report) -> list[str]:
    return sorted({entry["name"] for entry in report.skipped if entry["reason"] == UNKNOWN_METHOD})


def is_partial(report: Report) -> bool:
    """Whether globs left some tensors out."""
    return any(entry["reason"] in (NOT_INCLUDED, EXCLUDED) for entry in report.skipped)
