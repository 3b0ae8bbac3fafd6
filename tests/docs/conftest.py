"""What the examples take for granted: a net, data and results, under their usual names."""

import copy
import math
from collections import OrderedDict
from types import SimpleNamespace

import matplotlib.pyplot as plt
import pandas as pd
import pyro
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bnnkit as bk
from tests.docs.small import few_digits, shrink


def _classification():
    train, test = (x, y), (x_test, y_test) = few_digits()
    layers = {
        "conv1": nn.Conv2d(1, 2, 3, stride=2),
        "flatten": nn.Flatten(),
        "dense1": nn.Linear(18, 8),
        "tanh": nn.Tanh(),
        "dropout": nn.Dropout(0.1),
        "head": nn.Linear(8, 10),
    }
    bnn = bk.lift(nn.Sequential(OrderedDict(layers)))
    trained = bk.train(bnn, train, members=2, seed=0, progress=False)
    samples = bk.sgmcmc(bnn, train, seed=0, progress=False)
    prediction = samples.predict(x_test)
    cal = bk.calibration.temperature(prediction, y_test)
    net, guide = trained.net(0), bk.guides.mean_field(bnn)
    collector = bk.SWAGCollector(bnn)
    for member in range(2):
        collector.add(trained.net(member))
    priors = {"Gaussian": bk.priors.Gaussian(), "Laplace": bk.priors.Laplace()}
    study = bk.sweep(net, train, test, priors=priors, method=bk.train, repeats=1, progress=False)
    return {
        "train": train,
        "data": train,
        "test": test,
        **dict.fromkeys(["x", "x_train", "x_batch"], x),
        **dict.fromkeys(["y", "y_train", "y_batch"], y),
        **dict.fromkeys(["x_test", "x_val"], x_test),
        **dict.fromkeys(["y_test", "y_val"], y_test),
        "x_other": 1 - x_test,
        **dict.fromkeys(["net", "trained_net"], net),
        "net_with_softmax": nn.Sequential(net, nn.Softmax(1)),
        "train_one_epoch": lambda net: net.head.weight.data.add_(0.01 * torch.randn(10, 8)),
        "bnn": bnn,
        "trained": trained,
        **dict.fromkeys(["samples", "posterior"], samples),
        "mcmc": SimpleNamespace(get_samples=lambda group_by_chain: samples.weights),
        **dict.fromkeys(["prediction", "before"], prediction),
        "after": cal(prediction),
        "cal": cal,
        **dict.fromkeys(["probs", "probs_val", "probs_test"], prediction.probs),
        "guide": guide,
        "optimiser": pyro.optim.Adam({"lr": 0.01}),
        "fit": bk.svi(guide, train, seed=0, progress=False),
        "collector": collector,
        "report": bk.diagnose(samples, test),
        "study": study,
    }


def _regression():
    x = torch.linspace(-1, 1, 20)[:, None]
    y = x[:, 0] + 0.3 * torch.randn(20)
    net = nn.Linear(1, 1)
    bnn = bk.lift(net, likelihood=bk.likelihoods.Gaussian(0.3))
    return {
        **dict.fromkeys(["x", "x_train", "x_test", "grid"], x),
        **dict.fromkeys(["y", "y_train", "y_test"], y),
        "net": net,
        "bnn": bnn,
        "samples": bk.sgmcmc(bnn, (x, y), seed=0, progress=False),
    }


def _table():
    size = torch.linspace(-1, 1, 40)
    frame = pd.DataFrame({"size": size, "kind": ["flat", "house"] * 20})
    return {"frame": frame, "target": pd.Series(size + 0.3 * torch.randn(40))}


@pytest.fixture(scope="session")
def _scenes():
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        torch.manual_seed(0)
        return {"classification": _classification(), "regression": _regression()}


@pytest.fixture
def scene(_scenes, monkeypatch, tmp_path):
    """Gives the names for an example of one task, which then runs small in an empty folder."""
    shrink(monkeypatch)
    monkeypatch.chdir(tmp_path)
    modules = {"bk": bk, "torch": torch, "nn": nn, "F": F, "pyro": pyro, "pd": pd, "math": math}

    def names(task="classification"):
        own = _scenes[task]
        return modules | _table() | own | {"net": copy.deepcopy(own["net"])}

    yield names
    plt.close("all")
    pyro.clear_param_store()
