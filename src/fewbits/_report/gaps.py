"""What a report leaves out, and which of that means that a diff cannot vouch for the model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fewbits._checkpoints.selection import EXCLUDED as EXCLUDED
from fewbits._checkpoints.selection import NOT_INCLUDED as NOT_INCLUDED
from fewbits._report.rows import Row, full_label

if TYPE_CHECKING:
    from fewbits._report.report import Report

# Reasons in a report's `skipped`. Stored reports have them, so they cannot change.
ONLY_REFERENCE = "only in the reference"
ONLY_ACTUAL = "only in the actual"
ADDED = "only in the actual, whose output it changes"
NOT_NUMBERS = "not plain real numbers"
UNKNOWN_METHOD = "quantized by a method that fewbits does not know"

# Statuses in a report's `differences`, beside `EXCLUDED`.
DIFFERS = "differs"
NOT_COMPARED = "not compared"
IN_THE_KL = "counted in the KL"
HARMLESS = "harmless"


def uncompared_weights(report: Report) -> dict[str, list[str]]:
    """The labels of the selected weights that a gate cannot vouch for, by the cause."""

    def labels_for(reason: str) -> list[str]:
        return [full_label(entry) for entry in report.skipped if entry["reason"] == reason]

    causes = {
        "missing from the actual": labels_for(ONLY_REFERENCE),
        "that the reference lacks": labels_for(ADDED),
        "that cannot be decoded": labels_for(NOT_NUMBERS),
        "stored as integers with no known scale": [full_label(row) for row in report.rows if row.get("raw_codes")],
    }
    return {cause: names for cause, names in causes.items() if names}


def unknown_methods(report: Report) -> list[str]:
    return sorted(set(skipped_for(report, UNKNOWN_METHOD)))


def skipped_for(report: Report, *reasons: str) -> list[str]:
    return [entry["name"] for entry in report.skipped if entry["reason"] in reasons]


def differences_with(report: Report, *statuses: str) -> list[Row]:
    return [entry for entry in report.differences if entry["status"] in statuses]
