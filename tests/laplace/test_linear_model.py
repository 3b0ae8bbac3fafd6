"""On a linear-Gaussian model the approximation is exact."""

import pyro
import pytest
import torch
from pyro.infer import Predictive, Trace_ELBO
from torch import nn
from torch.distributions import MultivariateNormal, Normal
from torch.utils.data import DataLoader, TensorDataset

import bnnkit as bk
from tests.laplace.explicit import fit

STD, NOISE = 0.7, 0.4


class Problem:
    def __init__(self, rows=30):
        self.x = torch.randn(rows, 3).double() + 1
        self.y = self.x @ torch.tensor([1.0, -0.5, 0.2]).double() + NOISE * torch.randn(rows)
        self.design = torch.cat([self.x, torch.ones(rows, 1)], 1)
        self.covariance = (
            self.design.T @ self.design / NOISE**2 + torch.eye(4).double() / STD**2
        ).inverse()
        self.mean = self.covariance @ self.design.T @ self.y / NOISE**2
        self.net = nn.Linear(3, 1).double()
        nn.utils.vector_to_parameters(self.mean, self.net.parameters())

    def fit(self, noise=NOISE, **options):
        bnn = bk.lift(self.net, bk.priors.Gaussian(STD), bk.likelihoods.Gaussian(noise))
        return bk.guides.laplace(bnn, (self.x, self.y), **{"structure": "full"} | options)

    def evidence_at_centre(self, precision, noise):
        """log p(y | w) + log p(w) - log q(w), at the net's weights."""
        prior_sd = STD / precision**0.5
        curvature = self.design.T @ self.design / noise**2 + torch.eye(4).double() / prior_sd**2
        return float(
            Normal(self.design @ self.mean, noise).log_prob(self.y).sum()
            + Normal(0 * self.mean, prior_sd).log_prob(self.mean).sum()
            - MultivariateNormal(self.mean, precision_matrix=curvature).log_prob(self.mean)
        )


@pytest.fixture
def problem():
    return Problem()


def test_evidence_and_predictions_are_exact(problem):
    posterior, design = problem.fit(tune=None), problem.design
    marginal = STD**2 * design @ design.T + NOISE**2 * torch.eye(30).double()
    evidence = MultivariateNormal(0 * problem.y, marginal).log_prob(problem.y)
    assert posterior.log_evidence == pytest.approx(float(evidence), rel=1e-10)

    prediction = posterior.predict(problem.x)
    mean, variance = design @ problem.mean, (design @ problem.covariance @ design.T).diag()
    law = Normal(mean, (variance + NOISE**2).sqrt())
    torch.testing.assert_close(prediction.mean[:, 0], mean)
    torch.testing.assert_close(prediction.std[:, 0], law.stddev)
    torch.testing.assert_close(prediction.draws.var(0, correction=0)[:, 0], variance)
    tail = torch.tensor(0.05, dtype=torch.float64)
    torch.testing.assert_close(prediction.interval(0.9)[0][:, 0], law.icdf(tail))
    low = prediction.interval(0.9, noise=False)[0][:, 0]
    torch.testing.assert_close(low, Normal(mean, variance.sqrt()).icdf(tail))
    nll = bk.evaluate(prediction, problem.y)["nll"]
    assert nll == pytest.approx(-float(law.log_prob(problem.y).mean()))


def test_draws_have_the_exact_moments(problem):
    count = 4000
    draws = problem.fit(tune=None).sample(count, seed=0)
    flat = torch.cat([draws["weight"][:, 0], draws["bias"]], 1)
    z = (flat - problem.mean) @ torch.linalg.cholesky(problem.covariance).inverse().T
    # Each mean has variance 1 / count and each second moment at most 2 / count.
    assert z.mean(0).abs().max() < 4 * (1 / count) ** 0.5
    assert (z.T @ z / count - torch.eye(4)).abs().max() < 4 * (2 / count) ** 0.5


@pytest.mark.parametrize("particles", [1, 3])
def test_as_a_pyro_guide_its_elbo_is_the_evidence(problem, particles):
    guide, stored = problem.fit(tune=None), set(pyro.get_param_store())
    elbo = Trace_ELBO(num_particles=particles, vectorize_particles=True, max_plate_nesting=1)
    loss = elbo.loss(guide.model, guide, problem.x, problem.y)
    assert -loss == pytest.approx(guide.log_evidence, rel=1e-9)
    assert len(Predictive(guide.model, guide=guide, num_samples=5)(problem.x)["obs"]) == 5
    assert set(pyro.get_param_store()) == stored


def test_the_guide_of_a_matern_convolution_has_the_exact_density():
    net, x = nn.Conv1d(1, 2, 3, bias=False).double(), torch.randn(4, 1, 5).double()
    nn.init.zeros_(net.weight)  # the mode, for targets that are zero
    y = torch.zeros(4, 2, 3).double()
    guide = fit(net, (x, y), bk.priors.Matern(), bk.likelihoods.Gaussian(0.5))
    assert -Trace_ELBO().loss(guide.model, guide, x, y) == pytest.approx(guide.log_evidence)


@pytest.mark.parametrize("tune", ["marglik", None])
@pytest.mark.parametrize("noise", [NOISE, None])
def test_tuning_maximises_the_evidence(problem, tune, noise):
    posterior = problem.fit(noise, tune=tune)
    precision, sd = posterior.precision_factor, noise or float(posterior.mean["log_noise"].exp())
    best = problem.evidence_at_centre(precision, sd)
    assert posterior.log_evidence == pytest.approx(best)
    assert tune or precision == 1
    for step in (0.99, 1.01):
        assert not tune or problem.evidence_at_centre(precision * step, sd) < best
        assert noise or problem.evidence_at_centre(precision, sd * step) < best


@pytest.mark.parametrize("tune", ["marglik", "validation"])
def test_noise_is_found_per_column_in_the_units_of_y(tune):
    rows, noise = 2000, torch.tensor([0.01, 30.0])
    x = torch.randn(2 * rows, 1)
    y = x * torch.tensor([1.0, 50.0]) + 100 + noise * torch.randn(2 * rows, 2)
    z, net = (y - y.mean(0)) / y.std(0, correction=0), nn.Linear(1, 2)
    solution = torch.linalg.lstsq(torch.cat([x, torch.ones_like(x)], 1), z).solution
    nn.utils.vector_to_parameters(solution.flatten(), net.parameters())
    validation = (x[rows:], y[rows:]) if tune == "validation" else None
    bnn = bk.lift(net, likelihood=bk.likelihoods.Gaussian(standardize=y))
    posterior = bk.guides.laplace(bnn, (x[:rows], y[:rows]), tune=tune, validation=validation)
    prediction = posterior.predict(x[:1])
    # An sd from n rows has a relative error of 1 / sqrt(2 n).
    torch.testing.assert_close(prediction.std[0], noise, rtol=4 / (2 * rows) ** 0.5, atol=0)
    assert ((prediction.mean[0] - y[0]).abs() < 4 * noise).all()


def test_minibatches_of_a_loader_add_up():
    x, y, net = torch.ones(1000, 1), torch.randn(1000), nn.Linear(1, 1, bias=False)
    nn.init.constant_(net.weight, float(y.sum()) / 1001)
    bnn = bk.lift(net, bk.priors.Gaussian(1.0), bk.likelihoods.Gaussian(1.0))
    loader = DataLoader(TensorDataset(x, y[:, None]), batch_size=10, shuffle=True)
    for data in (loader, (x.numpy(), y.numpy())):
        variance = bk.guides.laplace(bnn, data, tune=None).output_moments(x[:1])[1]
        assert float(variance) == pytest.approx(1 / 1001, rel=1e-4)


def test_a_prior_centred_on_the_net_is_kept(problem):
    prior = bk.priors.Gaussian(STD, center="net")
    posterior = fit(
        problem.net, (problem.x, problem.y), prior, bk.likelihoods.Gaussian(), tune="marglik"
    )
    assert posterior.precision_factor == 1
    assert "not tuned" in repr(posterior)
