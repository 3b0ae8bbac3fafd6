import io

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from scipy import stats
from torch import nn

from bnnkit import plots
from bnnkit.weights import weight_statistics
from tests.weights.planting import holding

FORMULA = r"$\nosuch$"  # fails to render unless it is escaped
FILTERS = f"{FORMULA}.weight"


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.savefig(io.BytesIO(), format="svg")


@pytest.fixture
def net():
    """The dense layer holds the exact quantiles of a Student-t with 3 degrees of freedom."""
    quantiles = stats.t(3, scale=0.1).ppf((np.arange(2000) + 0.5) / 2000)
    layers = {FORMULA: holding(torch.randn(6, 5, 2, 3)), "norm": nn.LayerNorm(9)}
    return nn.ModuleDict(layers | {"dense": holding(quantiles.reshape(40, 50))})


def test_the_histogram_shows_the_fitted_densities(net, ax):
    plots.weight_histogram(net, "dense.weight", ax=ax)
    values = net["dense"].weight.detach().flatten().numpy()
    for line, law in zip(ax.lines, (stats.norm, stats.laplace, stats.t), strict=True):
        expected = law.pdf(line.get_xdata(), *law.fit(values, floc=0))
        np.testing.assert_allclose(line.get_ydata(), expected, rtol=0.01)


def test_only_the_right_family_lies_on_the_diagonal(net, ax):
    plots.weight_qq(net, "dense.weight", ax=ax)
    gaps = [np.abs(line.get_xdata() / line.get_ydata() - 1).max() for line in ax.lines[1:]]
    assert gaps[2] < 0.02 < 0.3 < min(gaps[:2])


def test_degrees_of_freedom_are_those_of_the_matrices_in_order(net, ax):
    table = weight_statistics(net)
    for given in (net, table):
        shown = plots.degrees_of_freedom(given, ax=ax).lines[-1].get_ydata()
        assert list(shown) == list(table.loc[[FILTERS, "dense.weight"], "df"])


@pytest.mark.parametrize(
    ("across", "sums"),
    [(None, "oia,oib->ab"), ("inputs", "oat,obt->ab"), ("outputs", "ait,bit->ab")],
)
def test_covariance_maps(net, ax, across, sums):
    filters = net[FORMULA].weight.detach().flatten(2).numpy()
    expected = np.einsum(sums, filters, filters)
    plots.weight_covariance(net, FILTERS, across=across, ax=ax)
    np.testing.assert_allclose(ax.images[0].get_array(), expected / expected.diagonal().mean())


@pytest.mark.parametrize("plot", [plots.weight_histogram, plots.weight_qq])
def test_names_stay_text_and_bad_ones_are_refused(net, ax, plot):
    assert plot(net, FILTERS, ax=ax) is ax
    with pytest.raises(ValueError, match=r"one of .*'dense\.weight', got 'dense'"):
        plot(net, "dense")
    with pytest.raises(ValueError, match="nothing can be fitted"):
        plot(net, "norm.weight")


def test_a_dense_layer_has_no_taps(net):
    with pytest.raises(ValueError, match="'inputs', 'outputs', got 'taps'"):
        plots.weight_covariance(net, "dense.weight", across="taps")
