"""Draws that are functions, and intervals that hold for a net that overfits a small table."""

import pytest
import torch
from torch import nn

import bnnkit as bk
from bnnkit.laplace import leave_one_out, posterior
from tests.laplace.explicit import fit, jacobians


def test_draws_of_a_line_have_the_exact_covariance_across_rows():
    x, grid = torch.randn(40, 1).double(), torch.tensor([[-3.0], [0.5], [3.0]]).double()
    noise = bk.likelihoods.Gaussian(0.5)
    line = fit(nn.Linear(1, 1).double(), (x, x), bk.priors.Gaussian(1.0), noise, structure="full")
    design, wanted = (torch.cat([rows, torch.ones_like(rows)], 1) for rows in (x, grid))
    exact = wanted @ (design.T @ design / 0.25 + torch.eye(2)).inverse() @ wanted.T
    draws = line.predict(grid, seed=0).draws[..., 0]
    assert exact[0, 2] < 0
    torch.testing.assert_close(draws.T.cov(correction=0), exact)


@pytest.mark.parametrize("subset", ["all", "last_layer"])
@pytest.mark.parametrize("structure", ["diag", "kron", "full"])
@pytest.mark.parametrize("noise", [bk.likelihoods.Gaussian(0.5), bk.likelihoods.Heteroscedastic()])
def test_draws_covary_as_the_linearised_net_does_under_its_weights(noise, structure, subset):
    layers = nn.Conv1d(2, 2, 2, groups=2), nn.Tanh(), nn.Flatten(), nn.LayerNorm(4), nn.Linear(4, 3)
    net, x = (
        nn.Sequential(*layers, nn.Tanh(), nn.Linear(3, 2)).double(),
        torch.randn(9, 2, 3).double(),
    )
    y = torch.randn(9, *noise.target_shape((9, 2))[1:]).double()
    found = fit(net, (x, y), bk.priors.Matern(), noise, structure=structure, subset=subset)
    count, centre = 2000, {name: found.mean[name] for name in found.bnn.sites}

    weights = found.sample(count, seed=1)
    steps = torch.cat([(weights[name] - centre[name]).flatten(1) for name in centre], 1)
    jacobian = jacobians(net, x[:3], list(centre))[1][:, : y.shape[1]].flatten(0, 1)
    expected = (jacobian @ steps.T).cov()
    covariance = found.predict(x[:3], draws=2 * count, seed=0).draws.flatten(1).T.cov()
    # Each side is from `count` independent draws, with a variance of at most 2 / count.
    scale = expected.diagonal().outer(expected.diagonal()).sqrt()
    assert ((covariance - expected).abs() / scale).max() < 4.5 * (4 / count) ** 0.5


@pytest.mark.parametrize("most_held", [2**24, 50])
def test_a_seed_gives_the_same_functions_whatever_the_rows(most_held, monkeypatch):
    monkeypatch.setattr(posterior, "_MOST_HELD", most_held)
    net, x = bk.nets.fcnn(2, 1, width=3, depth=2).double(), torch.randn(8, 2).double()
    found = fit(net, (x, x[:, 0]), likelihood=bk.likelihoods.Gaussian(0.5))
    whole, part = (found.predict(rows, draws=7, seed=0).draws for rows in (x, x[5:]))
    torch.testing.assert_close(whole[:, 5:], part)


def table(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 5, generator=generator)
    signal = torch.stack([x[:, 0] + x[:, 1].sin(), 100 * x[:, 2]], 1)
    return x, signal + torch.tensor([0.5, 80.0]) * torch.randn(rows, 2, generator=generator)


@pytest.fixture(scope="module")
def overfitted():
    train = table(200, 0)
    likelihood = bk.likelihoods.Gaussian(standardize=train[1])
    bnn = bk.lift(bk.nets.fcnn(5, 2, width=50, depth=2), likelihood=likelihood)
    return train, bk.train(bnn, train, seed=0, progress=False)


@pytest.mark.parametrize("options", [{}, {"structure": "diag"}, {"subset": "last_layer"}])
def test_intervals_hold_for_a_net_that_overfits(overfitted, options):
    (train, at), (x, y) = overfitted, table(4000, 1)

    def coverage(**more):
        found = bk.guides.laplace(at.bnn, train, at=at, progress=False, **options | more)
        low, high = found.predict(x, draws=2).interval(0.9)
        return ((low < y) & (y < high)).float().mean(0)

    assert ((coverage() - 0.9).abs() < 0.06).all()
    assert ((coverage(adjust=False) - 0.9).abs() > 0.06).any()


@pytest.mark.parametrize("subset", ["all", "last_layer"])
def test_intervals_hold_with_weights_and_missing_targets_as_with_repeated_rows(subset):
    (x, y), (new_x, new_y) = table(250, 0), table(4000, 1)
    y[:50, 0], counts = torch.nan, torch.randint(3, (250,))
    likelihood = bk.likelihoods.Gaussian(standardize=y, missing="skip")
    bnn = bk.lift(bk.nets.fcnn(5, 2, width=50, depth=2), likelihood=likelihood)
    at = bk.train(bnn, (x, y, counts), seed=0, progress=False)

    def interval(*data):
        found = bk.guides.laplace(bnn, data, at=at, subset=subset, progress=False)
        return found.predict(new_x, draws=2).interval(0.9)

    low, high = interval(x, y, counts)
    assert (((low < new_y) & (new_y < high)).float().mean(0) - 0.9).abs().max() < 0.06
    repeated = interval(x.repeat_interleave(counts, 0), y.repeat_interleave(counts, 0))
    torch.testing.assert_close(repeated[1] - repeated[0], high - low, rtol=1e-3, atol=0)


def test_the_kernel_is_that_of_the_whitened_jacobian(overfitted, monkeypatch):
    (x, y), at = overfitted
    kernels, errors = [], leave_one_out._errors
    monkeypatch.setattr(leave_one_out, "_errors", lambda k, *r: kernels.append(k) or errors(k, *r))
    bk.guides.laplace(at.bnn, (x, y), at=at, progress=False)
    net = at.net(0)
    weights = {name: tensor.detach() for name, tensor in net.named_parameters()}
    parts = torch.func.jacrev(lambda w: torch.func.functional_call(net, w, x[:6])[:, 1])(weights)
    jacobian = torch.cat([j.flatten(1) * at.bnn.sites[name].std for name, j in parts.items()], 1)
    torch.testing.assert_close(kernels[1][:6, :6].float(), jacobian @ jacobian.T)
