"""The `checkpoint` option: what a run needs to go on as if it had never stopped.

Saving only reads the state, so the result does not depend on when, or whether, it is done.
"""

import dataclasses
import json
import re
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from bnnkit.checks import check_count
from bnnkit.errors import warn
from bnnkit.files import PathLike
from bnnkit.run.context import Run
from bnnkit.schedules import Cyclical, Schedule, with_cycles
from bnnkit.storage.checkpoint_files import START_AFRESH, CheckpointFiles, Shelf
from bnnkit.storage.fingerprint import checksum
from bnnkit.storage.identity import differences, from_version_1, identify
from bnnkit.storage.state import Randomness, capture, decode, restore

# A cycle's end is passed over while the unsaved work is less than both of these.
_WRITES_AT_A_MILESTONE = 4  # times the duration of a write
_SECONDS_AT_A_MILESTONE = 1.0
# Anywhere else, the unsaved work must be more than both of these.
_WRITES_BETWEEN = 50
_SECONDS_BETWEEN = 5.0
_MOST_DIFFERENCES = 6
_START = "the checksum of the starting weights"


class Checkpoint:
    """Use it in this order: `seed`, `schedule`, `begin`, `track`, `resume`, `offer`, `finish`.

    Without a path it does nothing.
    """

    def __init__(self, path: PathLike | None, method: str) -> None:
        self._files = None if path is None else CheckpointFiles(path)
        self._stored = self._files.stored if self._files else None
        self._facts: dict[str, Any] = self._stored.header["facts"] if self._stored else {}
        self._method = method
        self._parts: dict[str, Any] = {}
        self._durations: deque[float] = deque(maxlen=3)  # One stalled write must not count.
        self._has_moved = False
        self._stored_path = self._stored.header["gradient"] if self._stored else None
        if self._stored and self._facts["the method"] != method:
            self._refuse([f"bk.{self._facts['the method']} wrote it, not bk.{method}"])

    def seed(self, given: int | None) -> int | None:
        return self._facts.get("seed") if given is None else given

    def schedule(
        self, given: Schedule | None, default: Callable[[], Cyclical], cycles: int | None
    ) -> Schedule:
        """A burn-in that was left out is the stored one, not a share of the new length."""
        is_left_out = given is None or (isinstance(given, Cyclical) and given.has_default_burn_in)
        schedule = given or default()
        if is_left_out and cycles is not None:  # A burn-in that nobody chose leaves a cycle.
            burn_in = min(schedule.burn_in or 0, check_count("cycles", cycles) - 1)
            schedule = dataclasses.replace(schedule, burn_in=burn_in)
        schedule = with_cycles(schedule, cycles)
        if is_left_out and isinstance(schedule, Cyclical):
            burn_in = self._facts.get("the schedule's burn_in", schedule.cycles)
            if "the schedule's cycles" in self._facts and burn_in < schedule.cycles:
                return dataclasses.replace(schedule, burn_in=burn_in)
        return schedule

    def begin(
        self,
        run: Run,
        options: Mapping[str, Any],
        *,
        start: Tensor | None = None,
        is_start_chosen: bool = True,
    ) -> None:
        """Refuse the checkpoint of another run, and a path that cannot be written.

        Args:
            options: JSON values, tensors, and any "schedule".
            start: The starting weights, unless they follow from the seed.
            is_start_chosen: False if they may be a new net's, which differ each time a script runs.
        """
        self._run = run
        if self._files is None:
            return
        stored = self._facts
        options = {"the method": self._method, **_plain(options)}
        options |= run.settings | {"compile": run.compile, "device": run.bnn.device.type}
        options["augment"] = re.sub(r" at 0x\w+", "", str(options["augment"]))
        options[_START] = None if start is None else checksum([start])
        if "the dtype" in stored:
            stored = {k: v for k, v in stored.items() if k in options} | from_version_1(stored)
        self._facts = json.loads(json.dumps(options)) | identify(run.bnn, run.batches)
        is_longer = False
        if self._stored is not None:
            allowed = {} if is_start_chosen else {_START: stored[_START]}
            cycles = "the schedule's cycles"
            if is_longer := self._facts.get(cycles, 0) > stored.get(cycles, 0) > 0:
                allowed[cycles] = stored[cycles]
            self._refuse(differences(stored, self._facts | allowed))
            if self._facts[_START] != stored[_START]:
                self._facts[_START] = stored[_START]
                warn(
                    f"The run in {self._files.path} started from other weights than this call "
                    "would, and goes on from where it was. If the net is simply new, all is well. "
                    "To start from these weights, delete that file."
                )
        if self._stored is None or is_longer or not self._stored.header["is_finished"]:
            self._files.prepare()

    def track(self, shelf: Shelf | None, describe_path: Callable[[], str], **parts: Any) -> None:
        """Name the results so far, the way to the gradient, and what else has state."""
        self._shelf, self._describe_path = shelf, describe_path
        self._parts |= parts

    def resume(self, **parts: Any) -> None:
        """Add the last `parts`, and put everything back as it was stored."""
        self._parts |= parts
        if self._files is not None and self._stored is not None:
            if self._shelf is not None:
                self._files.fill(self._shelf)
            _, tensors, header = self._stored
            try:
                restore(self._state(), decode(header["state"], tensors, self._run.bnn.device))
            except KeyError as error:
                raise ValueError(
                    f"The checkpoint {self._files.path} lacks {error}, so another version of "
                    f"bnnkit wrote it. {START_AFRESH}"
                ) from None
            self._stored = self._files.stored = None
        self._saved_at = time.monotonic()

    def offer(self, is_milestone: bool) -> None:
        """Steps were taken, and the state is whole. A milestone is a cycle's end or a draw."""
        self._has_moved = True
        if self._files is None:
            return
        unsaved, write = time.monotonic() - self._saved_at, min(self._durations, default=0.0)
        wait = max(_SECONDS_BETWEEN, _WRITES_BETWEEN * write)
        if is_milestone:
            wait = min(_SECONDS_AT_A_MILESTONE, _WRITES_AT_A_MILESTONE * write)
        if unsaved >= wait:
            self._write(is_finished=False)

    def finish(self) -> None:
        if self._has_moved:
            self._write(is_finished=True)

    def gradient_path(self) -> str:
        """A run that was already finished takes no gradient, and so could not say."""
        return self._describe_path() if self._has_moved else self._stored_path or ""

    def _write(self, is_finished: bool) -> None:
        if self._files is None:
            return
        began = time.monotonic()
        tensors: dict[str, Tensor] = {}
        header = {
            "facts": self._facts,
            "state": capture(self._state(), "state", tensors),
            "gradient": self.gradient_path(),
            "is_finished": is_finished,
        }
        self._files.write(tensors, header, self._shelf)
        self._saved_at = time.monotonic()
        self._durations.append(self._saved_at - began)

    def _state(self) -> dict[str, Any]:
        return self._parts | {"randomness": Randomness(self._run.generator)}

    def _refuse(self, found: list[str]) -> None:
        if found and self._files is not None:
            rest = len(found) - _MOST_DIFFERENCES
            shown = "; ".join(found[:_MOST_DIFFERENCES] + [f"and {rest} more"] * (rest > 0))
            raise ValueError(
                f"The checkpoint {self._files.path} is of another run: {shown}. {START_AFRESH}"
            )


def _plain(options: Mapping[str, Any]) -> dict[str, Any]:
    facts = {k: v.tolist() if isinstance(v, Tensor) else v for k, v in options.items()}
    if (schedule := options.get("schedule")) is not None:
        fields = [field.name for field in dataclasses.fields(schedule) if field.init]
        facts |= {f"the schedule's {name}": getattr(schedule, name) for name in fields}
        facts["schedule"] = type(schedule).__name__
    return facts
