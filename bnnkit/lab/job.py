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

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from bnnkit.data import held_out
from bnnkit.data.inputs import Ragged, as_inputs, check_inputs_finite, map_inputs, slice_rows
from bnnkit.errors import DivergenceError
from bnnkit.lab.folds import assign_folds, effective_rows, read_targets, restandardized, subset
from bnnkit.lab.held_out import HeldOut, scalar_scales, score_rows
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
    held_out: HeldOut | None = None  # None if it diverged, or was stored without its rows
    stopped: str | None = None
    scales: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Split:
    """What differs between the folds, beside their rows. A test set makes a single split."""

    likelihood: Likelihood
    train_rows: float


@dataclass(frozen=True, eq=False, repr=False)
class Job:
    net: nn.Module
    likelihood: Likelihood
    train: Any
    test: Any  # (x, y), or None with folds
    ood: Any
    cells: list[Cell]
    default_dtype: torch.dtype
    splits: list[Split]
    fold_of_row: np.ndarray | None = None

    def train_of(self, fold: int) -> Any:
        if self.fold_of_row is None:
            return self.train
        return subset(self.train, self.fold_of_row != fold)

    def test_of(self, fold: int) -> tuple[Any, Any]:
        if self.fold_of_row is None:
            return self.test
        with seeded(0, torch.device("cpu")):  # Random transforms give all cells the same rows.
            return held_out(subset(self.train, self.fold_of_row == fold))

    def run(self, index: int) -> Outcome:
        """The same numbers in any process: one thread, and every random state from the seed."""
        cell = self.cells[index]
        with (
            _TURN,
            threads(1),
            _default_dtype(self.default_dtype),
            seeded(
                cell.seed, choose_device("cpu" if cell.is_on_cpu else None, torch.device("cpu"))
            ),
            redirect_stderr(_WithoutBars(sys.stderr)),
            warnings.catch_warnings(record=True) as caught,
            noting(f"In the sweep's cell {cell}, which was not stored."),
        ):
            warnings.simplefilter("ignore")
            for category in (UserWarning, RuntimeWarning):
                warnings.simplefilter("always", category)
            start = time.perf_counter()
            try:
                outcome = self._judge(self._fit(cell), cell.fold)
            except DivergenceError as error:
                outcome = Outcome(DIVERGED, str(error))
            said = list(dict.fromkeys(str(warning.message) for warning in caught))
            return replace(outcome, seconds=time.perf_counter() - start, warnings=said)

    def _fit(self, cell: Cell) -> Posterior:
        bnn = lift(self.net, cell.prior, self.splits[cell.fold].likelihood)
        train = self.train_of(cell.fold)
        quiet = (
            {"progress": False} if "progress" in inspect.signature(cell.method).parameters else {}
        )
        with _heeding_ctrl_c():
            posterior = cell.method(bnn, train, seed=cell.seed, **quiet | cell.settings)
        if not isinstance(posterior, Posterior):
            raise TypeError(
                f"The method must return a Posterior, got {type(posterior).__name__}. "
                "Wrap other draws in bk.Samples(bnn, weights)."
            )
        if posterior.interrupted:
            raise KeyboardInterrupt  # The sampler caught it, to hand over its draws so far.
        return posterior

    def _judge(self, posterior: Posterior, fold: int) -> Outcome:
        report = diagnose(posterior, self.test_of(fold), self.ood)
        if (scored := report._scored) is None:  # Its draws are not finite.
            return Outcome(DIVERGED, report.reasons[0])
        mixing = report.diagnostics.mixing
        r_hat = mixing.typical_rhat if mixing is not None and mixing.has("r_hat") else math.nan
        rows = score_rows(posterior, scored.prediction, scored.y, self.splits[fold].train_rows)
        return Outcome(
            report.verdict,
            report.reasons[0],
            report.metrics,
            r_hat,
            held_out=rows,
            stopped=posterior.settings.get("stopped"),
            scales=scalar_scales(posterior),
        )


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
    net: nn.Module,
    likelihood: Likelihood,
    train: Any,
    test: Any,
    ood: Any,
    cells: list[Cell],
    folds: int | None = None,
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
                unbound = lift(net, prior, likelihood)
        with noting("The sweep was checking the training data."):
            bnn, rows = bind(unbound, train)
        if folds is None:
            with noting("The sweep was checking the test data."):
                test = held_out(test)
                bind(bnn, test)
        if ood is not None:
            with noting("The sweep was checking the ood data."):
                ood = ood_inputs(ood)
                _try_inputs(bnn, ood)
        job = Job(net, likelihood, train, test, ood, cells, torch.get_default_dtype(), [])
        if folds is not None:
            return _with_folds(job, unbound, *read_targets(rows), folds)
        count = effective_rows(read_targets(rows)[1]) if rows.weighted else len(rows)
        return replace(job, splits=[Split(likelihood, count)])


def _with_folds(job: Job, bnn: BNN, targets: Tensor, weights: Tensor, count: int) -> Job:
    has_classes = job.likelihood.task == "classification"
    fold_of_row = assign_folds(targets, weights, count, job.cells[0].seed, has_classes)
    job, splits = replace(job, fold_of_row=fold_of_row), []
    for fold in range(count):
        kept = torch.from_numpy(fold_of_row != fold)
        with (
            noting(f"The sweep was checking fold {fold}, which is fitted to the other folds."),
            warnings.catch_warnings(action="ignore"),  # The whole data has had them.
        ):
            bind(bind(bnn, job.train_of(fold))[0], job.test_of(fold))
            likelihood = restandardized(job.likelihood, targets[kept], weights[kept])
        splits.append(Split(likelihood, effective_rows(weights[kept])))
    return replace(job, splits=splits)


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
