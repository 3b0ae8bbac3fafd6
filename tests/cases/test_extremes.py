"""Degenerate data and nets, and sizes at which memory matters."""

import pytest
import torch
from torch import nn

import bnnkit as bk
from tests.architectures import dense, example
from tests.cases.methods import LAPLACES, METHODS, OVER_WEIGHTS, STEPPERS, each, predicted, without
from tests.devices.spies import Allocations


# Laplace has its own test of these, in tests/guides.
@each(STEPPERS)
@pytest.mark.parametrize("case", ["twin columns", "constant columns", "saddle", "one class"])
def test_a_degenerate_problem_gives_finite_results(case, fit):
    net, x, y = example("dense")
    x = {"twin columns": x[:, [0, 0, 1, 1]], "constant columns": x * 0}.get(case, x)
    for weight in net.parameters():
        weight.data *= case != "saddle"
    posterior = fit(bk.lift(net), (x, y * (case != "one class")), init="net", batch_size=4)
    assert predicted(posterior, torch.randn(5, 4)).draws.isfinite().all()
    assert all(draws.isfinite().all() for draws in posterior.sample(2).values())


def largest_allocations(work):
    with Allocations() as allocations:
        work()
    return sorted(allocations.sizes, reverse=True)


@each(without(METHODS, "full Laplace"))
def test_only_the_result_grows_with_the_draws(fit):
    width, rows, draws = 512, 512, 48
    net = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Dropout(), nn.Linear(width, 1))
    x = torch.randn(rows, 1)
    posterior = fit(bk.lift(net, likelihood=bk.likelihoods.Gaussian(1.0)), (x[:12], x[:12]))
    sizes = largest_allocations(lambda: posterior.predict(x, draws=draws))
    assert sizes[0] <= draws * rows * width * x.element_size() / 4  # of all draws' activations


@each(without(LAPLACES, "full Laplace"))
def test_many_classes_take_bounded_memory(fit):
    features, classes = 8, 1100
    x, y = torch.randn(64, features), torch.arange(64)
    posterior = fit(bk.lift(nn.Linear(features, classes)), (x, y), tune=None)
    assert predicted(posterior, x[:1]).probs.shape == (1, classes)
    covariances = len(x) * classes**2 * x.element_size()
    assert largest_allocations(lambda: predicted(posterior, x))[0] < covariances / 10


@each(OVER_WEIGHTS)
def test_many_outputs_fit_or_are_refused_by_their_size(fit):
    images = torch.randn(12, 1, 64, 64)
    net = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Tanh())  # A convolution alone would be a head.
    bnn = bk.lift(net, likelihood=bk.likelihoods.Gaussian(10.0))
    if fit in LAPLACES.values():
        with pytest.raises(ValueError, match="4,096 outputs per row"):
            fit(bnn, (images, images))
    else:
        assert predicted(fit(bnn, (images, images)), images).std.shape == images.shape


@pytest.mark.parametrize(
    ("name", "options", "header"),
    [
        ("last-layer Laplace", {}, "18 random weights in 2 tensors"),
        ("Kronecker Laplace", {"subset": ["0.weight"]}, "20 random weights in 1 tensor"),
        ("Kronecker Laplace", {}, "43 random weights in 4 tensors"),
    ],
)
def test_the_report_counts_only_the_weights_that_laplace_covers(name, options, header, tmp_path):
    _, *data = example("dense")
    bk.diagnose(LAPLACES[name](bk.lift(dense()), data, **options), data).save(tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert header in page
    assert ("Kept fixed" in page) == ("43" not in header)
