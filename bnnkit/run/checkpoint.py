"""The `checkpoint` option: what a run needs to go on as if it had never stopped.

Saving only reads the state, so the result does not depend on when, or whether, it is done.
"""

import json
import re
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from bnnkit.errors import warn
from bnnkit.files import PathLike
from bnnkit.run.context import Run
from bnnkit.schedules import Cyclical, Schedule, from_record, to_record
from bnnkit.storage import migration
from bnnkit.storage.checkpoint_files import START_AFRESH, CheckpointFiles, Results
from bnnkit.storage.fingerprint import checksum
from bnnkit.storage.identity import differences, identify
from bnnkit.storage.state import Randomness, capture, decode, restore

# A cycle's end is passed over while the unsaved work is less than both of these.
_WRITES_AT_A_MILESTONE = 4  # times the duration of a write
_SECONDS_AT_A_MILESTONE = 1.0
# Anywhere else, the unsaved work must be more than both of these.
_WRITES_BETWEEN = 50
_SECONDS_BETWEEN = 5.0
_MOST_DIFFERENCES = 6

Value = TypeVar("Value")


@dataclass
class RunRecord:
    """Which run a checkpoint is of. The field names are the stored keys."""

    method: str
    options: dict[str, Any] = field(default_factory=dict)
    schedule: dict[str, Any] | None = None
    defaults: list[str] = field(default_factory=list)  # the options that the call left to us
    identity: dict[str, Any] = field(default_factory=dict)  # of the model and the data
    start: str | None = None  # the checksum of starting weights that do not follow from the seed


class Checkpoint:
    """The driver calls `begin`, `track`, `resume`, `offer` and `finish`, in that order.

    Without a path it does nothing. `seed`, `sampler`, `device` and `schedule` are a stored run's.
    """

    def __init__(self, path: PathLike | None, method: str) -> None:
        self._files = None if path is None else CheckpointFiles(path)
        self._header = self._files.stored.header if self._files and self._files.stored else {}
        self._own = self._stored = RunRecord(method)
        if self._header:
            self._stored = RunRecord(**migration.run_record(self._header))
        if self._stored.method != method:
            self._refuse([f"bk.{self._stored.method} wrote it, not bk.{method}"])
        self.seed: int | None = self._stored.options.get("seed")
        self.sampler: str | None = self._stored.options.get("sampler")
        self.device: str | None = self._stored.options.get("device")
        self.schedule = from_record(self._stored.schedule)
        self._durations: deque[float] = deque(maxlen=3)  # One stalled write must not count.
        self._has_moved = False

    def default(self, name: str, value: Value) -> Value:
        """For an option that was left out: `value`, or what the stored run chose in its place."""
        stored = self._stored.options | {"schedule": self.schedule}
        chosen: Any = stored[name] if name in self._stored.defaults else value
        self._own.defaults.append(name)
        return chosen

    def peek(self, part: str) -> Any:
        """A stored part that holds no tensor, before `resume`. None if there is none."""
        record = self._header["state"]["parts"].get(part) if self._header else None
        return decode(record, {}, torch.device("cpu"))

    def begin(self, run: Run, options: Mapping[str, Any], start: Tensor | None) -> None:
        """Refuse the checkpoint of another run, and a path that cannot be written."""
        self._run, own = run, self._own
        if self._files is None:
            return
        options = {**options, **run.settings, "compile": run.compile}
        schedule = options.pop("schedule", None)
        options["augment"] = re.sub(r" at 0x\w+", "", str(options["augment"]))
        options["device"] = run.bnn.device.type
        own.options = json.loads(json.dumps(options, default=Tensor.tolist))
        own.schedule, own.identity = to_record(schedule), identify(run.bnn, run.batches)
        own.start = None if start is None else checksum([start])
        is_longer = bool(self._header) and self._compare(schedule)
        if is_longer or not self._header.get("is_finished"):
            self._files.prepare()

    def track(self, results: Results | None, describe_path: Callable[[], str]) -> None:
        """Name what the run keeps, which is written only once, and its way to the gradient."""
        self._results, self._describe_path = results, describe_path

    def resume(self, **parts: Any) -> None:
        """Name all that has state, and put it back as it was stored."""
        self._parts = parts
        if self._files is not None and self._files.stored is not None:
            if self._results is not None:
                self._files.fill(self._results)
            state = decode(self._header["state"], self._files.stored.tensors, self._run.bnn.device)
            try:
                restore(self._state(), migration.run_state(self._header, state))
            except KeyError as error:
                raise ValueError(
                    f"The checkpoint {self._files.path} holds {error}, so another version of "
                    f"bnnkit wrote it. {START_AFRESH}"
                ) from None
            self._files.stored = None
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

    def drop_results(self) -> None:
        """After `track` was given new ones."""
        if self._files is not None:
            with self._files.without_parts():
                self._write(is_finished=False)

    def finish(self) -> None:
        if self._has_moved:
            self._write(is_finished=True)

    def gradient_path(self) -> str:
        """A run that was already finished takes no gradient, and so could not say."""
        return self._describe_path() if self._has_moved else self._header.get("gradient", "")

    def _compare(self, schedule: Schedule | None) -> bool:
        """True if this call extends the stored run. Options that one version lacks are skipped."""
        own, stored, earlier = self._own, self._stored, self.schedule
        shared = [name for name in own.options if name in stored.options]
        found = differences(*({name: r.options[name] for name in shared} for r in (stored, own)))
        is_longer = False
        if type(schedule) is not type(earlier):
            kinds = ({"schedule": type(each).__name__} for each in (earlier, schedule))
            found += differences(*kinds)
        elif own.schedule and stored.schedule:
            is_longer = isinstance(earlier, Cyclical) and own.schedule["cycles"] > earlier.cycles
            allowed = {"cycles": stored.schedule["cycles"]} if is_longer else {}
            clauses = differences(stored.schedule, own.schedule | allowed)
            found += [f"the schedule's {clause}" for clause in clauses]
        # A guide's own means are a new net's, which differ each time a script runs.
        if own.start != stored.start and own.options["init"] != "guide":
            found.append("the starting weights differ")
        self._refuse(found + differences(stored.identity, own.identity))
        if self._files is not None and own.start != stored.start:
            own.start = stored.start
            warn(
                f"The run in {self._files.path} started from other weights than this call "
                "would, and goes on from where it was. If the net is simply new, all is well. "
                "To start from these weights, delete that file."
            )
        return is_longer

    def _write(self, is_finished: bool) -> None:
        if self._files is None:
            return
        began = time.monotonic()
        tensors: dict[str, Tensor] = {}
        header = {
            "run": vars(self._own),
            "state": capture(self._state(), "state", tensors),
            "gradient": self.gradient_path(),
            "is_finished": is_finished,
        }
        self._files.write(tensors, header, self._results)
        self._saved_at = time.monotonic()
        self._durations.append(self._saved_at - began)

    def _state(self) -> dict[str, Any]:
        net = {} if self._run.chain_states is None else {"net": self._run.chain_states}
        return self._parts | net | {"randomness": Randomness(self._run.generator)}

    def _refuse(self, found: list[str]) -> None:
        if found and self._files is not None:
            rest = len(found) - _MOST_DIFFERENCES
            shown = "; ".join(found[:_MOST_DIFFERENCES] + [f"and {rest} more"] * (rest > 0))
            raise ValueError(
                f"The checkpoint {self._files.path} is of another run: {shown}. {START_AFRESH}"
            )
