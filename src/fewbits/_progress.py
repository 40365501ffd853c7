"""The stages of a run, and how long the rest will take.

Work says which stages to `expect`, and when each will `begin`. Within a stage it reports to its `progress` callback.
"""

import logging
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from enum import Enum
from typing import NamedTuple

from fewbits._words import duration_in_words, size_in_words

#: The command line shows these lines as they come.
LOG = logging.getLogger("fewbits")
#: Seconds from which work is announced.
LONG = 10


class Stage(Enum):
    CONVERT = "Converting"
    SCAN = "Checking the weights"
    MEASURE = "Measuring"
    COMPARE = "Comparing"
    RANK = "Trying each layer"
    OWN_TEXT = "Writing text"
    PREDICT = "Predicting KL"
    GRADIENTS = "Taking gradients"
    CALIBRATE = "Calibrating"
    WRITE = "Quantizing"
    VERIFY = "Reading back"
    LOAD = "Checking that it loads"
    REFERENCE = "Converting the original"
    SCORE = "Scoring"


class _Reading(NamedTuple):
    """The clock, and the share of the current stage that was then done."""

    when: float
    share: float


class Forecast:
    """Expected times are rough, so they are corrected by how long the work has taken so far."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.stage: Stage | None = None
        #: Whether all the stages are known.
        self.is_complete = False
        #: Whether the user was told that they take long.
        self.is_long = False
        self._clock = clock
        #: The expected seconds of the stages to come, and of the current one.
        self._ahead: dict[Stage, float] = {}
        self._expected = 0.0
        #: How many more times a stage will begin, where that is more than once.
        self._turns: dict[Stage, int] = {}
        #: The current stage's first and latest reports. A resumed stage does not start from zero.
        self._first: _Reading | None = None
        self._latest = _Reading(clock(), 0.0)
        #: The seconds that the timed parts of earlier stages took, and those that they were expected to take.
        self._taken_before = 0.0
        self._expected_before = 0.0

    # Another thread reads the forecast while it changes, so `_ahead` is replaced and never edited.
    def expect(self, seconds: Mapping[Stage, float]) -> None:
        self._ahead = {**self._ahead, **seconds}

    def expect_more(self, seconds: Mapping[Stage, float]) -> None:
        self.expect({stage: self._ahead.get(stage, 0.0) + more for stage, more in seconds.items()})

    def expect_turns(self, turns: Mapping[Stage, int]) -> None:
        """Say how often these stages will begin. Each turn gets an equal share of the stage's expected time."""
        self._turns = dict(turns)

    def begin(self, stage: Stage) -> None:
        taken, share = self._timed()
        self._taken_before += taken
        self._expected_before += share * self._expected
        self.stage = stage
        turns = max(1, self._turns.get(stage, 1))
        self._turns[stage] = turns - 1
        seconds = self._ahead.get(stage, 0.0)
        self._expected = seconds / turns
        self._ahead = {**self._ahead, stage: seconds - self._expected}
        self._first = None
        self._latest = _Reading(self._clock(), 0.0)

    def advance(self, done: int, total: int) -> None:
        self._latest = _Reading(self._clock(), done / (total or 1))
        if self._first is None:
            self._first = self._latest

    def seconds_left(self) -> float:
        latest = self._latest
        taken, share = self._timed()
        ahead = sum(self._ahead.values())

        # Until a tenth of the run has been timed, the expectation counts for more than the clock.
        prior = 0.1 * (ahead + self._expected) + 1e-3
        taken_so_far = self._taken_before + taken
        expected_so_far = self._expected_before + share * self._expected
        slowness = (taken_so_far + prior) / (expected_so_far + prior)

        # Within a stage, its own pace takes over after a twentieth of it.
        whole_stage = (taken + 0.05 * slowness * self._expected) / (share + 0.05)
        left_at_report = whole_stage * (1 - latest.share)
        since_report = self._clock() - latest.when
        left_in_stage = max(left_at_report - since_report, 0.1 * left_at_report)
        return left_in_stage + slowness * ahead

    def _timed(self) -> tuple[float, float]:
        """Return the seconds between the stage's first and latest reports, and the share of it done in them."""
        first = self._first
        latest = self._latest
        if first is None or latest.share <= first.share or not self._expected:
            return 0.0, 0.0
        return latest.when - first.when, latest.share - first.share


#: Set by whoever shows progress.
forecast: ContextVar[Forecast | None] = ContextVar("forecast", default=None)


def is_watched() -> bool:
    """Return whether anyone would see an estimate: on a display, or in the log."""
    return forecast.get() is not None or LOG.isEnabledFor(logging.INFO)


def expect(seconds: Mapping[Stage, float]) -> None:
    if (shown := forecast.get()) is not None:
        shown.expect(seconds)


def expect_turns(turns: Mapping[Stage, int]) -> None:
    if (shown := forecast.get()) is not None:
        shown.expect_turns(turns)


def begin(stage: Stage) -> None:
    if (shown := forecast.get()) is not None:
        shown.begin(stage)


def announce(work: str, seconds: Mapping[Stage, float], memory: float, disk: float, *, always: bool = False) -> None:
    """Add the last of a run's work to what is expected. If the run takes long, say what it needs."""
    shown = forecast.get() or Forecast()
    shown.expect_more(seconds)
    total = shown.seconds_left()
    shown.is_complete = True
    shown.is_long = total >= LONG
    if shown.is_long or always:
        on_disk = f"{size_in_words(disk)} of disk" if disk else "no disk"
        LOG.info(f"{work}: about {duration_in_words(total)}, {size_in_words(memory)} of memory and {on_disk}.")
