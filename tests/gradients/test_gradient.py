import random

import pytest
import torch
from torch import nn

import bnnkit as bk
from bnnkit.data.inputs import map_inputs
from bnnkit.gradients.joint import JointGradient
from bnnkit.priors import Gaussian, Laplace, Matern, Prior, StudentT
from bnnkit.run.context import start_run
from tests.architectures import ARCHITECTURES, example

NEVER_TRACED = {"branching"}


class Logistic(Prior):
    """A user's own prior, which has no closed-form gradient."""

    def log_prob(self, z):
        return -z - 2 * nn.functional.softplus(-z)

    def sample(self, like):
        return torch.rand_like(like).logit()


def assert_gradient_is_that_of_log_joint(bnn, data, **options):
    """Over two epochs of unequal batches, at positions that keep changing."""
    with start_run(bnn, data, batch_size=5, seed=0, **options) as run:
        position = run.fresh_weights(3)
        gradient = JointGradient(run, position)
        for batch in [*run.batches.epoch(3), *run.batches.epoch(3)]:
            position.copy_(run.fresh_weights(3))
            expected = []
            for chain, flat in enumerate(position.clone()):
                x = map_inputs(lambda tensor, chain=chain: tensor[chain], batch.x)
                with torch.enable_grad():
                    weights = run.layout.views(flat.requires_grad_())
                    value = run.bnn.log_joint(weights, x, batch.y[chain], num_data=run.num_rows)
                expected.append(torch.autograd.grad(value, flat)[0])
            found = torch.ones_like(position)
            gradient.add_to(found, batch, 0.5)
            torch.testing.assert_close(found, 1 + 0.5 * torch.stack(expected))
    return gradient.likelihood


@pytest.mark.parametrize("compile", ["auto", False])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_path_gives_the_gradient_of_log_joint(name, compile):
    net, x, y = example(name, rows=14)
    bnn = bk.lift(net.double(), StudentT())
    gradient = assert_gradient_is_that_of_log_joint(bnn, (x, y), compile=compile)
    assert (gradient.describe() == "traced") == (compile == "auto" and name not in NEVER_TRACED)


@pytest.mark.parametrize(
    "prior",
    [
        Gaussian(center="net"),
        Laplace(),
        StudentT(1, scale=0.1),
        Matern(1.5, center="net"),
        Logistic(),
        {"*.bias": Laplace(), nn.Conv2d: Matern(), "*": StudentT()},
    ],
)
def test_every_prior_gives_the_gradient_of_log_joint(prior):
    net, x, y = example("convolutional")
    assert_gradient_is_that_of_log_joint(bk.lift(net.double(), prior), (x, y))


@pytest.mark.parametrize(
    ("likelihood", "y"),
    [
        (bk.likelihoods.Bernoulli(), torch.eye(12, 2)),
        (bk.likelihoods.Gaussian(0.3), torch.eye(12, 2)),
        (bk.likelihoods.Gaussian(standardize=torch.eye(12, 2)), torch.eye(12, 2)),
        (bk.likelihoods.Heteroscedastic(torch.arange(12.0)), torch.arange(12.0)),
    ],
)
def test_every_likelihood_is_traced(likelihood, y):
    bnn = bk.lift(nn.Linear(3, 2).double(), likelihood=likelihood)
    gradient = assert_gradient_is_that_of_log_joint(bnn, (torch.randn(12, 3), y))
    assert gradient.describe() == "traced"


class CoinFlip(nn.Module):
    def forward(self, x):
        return x * random.random() if self.training else x


@pytest.mark.parametrize(("layer", "is_traced"), [(nn.Dropout(), True), (CoinFlip(), False)])
def test_tracing_freezes_no_randomness(layer, is_traced):
    bnn = bk.lift(nn.Sequential(nn.Linear(4, 30), layer, nn.Linear(30, 3)))
    with start_run(bnn, example("dense")[1:], seed=0) as run:
        position = run.fresh_weights(1).repeat(2, 1)
        gradient = JointGradient(run, position, "train")
        batch = next(run.batches.epoch(2))
        values = [gradient.add_to(torch.zeros_like(position), batch, 1.0) for _ in range(3)]
    assert len(torch.stack(values).unique()) == 6
    assert (gradient.likelihood.describe() == "traced") == is_traced
