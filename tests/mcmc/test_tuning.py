"""The sampler with no settings, on problems that it was not told about."""

import contextlib
import itertools

import pytest
import torch
from scipy import stats
from torch import nn

import bnnkit as bk
from bnnkit.mcmc.adaptation import tuning
from bnnkit.mcmc.integrator import Integrator
from bnnkit.mcmc.linear.integrator import WhitenedIntegrator
from bnnkit.schedules import Cyclical
from tests.architectures import example
from tests.oracles import assert_gaussian, coefficients, linear_regression

QUIET = {"seed": 0, "progress": False}


@pytest.mark.filterwarnings("ignore:The net fits poorly", "ignore:The inputs are not scaled")
@pytest.mark.parametrize("batch_size", [None, 32])
@pytest.mark.parametrize(("x_scale", "y_scale"), [(100, 1), (0.01, 1), (1, 100), (1, 0.01)])
def test_badly_scaled_data_does_not_diverge(x_scale, y_scale, batch_size):
    x = torch.randn(100, 3)
    y = y_scale * (x[:, 0].sin() + 0.3 * torch.randn(100))
    bnn = bk.lift(bk.nets.fcnn(3, 1, width=10, depth=2), likelihood=bk.likelihoods.Gaussian())
    schedule = Cyclical(6, 2000, burn_in=3)
    samples = bk.sgmcmc(bnn, (x_scale * x, y), schedule=schedule, batch_size=batch_size, **QUIET)
    # No worse than the net that predicts zero, and no better than the noise allows.
    noise = samples.weights["log_noise"].exp().median()
    assert 0.2 * y_scale < noise < 1.2 * y.square().mean().sqrt()


def test_targets_out_of_the_nets_reach_are_not_explained_away_in_silence():
    """The chains agree on a noise as large as the targets, so the report finds nothing."""
    x = torch.randn(100, 3)
    y = 1e6 + 1e4 * (x[:, 0] + 0.1 * torch.randn(100))

    def run(**options):
        bnn = bk.lift(nn.Linear(3, 1), likelihood=bk.likelihoods.Gaussian(**options))
        return bk.sgmcmc(bnn, (x, y), schedule=Cyclical(6, 100), **QUIET)

    with pytest.warns(UserWarning, match=r"error is 1e\+06.*standardize=y_train"):
        run()
    assert (run(standardize=y).predict(x).mean.flatten() - y).std() < 2e3


def test_tensors_of_very_different_scales_each_get_their_own_mass():
    x, y = 100 * torch.randn(50, 1), torch.randn(50)
    x -= x.mean()
    bnn = bk.lift(nn.Linear(1, 1), bk.priors.Gaussian(1.0), bk.likelihoods.Gaussian(1.0))
    mass = bk.sgmcmc(bnn, (x, y), chains=100, schedule=Cyclical(4, 500, burn_in=3), **QUIET)
    expected = (x.square().sum().item() + 1) / 51  # the ratio of the precisions
    found = mass.settings["mass"]["weight"] / mass.settings["mass"]["bias"]
    assert found == pytest.approx(expected, rel=0.4)  # four errors of a variance over 200 draws


def test_what_was_chosen_can_be_passed_back_in():
    bnn, data, mean, covariance = linear_regression()
    options = {"chains": 100, "schedule": Cyclical(22, 300, burn_in=2), **QUIET}
    first = bk.sgmcmc(bnn.float(), data, **options).settings
    chosen = {key: first[key] for key in ("lr", "momentum", "mass", "refresh", "batch_size")}
    again = bk.sgmcmc(bnn, data, **chosen, **options)
    assert {key: again.settings[key] for key in chosen} == chosen
    assert_gaussian(coefficients(again.weights), mean, covariance)


def test_a_chain_that_blows_up_goes_back_with_a_smaller_step(monkeypatch):
    step_size = tuning.Tuner.step_size
    monkeypatch.setattr(tuning.Tuner, "step_size", lambda *args: 12 * step_size(*args))
    bnn, data, mean, covariance = linear_regression()
    samples = bk.sgmcmc(bnn.float(), data, chains=50, schedule=Cyclical(24, 500), **QUIET)
    assert samples.settings["retries"] >= 2
    assert_gaussian(coefficients(samples.weights), mean, covariance, most_error=0.3)


@pytest.mark.parametrize("lr", [None, 0.01])
def test_noise_that_runs_away_after_the_burn_in_never_reaches_a_draw(lr, monkeypatch):
    advance, thrown = Integrator.advance, []

    def throw_once(self, *args):
        values = advance(self, *args)
        if self.state.steps > 1500 and not thrown:
            thrown.append(self.position[0, -1].add_(100))  # The potential stays finite.
        return values

    monkeypatch.setattr(Integrator, "advance", throw_once)
    bnn = bk.lift(nn.Linear(2, 1), likelihood=bk.likelihoods.Gaussian())
    data, schedule = (torch.randn(50, 2), torch.randn(50)), Cyclical(10, 200)
    with pytest.raises(bk.DivergenceError, match="noise") if lr else contextlib.nullcontext():
        samples = bk.sgmcmc(bnn, data, schedule=schedule, lr=lr, **QUIET)
        assert samples.settings["retries"] == 1
        assert samples.weights["log_noise"].max() < 1


def test_metropolis_refuses_a_potential_that_depends_on_the_batch():
    net, *data = example("normalised")
    with pytest.raises(ValueError, match="BatchNorm"):
        bk.sgmcmc(bk.lift(net), data, metropolis=True, **QUIET)


def test_simulation_based_calibration_gives_uniform_ranks():
    """Given data from a prior draw, that draw is one more posterior draw (Talts et al., 2018)."""
    net = bk.nets.fcnn(1, 1, width=3, depth=2, activation="tanh")
    bnn = bk.lift(net, bk.priors.Gaussian(1.0), bk.likelihoods.Gaussian(0.3))
    x, probe, ranks = torch.linspace(-2, 2, 10)[:, None], torch.tensor([[0.3], [3.0]]), []
    options = {"chains": 9, "schedule": Cyclical(2, 600, burn_in=1), "progress": False}
    for seed in range(60):
        truth = bk.Samples(bnn, {name: site.sample((1, 1)) for name, site in bnn.sites.items()})
        y = truth.predict(x).mean + 0.3 * torch.randn(10, 1)
        drawn, true = (
            torch.cat([s.predict(probe).draws[..., 0], s.log_likelihood((x, y)), s.log_prior()], 1)
            for s in (bk.sgmcmc(bnn, (x, y), seed=seed, **options), truth)
        )
        ranks.append((drawn < true).sum(0))
    for quantity in torch.stack(ranks).T:
        assert stats.chisquare((quantity // 2).bincount(minlength=5)).pvalue > 1e-3


@pytest.mark.parametrize("seed", range(6))
def test_no_chain_is_thrown_out_of_a_precise_fit(seed):
    rows, noise = 60, 0.01
    x = torch.randn(rows, 4)
    y = x[:, 0] + noise * torch.randn(rows)
    bnn = bk.lift(nn.Linear(4, 1), likelihood=bk.likelihoods.Gaussian(standardize=y))
    schedule = Cyclical(8, 1000, burn_in=5)
    samples = bk.sgmcmc(bnn, (x, y), schedule=schedule, seed=seed, progress=False)
    # The data's own noise and the posterior each spread the log by 1 / sqrt(2 rows).
    assert (samples.weights["log_noise"].exp() / noise).log().abs().max() < 5 / rows**0.5


@pytest.mark.parametrize("seed", [0, 2])
def test_a_chain_thrown_into_heavy_tails_goes_back(seed):
    torch.manual_seed(0)
    x = torch.cat([torch.rand(20, 1) * 1.2 - 2, torch.rand(20, 1) * 1.2 + 0.8])
    y = torch.sin(2 * x) + 0.15 * torch.randn_like(x)
    net = bk.nets.fcnn(1, 1, width=20, depth=2, activation="tanh")
    bnn = bk.lift(net, bk.priors.StudentT(df=3), bk.likelihoods.Gaussian(0.15))
    samples = bk.sgmcmc(bnn, (x, y), seed=seed, progress=False)
    # Thrown chains give an sd of 30 or more beyond the data, and the posterior has about 0.8.
    assert samples.predict(torch.linspace(-3.5, 3.5, 50)[:, None]).std.max() < 5


def test_a_fall_early_in_a_block_of_a_linear_net_is_not_forgotten(monkeypatch):
    """Such a net takes a block in parts, with an update of the scales between them."""
    advance, calls = WhitenedIntegrator.advance, itertools.count()

    def falling_once(*args):
        values = advance(*args)
        if next(calls) == 30:
            values[-1] -= 1e4
        return values

    torch.manual_seed(0)
    x = torch.randn(50, 3)
    y = x[:, :1] + 0.3 * torch.randn(50, 1)
    bnn = bk.lift(nn.Linear(3, 1), bk.priors.Auto(), bk.likelihoods.Gaussian(0.3))
    options = QUIET | {"schedule": Cyclical(4, 400, burn_in=1)}
    assert bk.sgmcmc(bnn, (x, y), **options).settings["retries"] == 0
    monkeypatch.setattr(WhitenedIntegrator, "advance", falling_once)
    assert bk.sgmcmc(bnn, (x, y), **options).settings["retries"] == 1
