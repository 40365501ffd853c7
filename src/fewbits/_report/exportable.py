"""What an export would make of a report's schemes, as far as the report alone shows."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from fewbits._formats import Scheme
from fewbits._formats.records import SUPER_BLOCK
from fewbits._report.rows import Row
from fewbits._targets.gguf.presets import FALLBACKS
from fewbits._targets.registry import TARGETS
from fewbits._words import counted, printable

if TYPE_CHECKING:
    from fewbits._report.report import Report


def exportable(report: Report) -> set[str]:
    """Return the report's schemes that some target holds."""
    return {total["scheme"] for total in report.totals if total["scheme"] and _is_held(total["scheme"])}


def fallbacks(report: Report) -> Counter[str]:
    """Count, for each scheme, the tensors that a GGUF would hold in another type than the one that was measured."""
    return Counter(row["scheme"] for row in report.rows if _falls_back(row))


def fallbacks_in_words(report: Report) -> str | None:
    counts = fallbacks(report)
    if not counts:
        return None
    return printable(
        f"No GGUF has these figures for {', '.join(counts)}: in {counted(max(counts.values()), 'tensor')} "
        f"the rows are no multiple of {SUPER_BLOCK}, so the type falls back. Without -f, analyze shows real files."
    )


def _is_held(name: str) -> bool:
    try:
        scheme = Scheme(name)
    except ValueError:  # The report was edited, or made by a later release.
        return False
    return not all(target.why_scheme_unsupported(scheme) for target in TARGETS.values())


def _falls_back(row: Row) -> bool:
    if row["kind"] != "tensor" or (row["scheme"] or "").partition(":")[0] not in FALLBACKS:
        return False
    axis = row.get("axis")
    if not isinstance(axis, int) or not 0 <= axis < len(row["shape"]):
        return False
    return bool(row["shape"][axis] % SUPER_BLOCK)
