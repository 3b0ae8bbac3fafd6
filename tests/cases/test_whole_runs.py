"""Cases that need a run to get somewhere, or the paths that longer runs take by default."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bnnkit as bk
from bnnkit.schedules import Cyclical
from tests.architectures import example
from tests.cases.methods import assert_same, each, only
from tests.devices.methods import QUIET

_RIGID_RANK_ONE = partial(bk.guides.rank1, components=2, prior=bk.priors.Gaussian(0.01))


def _svi(build, bnn, data, **options):
    return bk.svi(build(bnn, **options), data, schedule=Cyclical(1, 30), compile=False, **QUIET)


# The other methods meet the exact posterior of this problem in their own tests.
@each(
    {
        "low rank": partial(_svi, bk.guides.low_rank),
        "rank 1": partial(_svi, _RIGID_RANK_ONE),
        "rank 1 mixture": partial(_svi, _RIGID_RANK_ONE, objective="mixture"),
        "swag": partial(bk.swag, epochs=30, compile=False, **QUIET),
    }
)
def test_a_loaders_batches_count_as_the_whole_data(fit):
    ones, net = torch.ones(100, 1), nn.Linear(1, 1, bias=False)
    nn.init.constant_(net.weight, 0.3)
    bnn = bk.lift(net, bk.priors.Gaussian(0.1), bk.likelihoods.Gaussian(1.0))
    draws = fit(bnn, DataLoader(TensorDataset(ones, ones), 10)).sample(400, seed=0)["weight"]
    # Within one posterior sd. Unscaled batches would give 0.09, and no prior 1.
    assert draws.mean().item() == pytest.approx(0.5, abs=200**-0.5)


@each(only("sgmcmc", "rank 1", "train"))
def test_the_default_path_takes_dicts_and_odd_batches_under_batch_norm(fit, monkeypatch):
    monkeypatch.setattr("bnnkit.gradients.gradient._FEWEST_GRADIENTS", 0)
    net, x, y = example("normalised", rows=5)
    bnn, items = bk.lift(net), [{"x": row, "y": label} for row, label in zip(x, y, strict=True)]
    posterior = fit(bnn, DataLoader(items, 2), compile="auto")
    assert posterior.settings["gradient"] == "traced"
    assert_same(posterior, fit(bnn, (x, y), batch_size=2, compile="auto"), x)


def test_a_noise_that_is_a_point_estimate_does_not_fail_restarts_that_agree():
    x = torch.randn(100, 2)
    y = x[:, 0] + 0.5 * torch.randn(100)
    guide = bk.guides.rank1(bk.lift(nn.Linear(2, 1), likelihood=bk.likelihoods.Gaussian()))
    fit = bk.svi(guide, (x, y), chains=2, schedule=Cyclical(2, 1000, draws=64, burn_in=1), **QUIET)
    assert bk.diagnose(fit, (x[:8], y[:8])).verdict == "converged"
