"""A progress bar for terminals and notebooks, and what a loop reports its steps to."""

import logging
import math
import statistics
import sys
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from tqdm.auto import tqdm

from bnnkit.run.checkpoint import Checkpoint
from bnnkit.runtime import take_turns

_TIMED_BLOCKS = 15
_BLOCKS_TO_TELL, _SECONDS_TO_TELL = 3, 10.0  # The first block also traces and checks.
_LONG_SECONDS = 3600.0  # A run with more ahead of it says so.
_LARGE_WEIGHTS = 250_000  # From here, the checks before the first step can be felt.
_BLOCK_SECONDS = 0.25  # at most, when a pause is due
_UNITS = [(2 * 86_400, 86_400, "days"), (2 * 3600, 3600, "hours"), (100, 60, "minutes")]


class Paused(Exception):
    """The time of `pause_after` is up. The state is whole, so the loop can be entered again."""


@dataclass
class Timing:
    seconds: float = 0.0  # of all calls, up to the last steps
    per_step: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMED_BLOCKS))


class Progress:
    """All that a loop sees of the driver. `began` is when the call did, by `time.monotonic`."""

    def __init__(
        self, checkpoint: Checkpoint, bar: Any, began: float, slow_path: list[str]
    ) -> None:
        self._checkpoint, self._bar, self._slow_path = checkpoint, bar, slow_path
        self._left = 0  # steps
        self._has_told = False  # how long they will take
        self._timing, self._pause_at = Timing(), math.inf
        self.most_steps = math.inf  # between two reports, so that a pause comes on time
        self._parts: dict[str, Any] = {"timing": self._timing}
        self._began = began - (checkpoint.peek("timing") or {}).get("seconds", 0.0)

    @property
    def seconds(self) -> float:
        """Since the call began, with those of earlier calls on the same checkpoint."""
        return time.monotonic() - self._began

    @property
    def seconds_per_step(self) -> float:
        return statistics.median(self._timing.per_step or [0.0])

    def resume(self, **parts: Any) -> None:
        """Name the loop's state. The first time, it is put back as the checkpoint has it."""
        self._parts |= parts
        self._checkpoint.resume(**self._parts)

    def start_at(self, done: int, total: int | None = None) -> None:
        self._bar.total = total or self._bar.total
        self._left = self._bar.total - done
        start_at(self._bar, done)
        self._stepped_at = time.monotonic()

    def pause_after(self, seconds: float) -> None:
        self._pause_at = time.monotonic() + seconds
        self.most_steps = math.inf if seconds == math.inf else 1
        if seconds <= 0:
            raise Paused

    def stepped(self, steps: int, is_milestone: bool) -> None:
        """Call it where the state is whole. A milestone is a cycle's end or a draw."""
        self._timing.seconds = self.seconds
        self._timing.per_step.append((time.monotonic() - self._stepped_at) / steps)
        self._checkpoint.offer(is_milestone)
        self._bar.update(steps)
        self._left -= steps
        is_timed = len(self._timing.per_step) >= _BLOCKS_TO_TELL or self.seconds > _SECONDS_TO_TELL
        if self._slow_path and (is_timed or self._left <= 0):
            self._note_slow_path()
        elif not self._has_told and self._pause_at == math.inf:
            self._note_if_long()
        take_turns()
        self._stepped_at = time.monotonic()
        if self._pause_at < math.inf:
            self.most_steps = _BLOCK_SECONDS / max(self.seconds_per_step, 1e-9)
        if self._stepped_at >= self._pause_at:
            raise Paused

    def _note_slow_path(self) -> None:
        """Logged, not warned: the results are right, so `-W error` must not stop the run."""
        logging.getLogger("bnnkit").warning(
            "bnnkit carries on uncompiled, which only costs time: %s. The steps will take about "
            "%s. Fewer cycles or epochs shorten that, and compile=False skips this note.",
            self._slow_path[0],
            duration(self._left * self.seconds_per_step),
        )
        self._slow_path, self._has_told = [], True

    def _note_if_long(self) -> None:
        """By the quickest recent block, since the first ones also tune."""
        timed = self._timing.per_step
        if len(timed) < _BLOCKS_TO_TELL or self._timing.seconds < _SECONDS_TO_TELL:
            return
        if (seconds := self._left * min(timed)) > _LONG_SECONDS:
            logging.getLogger("bnnkit").warning(
                "At this pace, the %s steps that are left will take about %s. Fewer cycles, epochs "
                "or random weights shorten that, and checkpoint= lets a stopped run go on.",
                f"{self._left:,}",
                duration(seconds),
            )
            self._has_told = True


def announce_if_large(method: str, weights: int) -> None:
    """The bar shows only once steps are taken."""
    if weights >= _LARGE_WEIGHTS:
        tqdm.write(f"bnnkit: setting up {method} on a net of {weights:,} weights.", sys.stderr)


def duration(seconds: float) -> str:
    for least, size, unit in _UNITS:
        if seconds >= least:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(1, round(seconds))} s"


def progress_bar(total: int, description: str, enabled: bool, unit: str = "step") -> Any:
    """A tqdm bar. Runs that end within a second show none, and logs get a line now and then."""
    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        total=total,
        desc=description,
        unit=unit,
        delay=1.0,
        mininterval=0.2 if is_watched else 30.0,
        maxinterval=60.0,
        smoothing=0.0,
        **({} if enabled else {"disable": True}),  # A given False would override TQDM_DISABLE.
    )


def start_at(bar: Any, done: int) -> None:
    """Count the steps of an earlier call, without their making this one look fast."""
    bar.initial = bar.n = bar.last_print_n = done
