from types import SimpleNamespace

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure

from bnnkit import plots
from bnnkit.diagnostics.mixing import Quantities, measure_mixing
from bnnkit.diagnostics.temperature import measure_temperatures
from bnnkit.diagnostics.verdict import Advice, Diagnostics, Finding, Status, judge

PLOTS = [plots.rhat, plots.ess, plots.traces, plots.ranks, plots.temperatures]
NOT_A_FORMULA = r"$\nonsense{$"


def diagnose(chains=4, draws=20, tensors=2):
    """The second quantity has chain 0 above all others, and the last tensor is cold."""
    values = np.random.default_rng(0).standard_normal((chains, draws, 2))
    values[0, :, 1] += 100
    mixing = measure_mixing(Quantities(["mixed", NOT_A_FORMULA], values, np.zeros(2)))
    readings = np.ones((chains, draws, tensors))
    readings[..., -1] = 0.25
    sizes = {**{f"w{i}": 100 for i in range(tensors - 1)}, NOT_A_FORMULA: 1}
    return judge(mixing, measure_temperatures({"configurational": readings}, sizes, 1.0), Advice())


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.parametrize("plot", PLOTS)
def test_a_given_axes_is_used_and_nothing_global_changes(plot, ax):
    before = dict(matplotlib.rcParams), plt.get_fignums()
    assert plot(SimpleNamespace(diagnostics=diagnose()), ax=ax) is ax
    ax.figure.draw_without_rendering()  # A name read as a formula would raise here.
    assert (dict(matplotlib.rcParams), plt.get_fignums()) == before


def test_without_axes_a_pyplot_figure_is_made():
    figure = plots.traces(diagnose()).figure
    assert figure.number in plt.get_fignums()
    plt.close(figure)


def test_rhat_counts_each_quantity_and_marks_the_limits(ax):
    result = diagnose()
    plots.rhat(result, ax=ax)
    assert sum(bar.get_height() for bar in ax.patches) == 2
    assert [line.get_xdata()[0] for line in ax.lines] == list(result.mixing.limits)


def test_traces_show_the_worst_quantity_by_default(ax):
    result = diagnose()
    plots.traces(result, ax=ax)
    drawn = [line.get_ydata() for line in ax.lines]
    np.testing.assert_array_equal(drawn, result.mixing.traces[NOT_A_FORMULA])


def test_a_chain_above_all_others_holds_the_top_ranks(ax):
    plots.ranks(diagnose(), ax=ax)
    heights = np.array([[bar.get_height() for bar in chain] for chain in ax.containers])
    assert (heights[0] > 0).tolist() == [False, False, False, True]
    assert heights[1:, -1].tolist() == [0, 0, 0]


def test_of_many_tensors_the_failing_one_is_shown(ax):
    plots.temperatures(diagnose(tensors=30), ax=ax)
    points = [container.lines[0] for container in ax.containers[1:]]
    assert len(points) == 13
    assert [point.get_xdata()[0] for point in points if point.get_marker() == "X"] == [0.25]


def test_what_cannot_be_drawn_is_explained(ax):
    single_fit = Diagnostics([Finding(Status.UNKNOWN, "It is one fit.")])
    with pytest.raises(ValueError, match="It is one fit"):
        plots.traces(single_fit, ax=ax)
    with pytest.raises(ValueError, match="no temperatures"):
        plots.temperatures(single_fit, ax=ax)
    with pytest.raises(ValueError, match="at least 2 chains"):
        plots.rhat(diagnose(chains=1), ax=ax)
    with pytest.raises(ValueError, match="'mixed'"):
        plots.ranks(diagnose(), quantity="weight", ax=ax)
    with pytest.raises(ValueError, match="kind must be"):
        plots.temperatures(diagnose(), kind="hot", ax=ax)
    with pytest.raises(TypeError, match=r"bk\.diagnose"):
        plots.ess(np.zeros((4, 20)), ax=ax)
    with pytest.raises(TypeError, match="one matplotlib Axes"):
        plots.ess(diagnose(), ax=Figure())
