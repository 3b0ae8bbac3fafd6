"""Our ELBO and its hand-made gradient, against Pyro's ELBO and autograd."""

import dataclasses

import pyro
import pytest
import torch
from pyro.infer import Trace_ELBO
from torch import nn
from torch.distributions import MultivariateNormal, kl_divergence

import bnnkit as bk
from bnnkit.run.context import start_run
from bnnkit.variational.elbo import Annealing, Elbo

DRAWS = 1000
BATCHES = 20


@dataclasses.dataclass(frozen=True)
class Logistic(bk.priors.Prior):
    def log_prob(self, z):
        return -z - 2 * nn.functional.softplus(-z)

    def sample(self, like):
        return torch.rand_like(like).logit()


def wide_guide(build, prior):
    """Far from its start, so that every term of the ELBO matters."""
    net = nn.Sequential(nn.Conv1d(1, 1, 3), nn.Tanh(), nn.Flatten(), nn.Linear(2, 2)).double()
    guide = build(bk.lift(net, prior))
    with torch.no_grad():
        guide.log_scale.uniform_(-2.5, -1.5)
        for name, parameter in guide.named_parameters():
            if name != "log_scale":
                parameter.add_(0.3 * torch.randn_like(parameter))
    return guide, torch.randn(6, 1, 4).double(), torch.arange(6) % 2


def low_rank(bnn):
    return bk.guides.low_rank(bnn, rank=2)


def rank1(prior, **options):
    return lambda bnn: bk.guides.rank1(bnn, components=2, prior=prior, **options)


def ours(guide, x, y):
    """[BATCHES, 1 + parameters]: independent estimates of the ELBO and its gradient."""
    family, parameters = guide._hand_over()
    position = parameters.repeat(DRAWS, 1)
    total = 0
    with start_run(guide.bnn, (x, y), seed=0) as run:
        elbo, gradient = Elbo(run, family, position, 1.0), torch.zeros_like(position)
        for _ in range(family.components):
            value = elbo.add_to(
                gradient.zero_(), next(run.batches.epoch(DRAWS)), 1.0, *elbo.next_arguments()
            )
            total += torch.column_stack([value * len(x) - elbo.kl(), gradient])
    return (total / family.components).view(BATCHES, DRAWS // BATCHES, -1).mean(1)


def pyros(guide, x, y):
    elbo = Trace_ELBO(DRAWS // BATCHES, max_plate_nesting=1, vectorize_particles=True)
    estimates = []
    with pyro.get_param_store().scope():
        for _ in range(BATCHES):
            loss = elbo.differentiable_loss(guide.model, guide, x, y)
            gradients = torch.autograd.grad(loss, list(guide.parameters()))
            estimates.append(-torch.cat([t.flatten() for t in (loss.detach(), *gradients)]))
    return torch.stack(estimates)


@pytest.mark.parametrize(
    ("build", "prior"),
    [
        (
            bk.guides.mean_field,
            {"0.*": bk.priors.Matern(), "3.w*": Logistic(), "*": bk.priors.Laplace()},
        ),
        (
            low_rank,
            {"0.*": bk.priors.Matern(), "3.w*": bk.priors.Laplace(0.3), "*": bk.priors.StudentT()},
        ),
        (rank1(bk.priors.Gaussian(0.2)), bk.priors.StudentT()),
        (rank1(bk.priors.StudentT(1, scale=0.1)), bk.priors.Gaussian()),
        (rank1(bk.priors.Laplace(), objective="mixture"), bk.priors.Gaussian()),
    ],
)
def test_elbo_and_gradient_agree_with_pyros(build, prior):
    guide, x, y = wide_guide(build, prior)
    first, second = ours(guide, x, y), pyros(guide, x, y)
    error = ((first.var(0) + second.var(0)) / BATCHES).sqrt()
    assert error[0] < 0.5  # nats
    # With 19 degrees of freedom, six standard errors are exceeded once in 100,000 comparisons.
    assert ((first.mean(0) - second.mean(0)).abs() < 6 * error + 1e-9).all()


@pytest.mark.parametrize(
    ("build", "prior"),
    [(bk.guides.mean_field, bk.priors.Matern(1.5)), (low_rank, bk.priors.Gaussian(center="net"))],
)
def test_closed_form_kl_and_its_gradient_are_exact(build, prior):
    guide, x, y = wide_guide(build, prior)
    family, parameters = guide._hand_over()
    sites = guide.bnn.sites.values()
    blocks = [
        torch.tensor(getattr(s.prior, "correlation", torch.eye(s.size).numpy())) for s in sites
    ]
    law = MultivariateNormal(
        torch.cat([s.loc.expand(s.shape).flatten() for s in sites]),
        torch.block_diag(*(s.std**2 * k.double() for s, k in zip(sites, blocks, strict=True))),
    )
    scale = guide.log_scale.exp()
    factor = getattr(guide, "cov_factor", scale.new_zeros(1, len(scale))) * scale
    covariance = torch.diag(scale**2) + factor.T @ factor
    torch.testing.assert_close(guide.covariance(), covariance)
    kl = kl_divergence(MultivariateNormal(guide.loc, covariance), law)
    expected = torch.cat([g.flatten() for g in torch.autograd.grad(kl, list(guide.parameters()))])

    gradients = []
    for weight in (1.0, 3.0):  # The same seed gives the same draw, so the likelihood cancels.
        with start_run(guide.bnn, (x, y), seed=0, compile=False) as run:
            elbo = Elbo(run, family, parameters[None], weight)
            gradients.append(torch.zeros_like(parameters[None]))
            elbo.add_to(gradients[-1], next(run.batches.epoch(1)), 1.0, *elbo.next_arguments())
    torch.testing.assert_close(elbo.kl()[0], kl)
    torch.testing.assert_close((gradients[0] - gradients[1])[0] / 2, expected)


def test_annealing_raises_the_kls_weight_in_a_line_in_each_period():
    guide, x, y = wide_guide(bk.guides.mean_field, bk.priors.Gaussian())
    family, parameters = guide._hand_over()

    def gradient(steps, **options):
        with start_run(guide.bnn, (x, y), seed=0, compile=False) as run:
            elbo, out = Elbo(run, family, parameters[None], **options), torch.zeros(1, 20).double()
            for _ in range(steps):
                elbo.add_to(out.zero_(), next(run.batches.epoch(1)), 1.0, *elbo.next_arguments())
        return out

    for steps, weight in [(1, 0.5), (3, 1.5), (6, 2.0), (7, 0.5)]:
        annealed = gradient(steps, kl_weight=2.0, annealing=Annealing(4, period=6))
        torch.testing.assert_close(annealed, gradient(steps, kl_weight=weight))
