"""The life of a run, which `sgmcmc`, `svi`, `train` and `swag` share."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from torch import Tensor, nn

from bnnkit.checks import check_count
from bnnkit.errors import DivergenceError
from bnnkit.model.bnn import BNN, check_bnn
from bnnkit.model.network import Mode
from bnnkit.run.chain_state import chain_states
from bnnkit.run.checkpoint import Checkpoint
from bnnkit.run.context import Options, Run, start_run
from bnnkit.run.progress import Progress, announce_if_large, progress_bar
from bnnkit.run.trunk import past_trunk
from bnnkit.runtime import choose_device, choose_seed
from bnnkit.schedules import Cyclical, Schedule, with_cycles

Result = TypeVar("Result", bound=Any)  # a Posterior, which is of a higher layer

_SMALL_WEIGHTS = 50_000


@contextmanager
def drive(
    method: str,
    bnn: BNN,
    data: Any,
    options: Options,
    mode: Mode = "sample",
    suits_cpu: Callable[[Run, Mode], bool] | None = None,
    **batching: int,
) -> Iterator["Driver"]:
    """Start a run. A method then calls `schedule`, `begin`, `track` and `complete`.

    Args:
        suits_cpu: Whether the run of a small dense net is faster than it would be on a GPU.
    """
    began, checkpoint = time.monotonic(), Checkpoint(options.checkpoint, method)
    options = replace(options, seed=checkpoint.seed if options.seed is None else options.seed)
    check_bnn(bnn)
    if options.progress:
        announce_if_large(method, sum(tensor.numel() for tensor in bnn.net.parameters()))
    if options.device is None and checkpoint.device == "cpu":
        options = replace(options, device="cpu")
    is_open = options.device is None and checkpoint.device is None
    with ExitStack() as stack:
        whole = None
        if suits_cpu is not None and is_open and _may_suit_cpu(bnn):
            options = replace(options, seed=choose_seed(options.seed))
            on_cpu = vars(replace(options, device="cpu"))
            whole = stack.enter_context(start_run(bnn, data, **on_cpu, **batching))
            if not suits_cpu(whole, mode):
                whole = None
                stack.close()
        if whole is None:
            whole = stack.enter_context(start_run(bnn, data, **vars(options), **batching))
        whole.batches.check_size()
        states = chain_states(whole.bnn, next(whole.batches.in_order()).x, mode)
        whole = replace(whole, chain_states=states)
        yield Driver(whole, checkpoint, mode, options.progress, began)


def _may_suit_cpu(bnn: BNN) -> bool:
    """Whether a small net of dense layers is about to leave the CPU for a GPU."""
    holders = (layer for layer in bnn.net.modules() if any(True for _ in layer.parameters(False)))
    is_dense = all(isinstance(layer, nn.Linear) for layer in holders)
    is_small = sum(tensor.numel() for tensor in bnn.net.parameters()) <= _SMALL_WEIGHTS
    is_leaving = bnn.device.type == "cpu" and choose_device(None, bnn.device).type != "cpu"
    return is_dense and is_small and is_leaving


class Driver:
    """`whole` is the run on the user's model, which a result must hold."""

    def __init__(
        self, whole: Run, checkpoint: Checkpoint, mode: Mode, shows_bar: bool, began: float
    ) -> None:
        self.whole, self.checkpoint = whole, checkpoint
        self.track = checkpoint.track
        self._mode, self._shows_bar, self._began = mode, shows_bar, began

    @cached_property
    def run(self) -> Run:
        """What the steps work on: `whole`, or its head on the features of a fixed trunk."""
        return past_trunk(self.whole, self._mode)

    @property
    def seconds(self) -> float:
        """Since this call began."""
        return time.monotonic() - self._began

    def schedule(self, given: Schedule | None, default: Cyclical, cycles: int | None) -> Schedule:
        """A burn-in that was left out is the stored one, not a share of the new length."""
        stored = self.checkpoint.schedule
        if given is None:
            given = self.checkpoint.default("schedule", default)
            given = replace(given, cycles=max(given.cycles, default.cycles))
        elif not (isinstance(given, Cyclical) and given.has_default_burn_in):
            return with_cycles(given, cycles)
        cycles = given.cycles if cycles is None else check_count("cycles", cycles)
        burn_in = (stored if isinstance(stored, Cyclical) else given).burn_in or 0
        return replace(given, cycles=cycles, burn_in=min(burn_in, cycles - 1))

    def begin(self, options: Mapping[str, Any], position: Tensor, **unlisted: Any) -> None:
        """Refuse the checkpoint of another run.

        Args:
            options: The method's own, for its settings. Among them are "init" and any "schedule".
            unlisted: What else sets this run apart from others.
        """
        self._options = dict(options)
        start = None if options["init"] == "fresh" else position
        self.checkpoint.begin(self.whole, self._options | unlisted, start)

    def settings(self) -> dict[str, Any]:
        own = {k: repr(v) if isinstance(v, Schedule) else v for k, v in self._options.items()}
        return own | {"gradient": self.checkpoint.gradient_path()} | self.whole.settings

    def complete(
        self,
        title: str,
        steps: int,
        work: Callable[[Progress], None],
        result: Callable[[dict[str, Any]], Result | None],
    ) -> Result:
        """Do the work, and return its result even after Ctrl-C.

        `result` builds that from the settings, and gives None if there is nothing yet.
        """

        def so_far(**marks: Any) -> Result | None:
            found = result(self.settings() | marks)
            if found is not None and getattr(found, "schedule", None) is None:
                found.schedule = self._options.get("schedule")
            return found

        try:
            with progress_bar(steps, title, self._shows_bar) as bar:
                work(Progress(self.checkpoint, bar, self._began, self.whole.slow_path))
            self.checkpoint.finish()
        except KeyboardInterrupt:
            if (partial := so_far(interrupted=True)) is None:
                raise
            # Logged, since under `-W error` a warning would lose the very draws that it is about.
            logging.getLogger("bnnkit").warning("Interrupted: bnnkit returns the draws so far.")
            return partial
        except DivergenceError as error:
            error.samples = so_far(interrupted=True)
            raise
        finished = so_far()
        assert finished is not None
        return finished
