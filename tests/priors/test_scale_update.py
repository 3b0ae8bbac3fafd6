"""The centred update of latent scales, against quadrature of their law given the weights."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import bnnkit as bk
from bnnkit.mcmc.adaptation.scales import ScaleUpdate
from bnnkit.priors import Gaussian, Hierarchical, Horseshoe, Laplace, Matern, StudentT
from bnnkit.run.context import start_run
from tests.oracles import STANDARD_ERRORS

CHAINS = 3000


@pytest.mark.parametrize("temperature", [1.0, 0.3])
def test_the_scales_reach_their_law_given_the_weights(temperature):
    net = nn.Linear(2, 3, bias=False).double()
    w = torch.tensor([[2.0, 0.1], [-3.0, 0.2], [0.5, -0.05]]).double()
    prior = Hierarchical(StudentT(4, scale=0.5, center="net"), per="input", log_gain_std=0.8)
    # The common log gain along the first axis, and an input's own along the second.
    grid = np.linspace(-9, 9, 361)
    total = grid[:, None] + grid
    hyperprior = stats.halfcauchy.logpdf(np.exp(grid)) + grid
    columns = [
        np.exp(
            (stats.t.logpdf(column / np.exp(total)[..., None], 4, scale=0.5).sum(-1) + hyperprior)
            / temperature
            - len(column) * total
        )
        for column in w.numpy().T
    ]
    common = np.exp(stats.norm.logpdf(grid, scale=0.8) / temperature)
    common *= columns[0].sum(1) * columns[1].sum(1)
    laws = [common, *((common / column.sum(1)) @ column for column in columns)]

    with start_run(bk.lift(net, prior), (torch.randn(6, 2), torch.arange(6) % 3), seed=0) as run:
        position = torch.zeros(CHAINS, run.layout.size).double()
        run.layout.views(position)["weight"].copy_(net.weight + w)
        update = ScaleUpdate(run, temperature)
        for _ in range(80):
            update(position)
        weights = run.layout.views(run.weights_at(position))["weight"]
    torch.testing.assert_close(weights, (net.weight + w).expand_as(weights))
    for draws, law in zip(position[:, 6:].T.numpy(), laws, strict=True):
        law = law / law.sum()
        for power in (1, 2):
            mean = law @ grid**power
            error = math.sqrt(law @ (grid**power - mean) ** 2 / CHAINS)
            assert abs((draws**power).mean() - mean) < STANDARD_ERRORS * error


@pytest.mark.parametrize(
    "prior",
    [
        bk.priors.Auto(),
        Horseshoe(),
        Hierarchical(Laplace(), "input"),
        Hierarchical(Matern()),
        Matern(2.5, None),
        Hierarchical(Matern(lengthscale=None), "input"),
    ],
    ids=repr,
)
def test_it_keeps_the_prior_and_the_weights_of_a_whole_net(prior):
    net = nn.Sequential(nn.Conv1d(2, 3, 2), nn.LayerNorm(2), nn.Flatten(), nn.Linear(6, 2))
    data = torch.randn(4, 2, 3), torch.arange(4) % 2
    with start_run(bk.lift(net.double(), prior), data, seed=0) as run:
        sites = run.bnn.sites
        start = run.layout.flatten({name: site.sample((CHAINS,)) for name, site in sites.items()})
        position, update = start.clone(), ScaleUpdate(run, 1.0)
        for _ in range(10):
            update(position)
        before, after = (run.layout.views(run.weights_at(each)) for each in (start, position))
        assert (position != start).any(1).all()
        for name, site in sites.items():
            if name in run.bnn.net_sites:
                torch.testing.assert_close(after[name], before[name])
            else:
                moved, fresh = (
                    u.view(CHAINS, -1)[:, 0] for u in (after[name], site.sample((CHAINS,)))
                )
                assert stats.ks_2samp(moved, fresh).pvalue > 1e-5


def test_a_scale_mixes_where_the_data_pin_the_weights():
    x = torch.randn(200, 4).double()
    w = torch.tensor([2.0, -1.0, 3.0, 0.5]).double()
    prior, noise = Hierarchical(Gaussian(1.0), log_gain_std=1.0), bk.likelihoods.Gaussian(1e-3)
    net = nn.Linear(4, 1, bias=False).double()
    net.weight.data.copy_(w)
    options = {"schedule": bk.schedules.Cyclical(14, 100, burn_in=4), "init": "net", "chains": 100}
    samples = bk.sgmcmc(bk.lift(net, prior, noise), (x, x @ w), seed=0, progress=False, **options)
    u = np.linspace(-3, 5, 801)
    law = np.exp(-(u**2) / 2 - 4 * u - float(w @ w) * np.exp(-2 * u) / 2)
    law /= law.sum()
    mean, sd = law @ u, math.sqrt(law @ (u - law @ u) ** 2)
    z = (samples.weights["weight.log_gain"][:, -1] - mean) / sd
    assert abs(z.mean()) < STANDARD_ERRORS / 10
    assert abs(z.std() - 1) < STANDARD_ERRORS / 10
