"""Laplace by brute force, from one backward pass per row and output of a plain net."""

import copy
import warnings

import torch

import bnnkit as bk
from bnnkit.data.inputs import count_rows, map_inputs
from tests.architectures import call


def fit(net, data, prior=None, likelihood=None, **options):
    """Over all weights and untuned. Curvature is defined for an untrained net too."""
    bnn = bk.lift(net, prior or bk.priors.Gaussian(), likelihood or bk.likelihoods.Categorical())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The net looks untrained")
        return bk.guides.laplace(bnn, data, **{"subset": "all", "tune": None} | options)


def doubled(x):
    return map_inputs(lambda t: t.double() if t.is_floating_point() else t, x)


def jacobians(net, x, names):
    """The outputs as [rows, outputs], and their derivatives as [rows, outputs, weights]."""
    net = copy.deepcopy(net).eval()
    weights = [net.get_parameter(name) for name in names]
    outputs = call(net, x).reshape(count_rows(x), -1)
    each = [
        torch.autograd.grad(value, weights, retain_graph=True, materialize_grads=True)
        for value in outputs.flatten()
    ]
    flat = torch.stack([torch.cat([grad.flatten() for grad in grads]) for grads in each])
    return outputs.detach(), flat.view(*outputs.shape, -1)


def softmax_curvature(logits):
    p = logits.softmax(-1)
    return p.diag_embed() - p.unsqueeze(-1) * p.unsqueeze(-2)


def prior_precision(posterior):
    blocks = []
    for name, precision in posterior.prior_precision.items():
        site = posterior.bnn.sites[name]
        taps = torch.tensor(getattr(site.prior, "correlation", [[1.0]]), dtype=torch.float64)
        filters = torch.eye(site.size // len(taps), dtype=torch.float64)
        blocks.append(precision * torch.kron(filters, taps.inverse().contiguous()))
    return torch.block_diag(*blocks)


def gauss_newton(posterior, net, x, curvature=softmax_curvature):
    outputs, jacobian = jacobians(net, x, list(posterior.prior_precision))
    return torch.einsum("ncp,ncd,ndq->pq", jacobian, curvature(outputs), jacobian)


def assert_variance(posterior, net, x, hessian):
    outputs, jacobian = jacobians(net, x, list(posterior.prior_precision))
    expected = jacobian @ (hessian + prior_precision(posterior)).inverse() @ jacobian.mT
    mean, covariance = posterior.output_moments(x)
    width = mean.shape[-1]
    runs = expected.unflatten(2, (-1, width)).unflatten(1, (-1, width))
    expected = runs.diagonal(dim1=1, dim2=3).movedim(3, 1).reshape(covariance.shape)
    torch.testing.assert_close(mean.flatten(1), outputs)
    torch.testing.assert_close(covariance, expected, rtol=1e-7, atol=1e-9)


def trained(net, x, y, steps, loss=torch.nn.functional.cross_entropy, lr=0.02):
    optimizer = torch.optim.Adam(net.parameters(), lr=lr, fused=True)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(net(x), y).backward()
        optimizer.step()
    return net
