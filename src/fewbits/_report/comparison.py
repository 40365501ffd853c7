"""The result of a `diff` of several files against one reference."""

import os
from dataclasses import dataclass
from pathlib import Path

from fewbits._files import write_atomically
from fewbits._outputs import check_output
from fewbits._report.headline import headline
from fewbits._report.report import Report
from fewbits._report.rows import Row

_SUFFIXES = (".json", ".html", ".csv")


@dataclass(frozen=True, repr=False, kw_only=True)
class Comparison:
    """Several files' sizes, and their distances from one reference. `print` it for a table."""

    source: str
    #: A diff for each file, in the order given. Their rows have no predicted KL.
    reports: list[Report]

    def records(self) -> list[Row]:
        """A row for each file, all with the same keys: `pandas.DataFrame(comparison.records())`."""
        records = []
        for report in self.reports:
            total = report.totals[0]
            record = {"file": report.actual, "bytes": report.actual_bytes, "bits": report.actual_bits}
            record |= report.score or {}
            record |= {key: total[key] for key in ("sqnr", "exact", "nonfinite")}
            records.append(record | {"headline": " ".join(headline(report))})
        blank = dict.fromkeys(key for record in records for key in record)
        return [blank | record for record in records]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the comparison, in the format that the suffix names: .json, .html or .csv."""
        from fewbits._report import document, page, spreadsheet

        destination = check_comparison_destination(path, self.source, *(report.actual for report in self.reports))
        renderer = {".json": document, ".html": page, ".csv": spreadsheet}[destination.suffix.lower()]
        write_atomically(destination, renderer.render_comparison(self).encode(errors="backslashreplace"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Comparison":
        """Read a comparison that was saved as JSON."""
        loaded = load_either(path)
        if not isinstance(loaded, cls):
            raise ValueError(f"{path} is the report of one file, not a comparison. Open it with Report.load.")
        return loaded

    def __str__(self) -> str:
        from fewbits._report.comparison_table import show_comparison
        from fewbits._report.terminal import printed

        return printed(lambda console: show_comparison(self, console))

    def __repr__(self) -> str:
        return f"<Comparison with {self.source!r}: {len(self.reports)} files>"


def load_either(path: str | os.PathLike[str]) -> Report | Comparison:
    from fewbits._report import document

    file = Path(os.path.expanduser(path))
    stored = document.read_document(file)
    if not document.is_comparison(stored):
        return Report(**document.report_fields(stored, file))
    reports = [Report(**fields) for fields in document.compared_fields(stored, file)]
    return Comparison(source=reports[0].source, reports=reports)


def check_comparison_destination(path: str | os.PathLike[str], *inputs: str | os.PathLike[str] | None) -> Path:
    """Raise now what saving there would raise after the work is done."""
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(f"a comparison of several files cannot go to {path}; valid suffixes: {', '.join(_SUFFIXES)}")
    return check_output(path, *inputs)
