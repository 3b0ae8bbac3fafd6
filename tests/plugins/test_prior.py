"""A prior with latent scales, defined outside the package."""

import math

import numpy as np
import pyro
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

import bnnkit as bk
from bnnkit.gradients.joint import JointGradient
from bnnkit.model.scales import noncentred_log_prior
from bnnkit.run.context import start_run

QUIET = {"seed": 0, "progress": False, "compile": False}


class PerUnit(bk.priors.Prior):
    """Logistic weights, with a scale for each tensor and one for each unit of a layer."""

    unit = math.sqrt(3) / math.pi  # for a variance of 1

    def log_prob(self, z):
        return -z / self.unit - 2 * F.softplus(-z / self.unit) - math.log(self.unit)

    def sample(self, like):
        return self.unit * torch.rand_like(like).logit()

    def latent_scales(self, role):
        scales = {"log_gain": (bk.priors.Gaussian(0.5), ())}
        if role.is_matrix:
            scales["log_unit_gain"] = (bk.priors.Laplace(0.3), (role.shape[0], 1))
        return scales


@pytest.fixture
def problem():
    net, x = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)), torch.randn(30, 4)
    return bk.lift(net.double(), PerUnit()), (x.double(), x[:, :3].argmax(1))


def test_the_density_is_that_of_scipy():
    bnn = bk.lift(nn.Linear(3, 2, bias=False).double(), PerUnit(std=0.4))
    w, u, v = torch.randn(5, 2, 3).double(), torch.randn(5).double(), torch.randn(5, 2, 1).double()
    scale = 0.4 * PerUnit.unit * (u[:, None, None] + v).exp()
    expected = stats.logistic.logpdf(w, scale=scale).sum((1, 2)) + stats.norm.logpdf(u, scale=0.5)
    expected += stats.laplace.logpdf(v, scale=0.3 / math.sqrt(2)).sum((1, 2))
    found = bnn.log_prior({"weight": w, "weight.log_gain": u, "weight.log_unit_gain": v})
    np.testing.assert_allclose(found, expected)


def test_pyro_and_the_samplers_read_the_same_model(problem):
    bnn, data = problem
    trace = pyro.poutine.trace(bnn).get_trace(*data)
    weights = {name: trace.nodes[name]["value"] for name in bnn.sites}
    torch.testing.assert_close(trace.log_prob_sum(), bnn.log_joint(weights, *data))
    with start_run(bnn, data, compile=False) as run:
        views, position = run.layout.views, run.fresh_weights(2)
        found = torch.zeros_like(position)
        JointGradient(run, position).add_to(found, next(run.batches.endless(2)), 1.0)

        def joint(z):
            likelihood = run.bnn.log_likelihood(views(run.weights_at(z)), *data)
            return likelihood + noncentred_log_prior(run.bnn.sites, views(z))

        torch.testing.assert_close(found[1], torch.func.grad(joint)(position[1]))


def test_it_gets_checkpoints_predictions_and_a_report(problem, tmp_path):
    bnn, (x, y) = problem
    options = {"schedule": bk.schedules.Cyclical(4, 30, burn_in=1), "chains": 2, **QUIET}
    first, whole = (
        bk.sgmcmc(bnn, (x, y), cycles=cycles, checkpoint=tmp_path / "run", **options)
        for cycles in (2, 4)
    )
    for name, draws in first.weights.items():
        assert torch.equal(whole.weights[name][:, :1], draws)
    assert whole.weights["0.weight.log_unit_gain"].shape == (2, 3, 5, 1)
    assert bk.evaluate(whole.predict(x), y)["nll"] < math.log(3)
    bk.diagnose(whole, (x, y)).save(tmp_path / "report.html")
    assert "0.weight.log_unit_gain" in (tmp_path / "report.html").read_text()


@pytest.mark.filterwarnings("ignore:.*uses the base prior")
@pytest.mark.parametrize(
    "method",
    [
        lambda bnn, data: bk.svi(
            bk.guides.mean_field(bnn), data, schedule=bk.schedules.Constant(20), **QUIET
        ),
        lambda bnn, data: bk.train(bnn, data, epochs=3, **QUIET),
    ],
    ids=["inferred", "fixed"],
)
def test_other_methods_store_it(problem, method, tmp_path):
    bnn, (x, y) = problem
    fit = method(bnn, (x, y))
    fit.save(tmp_path / "fit")
    loaded = bk.load(tmp_path / "fit", bnn)
    assert loaded.bnn.sites.keys() == fit.bnn.sites.keys()
    assert torch.equal(loaded.predict(x, seed=0).probs, fit.predict(x, seed=0).probs)


def test_a_scale_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"weight.log_unit_gain has shape \(2, 1\).*\(2, 3, 4\)"):
        bk.lift(nn.Conv1d(3, 2, 4), PerUnit())
