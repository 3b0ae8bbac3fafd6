import math

import pyro
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import nn

import bnnkit as bk
from tests.architectures import ARCHITECTURES, dense, example


@pytest.fixture(autouse=True)
def _clean_store():
    with pyro.get_param_store().scope():
        yield


def assert_readers_agree(bnn, x, y, num_data):
    trace = pyro.poutine.trace(bnn).get_trace(x, y, num_data=num_data)
    weights = {name: trace.nodes[name]["value"] for name in bnn.sites}
    ours = bnn.log_joint(weights, x, y, num_data=num_data)
    torch.testing.assert_close(ours, trace.log_prob_sum(), rtol=1e-5, atol=0)
    assert not pyro.get_param_store().keys()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_log_joint_equals_the_trace_for_every_net(name):
    net, x, y = example(name)
    prior = bk.priors.Matern() if name == "convolutional" else bk.priors.StudentT()
    assert_readers_agree(bk.lift(net, prior), x, y, num_data=100)


@pytest.mark.parametrize(
    ("likelihood", "outputs", "y"),
    [
        (bk.likelihoods.Bernoulli(), 1, torch.arange(6) % 2),
        (bk.likelihoods.Bernoulli(), 3, torch.eye(6, 3)),
        (bk.likelihoods.Gaussian(0.5), 1, torch.arange(6.0)),
        (bk.likelihoods.Gaussian(), 2, torch.eye(6, 2)),
        (bk.likelihoods.Heteroscedastic(torch.arange(6.0)), 2, torch.arange(6.0)),
    ],
)
def test_log_joint_equals_the_trace_for_every_likelihood(likelihood, outputs, y):
    bnn = bk.lift(nn.Linear(3, outputs), likelihood=likelihood)
    assert_readers_agree(bnn, torch.randn(6, 3), y, num_data=None)


def test_unequal_batches_add_up_to_the_whole():
    net, x, y = example("dense")
    bnn = bk.lift(net)
    weights = bnn.net_weights()
    parts = [
        len(rows) / 12 * bnn.log_joint(weights, x[rows], y[rows], num_data=12)
        for rows in torch.arange(12).split(5)
    ]
    torch.testing.assert_close(sum(parts), bnn.log_joint(weights, x, y))


@pytest.fixture
def normal_mean():
    """Posterior N(2.4, 1 / 5), from a prior N(0, 1) and four observations of 3."""
    layer = nn.Linear(1, 1, bias=False)
    bnn = bk.lift(layer, bk.priors.Gaussian(1.0), bk.likelihoods.Gaussian(1.0))
    return bnn, torch.ones(4, 1), torch.full((4,), 3.0)


def test_stock_nuts_finds_the_posterior(normal_mean):
    bnn, x, y = normal_mean
    mcmc = MCMC(NUTS(bnn), num_samples=300, warmup_steps=50, disable_progbar=True)
    mcmc.run(x, y)
    draws = bk.Samples(bnn, mcmc.get_samples(group_by_chain=True)).weights["weight"]
    ess = mcmc.diagnostics()["weight"]["n_eff"].item()
    assert abs(draws.mean() - 2.4) < 4 * math.sqrt(0.2 / ess)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_stock_nuts_can_use_the_jit(normal_mean):
    bnn, x, y = normal_mean
    kernel = NUTS(bnn, jit_compile=True, ignore_jit_warnings=True)
    kernel.setup(1, x, y)
    for value in (0.5, -2.0):
        weights = {"weight": torch.full((1, 1), value)}
        torch.testing.assert_close(kernel.potential_fn(weights), -bnn.log_joint(weights, x, y))


def test_stock_svi_finds_the_posterior(normal_mean):
    bnn, x, y = normal_mean
    guide = AutoNormal(bnn)
    optimiser = pyro.optim.ClippedAdam({"lr": 0.3, "lrd": 0.985, "clip_norm": 1e3})
    svi = SVI(bnn, guide, optimiser, Trace_ELBO(8, max_plate_nesting=1, vectorize_particles=True))
    for _ in range(250):
        svi.step(x, y)
    # The last iterate averages some 50 steps of 8 draws each.
    assert abs(guide.median()["weight"] - 2.4) < 4 * math.sqrt(0.2 / 400)


@pytest.mark.parametrize("parallel", [False, True])
def test_stock_predictive_runs(parallel):
    bnn, x = bk.lift(dense()), torch.randn(7, 4)
    samples = bk.Samples(bnn, {name: site.sample((2, 3)) for name, site in bnn.sites.items()})
    sites = ("obs", "_RETURN")
    drawn = Predictive(bnn, samples.to_pyro(), return_sites=sites, parallel=parallel)(x)
    assert drawn["obs"].shape == (6, 7)
    torch.testing.assert_close(drawn["_RETURN"], samples.predict(x).draws)
    assert Predictive(bnn, num_samples=5, parallel=parallel)(x)["obs"].shape == (5, 7)
