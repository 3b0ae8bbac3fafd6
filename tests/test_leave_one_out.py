"""`bk.loo` and `to_arviz(data)`, against a linear regression's closed form and SciPy."""

import math
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader

import bnnkit as bk
from bnnkit import likelihoods
from bnnkit.posterior.arviz_bridge import import_arviz
from bnnkit.schedules import Cyclical
from tests.oracles import STANDARD_ERRORS

QUIET = {"seed": 0, "progress": False}
ROWS, NOISE = 40, 30.0
az = import_arviz()
IS_OLD = az.__version__.startswith("0.")


def scores(result):
    return (result.loo_i if IS_OLD else result.elpd_i).values


def regression(std=1.0):
    """Targets far from unit scale. Also each row's exact leave-one-out density in units of y."""
    generator = torch.Generator().manual_seed(0)
    x, noise = torch.randn(ROWS, 3, generator=generator).double().split([2, 1], 1)
    y = 500 + 80 * x[:, 0] + NOISE * noise[:, 0]
    likelihood = likelihoods.Gaussian(NOISE, standardize=y)
    bnn = bk.lift(nn.Linear(2, 1).double(), bk.priors.Gaussian(std), likelihood)
    design, sd = np.c_[x.numpy(), np.ones(ROWS)], float(y.std(correction=0))
    precision = np.linalg.inv((std * sd) ** 2 * design @ design.T + NOISE**2 * np.eye(ROWS))
    variance = 1 / precision.diagonal()  # Rasmussen and Williams (2006), equation 5.12
    exact = stats.norm.logpdf(variance * (precision @ (y - y.mean()).numpy()), 0, variance**0.5)
    return bnn, (x, y), exact


@pytest.fixture(scope="module")
def fitted():
    bnn, data, exact = regression()
    return bk.sgmcmc(bnn, data, chains=40, cycles=40, **QUIET), data, exact


def random_draws(bnn, chains=2, draws=20):
    weights = {n: 0.3 * s.sample((chains, draws)) for n, s in bnn.sites.items()}
    return bk.Samples(bnn, weights)


def test_it_matches_the_closed_form_in_the_units_of_y(fitted):
    samples, data, exact = fitted
    result, converted = bk.loo(samples, data), samples.to_arviz(data)
    # The estimate is -log mean(1 / p), whose error the spread between the chains gives.
    terms = converted.log_likelihood["y"].values
    by_chain = np.exp(exact - terms).mean(1)
    root = math.sqrt(samples.chains)
    np.testing.assert_array_less(
        abs(scores(result) - exact), STANDARD_ERRORS * by_chain.std(0) / root
    )
    tolerance = STANDARD_ERRORS * by_chain.sum(1).std() / root
    assert abs(scores(result).sum() - exact.sum()) < tolerance
    assert np.log(np.exp(terms).mean((0, 1))).sum() - exact.sum() > 3 * tolerance  # in-sample
    assert not result.warning
    assert scores(az.loo(converted, pointwise=True)).sum() == pytest.approx(
        exact.sum(), abs=tolerance
    )


# ArviZ uses names that pandas, matplotlib and xarray have deprecated.
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_arviz_compares_results_and_checks_predictions(fitted):
    samples, data, _ = fitted
    narrow = bk.sgmcmc(regression(std=0.03)[0], data, chains=20, **QUIET)
    fits = {"narrow": narrow, "wide": samples}
    for convert in (bk.loo, bk.Samples.to_arviz):
        table = az.compare({name: convert(fit, data) for name, fit in fits.items()})
        assert list(table.index) == ["wide", "narrow"]
    converted = samples.to_arviz(data, seed=0)
    levels = az.loo_pit(converted, y="y") if IS_OLD else az.loo_pit(converted)["y"]
    assert stats.kstest(np.asarray(levels), "uniform").pvalue > 1e-3
    (az.plot_ppc if IS_OLD else az.plot_ppc_dist)(converted.isel(draw=slice(2)))
    plt.close("all")


def test_other_rows_are_refused_and_another_order_is_not(fitted, tmp_path):
    samples, (x, y), _ = fitted
    samples.save(tmp_path / "fit")
    samples = bk.load(tmp_path / "fit", samples.bnn)
    expected = scores(bk.loo(samples, (x, y)))
    np.testing.assert_allclose(scores(bk.loo(samples, (x.flip(0), y.flip(0))))[::-1], expected)
    with pytest.raises(ValueError, match="The fit had 40 rows, and this data has 39"):
        bk.loo(samples, (x[1:], y[1:]))
    one_changed = y + NOISE * (torch.arange(ROWS) == 3)
    for other in [(x, one_changed), (-x, y), (x, y, torch.full((ROWS,), 2.0))]:
        with pytest.raises(ValueError, match="not the rows of the fit"):
            bk.loo(samples, other)
    with pytest.warns(UserWarning, match="predictive checks, but not arviz.loo. These are not"):
        samples.to_arviz((x, one_changed))


def test_what_is_not_the_posterior_is_refused_or_doubted():
    bnn, data, _ = regression()
    with pytest.raises(ValueError, match=r"tempered, with temperature=0\.5"):
        bk.loo(bk.sgmcmc(bnn, data, temperature=0.5, cycles=2, **QUIET), data)
    with pytest.raises(ValueError, match="holds no draws from the posterior"):
        bk.loo(bk.train(bnn, data, epochs=2, **QUIET), data)
    options = {"schedule": Cyclical(2, 20, burn_in=1, draws=15), "chains": 2, **QUIET}
    with pytest.raises(ValueError, match=r"tempered, with kl_weight=0\.1"):
        bk.loo(bk.svi(bk.guides.mean_field(bnn), data, kl_weight=0.1, **options), data)
    with pytest.warns(UserWarning, match="only approximate the posterior"):
        assert bk.loo(bk.svi(bk.guides.mean_field(bnn), data, **options), data).warning
    with pytest.warns(UserWarning, match="saw augmented rows"):
        bk.loo(bk.sgmcmc(bnn, data, augment=lambda x, _: x + 0.1, **options), data)
    with pytest.raises(TypeError, match="Expected a fitted posterior"):
        bk.loo(bnn, data)


def test_chains_that_agree_on_a_bias_are_doubted():
    bnn, data, _ = regression()
    schedule = bk.schedules.Constant(2400, draws=100)
    samples = bk.sgmcmc(bnn, data, schedule=schedule, lr=0.1, mass=1.0, momentum=0.0, **QUIET)
    with pytest.warns(UserWarning, match="has not converged.*step size is too large") as caught:
        result = bk.loo(samples, data)
    assert str(caught[0].message).count("\n- ") == 1  # No other check sees it.
    assert result.warning


def test_few_draws_and_influential_rows_are_named(fitted):
    samples, (x, y), _ = fitted

    def part(take):
        return bk.Samples(samples.bnn, {name: take(w) for name, w in samples.weights.items()})

    with pytest.raises(ValueError, match="needs 25 draws, and hundreds to be good, got 20"):
        bk.loo(part(lambda w: w[:2, :10]), (x, y))
    with pytest.warns(
        UserWarning, match=r"(?s)no record by which.*800 draws are worth about \d\d? "
    ):
        bk.loo(part(lambda w: w[:4, :10].repeat_interleave(20, 1)), (x, y))
    far = torch.where(torch.arange(ROWS)[:, None] == 0, 12.0, x)
    with pytest.warns(UserWarning, match=r"1 of 40 rows \(2.5%\) have a Pareto k above 0.68"):
        bk.loo(bk.sgmcmc(samples.bnn, (far, y), chains=40, cycles=40, **QUIET), (far, y))


def test_labels_that_every_draw_is_sure_of_score_zero():
    x = torch.tensor([[-9.0], [9.0], [0.1], [-0.2]])
    bnn = bk.lift(nn.Linear(1, 1, bias=False), likelihood=likelihoods.Bernoulli())
    samples = bk.Samples(bnn, {"weight": 20 + torch.rand(4, 100, 1, 1)})
    with pytest.warns(UserWarning, match="no record by which") as caught:
        result = bk.loo(samples, (x, ["no", "yes", "yes", "no"]))
    assert "Pareto" not in str(caught[0].message)
    np.testing.assert_allclose(scores(result)[:2], 0, atol=1e-8)


def gamma(outputs):
    return torch.distributions.Gamma(outputs[:, 0].exp() + 3, outputs[:, 1].exp())


def joint(outputs):
    return torch.distributions.MultivariateNormal(outputs, torch.eye(2) + 0.5)


X = torch.randn(30, 3, generator=torch.Generator().manual_seed(0))
REAL, COUNTS = 5 + 2 * X[:, :2], (X[:, :2].abs() * 2).round()
LAWS = {
    "Gaussian": (likelihoods.Gaussian(standardize=REAL), 2, REAL),
    "Heteroscedastic": (likelihoods.Heteroscedastic(standardize=REAL), 4, REAL),
    "StudentT": (likelihoods.StudentT(df=6, standardize=REAL), 2, REAL),
    "Poisson": (likelihoods.Poisson(), 2, COUNTS),
    "NegativeBinomial": (likelihoods.NegativeBinomial(), 2, COUNTS),
    "Categorical": (likelihoods.Categorical(), 3, X.argmax(1)),
    "Bernoulli": (likelihoods.Bernoulli(), 2, (X[:, :2] > 0).long()),
    "gamma": (likelihoods.Custom(gamma), 2, REAL[:, 0].abs()),
    "joint": (likelihoods.Custom(joint), 2, REAL),
}


@pytest.mark.parametrize("name", LAWS)
def test_every_likelihood_agrees_with_its_prediction(name):
    likelihood, outputs, y = LAWS[name]
    samples = random_draws(bk.lift(nn.Linear(3, outputs), likelihood=likelihood), draws=100)
    converted, prediction = samples.to_arviz((X, y), seed=0), samples.predict(X)
    terms = converted.log_likelihood["y"]
    assert terms.dims == ("chain", "draw", "row")
    np.testing.assert_allclose(terms.sum("row"), samples.log_likelihood((X, y)), rtol=1e-5)
    np.testing.assert_array_equal(converted.observed_data["y"], y)
    replicates = converted.posterior_predictive["y"].values.reshape(200, *y.shape)
    assert (replicates.dtype == np.int64) == (y is COUNTS or not y.is_floating_point())
    if likelihood.task == "classification":
        probs = (
            likelihood.log_probs(prediction.draws.flatten(0, 1)).exp()[..., 0].view(200, *y.shape)
        )
        replicates, mean, sd = replicates == 0, probs, (probs * (1 - probs)).sqrt()
    else:
        mean, sd = (t.reshape(replicates.shape) for t in (prediction.draws, prediction.noise))
    # Each replicate follows its own draw's law. Targets of one row may be correlated.
    z = ((replicates - mean.numpy()) / sd.numpy()).reshape(200 * len(y), -1)
    for values, expected in [(z.mean(1), 0), ((z**2).mean(1), 1)]:
        assert abs(values.mean() - expected) < STANDARD_ERRORS * stats.sem(values)
    again = samples.to_arviz((X, y), seed=0).posterior_predictive["y"]
    np.testing.assert_array_equal(again, converted.posterior_predictive["y"])


@settings(max_examples=8)
@given(seed=st.integers(0, 1000), is_by_row=st.booleans())
def test_weights_and_gaps_against_scipy(seed, is_by_row):
    torch.manual_seed(seed)
    weights = torch.randint(3, (30, 1 if is_by_row else 2)).expand(30, 2).numpy()
    y = pd.DataFrame(REAL.numpy().copy(), columns=["a", "b"])
    y.iloc[0] = np.nan
    likelihood = likelihoods.Gaussian(2.0, missing="skip")
    samples = random_draws(bk.lift(nn.Linear(3, 2, bias=False), likelihood=likelihood))
    converted, counts = samples.to_arviz((X, y, weights)), weights * y.notna().to_numpy()
    terms = stats.norm.logpdf(REAL, X @ samples.weights["weight"].mT, 2.0) * counts
    rows = np.flatnonzero(counts.any(1))
    np.testing.assert_array_equal(converted.log_likelihood["row"], rows)
    np.testing.assert_allclose(converted.log_likelihood["y"], terms.sum(3)[..., rows], rtol=1e-5)
    observed = converted.observed_data["y"]
    np.testing.assert_array_equal(observed.values.ravel(), REAL.numpy()[counts > 0])
    assert converted.posterior_predictive["y"].dims[2:] == observed.dims
    if is_by_row:
        assert observed.dims[0] == "row"
    else:
        np.testing.assert_array_equal(
            observed, REAL.numpy()[observed.target_row, observed.target_place]
        )
    with pytest.warns(UserWarning, match="The targets have weights"):
        assert len(scores(bk.loo(samples, (X, y, weights)))) == len(rows)


def test_tokens_of_several_lengths_in_several_batches():
    lengths = [2] * 280 + [4, 3] * 140
    rows = [(torch.randint(5, (n,)), torch.randint(3, (n,))) for n in lengths]

    def collate(batch):
        pad, (x, y) = nn.utils.rnn.pad_sequence, zip(*batch, strict=True)
        return pad(x, batch_first=True), pad(y, batch_first=True, padding_value=-100)

    net = nn.Sequential(nn.Embedding(5, 3))
    samples = random_draws(bk.lift(net, likelihood=likelihoods.Categorical(class_dim=-1)))
    converted = samples.to_arviz(DataLoader(rows, 32, shuffle=True, collate_fn=collate))
    table = samples.weights["0.weight"].log_softmax(-1)
    expected = torch.stack([table[:, :, x, y].sum(-1) for x, y in rows], -1)
    np.testing.assert_allclose(converted.log_likelihood["y"], expected, rtol=1e-5)
    observed = converted.observed_data["y"]
    np.testing.assert_array_equal(observed, torch.cat([y for _, y in rows]))
    np.testing.assert_array_equal(np.bincount(observed.target_row), lengths)
    with warnings.catch_warnings(action="ignore"):
        (az.plot_ppc if IS_OLD else az.plot_ppc_rootogram)(converted.isel(draw=slice(2)))
    plt.close("all")


def test_a_table_with_inferred_noise_and_scales_is_recognised():
    x = pd.DataFrame(X.numpy(), columns=["a", "b", "c"])
    y = (100 + 20 * x["a"] + 5 * np.random.default_rng(0).standard_normal(len(x))).rename("price")
    net = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1))
    bnn = bk.lift(net, bk.priors.Auto(), likelihoods.Gaussian(standardize=y))
    samples = bk.sgmcmc(bnn, (x, y), schedule=Cyclical(10, 40, burn_in=2), **QUIET)
    converted = samples.to_arviz((x[["c", "a", "b"]], y))  # It would warn of other rows.
    prediction = samples.predict(x)
    mean, sd = (t.reshape(4, 8, -1) for t in (prediction.draws, prediction.noise))
    expected = stats.norm.logpdf(y.to_numpy(), mean, sd)
    np.testing.assert_allclose(converted.log_likelihood["y"], expected, rtol=1e-4)
    with pytest.warns(UserWarning, match="The 32 draws are worth about"):
        assert len(scores(bk.loo(samples, (x, y)))) == len(x)


def test_too_much_is_refused_before_the_work(fitted, monkeypatch):
    samples, data, _ = fitted
    monkeypatch.setattr("bnnkit.memory.free_memory", lambda device: 1e6)
    monkeypatch.setattr("bnnkit.posterior.pointwise.over_draws", None)
    for call in (bk.loo, bk.Samples.to_arviz):
        with pytest.raises(ValueError, match=r"log-likelihoods .*of 40 rows under .* would take"):
            call(samples, data)
