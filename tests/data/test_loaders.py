"""A DataLoader's sampler, its workers, and its rows as something to predict."""

import os
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, TensorDataset

import bnnkit as bk
from bnnkit.data.sources import open_data
from tests.architectures import with_dropout
from tests.cases.methods import METHODS, each, predicted
from tests.lab import problems

X, Y = torch.rand(12, 4, generator=torch.Generator().manual_seed(0)), torch.arange(12) % 3
ROWS = TensorDataset(X, Y)
forks = pytest.mark.skipif(sys.platform != "linux", reason="forks")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


class Stream(torch_data.IterableDataset):
    def __iter__(self):
        return iter(X)


@pytest.mark.parametrize(
    "sampler",
    [
        torch_data.WeightedRandomSampler(torch.ones(12), 5, replacement=False),
        torch_data.RandomSampler(ROWS, num_samples=5),
        torch_data.RandomSampler(ROWS, num_samples=5, generator=torch.Generator()),
    ],
)
def test_a_random_subset_is_refused(sampler):
    with pytest.raises(ValueError, match=r"another 5 of the 12 rows.*weights"):
        bk.train(bk.lift(nn.Linear(4, 3)), DataLoader(ROWS, 4, sampler=sampler))


def test_a_batch_sampler_that_drops_a_short_batch_keeps_all_rows():
    class Dropping:
        def __iter__(self):
            return iter(torch.randperm(12)[:10].view(2, 5).tolist())

    assert torch.equal(open_data(DataLoader(ROWS, batch_sampler=Dropping()))[0], X)


@each(METHODS)
def test_a_loader_is_predicted_as_its_rows_are(fit):
    posterior = fit(bk.lift(with_dropout()), (X, Y))
    expected = predicted(posterior, X).draws
    for rows in (
        ROWS,
        DataLoader(ROWS, 5, shuffle=True, drop_last=True),
        DataLoader(TensorDataset(X), 5),
        DataLoader(X, 5),
        DataLoader([{"input": x, "label": "?"} for x in X], 5),
        DataLoader(Stream(), 5),
        Stream(),
    ):
        torch.testing.assert_close(predicted(posterior, rows).draws, expected)
    found = predicted(posterior, DataLoader(ROWS, 2, sampler=[7, 2, 4])).draws
    torch.testing.assert_close(found, predicted(posterior, X[[7, 2, 4]]).draws)


def test_an_empty_loader_is_refused():
    posterior = bk.train(bk.lift(nn.Linear(4, 3)), (X, Y), epochs=1)
    with pytest.raises(ValueError, match="no rows"):
        posterior.predict(DataLoader(X[:0]))


class Opened(torch_data.Dataset):
    """It can be read only in a worker that has opened it."""

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.opened[row], self.y[row]


def open_in_worker(log, _):
    dataset = torch_data.get_worker_info().dataset
    dataset.opened = dataset.x
    with log.open("a") as file:
        print(os.getpid(), file=file)


def with_workers(x, y, log):
    options = {"worker_init_fn": partial(open_in_worker, log), "persistent_workers": True}
    return DataLoader(Opened(x, y), 4, num_workers=1, **options)


@forks
def test_workers_are_set_up_and_persist(tmp_path):
    bnn, log = bk.lift(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))), tmp_path / "log"
    options = {"epochs": 20, "batch_size": 4, "seed": 0, "compile": False, "progress": False}
    found = bk.train(bnn, with_workers(X, Y, log), **options)
    assert len(log.read_text().split()) <= 2  # A second serves reads within an epoch.
    torch.testing.assert_close(found.weights, bk.train(bnn, (X, Y), **options).weights)


@forks
def test_workers_run_inside_the_workers_of_a_sweep(tmp_path):
    loader = with_workers(*problems.TRAIN, tmp_path / "log")
    next(iter(loader))
    method = partial(bk.train, epochs=2, batch_size=4, compile=False)
    found = problems.sweep(train=loader, method=method, workers=2)
    assert problems.results(found).equals(problems.results(problems.sweep(method=method)))
