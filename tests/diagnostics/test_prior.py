"""The warning about a prior that is too narrow, and the inferred scales in the report."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import bnnkit as bk
from bnnkit.diagnostics.prior import check_prior
from bnnkit.priors import Auto, Gaussian, Laplace, Matern, StudentT


def prior_draw(bnn, gain=1.0):
    """Under data from the prior, one posterior draw is such a draw: the worst case for a check."""
    return bk.Samples(bnn, {n: gain * site.sample((1, 1)) for n, site in bnn.sites.items()})


@pytest.mark.parametrize("prior", [Gaussian(), Laplace(), StudentT(), Matern()], ids=repr)
def test_draws_of_the_prior_rarely_warn_and_wider_ones_do(prior):
    bnn = bk.lift(nn.Sequential(nn.Conv1d(4, 8, 3), nn.Flatten(), nn.Linear(8, 2)), prior)
    # At the stated 2%, more than 12 of 200 has a chance of 2 in 10,000.
    assert sum(bool(list(check_prior(prior_draw(bnn)))) for _ in range(200)) <= 12
    assert all(list(check_prior(prior_draw(bnn, gain=4.0))) for _ in range(10))


def test_heat_is_not_blamed_on_the_prior():
    samples = prior_draw(bk.lift(nn.Linear(50, 20, bias=False)), gain=2.0)
    assert list(check_prior(samples))
    samples.stats["kinetic_temperature"] = torch.full((1, 1, 1), 4.0)
    assert not list(check_prior(samples))


@pytest.mark.parametrize(("std", "is_warned"), [(0.05, True), (1.0, False)])
def test_a_report_names_the_tensor_and_auto(std, is_warned):
    x = torch.randn(200, 6)
    y = x @ torch.randn(6) + torch.randn(200)
    bnn = bk.lift(nn.Linear(6, 1), Gaussian(std), bk.likelihoods.Gaussian(1.0))
    samples = bk.sgmcmc(bnn, (x, y), schedule=bk.schedules.Cyclical(6, 60), seed=0, progress=False)
    report = bk.diagnose(samples, (x, y))
    found = [text for text in report.warnings if "'weight'" in text and "priors.Auto()" in text]
    assert bool(found) == is_warned
    assert report.relevance is None


def test_the_report_ranks_the_inputs_whatever_their_units(tmp_path):
    values = np.random.default_rng(0).normal(size=(150, 5))
    y = 2 * values[:, 3] - values[:, 1] + 0.3 * np.random.default_rng(1).normal(size=150)
    x = pd.DataFrame(values * [1, 0.3, 0, 3, 1], columns=["a", "b", "constant", "<d>", "e"])
    bnn = bk.lift(nn.Linear(5, 1), Auto(), bk.likelihoods.Gaussian(0.3))
    samples = bk.sgmcmc(bnn, (x, y), schedule=bk.schedules.Cyclical(8, 200), seed=0, progress=False)
    report = bk.diagnose(samples, (x, y))
    assert report.relevance.index[[0, 1, -1]].tolist() == ["<d>", "b", "constant"]
    # Each effect is known to 0.3 / sqrt(150), and the sd of each column to what is computed here.
    assert report.relevance["b"] == pytest.approx(
        values[:, 1].std() / values[:, 3].std() / 2, abs=0.06
    )
    assert "Most relevant inputs: <d> (1), b" in str(report)
    report.save(tmp_path / "report.json")
    gain = json.loads((tmp_path / "report.json").read_text())["gains"]["bias"]
    assert gain["median"] == pytest.approx(np.exp(np.median(samples.weights["bias.log_gain"])))
    report.save(tmp_path / "report.html")
    assert "&lt;d&gt;" in (tmp_path / "report.html").read_text()


def test_hidden_units_are_not_ranked_as_inputs():
    class HeadFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.body = nn.Linear(4, 1), nn.Linear(4, 4)

        def forward(self, x):
            return self.head(self.body(x).tanh())

    bnn = bk.lift(HeadFirst(), Auto(), bk.likelihoods.Gaussian(0.3))
    draws = {name: torch.randn(2, 4, *site.shape) for name, site in bnn.sites.items()}
    report = bk.diagnose(bk.Samples(bnn, draws), (torch.randn(20, 4), torch.randn(20)))
    assert "head.weight.log_input_gain" in bnn.sites
    assert report.relevance is None
