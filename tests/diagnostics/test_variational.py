import json

import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

import bnnkit as bk
from bnnkit.schedules import Constant, Cyclical
from tests.architectures import example
from tests.oracles import linear_regression

OPTIONS = {"seed": 0, "progress": False}


def diagnosed(build, bnn, data, **options):
    fit = bk.svi(build(bnn), data, **OPTIONS | options)
    return fit, bk.diagnose(fit, (data[0][:8], data[1][:8]))


def warns(report, words):
    return any(words in warning for warning in report.warnings)


@pytest.fixture(scope="module")
def finished():
    torch.manual_seed(0)
    bnn, data, _, _ = linear_regression(targets=1)
    return diagnosed(bk.guides.mean_field, bnn, data, chains=2)


def test_default_restarts_of_a_convex_problem_agree_and_are_not_called_exact(finished):
    _, report = finished
    assert report.verdict == "converged"
    assert not report.warnings
    assert "do not make the approximation exact" in report.reasons[-1]


def test_the_page_the_json_and_the_plot_show_the_elbo(finished, tmp_path):
    fit, report = finished
    report.save(tmp_path / "report.html")
    report.save(tmp_path / "report.json")
    assert "The ELBO of each restart" in (tmp_path / "report.html").read_text()
    stored = json.loads((tmp_path / "report.json").read_text())
    assert stored["elbo"]["elbo"] == fit.trace.elbo.tolist()
    for source in finished:
        lines = bk.plots.elbo(source, ax=Figure().subplots()).lines
        assert [line.get_ydata().tolist() for line in lines] == fit.trace.elbo.tolist()
    with pytest.raises(TypeError, match="has no ELBO"):
        bk.plots.elbo(fit.guide())


@pytest.mark.parametrize("schedule", [Cyclical(2, 50, draws=20), Constant(100), Cyclical(1, 100)])
def test_one_fit_is_not_assessed_and_a_short_one_is_still_improving(schedule):
    bnn, data, _, _ = linear_regression()
    _, report = diagnosed(bk.guides.mean_field, bnn, data, schedule=schedule, compile=False)
    assert report.verdict == "not assessed"
    assert "single variational fit" in report.reasons[0]
    assert warns(report, "still improving") or warns(report, "still be improving")


@pytest.mark.parametrize("build", [bk.guides.low_rank, bk.guides.rank1])
@pytest.mark.parametrize(("draws", "verdict"), [(20, "not converged"), (2, "not assessed")])
def test_restarts_that_have_barely_moved_never_pass(build, draws, verdict):
    net, x, y = example("dense")
    options = {"chains": 3, "schedule": Cyclical(2, 3, draws=draws), "compile": False}
    _, report = diagnosed(build, bk.lift(net), (x, y), **options)
    assert report.verdict == verdict
    assert warns(report, "too short")


@pytest.mark.parametrize("build", [bk.guides.mean_field, bk.guides.rank1])
@pytest.mark.parametrize(("kl_weight", "collapses"), [(1000.0, True), (0.1, False)])
def test_a_guide_that_ends_at_the_prior_is_named(build, kl_weight, collapses):
    x = torch.randn(40, 2)
    bnn = bk.lift(nn.Linear(2, 2), bk.priors.StudentT())
    options = {"kl_weight": kl_weight, "schedule": Cyclical(1, 700)}
    _, report = diagnosed(build, bnn, (x, x.argmax(1)), **options)
    assert warns(report, "collapsed onto the prior in 'weight'") == collapses
