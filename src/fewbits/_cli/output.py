"""Progress on stderr; results on stdout and in files."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console

from fewbits._report import Report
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


@contextmanager
def progress_bar(label: str = "Measuring") -> Iterator[Callable[[int, int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=None)

    def advance(done: int, total: int) -> None:
        (bar.update if done else bar.reset)(task, completed=done, total=total)
        # Not sooner: a download draws a bar of its own.
        bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()


def publish(report: Report, outputs: Sequence[str]) -> None:
    """The summary is shown even if a file cannot be written."""
    console = plain_console()
    try:
        for output in outputs:
            report.save(output)
    finally:
        show(report, console)
    if outputs:
        console.print(f"Wrote {printable(', '.join(outputs))}", soft_wrap=True)
