"""Whether quotes in a table enclose its cells, or are part of their text.

Spreadsheets quote the cells of a TSV file, and most programs do not. pandas takes any quote that starts a cell to
enclose it, and silently joins the rows up to the next quote.
"""

import csv
from pathlib import Path
from typing import NamedTuple, TextIO

from fewbits._text.decoding import decoded
from fewbits._text.pieces import MOST_READ

_LONGEST_CELL = 256_000_000


class _Quotes(NamedTuple):
    """What comes of taking quotes to enclose cells."""

    joins_lines: bool
    #: Where the first row that cannot be read so starts.
    bad_line: int | None


def quoting_of(path: Path, label: str, separator: str) -> int:
    """Return one of `csv`'s constants."""
    with decoded(path, label) as (stream, _):
        quotes = _try_quotes(stream, separator)
    if separator == "\t" and (quotes.bad_line or quotes.joins_lines):
        with decoded(path, label) as (stream, _):
            columns = _columns_of_every_line(stream)
        # With one column, any line passes for a row, so only bad quoting tells.
        if columns is not None and (columns > 1 or quotes.bad_line):
            return csv.QUOTE_NONE
    if quotes.bad_line:
        raise ValueError(
            f"line {quotes.bad_line} of {label}: a cell starts with a quote, but does not end with one. "
            "Put quotes around the cell, and double those inside it."
        )
    return csv.QUOTE_MINIMAL


def _try_quotes(stream: TextIO, separator: str) -> _Quotes:
    reader = csv.reader(stream, delimiter=separator, strict=True)
    joins_lines = False
    line = 1
    size = 0
    limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        for cells in reader:
            joins_lines |= reader.line_num > line
            line = reader.line_num + 1
            size += sum(map(len, cells))
            if size > MOST_READ:
                break
    except csv.Error:
        return _Quotes(joins_lines, line)
    finally:
        csv.field_size_limit(limit)
    return _Quotes(joins_lines, None)


def _columns_of_every_line(stream: TextIO) -> int | None:
    """Return None if lines differ in their number of tabs."""
    tabs = set()
    size = 0
    for line in stream:
        if line != "\n":
            tabs.add(line.count("\t"))
        size += len(line)
        if len(tabs) > 1 or size > MOST_READ:
            break
    return tabs.pop() + 1 if len(tabs) == 1 else None
