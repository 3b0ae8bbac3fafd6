"""The jackknife over chains, against closed forms and against real reruns."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import bnnkit as bk
from bnnkit.diagnostics.monte_carlo import monte_carlo_error

X = torch.linspace(-1, 1, 12).view(6, 2)


def draws_of(bnn, chains, draws, seed, apart=0.0):
    """Normal draws around a mean of each chain's own, whose sd is `apart`."""
    generator = torch.Generator().manual_seed(seed)

    def normal(count, site):
        return torch.randn(chains, count, *site.shape, generator=generator)

    sites = bnn.sites.items()
    return bk.Samples(bnn, {n: 1 + 0.3 * normal(draws, s) + apart * normal(1, s) for n, s in sites})


def errors_and_scores(samples, y):
    prediction = samples.predict(X)
    errors = monte_carlo_error(samples, lambda each: bk.evaluate(each, y), prediction)
    return errors, bk.evaluate(prediction, y), prediction


def regression():
    return bk.lift(nn.Linear(2, 1), likelihood=bk.likelihoods.Gaussian(std=0.5))


@settings(max_examples=10, deadline=None)
@given(st.integers(2, 6), st.integers(1, 4), st.integers(0, 100))
def test_for_a_mean_it_is_the_standard_error_of_the_chains_means(chains, draws, seed):
    errors, _, prediction = errors_and_scores(draws_of(regression(), chains, draws, seed), X[:, 0])
    variance = prediction.draws.view(chains, draws, 6).mean(1).var(0) / chains
    expected = (variance / prediction.std.flatten().square()).mean().sqrt()
    assert errors["prediction"] == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.parametrize("apart", [0.0, 0.2], ids=["mixed", "stuck"])
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_it_matches_the_spread_over_reruns(task, apart):
    bnn, y = regression(), X[:, 0]
    if task == "classification":
        bnn, y = bk.lift(nn.Linear(2, 3)), torch.arange(6) % 3
    reruns = [errors_and_scores(draws_of(bnn, 4, 10, seed, apart), y) for seed in range(60)]
    errors, scores, predictions = zip(*reruns, strict=True)
    if task == "regression":
        means = [p.mean for p in predictions]
        shares = torch.stack(means).var(0) / torch.stack([p.std**2 for p in predictions]).mean(0)
    else:
        probs = torch.stack([p.probs for p in predictions])
        shares = probs.var(0).sum(-1) / (probs * (1 - probs)).sum(-1).mean(0)
    spreads = {"prediction": float(shares.mean().sqrt())}
    spreads["nll"] = float(torch.tensor([each["nll"] for each in scores]).std())
    for name, spread in spreads.items():
        reported = math.sqrt(sum(each[name] ** 2 for each in errors) / len(errors))
        assert reported == pytest.approx(spread, rel=3.5 * math.sqrt(1 / 118 + 1 / 360))


@pytest.mark.parametrize("law", ["Gaussian", "Poisson", "NegativeBinomial"])
def test_the_report_has_an_error_for_each_score_and_says_how_to_halve_it(law):
    bnn = bk.lift(nn.Linear(2, 1), likelihood=getattr(bk.likelihoods, law)())
    report = bk.diagnose(draws_of(bnn, 3, 4, 0), (X, torch.arange(6.0)), ood=X + 1)
    assert report.monte_carlo_error.keys() == {"prediction", *report.metrics}
    assert "12 chains would halve" in " ".join(str(report).split())
    assert bk.diagnose(draws_of(regression(), 1, 4, 0), (X, X[:, 0])).monte_carlo_error == {}


@pytest.mark.parametrize(("shift", "warns"), [(1.0, False), (10.0, True)])
def test_a_row_far_beyond_all_draws_is_named(shift, warns):
    samples = draws_of(regression(), 3, 4, 0)
    y = samples.predict(X).mean.flatten() + shift * (torch.arange(6) == 4)
    assert any("Row 4" in text for text in bk.diagnose(samples, (X, y)).warnings) == warns
