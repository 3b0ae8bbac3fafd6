"""Each structure's predictive variance, against explicit Jacobians."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import bnnkit as bk
from tests.architectures import ARCHITECTURES, example
from tests.laplace.explicit import (
    assert_variance,
    doubled,
    fit,
    gauss_newton,
    softmax_curvature,
)

UNIT_NOISE = bk.likelihoods.Gaussian(std=1.0)


def identity(outputs):
    return torch.ones_like(outputs).diag_embed()


def double_example(name, rows=6):
    net, x, y = example(name, rows)
    return net.double(), doubled(x), y


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("subset", ["all", "last_layer"])
def test_full_and_diagonal_match_brute_force(name, subset):
    net, x, y = double_example(name)
    full = fit(net, (x, y), structure="full", subset=subset)
    hessian = gauss_newton(full, net, x)
    assert_variance(full, net, x, hessian)
    diagonal = fit(net, (x, y), structure="diag", subset=subset, batch_size=4)
    assert_variance(diagonal, net, x, hessian.diag().diag())


@pytest.mark.parametrize("slopes", [1, 5])
@pytest.mark.parametrize("outputs", [1, 3, 5])
def test_a_layer_that_torch_vectorises_wrongly_matches_brute_force(slopes, outputs):
    net = nn.Sequential(nn.Linear(4, 5), nn.PReLU(slopes), nn.Linear(5, outputs)).double()
    x, y = torch.randn(6, 4).double(), torch.randn(6, outputs)
    full = fit(net, (x, y), likelihood=UNIT_NOISE, structure="full")
    assert_variance(full, net, x, gauss_newton(full, net, x, identity))


@pytest.mark.parametrize(
    ("name", "diagonal"),
    [
        ("dense", []),
        ("in place", []),
        ("used twice", []),
        ("normalised", ["1.weight", "1.bias", "3.weight", "3.bias"]),
        ("tied", ["embed.weight"]),
        ("attention", ["layer.self_attn.in_proj_weight", "layer.self_attn.out_proj.weight"]),
        ("convolutional", ["1.weight", "4.weight"]),
    ],
)
def test_kronecker_says_which_sites_are_diagonal(name, diagonal):
    net, x, y = example(name)
    posterior = fit(net, (x, y))
    lines = [line for line in repr(posterior).splitlines() if "no Kronecker factors" in line]
    assert len(lines) == bool(diagonal)
    assert all(repr(site) in lines[0] for site in diagonal)
    assert all(draws.std(0).max() > 0 for draws in posterior.sample(3, seed=0).values())


@pytest.mark.parametrize("name", ["dense", "in place", "normalised"])
def test_kronecker_is_exact_per_site_for_one_row(name):
    net, x, y = double_example(name)
    posterior = fit(net, (x[:1], y[:1]))
    norms = ("1.", "3.") if name == "normalised" else ()
    masks = [
        torch.eye(site.size) if n.startswith(norms) else torch.ones(site.size, site.size)
        for n, site in posterior.bnn.sites.items()
    ]
    assert_variance(
        posterior, net, x, gauss_newton(posterior, net, x[:1]) * torch.block_diag(*masks)
    )


@pytest.mark.parametrize("subset", ["all", "last_layer"])
def test_kronecker_factors_of_a_conv_net_match_their_definition(subset):
    net = nn.Sequential(nn.Conv2d(2, 3, 2, stride=2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3))
    net, x, y = net.double(), torch.randn(9, 2, 4, 4).double(), torch.arange(9) % 3
    hidden = net[0](x).detach()
    curvature = softmax_curvature(net(x).detach())
    d = torch.vmap(torch.func.jacrev(lambda h: net[1:](h[None])[0]))(hidden).detach().flatten(3)
    patches, features = functional.unfold(x, 2, stride=2), hidden.tanh().flatten(1)
    conv = [
        torch.kron(
            torch.einsum("ncol,ncd,ndpl->op", d, curvature, d).contiguous(),
            torch.einsum("nil,njl->ij", patches, patches).contiguous() / (9 * 4),
        ),
        torch.einsum("nco,ncd,ndp->op", d.sum(3), curvature, d.sum(3)),
    ]
    head = [torch.kron(curvature.sum(0), features.T @ features / 9), curvature.sum(0)]
    hessian = torch.block_diag(*(conv if subset == "all" else []), *head)
    assert_variance(fit(net, (x, y), subset=subset, batch_size=4), net, x, hessian)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(
    dimensions=st.integers(1, 3),
    kernel=st.tuples(*[st.integers(1, 2)] * 3),
    stride=st.integers(1, 2),
    dilation=st.integers(1, 2),
    padding=st.sampled_from([0, 1, "same", "valid"]),
    groups=st.integers(1, 2),
    mode=st.sampled_from(["zeros", "circular"]),
    prior=st.sampled_from([bk.priors.Gaussian(), bk.priors.Matern(nu=1.5)]),
)
def test_kronecker_is_exact_for_one_convolution(
    dimensions, kernel, stride, dilation, padding, groups, mode, prior
):
    kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[dimensions - 1]
    if dimensions == 3 and padding == 1:
        padding = 0  # Too many outputs for the brute force.
    stride = 1 if padding == "same" else stride
    net = kind(2, 2, kernel[:dimensions], stride, padding, dilation, groups, False, mode).double()
    x = torch.randn(2, 2, *[3] * dimensions).double()
    posterior = fit(net, (x, net(x).detach()), prior, UNIT_NOISE)
    assert_variance(posterior, net, x, gauss_newton(posterior, net, x, identity))


def test_mixed_priors_and_a_frozen_layer():
    net, x, y = double_example("convolutional")
    net[3].requires_grad_(False)
    priors = {"0.*": bk.priors.Matern(), "7.*": bk.priors.StudentT(std=0.3), "1.*": None}
    posterior = fit(net, (x, y), priors | {"*": bk.priors.Laplace(gain=2.0)}, structure="full")
    assert posterior.prior_precision["7.weight"] == pytest.approx(0.3**-2)
    assert not any(name.startswith(("1.", "3.")) for name in posterior.prior_precision)
    assert_variance(posterior, net, x, gauss_newton(posterior, net, x))


class SequenceFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.head = nn.Linear(2, 3), nn.Linear(3, 3)

    def forward(self, x):
        return self.head(self.inner(x.transpose(0, 1)).tanh().transpose(0, 1))


@pytest.mark.parametrize("subset", ["all", "last_layer"])
@pytest.mark.parametrize("build", [SequenceFirst, lambda: nn.Linear(2, 3)])
def test_a_label_per_position(build, subset):
    net, x, y = build().double(), torch.randn(5, 5, 2).double(), torch.randint(3, (5, 5))

    def per_position(outputs):
        return torch.stack([torch.block_diag(*softmax_curvature(f.view(5, 3))) for f in outputs])

    posterior = fit(net, (x, y), structure="diag", subset=subset, tune="marglik")
    assert_variance(posterior, net, x, gauss_newton(posterior, net, x, per_position).diag().diag())
    assert posterior.predict(x).probs.shape == (5, 5, 3)


@pytest.mark.parametrize("subset", ["all", "last_layer"])
@pytest.mark.parametrize("kind", ["bernoulli", "heteroscedastic", "gaussian"])
def test_curvature_of_each_likelihood_is_that_of_the_kl_divergence(kind, subset):
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2)).double()
    x, y = torch.randn(8, 3).double(), 5 + torch.randn(8, 2).double() * torch.tensor([3, 0.1])
    likelihood, y = {
        "bernoulli": (bk.likelihoods.Bernoulli(), y > 5),
        "heteroscedastic": (bk.likelihoods.Heteroscedastic(standardize=y[:, 0]), y[:, 0]),
        "gaussian": (bk.likelihoods.Gaussian(standardize=y), y),
    }[kind]
    posterior = fit(net, (x, y), None, likelihood, structure="diag", subset=subset, tune="marglik")

    def law(f):
        return likelihood.distribution(
            *likelihood.parameters(f[None], posterior.mean.get("log_noise"))
        )

    def curvature(outputs):
        kl, hessian = torch.distributions.kl_divergence, torch.autograd.functional.hessian
        return torch.stack([hessian(lambda g, f=f: kl(law(f), law(g)).sum(), f) for f in outputs])

    assert_variance(posterior, net, x, gauss_newton(posterior, net, x, curvature).diag().diag())
    assert torch.tensor(list(bk.evaluate(posterior.predict(x), y).values())).isfinite().all()


@pytest.mark.parametrize(
    ("width", "last", "kind", "outputs"),
    [
        (3, nn.Softmax(-1), bk.likelihoods.Categorical, "probs"),
        (3, nn.LogSoftmax(1), bk.likelihoods.Categorical, "log_probs"),
        (
            3,
            nn.Sequential(nn.Softmax(-1), nn.Unflatten(1, (3, 1)), nn.Flatten()),
            bk.likelihoods.Categorical,
            "probs",
        ),
        (1, nn.Sigmoid(), bk.likelihoods.Bernoulli, "probs"),
        (1, nn.Sequential(nn.Sigmoid(), nn.Flatten(0)), bk.likelihoods.Bernoulli, "probs"),
    ],
)
def test_a_net_that_returns_probabilities_gets_the_same_posterior(width, last, kind, outputs):
    net = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, width)).double()
    x, y = torch.randn(12, 4).double(), torch.arange(12) % max(2, width)
    plain = fit(net, (x, y), likelihood=kind())
    squashed = fit(nn.Sequential(net, last), (x, y), likelihood=kind(outputs))
    assert squashed.log_evidence == pytest.approx(plain.log_evidence)
    # The two may differ by a shift of all logits, and then use the normals differently.
    first, second = (p.predict(x, draws=4000, seed=0).probs for p in (plain, squashed))
    torch.testing.assert_close(first, second, rtol=0, atol=4 * 0.5 * (2 / 4000) ** 0.5)
