import time

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

import bnnkit as bk
from tests.estimators.tables import NOISE, TINY, houses

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:tests")  # of runs this short


class SmallNet:
    """A function's text holds its address, which would give each worker other test names."""

    def __call__(self, inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))

    def __repr__(self):
        return "small_net"


small_net = SmallNet()


def expected_failures(estimator):
    return {
        "check_sample_weight_equivalence_on_dense_data": "Weighted and repeated rows have the "
        "same likelihood, but their draws differ by Monte-Carlo error, and the check allows none.",
    }


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(
    [kind(net=small_net, options=TINY) for kind in (bk.BNNRegressor, bk.BNNClassifier)],
    expected_failed_checks=expected_failures,
)
def test_the_checks_of_scikit_learn(estimator, check):
    check(estimator)


@pytest.fixture(scope="module")
def table():
    return houses(300)[0]


@pytest.fixture(scope="module")
def regressor(table):
    options = TINY | {"schedule": bk.schedules.Cyclical(20, 300)}
    model = bk.BNNRegressor(options=options, random_state=0)
    return model.fit(table.drop(columns="price"), table["price"])


def test_a_raw_table_gives_the_true_mean_and_honest_intervals(regressor):
    new, truth = houses(1000, seed=1)
    mean, std = regressor.predict(new, return_std=True)
    low, high = regressor.predict_interval(new, 0.9)
    assert np.sqrt(np.mean((mean - truth) ** 2)) < NOISE / 2  # The least effect has an sd of 12.
    assert std.mean() == pytest.approx(NOISE, rel=0.2)
    # The sd of the coverage is 0.01 from the 1,000 rows, and 0.014 from the estimated noise.
    assert new["price"].between(low, high).mean() == pytest.approx(0.9, abs=0.055)
    assert regressor.encoder_.left_out == {"listing": "an identifier"}


def test_an_unknown_category_lies_among_the_known_with_a_note(regressor, table, caplog):
    rows = table.iloc[[0] * 4].assign(town=["Cedar", "Elm", "Birch", " birch"])
    cedar, elm, birch, again = regressor.predict(rows)
    assert cedar < elm < birch == pytest.approx(again)
    assert "in 1 row: 'Elm'" in caplog.text


@pytest.mark.parametrize(("column", "cell"), [("town", "Elm"), ("area", np.nan), ("sold", None)])
def test_intervals_widen_by_what_an_unknown_cell_could_change(column, cell, regressor):
    new = houses(1000, seed=1)[0]
    hidden = new.assign(**{column: new[column].astype(object).mask(new.index < 900, cell)})
    mean, std = regressor.predict(hidden, return_std=True)
    errors = ((new["price"] - mean) / std)[:900]
    # The sd of a column is known to 4% from 300 rows. With its average, this would be over 3.
    assert errors.std() == pytest.approx(1, abs=0.15)
    np.testing.assert_allclose(mean[900:], regressor.predict(new[900:]))
    np.testing.assert_allclose(mean[:1], regressor.predict(hidden[:1]))


def test_the_distribution_and_the_reports_are_in_the_users_terms(regressor, table):
    rows = table.iloc[[5, 3]]
    frame = regressor.predict_distribution(rows).to_frame()
    assert frame.index.tolist() == [5, 3]
    np.testing.assert_allclose(frame["mean"], regressor.predict(rows))
    np.testing.assert_allclose(frame["mean"], regressor.predict(rows.to_dict("records")))
    gaps = table["price"].mask(table.index < 3)
    assert regressor.score(table, gaps) == pytest.approx(regressor.score(table[3:], gaps[3:]))
    rmse = np.sqrt(np.mean((regressor.predict(table) - table["price"]) ** 2))
    assert regressor.report_.metrics["rmse"] == pytest.approx(rmse, rel=1e-4)


def test_they_work_in_pipelines_and_searches(table):
    model = bk.BNNClassifier(net=small_net, options=TINY, random_state=0)
    pipeline = make_pipeline(FunctionTransformer(lambda t: t.drop(columns="price")), model)
    dear = np.where(table["price"] > table["price"].median(), "dear", "cheap")
    assert cross_validate(pipeline, table, dear, cv=2)["test_score"].min() > 0.8
    priors = [bk.priors.Gaussian(std=1e-3), bk.priors.Gaussian()]
    search = GridSearchCV(pipeline, {"bnnclassifier__prior": priors}, scoring="neg_log_loss", cv=2)
    assert search.fit(table, dear).best_index_ == 1


@pytest.mark.parametrize(
    "options",
    [
        {"options": TINY},
        {"options": TINY, "net": small_net, "likelihood": bk.likelihoods.Bernoulli()},
        *(
            {"method": name, "options": {"epochs": 60}}
            for name in ("laplace", "mc-dropout", "swag")
        ),
        {"method": "mean-field", "options": {"chains": 1, "schedule": TINY["schedule"]}},
    ],
    ids=lambda options: options.get("method", "sgmcmc"),
)
def test_the_file_needs_nothing_else(options, table, tmp_path):
    labels = table["town"].rename(None) == "Ash"
    model = bk.BNNClassifier(**options, random_state=0).fit(table, labels)
    model.save(tmp_path / "model.safetensors")
    loaded = bk.load(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(loaded.predict_proba(table), model.predict_proba(table))
    assert loaded.predict(table).dtype == bool
    assert loaded.score(table, labels) > 0.9
    assert b"L0-0000" not in (tmp_path / "model.safetensors").read_bytes()


def test_a_net_of_ones_own_class_is_passed_to_load(table, tmp_path):
    class Own(nn.Linear):
        pass

    model = bk.BNNRegressor(net=Own, options=TINY).fit(table[["area"]], table["price"])
    model.save(tmp_path / "model.safetensors")
    with pytest.raises(TypeError, match="Pass the net"):
        bk.load(tmp_path / "model.safetensors")
    loaded = bk.load(tmp_path / "model.safetensors", Own(1, 1))
    np.testing.assert_array_equal(loaded.predict(table), model.predict(table))


@pytest.mark.parametrize("name", ["Heteroscedastic", "StudentT", "Poisson"])
def test_a_likelihood_gets_its_outputs_and_the_scale_of_y(name, table):
    likelihood = getattr(bk.likelihoods, name)()
    y = (table["area"] / 30).round()
    options = TINY | {"schedule": bk.schedules.Cyclical(6, 200)}
    model = bk.BNNRegressor(net=small_net, likelihood=likelihood, options=options, random_state=0)
    assert model.fit(table[["area"]], y).score(table, y) > 0.9


def test_weights_move_the_fit_to_the_weighted_mean():
    x, y = np.tile([[0.0], [0.0], [1.0], [1.0]], (25, 1)), np.tile([0.0, 1.0], 50)
    model = bk.BNNRegressor(net=nn.Linear, options=TINY, random_state=0)
    mean = model.fit(x, y, sample_weight=1 + 3 * y).predict(x).mean()
    assert mean == pytest.approx(0.8, abs=0.05)  # The posterior sd is 0.025.


def test_weights_that_add_up_to_one_get_a_note(table, caplog):
    model = bk.BNNRegressor(net=nn.Linear, options=TINY)
    model.fit(table[["area"]], table["price"], np.full(300, 1 / 300))
    assert "these 300 count as only 1." in caplog.text


def test_rows_with_no_target_are_left_out_and_counted(table, caplog):
    y = table["town"].tolist()
    y[:3] = None, np.nan, pd.NA
    model = bk.BNNClassifier(net=nn.Linear, options=TINY).fit(table[["area"]], y)
    assert model.classes_.tolist() == ["Ash", "Birch", "Cedar"]
    assert "target is missing: 3 rows" in caplog.text
    assert model.score(table, y) == np.mean(model.predict(table[3:]) == table["town"][3:])


def test_the_method_gets_what_is_left_of_max_time(table):
    given = []

    def method(bnn, data, max_time, **options):
        given.append(max_time)
        return bk.train(bnn, data, epochs=1, **options)

    started = time.monotonic()
    bk.BNNRegressor(method=method, prior=bk.priors.Gaussian(), max_time=100).fit(table, table.area)
    assert 100 - (time.monotonic() - started) < given[0] < 100


@pytest.mark.parametrize(
    ("model", "target", "message"),
    [
        (bk.BNNRegressor(), "town", "use bk.BNNClassifier"),
        (bk.BNNClassifier(), "price", "use bk.BNNRegressor"),
        (bk.BNNClassifier(), "listing", "300 class"),
        (bk.BNNRegressor(method="nuts"), "price", "method must be one of"),
        (bk.BNNRegressor(method="swag", max_time=3), "price", "max_time needs"),
        (bk.BNNRegressor(options={"seed": 1}), "price", "Pass random_state="),
        (bk.BNNRegressor(net=nn.Linear(3, 1)), "price", "net=lambda inputs"),
        (bk.BNNRegressor(likelihood=bk.likelihoods.Categorical()), "price", "Use bk.BNNClassifier"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(model, target, message, table):
    with pytest.raises(ValueError, match=message):
        model.fit(table.drop(columns=target), table[target])
