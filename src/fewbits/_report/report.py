"""The result of `analyze` or `diff`."""

import os
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from fewbits._files import write_atomically
from fewbits._outputs import check_output
from fewbits._report.rows import Row

#: The module that writes each format, imported when needed.
_RENDERERS = {".json": "document", ".html": "page", ".csv": "spreadsheet", ".dot": "graph"}


@dataclass(frozen=True, repr=False, kw_only=True)
class Report:
    """The errors found by `analyze` or `diff`. `print` it for a summary. docs/analyze.md describes the fields."""

    #: What was analyzed, or a diff's reference.
    source: str
    #: What a diff compared with the reference.
    actual: str | None = None
    rows: list[Row]
    #: For each scheme, or once for a diff of stored tensors: all the tensors pooled.
    totals: list[Row] = field(default_factory=list)
    #: The `name` and `reason` of all that was left out.
    skipped: list[Row] = field(default_factory=list)
    #: For a diff of two models: the `name`, `status` and `detail` of all that differs besides the tensors.
    differences: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    revision: str | None = None
    seed: int | None = None
    #: The globs that an analysis was given.
    include: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    #: The size of all the source's tensors, the skipped ones too.
    source_bytes: int | None = None
    #: From the source's config.json. It tells `plan` the model's family.
    model_type: str | None = None
    #: The scheme that the rows' `activation_kl` and `activation_sqnr` are for.
    activations: str | None = None
    #: For a diff on text, the measured KL from the reference to the actual, in nats per token.
    kl: float | None = None
    #: For a diff on text, all the figures of that score, or of an embedding model's.
    score: Row | None = None
    #: For a diff of checkpoints: the size of the files that hold the actual's tensors, and their bits for each value.
    actual_bytes: int | None = None
    actual_bits: float | None = None
    #: For a live model, the `nodes` and `edges` of its data flow.
    graph: dict[str, Any] | None = None
    #: What to ship: the `ladders` of files, one for each runtime, and the `rule` by which one of each is recommended.
    advice: dict[str, Any] | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report, in the format that the suffix names: .json, .html, .csv or .dot."""
        destination = check_destination(path, self.source, self.actual)
        text = import_module(f"fewbits._report.{_RENDERERS[destination.suffix.lower()]}").render(self)
        write_atomically(destination, text.encode(errors="backslashreplace"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Read a report that was saved as JSON."""
        from fewbits._report.document import read_document, report_fields

        file = Path(os.path.expanduser(path))
        return cls(**report_fields(read_document(file), file))

    def records(self) -> list[Row]:
        """Copies of the rows, all with the same keys: `pandas.DataFrame(report.records())`."""
        blank = dict.fromkeys(key for row in self.rows for key in row)
        return [blank | row | {"shape": [*row["shape"]]} for row in self.rows]

    def __str__(self) -> str:
        from fewbits._report.terminal import as_text

        return as_text(self)

    def __repr__(self) -> str:
        return f"<Report of {self.source!r}: {len(self.rows)} rows>"

    def _repr_html_(self) -> str:
        from fewbits._report.page import notebook_summary

        return notebook_summary(self)


def check_destination(path: str | os.PathLike[str], *inputs: str | os.PathLike[str] | None) -> Path:
    """Raise now what saving there would raise after the work is done."""
    if Path(path).suffix.lower() not in _RENDERERS:
        raise ValueError(f"cannot tell a report format from the name {path}; valid suffixes: {', '.join(_RENDERERS)}")
    return check_output(path, *inputs)
