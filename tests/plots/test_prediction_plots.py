import io

import matplotlib
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure

from bnnkit import calibration, plots
from bnnkit.posterior.prediction import ClassPrediction, RegressionPrediction

FORMULA = r"$\nosuch$"  # fails to render unless it is escaped
PROBS, Y = [[0.9, 0.1]] * 4 + [[0.4, 0.6]] * 2, [0, 0, 0, 1, 1, 0]


@pytest.fixture
def ax():
    """A bare Axes, which must render afterwards with the global settings untouched."""
    settings = matplotlib.rcParams.copy()
    figure = Figure()
    yield figure.subplots()
    figure.savefig(io.BytesIO(), format="svg")
    assert matplotlib.rcParams.copy() == settings


@pytest.fixture
def regression():
    draws = torch.tensor([[[0.0, 10.0], [1.0, 20.0], [2.0, 30.0]]])
    return RegressionPrediction(draws, 1.0, columns=("u", FORMULA))


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_reliability_draws_each_bins_accuracy_and_count(ax):
    assert plots.reliability(PROBS, Y, ax=ax) is ax
    np.testing.assert_allclose(ax.lines[-1].get_xydata(), [[0.6, 0.5], [0.9, 0.75]])
    assert [bar.get_height() for bar in ax.child_axes[0].patches] == [2, 4]
    assert legend(ax) == ["ECE 0.133"]


@pytest.mark.parametrize("plot", [plots.reliability, plots.accuracy_coverage])
def test_every_model_is_in_the_legend(plot, ax):
    plot({FORMULA: PROBS, "_other": np.flip(PROBS, 1)}, Y, ax=ax)
    assert [entry.split(": ")[1] for entry in legend(ax)] == [r"\$\nosuch\$", "_other"]


def test_accuracy_coverage_draws_the_curve(ax):
    plots.accuracy_coverage(PROBS, Y, ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[4 / 6, 3 / 4], [1, 4 / 6]])


def test_predicted_vs_observed_marks_the_misses(ax, regression):
    y = pd.DataFrame({FORMULA: [10, 21, 35], "u": [0, 0, 0]})
    assert plots.predicted_vs_observed(regression, y, target=FORMULA, ax=ax) is ax
    assert legend(ax) == ["66.7% inside the 90% interval", "33.3% outside"]
    [miss] = ax.collections[2].get_segments()
    np.testing.assert_allclose(miss, [[35, 30 - 1.645], [35, 30 + 1.645]], atol=1e-3)


def test_bands_follow_the_sorted_input(ax, regression):
    x = pd.Series([3, 1, 2], name=FORMULA)
    assert plots.bands(regression, x, data=([0], [[5, 6]]), target=1, ax=ax) is ax
    assert ax.lines[0].get_xydata().tolist() == [[1, 20], [2, 30], [3, 10]]
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(31.645, abs=1e-3)
    assert ax.collections[-1].get_offsets().tolist() == [[0, 6]]


@pytest.mark.parametrize(
    ("shape", "by", "row"),
    [((3, 4, 5), "entropy", 1), ((3, 3, 4, 5), "epistemic", 2), ((3, 4, 5, 1), "aleatoric", 1)],
)
def test_most_uncertain_picks_the_right_image(ax, shape, by, row):
    logits = torch.tensor([[[5.0, 0], [0, 0], [9, 0]], [[5.0, 0], [0, 0], [0, 1]]])
    prediction = ClassPrediction(logits, lambda d: d.log_softmax(-1), classes=("a", FORMULA))
    plots.most_uncertain(prediction, torch.randn(shape), ["a"] * 3, count=2, by=by, ax=ax)
    assert len(ax.child_axes) == 4
    assert ax.child_axes[0].get_title() == f"row {row}\ntrue: a"
    assert ax.child_axes[0].images[0].get_array().shape[:2] == (4, 5)


def test_calibration_matrix_shows_the_weights(ax):
    probs = pd.DataFrame(PROBS, columns=["a", FORMULA])
    cal = calibration.dirichlet(probs, Y, strengths={"off_diagonal": 0.01})
    assert plots.calibration_matrix(cal, ax=ax) is ax
    np.testing.assert_array_equal(ax.images[0].get_array(), cal.weight)


def test_bad_input_is_refused(regression):
    with pytest.raises(TypeError, match="regression prediction"):
        plots.reliability(regression, Y)
    with pytest.raises(TypeError, match="needs a regression prediction"):
        plots.predicted_vs_observed(PROBS, Y)
    with pytest.raises(ValueError, match="2 targets"):
        plots.bands(regression, [1, 2, 3])
    with pytest.raises(ValueError, match="target must be one of"):
        plots.bands(regression, [1, 2, 3], target="w")
    with pytest.raises(ValueError, match="one number per row"):
        plots.bands(regression, torch.ones(3, 2), target=0)
    with pytest.raises(ValueError, match="Reshape flat rows"):
        plots.most_uncertain(PROBS, torch.ones(6, 64))
    with pytest.raises(ValueError, match="5 images and 6"):
        plots.most_uncertain(PROBS, torch.ones(5, 8, 8))
