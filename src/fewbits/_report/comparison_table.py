"""A comparison in the terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from fewbits._report import comparison_words
from fewbits._report.terminal import table

if TYPE_CHECKING:
    from fewbits._report.comparison import Comparison


def show_comparison(comparison: Comparison, console: Console) -> None:
    columns = comparison_words.columns(comparison)
    files = table("file", *columns)
    # Only a long name may take a second line.
    for column in files.columns[1:]:
        column.no_wrap = True
    for cells in zip(comparison_words.short_names(comparison), *columns.values(), strict=True):
        files.add_row(*map(Text, cells))
    console.print(Text(comparison_words.title(comparison), style="bold"))
    console.print()
    console.print(files)
    if remarks := comparison_words.remarks(comparison):
        console.print()
    for remark in remarks:
        console.print(Text(remark.text, style="red" if remark.is_alarm else "yellow"))
