"""`diagnose` on draws whose law is known."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bnnkit as bk
from bnnkit.diagnostics.mixing import MOST_PROBES

GLOBALS = ["log_likelihood", "log_prior", "potential"]


def linear_oracle(chains=4, draws=40):
    """Exact draws of Bayesian linear regression with unit noise and a unit prior."""
    x = torch.randn(12, 3)
    y = x.sum(1) + torch.randn(12)
    precision = x.T @ x + torch.eye(3)
    exact = torch.distributions.MultivariateNormal(
        torch.linalg.solve(precision, x.T @ y), precision_matrix=precision
    )
    bnn = bk.lift(
        nn.Linear(3, 1, bias=False), bk.priors.Gaussian(std=1.0), bk.likelihoods.Gaussian(std=1.0)
    )
    return bnn, exact.sample((chains, draws, 1)), (x, y)


def jittered(bnn, chains=4, draws=24):
    """Independent draws around one point."""
    return {
        name: torch.randn(site.shape) + 0.1 * torch.randn(chains, draws, *site.shape)
        for name, site in bnn.sites.items()
    }


def test_exact_draws_converge_and_are_scored():
    bnn, weight, (x, y) = linear_oracle()
    samples = bk.Samples(bnn, {"weight": weight})
    report = bk.diagnose(samples, (x, y))
    assert report.verdict == "converged"
    assert report.metrics == bk.evaluate(samples.predict(x), y)
    assert list(report.summary.index) == [*GLOBALS, *(f"mean[{row}]" for row in range(12))]
    outputs = weight[:, :, 0] @ x.T
    log_likelihood = torch.distributions.Normal(outputs, 1).log_prob(y).sum(-1)
    log_prior = torch.distributions.Normal(0, 1).log_prob(weight).sum((2, 3))
    traces = report.diagnostics.mixing.traces
    np.testing.assert_allclose(traces["mean[5]"], outputs[..., 5], atol=1e-5)
    np.testing.assert_allclose(traces["potential"], -log_likelihood - log_prior, rtol=1e-5)
    assert "no temperatures" in report.warnings[-1]


@pytest.mark.parametrize("fault", ["stuck", "shifted", "drifting"])
def test_a_faulty_chain_fails(fault):
    bnn, weight, data = linear_oracle()
    sd = weight.std((0, 1))
    if fault == "stuck":
        weight[1] = weight[1, 0].clone()
    elif fault == "shifted":
        weight[1] += 1.5 * sd
    else:
        weight += torch.linspace(0, 3, 40)[:, None, None] * sd
    assert bk.diagnose(bk.Samples(bnn, {"weight": weight}), data).verdict == "not converged"


def test_one_chain_is_not_assessed():
    bnn, weight, data = linear_oracle(chains=1, draws=400)
    report = bk.diagnose(bk.Samples(bnn, {"weight": weight}), data)
    assert report.verdict == "not assessed"
    assert report.summary["r_hat"].isna().all()
    assert "rmse" in report.metrics


def test_permuted_hidden_units_and_shifted_logits_pass():
    bnn = bk.lift(
        nn.Sequential(nn.Linear(2, 6), nn.ReLU(), nn.Linear(6, 3)), bk.priors.Gaussian(std=1.0)
    )
    weights = jittered(bnn)
    data = torch.randn(10, 2), torch.arange(10) % 3
    before = bk.diagnose(bk.Samples(bnn, weights), data).summary
    weights = {name: values.clone() for name, values in weights.items()}
    for chain in range(4):
        for name, dim in [("0.weight", 1), ("0.bias", 1), ("2.weight", 2)]:
            weights[name][chain] = weights[name][chain].roll(chain, dim)
    assert bk.diagnose(bk.Samples(bnn, weights), data).verdict == "converged"

    weights["2.bias"] += torch.arange(4.0)[:, None, None]
    after = bk.diagnose(bk.Samples(bnn, weights), data).summary
    np.testing.assert_allclose(after["sd"][3:], before["sd"][3:], rtol=1e-3)


def test_rounding_noise_in_a_constant_output_is_set_apart():
    # Both outputs always move together, so the centred logits differ only by rounding.
    bnn = bk.lift(nn.Linear(3, 2))
    shared = torch.randn(4, 24, 1, 3).expand(4, 24, 2, 3)
    bias = torch.tensor([0.1, 0.7]).expand(4, 24, 2)
    report = bk.diagnose(
        bk.Samples(bnn, {"weight": shared, "bias": bias}), (torch.randn(8, 3), torch.arange(8) % 2)
    )
    assert list(report.summary.index) == ["log_prior", "potential"]
    assert report.diagnostics.mixing.constants == 9


def test_non_finite_weights_fail_without_metrics():
    bnn, weight, data = linear_oracle()
    weight[2, 7:] = torch.nan
    report = bk.diagnose(bk.Samples(bnn, {"weight": weight}), data)
    assert (report.verdict, report.metrics) == ("not converged", {})
    assert "draw 7 of chain 2" in report.reasons[0]
    assert report.summary.empty
    assert "Not converged" in report._repr_html_()


@pytest.mark.parametrize(
    ("likelihood", "outputs", "y", "names"),
    [
        (bk.likelihoods.Bernoulli(), 1, [0, 1], ["logit[0, 1]", "logit[1, 1]"]),
        (bk.likelihoods.Categorical(), 2, [0, 1], ["logit[0, 1]", "logit[1, 1]"]),
        (bk.likelihoods.Gaussian(), 1, [0.5, 1.5], ["mean[0]", "log_noise", "mean[1]"]),
        (
            bk.likelihoods.Heteroscedastic(),
            2,
            [0.5, 1.5],
            ["mean[0]", "log_noise[0]", "mean[1]", "log_noise[1]"],
        ),
        (
            bk.likelihoods.Gaussian(std=1.0),
            2,
            [[0.5, 1], [2, 3]],
            ["mean[0, 0]", "mean[0, 1]", "mean[1, 0]", "mean[1, 1]"],
        ),
    ],
)
def test_probes_of_each_likelihood(likelihood, outputs, y, names):
    bnn = bk.lift(nn.Linear(3, outputs), likelihood=likelihood)
    report = bk.diagnose(bk.Samples(bnn, jittered(bnn)), (torch.randn(2, 3), y))
    assert list(report.summary.index) == GLOBALS + names


def test_probes_are_capped_yet_reach_every_class_and_the_last_row():
    bnn = bk.lift(nn.Linear(3, 50))
    report = bk.diagnose(
        bk.Samples(bnn, jittered(bnn, 2, 3)), (torch.randn(600, 3), torch.arange(600) % 50)
    )
    places = report.summary.index[3:].str.extract(r"(\d+), (\d+)").astype(int)
    assert len(places) == MOST_PROBES
    assert (places[0].max(), places[1].nunique()) == (599, 50)


def test_forms_of_data_and_ood_agree():
    bnn = bk.lift(nn.Linear(3, 2))
    samples = bk.Samples(bnn, jittered(bnn, 2, 5))
    x, y, far = torch.randn(6, 3), torch.arange(6) % 2, 5 * torch.randn(6, 3)
    plain = bk.diagnose(samples, (x, y), ood=far)
    assert plain.metrics == bk.evaluate(samples.predict(x), y, ood=samples.predict(far))
    for data, ood in [
        ((pd.DataFrame(x.numpy()), pd.Series(y.numpy())), (far, y)),
        ([x.double().numpy(), y.tolist()], [far, y]),
        (DataLoader(TensorDataset(x, y), batch_size=4), DataLoader(TensorDataset(far, y))),
    ]:
        report = bk.diagnose(samples, data, ood=ood)
        assert report.metrics == pytest.approx(plain.metrics)
        pd.testing.assert_frame_equal(report.summary, plain.summary)


def test_bad_arguments_are_named():
    bnn, weight, (x, y) = linear_oracle()
    with pytest.raises(TypeError, match="fitted posterior"):
        bk.diagnose(bnn, (x, y))
    with pytest.raises(TypeError, match=r"pair \(x, y\)"):
        bk.diagnose(bk.Samples(bnn, {"weight": weight}), x)
