"""One display on stderr for a whole run: a bar on a terminal, and otherwise a line now and then."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from fewbits._progress import LOG, Forecast, forecast
from fewbits._words import duration_in_words, printable

#: Seconds between lines in a log, at least. They grow with the run, so that an hour gives some fifty lines.
_GAP = 30
_GAP_FOR_A_NEW_STAGE = 3


class _Display(logging.Handler):
    """Prints a line now and then, and the package's notices, which would otherwise be written across the bar."""

    #: Seconds between calls of `tick`.
    interval = 1.0

    def __init__(self) -> None:
        super().__init__()
        self.forecast = Forecast()
        self._start = time.monotonic()
        self._share = 0.0
        self._time_of_last_line = self._start
        self._stage_of_last_line = self.forecast.stage

    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr, flush=True)

    def advance(self, done: int, total: int) -> None:
        self.forecast.advance(done, total)

    def tick(self) -> None:
        now = time.monotonic()
        spent = now - self._start
        stage = self.forecast.stage
        if self.forecast.is_long and stage is not self._stage_of_last_line:
            gap: float = _GAP_FOR_A_NEW_STAGE
        else:
            gap = max(_GAP, spent / 20)
        if stage is None or now - self._time_of_last_line < gap:
            return
        self._time_of_last_line = now
        self._stage_of_last_line = stage
        name, share, left = self._state()
        line = f"{name}: after {duration_in_words(spent)}"
        if share is not None:
            line += f", {share:.0%} done; {left}"
        print(f"{line}.", file=sys.stderr, flush=True)

    def stop(self) -> None:
        pass

    def _state(self) -> tuple[str, float | None, str]:
        """Return the stage, the share of the run that is done, which never falls, and the time left."""
        name = self.forecast.stage.value if self.forecast.stage else "Working"
        if not self.forecast.is_complete:
            return name, None, ""
        spent = time.monotonic() - self._start
        left = self.forecast.seconds_left()
        self._share = max(self._share, min(0.99, spent / (spent + left)))
        return name, self._share, f"about {duration_in_words(left)} left"


class _Bar(_Display):
    interval = 0.1

    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn

        super().__init__()
        columns = "{task.description:<22}", BarColumn(24), TaskProgressColumn(), "{task.fields[left]}"
        console = Console(stderr=True, highlight=False)
        self._bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, auto_refresh=False)
        self._task = self._bar.add_task("", total=None, left="")

    def emit(self, record: logging.LogRecord) -> None:
        self._bar.console.print(printable(record.getMessage()), markup=False, emoji=False, soft_wrap=True)

    def advance(self, done: int, total: int) -> None:
        super().advance(done, total)
        # Not sooner: a download draws a bar of its own.
        if not self._bar.live.is_started:
            self._bar.start()
            self.tick()

    def tick(self) -> None:
        if self._bar.live.is_started:
            name, share, left = self._state()
            self._bar.update(
                self._task, description=name, total=share and 1, completed=share or 0, left=left, refresh=True
            )

    def stop(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


@contextmanager
def progress_shown() -> Iterator[Callable[[int, int], None]]:
    """Show the run's progress, and yield its `progress` callback."""
    display = _Bar() if sys.stderr.isatty() else _Display()
    is_over = threading.Event()

    def keep_ticking() -> None:
        # One layer of a large model can take many minutes, so the work's own reports are too rare.
        with suppress(OSError):
            while not is_over.wait(display.interval):
                display.tick()

    ticker = threading.Thread(target=keep_ticking, daemon=True)
    ticker.start()
    token = forecast.set(display.forecast)
    level = LOG.level
    LOG.addHandler(display)
    LOG.setLevel(logging.INFO)
    try:
        yield display.advance
    finally:
        is_over.set()
        ticker.join()
        LOG.removeHandler(display)
        LOG.setLevel(level)
        forecast.reset(token)
        with suppress(OSError):  # The terminal may be gone.
            display.stop()
