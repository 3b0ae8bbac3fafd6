"""Faults planted in real runs of the sampler. Each must be named first, and healthy runs pass."""

import base64
import json
import re

import pytest
import torch
from torch import nn

import bnnkit as bk
from bnnkit.mcmc.chains import Chains
from bnnkit.mcmc.integrator import Integrator
from bnnkit.schedules import Constant, Cyclical

NOISE_SD = 0.3


def rows(count=200, features=20, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, noise = torch.randn(count, features + 1, generator=generator).split(features, 1)
    return x, x.sum(1) / features**0.5 + NOISE_SD * noise[:, 0]


def linear(features=20, std=NOISE_SD):
    net = nn.Linear(features, 1, bias=False)
    return bk.lift(net, bk.priors.Gaussian(1.0), bk.likelihoods.Gaussian(std=std))


def sample(bnn=None, data=None, **options):
    options = {"schedule": Cyclical(30, 100), "batch_size": None, "seed": 0} | options
    return bk.sgmcmc(bnn or linear(), data or rows(), progress=False, compile=True, **options)


def diagnose(samples, data=None):
    x, y = data or rows()
    return bk.diagnose(samples, (x[:10], y[:10]))


def assert_blames(report, start, setting):
    assert report.verdict == "not converged"
    assert report.reasons[0].startswith(start), report.reasons
    assert setting in report.reasons[0]


@pytest.mark.parametrize("batch_size", [None, 25])
def test_healthy_runs_pass(batch_size):
    reports = [diagnose(sample(batch_size=batch_size, seed=seed)) for seed in range(3)]
    assert [report.verdict for report in reports] == ["converged"] * 3
    assert "reach equilibrium before each draw" in reports[0].reasons[-1]


def test_a_step_too_long_and_the_inflation_that_it_causes():
    x, _ = rows()
    precision = x.T @ x / NOISE_SD**2 + torch.eye(20)
    curvatures, directions = torch.linalg.eigh(precision)
    lr = float(2 / curvatures[-1] * len(x))  # h² λ = 2 doubles the stiffest variance.
    samples = sample(lr=lr, mass=1.0, momentum=0.5, schedule=Constant(3000, draws=100))
    report = diagnose(samples)
    assert_blames(report, "The step size is too large", "Lower lr")
    # Power iteration approaches the largest curvature from below.
    assert 0.75 < report.diagnostics.dynamics.inflation < 1.01
    variance = (samples.weights["weight"] @ directions[:, -1]).var() * curvatures[-1]
    assert variance == pytest.approx(2, rel=4 * (2 / 400) ** 0.5)
    assert report.diagnostics.temperatures.table.loc["kinetic", "ok"].all()  # It is blind to this.


def test_a_step_too_short():
    assert_blames(diagnose(sample(lr=1e-6, mass=1.0)), "The step size is too small", "Raise lr")


def test_a_short_step_that_does_no_harm_passes():
    report = diagnose(sample(lr=1e-3, mass=1.0, schedule=Cyclical(30, 600)))
    assert report.diagnostics.dynamics.headroom > 30
    assert report.verdict == "converged"


@pytest.mark.parametrize("temperature", [1.0, 0.1])
def test_heating_by_minibatch_noise(temperature):
    options = {"lr": 2e-3 * temperature, "mass": 1.0, "momentum": 0.9, "temperature": temperature}
    report = diagnose(sample(batch_size=4, schedule=Constant(120), **options))
    assert_blames(report, "Minibatch noise biases the draws", "batch_size")


@pytest.mark.parametrize("batch_size", [None, 25])
@pytest.mark.parametrize(("factor", "side"), [(1.6, "hot"), (0.6, "cold")])
def test_noise_at_the_wrong_temperature(monkeypatch, factor, side, batch_size):
    advance = Integrator.advance
    monkeypatch.setattr(
        Integrator, "advance", lambda self, h, t, *rest: advance(self, h, factor * t, *rest)
    )
    for momentum in (None, 0.8):  # More friction cannot cure it, so the report must not say so.
        report = diagnose(sample(batch_size=batch_size, momentum=momentum))
        assert_blames(report, "The sampler's noise is wrong", "no option will help")
        assert "ower momentum" not in report.reasons[0]
    assert any(text.startswith(f"The run is too {side}: the kinetic") for text in report.reasons)


def test_momenta_that_are_renewed_too_slowly_are_cured_by_the_advice():
    """Started at the mode, the momenta give half their energy to the weights."""
    bnn, data = linear(400, std=100.0), rows(20, 400)
    start = bk.Samples(bnn, {"weight": torch.zeros(4, 1, 1, 400)})
    options = {"init": start, "lr": 2.0, "mass": 1.0, "schedule": Constant(2000, burn_in=0)}
    report = diagnose(sample(bnn, data, momentum=0.99995, **options), data)
    assert_blames(report, "The sampler's noise is wrong", "Lower momentum")
    assert diagnose(sample(bnn, data, momentum=0.8, **options), data).verdict == "converged"


def test_cycles_too_short_to_recover_from_exploring():
    report = diagnose(sample(schedule=Cyclical(30, 40, explore=0.8)))
    assert_blames(report, "The chains do not reach equilibrium", "Lower explore")
    assert diagnose(sample(schedule=Cyclical(30, 400, explore=0.5))).verdict == "converged"


def reheat_the_noise(monkeypatch):
    after = Chains._after

    def reheat(self, step):
        after(self, step)
        if step.ends_cycle:
            self._run.layout.views(self.state.position)["log_noise"].fill_(1.0)

    monkeypatch.setattr(Chains, "_after", reheat)


def test_chains_that_agree_but_have_no_time_to_cool(monkeypatch):
    reheat_the_noise(monkeypatch)
    bnn = linear(std=None)
    options = {"lr": 0.02, "momentum": 0.8, "mass": {"weight": 1.0, "log_noise": 7.0}}
    samples = sample(bnn, **options)
    assert samples.weights["log_noise"].exp().mean() > 3 * NOISE_SD
    report = diagnose(samples)
    assert report.summary["r_hat"].max() < report.diagnostics.mixing.limits.worst
    assert_blames(report, "The chains do not reach equilibrium", "more epochs per cycle")
    assert diagnose(sample(bnn, schedule=Cyclical(30, 1500), **options)).verdict == "converged"


def two_modes(second=2):
    """One tanh unit can fit either of two steps in the data, of the heights 3 and `second`."""
    x = torch.linspace(-3, 3, 100)[:, None]
    y = (3 * (4 * (x + 1.5)).tanh() - second * (4 * (x - 1.5)).tanh())[:, 0]
    net = nn.Sequential(nn.Linear(1, 1), nn.Tanh(), nn.Linear(1, 1))
    bnn = bk.lift(net, bk.priors.Gaussian(3.0), bk.likelihoods.Gaussian(std=0.5))
    good, poor = [4.0, 6.0, 2.5, 1.5], [4.0, -6.0, -1.0, 2.0]
    starts = torch.tensor([good, good, poor, good]).T
    weights = {
        n: w.view(4, 1, *s.shape) for (n, s), w in zip(bnn.sites.items(), starts, strict=True)
    }
    return bnn, (x, y), bk.Samples(bnn, weights)


def test_one_chain_in_a_poor_mode():
    bnn, data, init = two_modes()
    report = diagnose(sample(bnn, data, init=init), data)
    assert_blames(report, "Chain 2 (counting from 0) is in a poor mode", "init=")


def test_the_acceptance_rate_is_reported_and_a_low_one_warns(tmp_path):
    options = {"metropolis": True, "mass": 1.0, "momentum": 0.8, "schedule": Constant(300)}
    samples = sample(lr=0.01, **options)
    report, rate = diagnose(samples), float(samples.stats["acceptance"].mean())
    assert report.diagnostics.dynamics.inflation is None
    assert not any("Metropolis" in text for text in report.warnings)
    report.save(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text())
    assert saved["dynamics"]["acceptance"] == pytest.approx(rate)
    assert "Metropolis proposals were accepted" in diagnose(sample(lr=0.15, **options)).warnings[0]
    with pytest.raises(ValueError, match="Cyclical"):
        bk.plots.cycle_profile(report)


def test_chains_that_reject_everything_are_blamed_on_lr():
    samples = sample(lr=1e6, metropolis=True, schedule=Constant(60))
    assert_blames(diagnose(samples), "Only 0% of the Metropolis proposals", "Lower lr")


def test_the_page_and_the_json_show_the_cycle_and_the_tuned_settings(tmp_path):
    samples = sample(batch_size=25, schedule=Cyclical(30, 40, draws=2))
    report = diagnose(samples)
    for name in ("report.html", "report.json"):
        report.save(tmp_path / name)
    page = (tmp_path / "report.html").read_text()
    picture = re.search(r'along a cycle" src="[^,]*,([^"]*)', page)[1]
    assert b"share of the cycle" in base64.b64decode(picture)
    assert f"{samples.settings['lr']:.3g}" in page
    assert f"{samples.settings['mass']['weight']:#.4g}</td>" in page
    settling = json.loads((tmp_path / "report.json").read_text())["dynamics"]["settling"]
    last = samples.stats["log_likelihood"][:, 1::2].mean()
    nats = samples.stats["cycle_log_likelihood"].mean((0, 1)) - last
    assert settling["profile"]["gap"] == pytest.approx((nats / settling["sd"]).tolist())
    drawn = bk.plots.cycle_profile(report).containers[0].lines[0].get_ydata()
    assert list(drawn) == settling["profile"]["gap"]
