"""Results, on stdout and in files."""

import os
import sys
from collections.abc import Sequence

from rich.console import Console

from fewbits._report import Comparison, Report
from fewbits._report.comparison_table import show_comparison
from fewbits._report.terminal import show
from fewbits._words import printable


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader such as `head` has seen enough. Rich would exit with 1, which here means that a check failed."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def plain_console() -> Console:
    """Names from files are text, never markup."""
    return _Console(markup=False, emoji=False, highlight=False)


def publish(report: Report | Comparison, outputs: Sequence[str]) -> None:
    """The summary is shown even if a file cannot be written."""
    console = plain_console()
    try:
        for output in outputs:
            report.save(output)
    finally:
        if isinstance(report, Comparison):
            show_comparison(report, console)
        else:
            show(report, console)
    if outputs:
        console.print(f"Wrote {printable(', '.join(outputs))}", soft_wrap=True)


def described(plan: object, *, had_text: bool) -> str:
    if had_text:
        return str(plan)
    return f"{plan}\nChosen by each weight's error. Running the original on --text chooses better."
