"""The model meets the data once in the driver, so that no mistake waits for the end of a fit."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bnnkit.data import held_out
from bnnkit.data.inputs import as_inputs, check_inputs_finite, map_inputs, slice_rows
from bnnkit.files import PathLike
from bnnkit.lab.job import Job
from bnnkit.lab.plan import Cell
from bnnkit.likelihoods.base import Likelihood
from bnnkit.model import BNN, lift
from bnnkit.model.binding import bind
from bnnkit.model.lifting import check_net
from bnnkit.model.network import copy_of
from bnnkit.report.report import ood_inputs
from bnnkit.runtime import seeded

_TRIAL_ROWS = 2


def prepare_job(
    net: nn.Module, likelihood: Likelihood, train: Any, test: Any, ood: Any, cells: list[Cell]
) -> Job:
    check_net(net)
    net = copy_of(net).cpu()  # Each worker moves it to its own device.
    with seeded(0, torch.device("cpu")), torch.inference_mode(False), torch.no_grad():
        priors = {cell.labels["prior"]: cell.prior for cell in cells}
        for label, prior in reversed(priors.items()):
            with _blaming(f"the prior {label!r}"):
                bnn = lift(net, prior, likelihood)
        with _blaming("the training data"):
            bnn, _ = bind(bnn, train)
        with _blaming("the test data"):
            test = held_out(test)
            bind(bnn, test)
        if ood is not None:
            with _blaming("the ood data"):
                ood = ood_inputs(ood)
                _try_inputs(bnn, ood)
    return Job(net, likelihood, train, test, ood, cells, torch.get_default_dtype())


def writable_folder(path: PathLike, option: str, inner: str = "") -> Path:
    """Tried before the work, so that none is lost to a bad folder."""
    folder = Path(path).expanduser().absolute() / inner
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"{option}{path} is not a writable folder ({error.strerror}).") from None
    return folder


def _try_inputs(bnn: BNN, x: Any) -> None:
    inputs = as_inputs(x, bnn.schema.columns)
    check_inputs_finite(inputs)
    rows = bnn.conversion(inputs)(slice_rows(inputs, 0, _TRIAL_ROWS))
    bnn.network(bnn.net_weights(), map_inputs(Tensor.clone, rows))


@contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"The sweep was checking {culprit}.")
        raise
