"""All that a worker needs, checked once in the driver, and how it runs one cell."""

import copy
import inspect
import math
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from bnnkit.data import held_out
from bnnkit.data.inputs import Ragged, as_inputs, check_inputs_finite, map_inputs, slice_rows
from bnnkit.errors import DivergenceError
from bnnkit.lab.plan import Cell
from bnnkit.likelihoods.base import Likelihood
from bnnkit.model import BNN, lift
from bnnkit.model.binding import bind
from bnnkit.model.instances import copy_of
from bnnkit.model.lifting import check_net
from bnnkit.posterior.base import Posterior
from bnnkit.report import diagnose
from bnnkit.report.report import ood_inputs
from bnnkit.runtime import choose_device, seeded, threads
from bnnkit.torch_internals import forget_workers

DIVERGED = "diverged"

# Nets draw from the process's one random state, so cells on its threads must take turns.
_TURN = threading.RLock()
_TRIAL_ROWS = 2


@dataclass(frozen=True)
class Outcome:
    verdict: str
    reason: str
    metrics: dict[str, float] = field(default_factory=dict)
    r_hat: float = math.nan
    seconds: float = math.nan
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False, repr=False)
class Job:
    net: nn.Module
    likelihood: Likelihood
    train: Any
    test: tuple[Any, Any]
    ood: Any
    cells: list[Cell]
    default_dtype: torch.dtype

    def run(self, index: int) -> Outcome:
        """The same numbers in any process: one thread, and every random state from the seed."""
        cell = self.cells[index]
        with (
            _TURN,
            threads(1),
            _default_dtype(self.default_dtype),
            seeded(cell.seed, choose_device(None, torch.device("cpu"))),
            redirect_stderr(_WithoutBars(sys.stderr)),
            warnings.catch_warnings(record=True) as caught,
            noting(f"In the sweep's cell {cell}, which was not stored."),
        ):
            warnings.simplefilter("ignore")
            for category in (UserWarning, RuntimeWarning):
                warnings.simplefilter("always", category)
            start = time.perf_counter()
            try:
                outcome = self._judge(self._fit(cell))
            except DivergenceError as error:
                outcome = Outcome(DIVERGED, str(error))
            said = list(dict.fromkeys(str(warning.message) for warning in caught))
            return replace(outcome, seconds=time.perf_counter() - start, warnings=said)

    def _fit(self, cell: Cell) -> Posterior:
        bnn = lift(self.net, cell.prior, self.likelihood)
        quiet = (
            {"progress": False} if "progress" in inspect.signature(cell.method).parameters else {}
        )
        with _heeding_ctrl_c():
            posterior = cell.method(bnn, self.train, seed=cell.seed, **quiet | cell.settings)
        if not isinstance(posterior, Posterior):
            raise TypeError(
                f"The method must return a Posterior, got {type(posterior).__name__}. "
                "Wrap other draws in bk.Samples(bnn, weights)."
            )
        if posterior.interrupted:
            raise KeyboardInterrupt  # The sampler caught it, to hand over its draws so far.
        return posterior

    def _judge(self, posterior: Posterior) -> Outcome:
        report = diagnose(posterior, self.test, self.ood)
        if not report.metrics:  # Its draws are not finite.
            return Outcome(DIVERGED, report.reasons[0])
        mixing = report.diagnostics.mixing
        r_hat = mixing.typical_rhat if mixing is not None and mixing.has("r_hat") else math.nan
        return Outcome(report.verdict, report.reasons[0], report.metrics, r_hat)


@contextmanager
def _heeding_ctrl_c() -> Iterator[None]:
    """A method of several stages may build on one that Ctrl-C cut short, and show no sign."""
    before = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(before):
        yield
        return
    pressed = []

    def note(number: int, frame: Any) -> None:
        pressed.append(number)
        before(number, frame)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        if pressed:
            raise KeyboardInterrupt


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class _WithoutBars:
    """A stream that drops progress bars, which a method's own function may start anywhere."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._in_bar = stream, False

    def write(self, text: str) -> int:
        self._in_bar = text.startswith(("\r", "\x1b[A")) or (self._in_bar and not text.strip())
        return len(text) if self._in_bar else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def prepare_job(
    net: nn.Module, likelihood: Likelihood, train: Any, test: Any, ood: Any, cells: list[Cell]
) -> Job:
    """The model meets the data here, so that no mistake waits for the end of a fit."""
    check_net(net)
    net = copy_of(net).cpu()  # Each worker moves it to its own device.
    if isinstance(train, DataLoader):
        train = copy.copy(train)
        forget_workers(train)  # Persistent workers that are running cannot be sent anywhere.
    with seeded(0, torch.device("cpu")), torch.inference_mode(False), torch.no_grad():
        priors = {cell.labels["prior"]: cell.prior for cell in cells}
        for label, prior in reversed(priors.items()):
            with noting(f"The sweep was checking the prior {label!r}."):
                bnn = lift(net, prior, likelihood)
        with noting("The sweep was checking the training data."):
            bnn, _ = bind(bnn, train)
        with noting("The sweep was checking the test data."):
            test = held_out(test)
            bind(bnn, test)
        if ood is not None:
            with noting("The sweep was checking the ood data."):
                ood = ood_inputs(ood)
                _try_inputs(bnn, ood)
    return Job(net, likelihood, train, test, ood, cells, torch.get_default_dtype())


def _try_inputs(bnn: BNN, x: Any) -> None:
    inputs = as_inputs(x[0] if isinstance(x, Ragged) else x, bnn.schema.columns)
    check_inputs_finite(inputs)
    rows = bnn.conversion(inputs)(slice_rows(inputs, 0, _TRIAL_ROWS))
    bnn.network(bnn.net_weights(), map_inputs(Tensor.clone, rows))


@contextmanager
def noting(note: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise
