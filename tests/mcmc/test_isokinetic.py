"""The isokinetic sampler against known posteriors, and when a call gets it."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import bnnkit as bk
from bnnkit.mcmc.samplers import isokinetic
from bnnkit.schedules import Constant, Cyclical
from tests.oracles import assert_gaussian, assert_mean_is, coefficients, linear_regression

QUIET = {"sampler": "isokinetic", "seed": 0, "progress": False}


def small_net(prior, rows=30, outputs=1):
    x = torch.randn(rows, 3)
    y = x[:, 0].sin() + 0.3 * torch.randn(rows)
    net = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, outputs))
    kind = bk.likelihoods.Gaussian if outputs == 1 else bk.likelihoods.Heteroscedastic
    return bk.lift(net, prior, kind()), (x, y)


@pytest.mark.parametrize(
    ("path", "schedule", "temperature"),
    [
        ("C++ kernel", Cyclical(43, 60, burn_in=3), 1.0),
        ("C++ kernel", Cyclical(43, 60, burn_in=3), 0.1),
        ("C++ kernel", Constant(3000, draws=40), 1.0),
        ("traced", Cyclical(21, 25, burn_in=1), 0.1),
    ],
)
def test_linear_regression(path, schedule, temperature):
    bnn, data, mean, covariance = linear_regression()
    bnn = bnn.double() if path == "traced" else bnn.float()
    samples = bk.sgmcmc(bnn, data, chains=80, schedule=schedule, temperature=temperature, **QUIET)
    assert samples.settings["gradient"] == path
    assert_gaussian(coefficients(samples.weights), mean, temperature * covariance, 0.25)


def test_a_flat_likelihood_gives_a_heavy_tailed_prior():
    prior, noise = bk.priors.StudentT(std=0.5), bk.likelihoods.Gaussian(1.0)
    bnn = bk.lift(nn.Linear(200, 1, bias=False), prior, noise)
    data = torch.zeros(4, 200), torch.zeros(4)
    samples = bk.sgmcmc(bnn, data, chains=8, schedule=Cyclical(8, 400, burn_in=1), **QUIET)
    draws = samples.weights["weight"].squeeze(2).transpose(1, 2).flatten(0, 1)
    levels = np.array([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98])
    below = draws.unsqueeze(-1) < torch.from_numpy(stats.t.ppf(levels, 3, scale=0.5 / math.sqrt(3)))
    assert_mean_is(below, levels, np.sqrt(levels * (1 - levels)), most_error=0.03)


def test_the_scales_and_predictions_of_a_net_match_importance_sampling():
    """Five rows leave the posterior so near the prior that a million of its draws are an oracle."""
    x, y = torch.randn(5, 2), torch.tensor([2.0, 1.5, 3.0, 0.5, 2.5])
    net = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Tanh(), nn.Linear(2, 1))
    bnn = bk.lift(net, bk.priors.Auto(std=1.0), bk.likelihoods.Gaussian(1.0))

    def quantities(w):
        hidden = (x @ w["0.weight"].mT).tanh()
        outputs = (hidden @ w["2.weight"].mT).squeeze(-1) + w["2.bias"]
        gains = [w[f"{name}.log_gain"][..., None] for name in ("0.weight", "2.weight", "2.bias")]
        return torch.cat([outputs, *gains, w["0.weight.log_input_gain"]], dim=-1)

    count, rng = 10**6, np.random.default_rng(0)
    prior = {"0.weight.log_input_gain": np.log(np.abs(rng.standard_cauchy((count, 2))))}
    for name, tensor in net.named_parameters():
        prior[f"{name}.log_gain"] = gain = rng.standard_normal(count)
        z = rng.standard_t(3, (count, *tensor.shape)) / math.sqrt(3)
        prior[name] = z * np.exp(gain).reshape(-1, *[1] * tensor.ndim)
    prior["0.weight"] *= np.exp(prior["0.weight.log_input_gain"])[:, None]
    values = quantities({name: torch.from_numpy(w).float() for name, w in prior.items()}).double()
    weights = (-0.5 * (values[:, :5] - y).square().sum(1)).softmax(0)
    assert 1 / weights.square().sum() > 20_000
    mean = weights @ values
    sd = (weights @ (values - mean).square()).sqrt()

    schedule = Cyclical(42, 150, burn_in=2)
    samples = bk.sgmcmc(bnn, (x, y), chains=60, schedule=schedule, seed=0, progress=False)
    assert samples.settings["sampler"] == "isokinetic"
    z = (quantities(samples.weights) - mean) / sd
    assert_mean_is(z, 0.0, 1.0, most_error=0.25)
    squares = ((values - mean) / sd).square()
    assert_mean_is(z.square(), 1.0, (weights @ (squares - 1).square()).sqrt(), most_error=0.6)


@pytest.mark.parametrize(("prior", "outputs"), [(bk.priors.Auto(), 2), (bk.priors.Horseshoe(), 1)])
def test_the_kernel_takes_the_steps_of_torch(prior, outputs):
    compared = []

    class Both(isokinetic.Isokinetic):
        def advance(self, block):
            if not block.windows and not compared:
                state = self.state
                moving = self.target.position, state.velocity, state.squared_force
                before, factors = [each.clone() for each in moving], [1.0, 0.5, 1.0]
                expected = *self._steps(factors, 1.0), *(each.clone() for each in moving)
                for each, old in zip(moving, before, strict=True):
                    each.copy_(old)
                buffers = state.scale, state.basis.state.vectors, state.step_size, moving[2]
                constants = 1.0, self.target.temperature, self._largest_error
                found = self.target.kernel.isokinetic(
                    factors, constants, state.basis.layers, 0, state.velocity, *buffers
                )
                compared.append(((*found, *(each.clone() for each in moving)), expected))
                assert (moving[0] - before[0]).abs().max() > 0.01
            return super().advance(block)

    bnn, data = small_net(prior, outputs=outputs)
    options = QUIET | {"sampler": Both, "temperature": 0.7, "compile": True}
    bk.sgmcmc(bnn, data, schedule=Cyclical(1, 5), **options)
    torch.testing.assert_close(*compared[0], rtol=2e-3, atol=2e-4)


def test_short_steps_do_not_mislead_the_tuning():
    """A step that grew in the tail of a cycle would be undone all through the next."""
    bnn, data = small_net(bk.priors.Auto(), rows=200)
    largest = []

    class Watched(isokinetic.Isokinetic):
        def adapt(self, block):
            if not block.steps[0].burning_in:
                largest.append(self._variance)
            super().adapt(block)

    bk.sgmcmc(bnn, data, schedule=Cyclical(6, 2000, burn_in=1), **QUIET | {"sampler": Watched})
    all_undone = 30**2 * 0.1 / sum(site.size for site in bnn.sites.values())
    assert torch.stack(largest).mean() < 0.01 * all_undone


def test_long_steps_have_the_bias_that_is_recorded_and_never_converge(monkeypatch):
    monkeypatch.setattr(isokinetic, "_ERROR_IF_CONSTANT", 0.2)
    bnn = bk.lift(nn.Linear(200, 1, bias=False), bk.priors.Gaussian(1), bk.likelihoods.Gaussian(1))
    data = torch.zeros(4, 200), torch.zeros(4)
    samples = bk.sgmcmc(bnn, data, schedule=Constant(1500, draws=40), **QUIET)
    bias, recorded = samples.weights["weight"].var() - 1, samples.stats["step_inflation"].mean()
    assert 0.5 < bias / recorded < 2
    report = bk.diagnose(samples, (torch.randn(8, 200), torch.randn(8)))
    assert report.verdict == "not converged"
    assert any("The step size is too large" in reason for reason in report.reasons)


def test_a_checkpoint_goes_on_as_if_never_stopped(tmp_path):
    bnn, data = small_net(bk.priors.Auto())
    options = {"schedule": Cyclical(4, 250, burn_in=1), "compile": True, **QUIET}
    whole = bk.sgmcmc(bnn, data, **options)
    bk.sgmcmc(bnn, data, cycles=2, checkpoint=tmp_path / "run.safetensors", **options)
    resumed = bk.sgmcmc(bnn, data, checkpoint=tmp_path / "run.safetensors", **options)
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("prior", "options", "expected"),
    [
        (bk.priors.Auto(), {}, "isokinetic"),
        (bk.priors.Horseshoe(), {}, "isokinetic"),
        (bk.priors.Gaussian(), {}, None),
        (bk.priors.Hierarchical(bk.priors.Gaussian()), {}, None),
        (bk.priors.Auto(), {"lr": 1e-4}, None),
        (bk.priors.Auto(), {"momentum": 0.9}, None),
        (bk.priors.Auto(), {"metropolis": True}, None),
        (bk.priors.Auto(), {"batch_size": 10}, None),
    ],
)
def test_auto_keeps_langevin_for_its_options_and_for_fixed_scales(prior, options, expected):
    bnn, data = small_net(prior)
    options |= {"schedule": Cyclical(2, 3), "compile": True, "progress": False}
    samples = bk.sgmcmc(bnn, data, **options)
    assert samples.settings.get("sampler") == expected
    assert ("kinetic_temperature" in samples.stats) == (expected is None)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"lr": 0.1}, "cannot take 'lr'"), ({"batch_size": 10}, "all 30 rows in each step")],
)
def test_what_it_cannot_do_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        bk.sgmcmc(*small_net(bk.priors.Auto()), **options, **QUIET)
