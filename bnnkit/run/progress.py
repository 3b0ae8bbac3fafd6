"""A progress bar for terminals and notebooks, and what a loop reports its steps to."""

import sys
from typing import Any

from tqdm.auto import tqdm

from bnnkit.run.checkpoint import Checkpoint


class Progress:
    """All that a loop sees of the driver. It first names its state, by `resume(**parts)`."""

    def __init__(self, checkpoint: Checkpoint, bar: Any) -> None:
        self._checkpoint, self._bar = checkpoint, bar
        self.resume = checkpoint.resume

    def start_at(self, done: int) -> None:
        start_at(self._bar, done)

    def stepped(self, steps: int, is_milestone: bool) -> None:
        """Call it where the state is whole. A milestone is a cycle's end or a draw."""
        self._checkpoint.offer(is_milestone)
        self._bar.update(steps)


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
