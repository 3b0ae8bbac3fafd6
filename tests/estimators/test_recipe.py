"""The recipe for tables chooses its noise model by the data."""

import pandas as pd
import pytest
import torch
from scipy.stats import skew

import bnnkit as bk
from bnnkit.estimators import recipe
from bnnkit.estimators.columns import Number


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr(recipe, "_MOST_STEPS", 3000)


def fit(x, y, **options):
    return recipe.fit_table(x, y, task="regression", seed=0, chains=2, **options)


def test_noise_that_varies_is_found():
    x = torch.rand(1300, 2) * 4 - 2
    sd = 0.03 + 0.5 * (x[:, 1] > 0)
    y = x[:, 0].sin() + sd * torch.randn(1300)
    samples = fit(x[:300], y[:300])
    assert isinstance(samples.bnn.likelihood, bk.likelihoods.Heteroscedastic)
    best = -torch.distributions.Normal(x[:, 0].sin(), sd).log_prob(y)[300:].mean()
    # One noise for all rows would lose 1.03 nats.
    assert bk.evaluate(samples.predict(x[300:]), y[300:])["nll"] < best + 0.35


def test_repeated_targets_keep_one_noise():
    x = torch.randn(200, 2)
    samples = fit(x, (x[:, 0] + 0.3 * torch.randn(200)).relu())
    assert isinstance(samples.bnn.likelihood, bk.likelihoods.Gaussian)


def test_a_start_with_a_noise_output_predicts_as_before():
    x, y = torch.randn(20, 2), 5 + 3 * torch.randn(20)
    kinds = bk.likelihoods.Gaussian, bk.likelihoods.Heteroscedastic
    one, varying = (
        bk.lift(bk.nets.tabular(2, outputs), bk.priors.Horseshoe(), kind(standardize=y))
        for outputs, kind in enumerate(kinds, 1)
    )
    last = {name: 0.5 * torch.randn(3, 1, *site.shape) for name, site in one.sites.items()}
    widened = recipe._with_noise_output(last, varying, float(y.std(correction=0)))
    before, after = bk.Samples(one, last).predict(x), bk.Samples(varying, widened).predict(x)
    torch.testing.assert_close((after.mean, after.std), (before.mean, before.std))


def test_only_a_skewed_column_is_transformed():
    normal = pd.Series(torch.randn(500).double().numpy())
    for plain in (normal, normal.rank(), normal.clip(lower=0).rank(method="dense")):
        assert Number.of("a", plain).spread is None
    skewed = 2.718 ** (1.5 * normal)
    assert abs(skew(Number.of("a", skewed).encode(skewed)[:, 0])) < 0.2 * skew(skewed)


@pytest.fixture
def rows(monkeypatch):
    """With a few steps, and a noise that varies wherever it may."""
    monkeypatch.setattr(recipe, "_MOST_STEPS", 44)
    monkeypatch.setattr(recipe, "_SHORTEST_CYCLE", 3)
    monkeypatch.setattr(recipe, "_MARGIN", -1e9)
    monkeypatch.setattr("bnnkit.mcmc.samplers.isokinetic._WINDOWS", (5, 5))
    x = torch.randn(150, 2)
    return x, x[:, 0] + torch.randn(150)


def test_an_estimator_goes_on_under_the_noise_that_was_chosen(rows):
    model = bk.BNNRegressor(options={"chains": 2, "until": None}, random_state=0).fit(*rows)
    first = model.posterior_
    assert first.settings["init"] == "draws by pilot runs"
    options = {"chains": 2, "init": first, "schedule": bk.schedules.Cyclical(2, 3)}
    second = model.set_params(options=options).fit(*rows).posterior_
    assert isinstance(second.bnn.likelihood, bk.likelihoods.Heteroscedastic)


def test_a_fixed_head_keeps_one_noise(rows):
    samples = fit(*rows, prior={"head.bias": None, "*": bk.priors.Auto()})
    assert isinstance(samples.bnn.likelihood, bk.likelihoods.Gaussian)


def test_a_fit_resumes_with_no_seed_and_without_its_pilots(rows, tmp_path):
    """Timed pilots would not end in the same place again, so their result is kept."""
    model = bk.BNNRegressor(options={"chains": 2, "checkpoint": tmp_path / "run"})
    first = model.fit(*rows).posterior_
    (tmp_path / "run.pilot0").unlink()
    torch.testing.assert_close(model.fit(*rows).posterior_.weights, first.weights)
    assert not (tmp_path / "run.pilot0").exists()
    with pytest.raises(ValueError, match="of another run"):
        model.fit(rows[0][:, :1], rows[1])


def test_the_printed_next_step_runs_on_the_estimator(rows):
    x, y = (values.numpy() for values in rows)
    options = {"chains": 2, "schedule": bk.schedules.Cyclical(4, 3)}
    model = bk.BNNRegressor(options=options, max_time=1e4, random_state=0).fit(x, y)
    for report in (model.report_, model.diagnose(x, y)):
        (call,) = (line.strip() for line in str(report).splitlines() if line.startswith("    "))
        assert call.startswith("model.")
    exec(call, {"model": model, "report": report, "X": x, "y": y})
    assert model.posterior_.schedule == report.next_step["schedule"]
    assert (model.posterior_.chains, model.max_time) == (2, None)
