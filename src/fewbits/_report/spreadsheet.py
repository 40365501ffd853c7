"""A report's rows, or a comparison's files, as CSV."""

from __future__ import annotations

import csv
import io
from typing import TYPE_CHECKING, Any

from fewbits._words import printable

if TYPE_CHECKING:
    from fewbits._report.comparison import Comparison
    from fewbits._report.report import Report
    from fewbits._report.rows import Row


def render(report: Report) -> str:
    return _table(report.records())


def render_comparison(comparison: Comparison) -> str:
    return _table(comparison.records())


def _table(records: list[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, records[0]))
    writer.writerows(map(_cell, record.values()) for record in records)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        value = "x".join(map(str, value))
    if not isinstance(value, str):
        return value
    # A spreadsheet would run this as a formula. After an apostrophe it is text.
    return f"'{text}" if (text := printable(value)).lstrip().startswith(tuple("=+-@")) else text
