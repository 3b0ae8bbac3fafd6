"""Nets that are linear in their weights: exact with no settings, whatever their columns."""

import numpy as np
import pytest
import torch
from torch import nn

import bnnkit as bk
from bnnkit.mcmc.linear.masses import Dense, Kronecker
from bnnkit.mcmc.recovery import Recovery
from bnnkit.posterior.mass import matrix_of
from bnnkit.schedules import Cyclical
from tests.mcmc.regressions import Regression, coefficients_of, columns
from tests.oracles import assert_gaussian, assert_mean_is, coefficients

QUIET = {"seed": 0, "progress": False}
SIZES = np.geomspace(1e-2, 1e3, 6)
COLLINEAR, RAW = columns(5000, 6, 1e12, 0), columns(300, 6, 1e2, 0, SIZES, 3 * SIZES)
FEW = columns(40, 4, 1e2, 0, SIZES[1:5], 1.0)
PROBLEMS = {
    "collinear": Regression.simulated(COLLINEAR, "Gaussian", 0, std=100.0),
    "unscaled": Regression.simulated(RAW, "Gaussian", 0, offset=50.0, std=100.0),
    "logistic": Regression.simulated(RAW, "Bernoulli", 0, std=100.0),
    "Poisson": Regression.simulated(RAW, "Poisson", 0, offset=3.0, std=100.0),
    "more weights than rows": Regression.simulated(columns(8, 12, 10, 0), "Gaussian", 0),
    "Horseshoe": Regression.simulated(FEW, "Gaussian", 0, active=2, prior="Horseshoe"),
    "Auto": Regression.simulated(FEW, "Gaussian", 0, active=2, prior="Auto"),
}


def assert_matches(draws, exact, most_error=0.8):
    """In the mean, and in the mean distance from it, which heavy tails leave steady."""
    draws, exact = ((np.asarray(each) - exact.mean(0)) / exact.std(0) for each in (draws, exact))
    directions = np.linalg.svd(exact, full_matrices=False)[2].T
    directions /= (exact @ directions).std(0)
    draws, exact = (np.concatenate([each, each @ directions], -1) for each in (draws, exact))
    for function in (np.positive, np.abs):
        values = function(exact)
        assert_mean_is(torch.from_numpy(function(draws)), values.mean(0), values.std(0), most_error)


def verdict(samples, data):
    return bk.diagnose(samples, (data[0][:10], data[1][:10])).verdict


@pytest.mark.parametrize("name", PROBLEMS)
def test_with_no_settings_it_converges_to_the_exact_posterior(name):
    problem = PROBLEMS[name]
    samples = bk.sgmcmc(problem.bnn(), problem.data, **QUIET)
    assert_matches(coefficients_of(samples), problem.reference())
    assert verdict(samples, problem.data) == "converged"


def test_a_mass_per_tensor_fails_the_same_comparison():
    problem = PROBLEMS["unscaled"]
    with pytest.warns(UserWarning, match="not scaled|fits poorly"):
        samples = bk.sgmcmc(problem.bnn(), problem.data, mass=1.0, **QUIET)
    with pytest.raises(AssertionError, match="not strictly ordered"):
        assert_matches(coefficients_of(samples), problem.reference(), most_error=np.inf)


@pytest.mark.parametrize("name", ["logistic", "Horseshoe"])
def test_torch_samples_what_the_kernel_does(name):
    problem, schedule = PROBLEMS[name], Cyclical(8, 80, burn_in=3)
    options = {"chains": 40, "schedule": schedule, "compile": True, **QUIET}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bnnkit.gradients.native.linear.knows_steps", lambda run: False)
        samples = bk.sgmcmc(problem.bnn(), problem.data, **options)
    assert samples.settings["gradient"] == "batched"
    assert_matches(coefficients_of(samples), problem.reference())


def test_a_wide_head_on_a_frozen_trunk_has_kronecker_factors():
    trunk = nn.Sequential(nn.Linear(3, 20), nn.ReLU()).requires_grad_(False)
    x, noise = 10 * torch.rand(100, 3), torch.randn(100, 40)
    y = x[:, :1] + 0.1 * noise
    likelihood, net = bk.likelihoods.Gaussian(0.1), nn.Sequential(trunk, nn.Linear(20, 40))
    bnn = bk.lift(net, {"1.*": bk.priors.Gaussian(1.0)}, likelihood)
    samples = bk.sgmcmc(bnn, (x, y), cycles=30, **QUIET)
    assert "eigenvalues" in matrix_of(samples.settings["mass"])
    design = nn.functional.pad(trunk(x), (0, 1), value=1).double()
    covariance = (design.T @ design / 0.01 + torch.eye(21)).inverse()
    means = (covariance @ design.T @ y.double() / 0.01).T
    draws = coefficients({name[2:]: w for name, w in samples.weights.items()})
    by_output = (draws.unflatten(2, (40, 21)) - means).transpose(1, 2).flatten(0, 1)
    assert_gaussian(by_output, 0.0 * means[0], covariance)


def test_classes_that_a_plane_separates():
    """The posterior is the prior within a narrow cone, whose walls heat too long a step."""
    x, count = torch.randn(100, 3) * torch.tensor([1.0, 100.0, 1e4]), 200_000
    y, likelihood = (x[:, 1] > 0).float(), bk.likelihoods.Bernoulli()
    bnn = bk.lift(nn.Linear(3, 1), bk.priors.Gaussian(10.0), likelihood)
    samples = bk.sgmcmc(bnn, (x, y), **QUIET)
    proposals = 10 * torch.randn(count, 4)
    proposals[:, 1], proposals[:, 2] = proposals[:, 1].abs(), 0.2 * torch.rand(count) - 0.1
    logits = (proposals[:, :3] @ x.T + proposals[:, 3:]) * (2 * y - 1)
    weights = nn.functional.logsigmoid(logits).sum(1).softmax(0)
    assert 1 / weights.square().sum() > 2000
    exact = proposals[torch.multinomial(weights, 20_000, replacement=True)]
    assert_matches(coefficients_of(samples), exact.numpy(), 0.5)
    # A chain that a wall throws far out shows most in the squares.
    ours, squares = coefficients_of(samples)[..., 1].square(), exact[:, 1].square().numpy()
    assert_mean_is(ours, squares.mean(), squares.std(), squares.mean())


class Written(nn.Module):
    def __init__(self, limit=torch.inf):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(6)), nn.Parameter(torch.zeros(1))
        self.limit = limit

    def forward(self, x):
        return (self.bias + (x * self.weight).sum(1)).clamp(-self.limit, self.limit)


@pytest.mark.filterwarnings("ignore:The inputs are not scaled")
def test_a_linear_forward_that_is_written_by_hand_and_one_that_only_looks_linear():
    problem, options = PROBLEMS["unscaled"], (bk.priors.Gaussian(100.0), bk.likelihoods.Gaussian())
    samples = bk.sgmcmc(bk.lift(Written(), *options), problem.data, **QUIET)
    assert_matches(coefficients_of(samples), problem.reference())
    bnn = bk.lift(Written(limit=1e7), *options)
    with pytest.warns(UserWarning, match="fits poorly"):
        clamped = bk.sgmcmc(bnn, problem.data, schedule=Cyclical(1, 5), **QUIET)
    assert not matrix_of(clamped.settings["mass"])


@pytest.mark.parametrize("init", ["net", "trained"])
def test_a_column_of_scale_a_million_from_a_shared_start(init):
    x, noise = torch.randn(200, 3).split(2, 1)
    x, y = x * torch.tensor([1e6, 1.0]), x[:, 0] - 2 * x[:, 1] + noise[:, 0]
    net = nn.Linear(2, 1, bias=False)
    bnn = bk.lift(net, bk.priors.Gaussian(1.0), bk.likelihoods.Gaussian(std=1.0))
    if init == "trained":
        with pytest.warns(UserWarning, match="not scaled"):
            init = bk.train(bnn, (x, y), epochs=20, **QUIET)
    samples = bk.sgmcmc(bnn, (x, y), init=init, **QUIET)
    covariance = (x.double().T @ x.double() + torch.eye(2)).inverse()
    mean = covariance @ x.double().T @ y.double()
    assert_gaussian(samples.weights["weight"].flatten(2), mean, covariance, 0.5)
    assert verdict(samples, (x, y)) == "converged"


@pytest.mark.parametrize("name", ["unscaled", "Auto", "more weights than rows"])
def test_its_settings_can_be_passed_back_in_even_from_a_file(name, tmp_path):
    problem, schedule = PROBLEMS[name], Cyclical(22, 60, burn_in=2)
    bnn = problem.bnn()
    bk.sgmcmc(bnn, problem.data, schedule=Cyclical(4, 60), **QUIET).save(tmp_path / "first")
    first = bk.load(tmp_path / "first", bnn)
    chosen = {key: first.settings[key] for key in ("lr", "momentum", "mass", "batch_size")}
    assert list(chosen["mass"]) == list(bnn.sites)
    second = bk.sgmcmc(
        bnn, problem.data, init=first, schedule=schedule, chains=8, **chosen, **QUIET
    )
    assert {key: second.settings[key] for key in chosen} == chosen
    assert_matches(coefficients_of(second), problem.reference())


def test_advice_to_lower_lr_keeps_the_matrix():
    problem = PROBLEMS["unscaled"]
    bnn, (x, y) = problem.bnn(), problem.data
    samples = bk.sgmcmc(bnn, (x, y), cycles=25, **QUIET)
    samples.stats["step_inflation"].fill_(1.0)
    step = bk.diagnose(samples, (x[:10], y[:10])).next_step
    assert step["lr"] < samples.settings["lr"]
    assert verdict(bk.sgmcmc(bnn, (x, y), **step, **QUIET), (x, y)) == "converged"


@pytest.mark.parametrize("name", ["logistic", "Horseshoe", "more weights than rows"])
@pytest.mark.parametrize("blocks", [2, 20])
def test_a_run_that_was_stopped_goes_on_to_the_same_draws(name, blocks, tmp_path, monkeypatch):
    problem, advance, left = PROBLEMS[name], Recovery.advance, iter(range(blocks, -1000, -1))
    bnn, options = problem.bnn(), {"schedule": Cyclical(8, 10, burn_in=1), "compile": True, **QUIET}
    whole = bk.sgmcmc(bnn, problem.data, **options)

    def stopping(self, block):
        if not next(left):
            raise InterruptedError
        return advance(self, block)

    monkeypatch.setattr(Recovery, "advance", stopping)
    monkeypatch.setattr("os.fsync", lambda _: None)
    for wait in ("_SECONDS_AT_A_MILESTONE", "_SECONDS_BETWEEN", "_WRITES_BETWEEN"):
        monkeypatch.setattr(f"bnnkit.run.checkpoint.{wait}", 0)
    with pytest.raises(InterruptedError):
        bk.sgmcmc(bnn, problem.data, checkpoint=tmp_path / "run", **options)
    resumed = bk.sgmcmc(bnn, problem.data, checkpoint=tmp_path / "run", **options)
    assert torch.equal(coefficients_of(resumed), coefficients_of(whole))


def test_kronecker_factors_equal_the_matrix_that_they_stand_for():
    a, b = (m @ m.T for m in (torch.randn(2, 2).double(), torch.randn(4, 3).double()))
    (of_a, a_basis), (of_b, b_basis) = torch.linalg.eigh(a), torch.linalg.eigh(b)
    precision, none = 0.5 + torch.rand(4).double(), torch.empty(0).double()
    factors = Kronecker(a_basis, b_basis[:, 1:], of_a.outer(of_b[1:]), precision, none, none)
    each = precision.repeat(2)
    dense = Dense(torch.kron(a, b) * each.outer(each).sqrt(), 0 * each, each)
    identity = torch.eye(8).double()
    inverse = factors.times(factors.transposed_times(identity))
    assert torch.allclose(inverse, (dense.information + each.diag()).inverse())
    assert torch.allclose(factors.solve(factors.times(identity)), identity)
    assert torch.allclose(factors.diagonal(), dense.diagonal())
    assert torch.allclose(factors.log_determinant(), dense.root().log_determinant())
