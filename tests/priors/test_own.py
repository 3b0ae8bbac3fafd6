"""A user's prior whose options are set by its own __init__."""

import numpy as np
import pytest
import torch
from torch import nn

import bnnkit as bk
from bnnkit.gradients.joint import PriorGradient
from bnnkit.priors import Gaussian, Hierarchical, Matern, Prior
from tests.laplace.explicit import fit


def own_class(parent):
    class Narrow(parent):
        def __init__(self, precision):
            super().__init__()
            self.precision = precision

        def log_prob(self, z):
            return -self.precision * z**2 / 2

        def sample(self, like):
            return torch.randn_like(like) / self.precision**0.5

        scorer = Prior.scorer

    return Narrow


@pytest.mark.parametrize("parent", [Prior, Gaussian])
@pytest.mark.parametrize("number", [float, torch.tensor])
@pytest.mark.parametrize("wrap", [lambda prior: prior, Hierarchical], ids=["plain", "hierarchical"])
def test_neighbouring_tensors_each_follow_their_own_options(parent, number, wrap):
    narrow = own_class(parent)
    rules = {"weight": wrap(narrow(number(1.0))), "bias": wrap(narrow(number(50.0)))}
    sites = list(bk.lift(nn.Linear(2, 1), rules).net_sites.values())  # Both have a std of 1.
    gradient = torch.zeros(1, 3)
    PriorGradient(sites, torch.ones(1, 3)).add_to(gradient, 1.0)
    torch.testing.assert_close(gradient, torch.tensor([[-1.0, -1.0, -50.0]]))


@pytest.mark.parametrize("make", [list, np.array, torch.tensor])
def test_priors_are_equal_just_if_their_options_are(make):
    narrow = own_class(Prior)
    assert len({narrow(make(values)) for values in ([1, 2], [1, 2], [1, 3], [1, 2, 3])}) == 3


def test_laplace_uses_the_covariance_of_a_correlated_prior_or_warns():
    root = torch.tensor([[1.0, 0.0], [0.8, 0.6]], dtype=torch.float64)

    class Correlated(Prior):
        independent = False

        def log_prob(self, z):
            return torch.distributions.MultivariateNormal(0 * z, scale_tril=root).log_prob(z)

        def sample(self, like):
            return torch.randn_like(like) @ root.T

    class WithRoot(Correlated):
        def covariance_root(self):
            return root.numpy()

    net, x = nn.Linear(2, 1, bias=False).double(), torch.randn(3, 2).double()
    data, noise = (x, net(x).detach()), bk.likelihoods.Gaussian(1.0)
    with pytest.warns(UserWarning, match="'weight' correlates .* covariance_root"):
        fit(net, data, Correlated(std=1.0), noise, structure="full")
    found = fit(net, data, WithRoot(std=1.0), noise, structure="full").output_moments(x)[1]
    exact = x @ (x.T @ x + torch.cholesky_inverse(root)).inverse() @ x.T
    torch.testing.assert_close(found.flatten(), exact.diagonal())


def test_cached_results_are_no_options():
    used = Matern().for_tensor((3,))
    used.log_prob(torch.zeros(3))
    assert used == Matern().for_tensor((3,)) != Matern().for_tensor((2,))
    assert repr(used) == "Matern(std=None, gain=1.0, center='zero', nu=0.5, lengthscale=1.0)"


def test_a_checkpoint_is_not_resumed_under_other_options(tmp_path):
    narrow, net, data = own_class(Prior), nn.Linear(2, 2), (torch.randn(8, 2), torch.arange(8) % 2)
    options = {"schedule": bk.schedules.Cyclical(2, 2), "lr": 0.01, "compile": False, "seed": 0}
    options |= {"checkpoint": tmp_path / "run.safetensors", "progress": False}
    bk.sgmcmc(bk.lift(net, narrow(1.0)), data, **options)
    with pytest.raises(ValueError, match=r"precision=1\.0.*precision=2\.0"):
        bk.sgmcmc(bk.lift(net, narrow(2.0)), data, **options)
