"""The stages of a run, and how long the rest will take.

Work says which stages to `expect`, and when each will `begin`. Within a stage it reports to its `progress` callback.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from enum import Enum

from fewbits._words import duration_in_words, size_in_words

#: The command line shows these lines as they come.
LOG = logging.getLogger("fewbits")
#: Seconds from which work is announced.
LONG = 10


class Stage(Enum):
    SCAN = "Checking the weights"
    MEASURE = "Measuring"
    COMPARE = "Comparing"
    OWN_TEXT = "Writing text"
    PREDICT = "Predicting KL"
    GRADIENTS = "Taking gradients"
    CALIBRATE = "Calibrating"
    WRITE = "Quantizing"
    VERIFY = "Reading back"
    LOAD = "Checking that it loads"
    SCORE = "Scoring"


class Forecast:
    """Expected times are rough, so they are corrected by how long the work has taken so far."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.stage: Stage | None = None
        #: Whether all the stages are known, and whether the user was told that they take long.
        self.is_complete = self.is_long = False
        self._clock, self._ahead = clock, dict[Stage, float]()
        #: Of the current stage: its expected seconds, and the time and share done at its first and latest reports.
        self._expected, self._first, self._latest = 0.0, (0.0, math.nan), (0.0, math.nan)
        #: Of earlier stages' timed parts: the seconds that they took, and those that they were expected to.
        self._taken = self._due = 0.0

    def expect(self, seconds: Mapping[Stage, float]) -> None:
        self._ahead = {**self._ahead, **seconds}

    def begin(self, stage: Stage) -> None:
        taken, share = self._timed()
        self._taken, self._due = self._taken + taken, self._due + share * self._expected
        self.stage, self._expected = stage, self._ahead.get(stage, 0.0)
        self._ahead = {other: seconds for other, seconds in self._ahead.items() if other is not stage}
        self._first = self._latest = self._clock(), math.nan

    def advance(self, done: int, total: int) -> None:
        self._latest = self._clock(), done / (total or 1)
        if math.isnan(self._first[1]):  # A resumed stage does not start from zero.
            self._first = self._latest

    def seconds_left(self) -> float:
        (taken, share), (when, done) = self._timed(), self._latest
        ahead, due = sum(self._ahead.values()), self._due + share * self._expected
        # Until much has been timed, the expectation counts for more than the clock.
        prior = 0.1 * (ahead + self._expected) + 1e-3
        slowness = (self._taken + taken + prior) / (due + prior)
        whole = (taken + 0.05 * slowness * self._expected) / (share + 0.05)
        left = whole * (1 if math.isnan(done) else 1 - done)
        return max(left - (self._clock() - when), 0.1 * left) + slowness * ahead

    def _timed(self) -> tuple[float, float]:
        """The seconds between the current stage's first and latest reports, and the share of it done in them."""
        share = self._latest[1] - self._first[1]
        return (self._latest[0] - self._first[0], share) if share > 0 and self._expected else (0.0, 0.0)


#: Set by whoever shows progress.
forecast: ContextVar[Forecast | None] = ContextVar("forecast", default=None)


def is_watched() -> bool:
    """Return whether anyone would see an estimate: on a display, or in the log."""
    return forecast.get() is not None or LOG.isEnabledFor(logging.INFO)


def expect(seconds: Mapping[Stage, float]) -> None:
    if (shown := forecast.get()) is not None:
        shown.expect(seconds)


def begin(stage: Stage) -> None:
    if (shown := forecast.get()) is not None:
        shown.begin(stage)


def announce(work: str, seconds: Mapping[Stage, float], memory: float, disk: float, *, always: bool = False) -> None:
    """With these, all the stages are known. If they take long, say what they need."""
    shown = forecast.get() or Forecast()
    shown.expect(seconds)
    shown.is_complete, shown.is_long = True, (total := shown.seconds_left()) >= LONG
    if shown.is_long or always:
        needs = f"{size_in_words(memory)} of memory and {f'{size_in_words(disk)} of' if disk else 'no'} disk"
        LOG.info(f"{work}: about {duration_in_words(total)}, {needs}.")
