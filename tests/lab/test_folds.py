"""What a cell keeps of each held-out row, and cross-validation, for every form of data."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import bnnkit as bk
from bnnkit.data import held_out
from tests.lab.problems import TEST, TRAIN, make_net, prior_draws, results, sweep

ONE_PRIOR = {"Gaussian": bk.priors.Gaussian()}
X, Y = TRAIN


def chains(bnn, train, seed, count=3):
    sites, generator = bnn.sites.items(), torch.Generator().manual_seed(seed)
    draws = {
        n: s.loc + s.std * torch.randn(count, 2, *s.shape, generator=generator) for n, s in sites
    }
    return bk.Samples(bnn, draws, data=train)


class Items(Dataset):
    def __init__(self, *columns):
        self.columns = columns

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, row):
        return tuple(column[row] for column in self.columns)


class OnGraph(nn.Linear):
    def forward(self, x, edge_index):
        return super().forward(x.index_add(0, edge_index[0], x[edge_index[1]]))


def padded(items):
    x, y = zip(*items, strict=True)
    pad = nn.utils.rnn.pad_sequence
    return pad(x, batch_first=True), pad(y, batch_first=True, padding_value=-100)


WEIGHTS = torch.arange(32.0) % 4
TOKENS = [torch.arange(2 + row % 4) for row in range(12)]
VALUES = torch.stack([X.sum(1), X[:, 0].where(Y == 0, math.nan)], 1)
EDGES = torch.stack([torch.arange(31), torch.arange(1, 32)])
FRAME = pd.DataFrame(X.numpy(), columns=list("uvw"), index=range(50, 18, -1))
FORMS = {
    "tensors": {"train": TRAIN},
    "lists": {"train": [X.tolist(), Y.tolist()]},
    "frame": {"train": (FRAME, pd.Series(np.array(["a", "b"])[Y], FRAME.index))},
    "row weights": {"train": (X.numpy(), Y.numpy(), WEIGHTS.numpy())},
    "class weights": {
        "train": TRAIN,
        "likelihood": bk.likelihoods.Categorical(class_weight=[1, 3]),
    },
    "dataset": {"train": Items(X, Y, WEIGHTS)},
    "loader": {"train": DataLoader(TensorDataset(X, Y), 4, sampler=list(range(31, 3, -1)))},
    "tokens": {
        "net": nn.Embedding(5, 3),
        "train": DataLoader(Items(TOKENS, [t % 3 for t in TOKENS]), 4, collate_fn=padded),
    },
    "graph": {"net": OnGraph(3, 2), "train": ({"x": X, "edge_index": EDGES}, Y, WEIGHTS > 0)},
    "missing values": {
        "train": (X, VALUES),
        "likelihood": bk.likelihoods.Gaussian(standardize=VALUES, missing="skip"),
    },
}


@pytest.mark.filterwarnings("ignore::UserWarning")  # Draws of the prior fit badly.
@pytest.mark.parametrize("form", FORMS)
def test_rows_add_up_to_the_nll_and_each_is_held_out_once(form, tmp_path):
    options = {"priors": ONE_PRIOR, "method": chains, "out": tmp_path} | FORMS[form]
    whole = sweep(test=options["train"], **options)
    split = sweep(test=None, folds=2, **options)
    for study in (whole, split):
        for outcome in study._outcomes:
            rows = outcome.held_out
            nll = -np.average(rows.log_density, weights=rows.weights)
            assert nll == pytest.approx(outcome.metrics["nll"], rel=1e-5)
    own, *parts = (o.held_out for o in (*whole._outcomes, *split._outcomes))
    assert sorted(own.row_weights) == sorted(np.concatenate([p.row_weights for p in parts]))
    assert parts[0].train_rows == pytest.approx(
        parts[1].row_weights.sum() ** 2 / (parts[1].row_weights ** 2).sum()
    )
    again = sweep(test=None, folds=2, **options)._outcomes
    for read, part in zip(again, parts, strict=True):
        np.testing.assert_equal(vars(read.held_out), vars(part))


def test_the_densities_and_the_chains_error_are_those_of_the_draws():
    train, test = ((x, x.sum(1)) for x, _ in (TRAIN, TEST))
    net, likelihood = make_net(outputs=1), bk.likelihoods.Gaussian(2.0)
    study = sweep(net, train, test, priors=ONE_PRIOR, method=chains, likelihood=likelihood)
    rows = study._outcomes[0].held_out
    samples = chains(bk.lift(net, ONE_PRIOR["Gaussian"], likelihood), train, 0)
    terms = stats.norm.logpdf(test[1], samples.predict(test[0]).draws[..., 0], 2.0)
    np.testing.assert_allclose(rows.log_density, special.logsumexp(terms, 0, 1 / 6), rtol=1e-5)
    error = bk.diagnose(samples, test).monte_carlo_error["nll"]
    assert math.sqrt(2 * np.var(rows.nll_without_chain)) == pytest.approx(error, rel=1e-4)


def test_folds_are_stratified_and_the_same_for_every_prior_and_repeat():
    seen, labels = [], (torch.arange(32) % 8 == 0).long()

    def method(bnn, train, seed):
        seen.append((seed, train))
        return prior_draws(bnn, train, seed)

    study = sweep(
        train=(X, labels), test=None, folds=4, repeats=2, method=method, ood=5 * X, seed=3
    )
    assert [seed for seed, _ in seen[::2]] == list(range(3, 11))
    assert all((len(y), int(y.sum())) == (24, 3) for _, (_, y) in seen)
    used = [frozenset(x[:, 0].tolist()) for _, (x, _) in seen]
    assert used[:8] == used[8:]
    assert used[::2] == used[1::2]
    assert all(sum(row in rows for rows in used[:8:2]) == 3 for row in X[:, 0].tolist())
    assert study.table["fold"].tolist() == [0, 1, 2, 3] * 4
    means = study.table.groupby("prior")[["nll", "ood_auroc"]].mean().to_numpy()
    np.testing.assert_allclose(study.summary[["nll", "ood_auroc"]], means)
    assert study.differences["difference"].item() == pytest.approx(np.diff(means[:, 0]).item())
    assert "4 folds" in study._repr_html_()


def test_standardize_comes_from_each_folds_own_training_targets():
    y = X.sum(1) + 100 * (torch.arange(32) == 0)

    def method(bnn, train, seed):
        own = bk.likelihoods.Gaussian(standardize=held_out(train)[1]).standardize
        given = bnn.likelihood.standardize
        assert given.mean + given.std == pytest.approx(own.mean + own.std)
        return prior_draws(bnn, train, seed)

    options = {"likelihood": bk.likelihoods.Gaussian(standardize=y), "method": method}
    assert len(sweep(make_net(outputs=1), (X, y), None, folds=2, **options).table) == 4


def test_a_stored_fold_serves_only_the_same_rows(tmp_path, ran):
    options = {"test": None, "priors": ONE_PRIOR, "out": tmp_path}
    first = sweep(folds=2, **options)
    assert results(sweep(folds=2, repeats=2, **options))[:2].equals(results(first))
    assert len(ran) == 4
    sweep(folds=3, **options)
    sweep(folds=2, seed=2, **options)  # the seeds of the second repeat, on other folds
    assert len(ran) == 9


def test_a_setting_named_like_a_result_keeps_its_own_column():
    def method(bnn, train, seed, **settings):
        samples = chains(bnn, train, seed + int(10 * sum(settings.values())))
        samples.weights["head.weight.log_gain"] = torch.zeros(3, 2)
        return samples

    rules = {"head.weight": bk.priors.Auto(), "*": None}
    grid = {"scale": [2], "low": [3], "grid_low": [4], "reference": [5], "temperature": [0.5, 1]}
    study = sweep(priors={"a": rules, "b": rules}, method=method, grid=grid)
    for table in (study.table, study.summary, study.differences, study.cooling, study.scales):
        assert table.columns.is_unique
        assert set(table["grid_low"]) == {4}
    pair, scale = study.differences.iloc[0], study.scales.iloc[0]
    assert pair[["scale", "grid_grid_low", "grid_reference"]].tolist() == [2, 3, 5]
    assert (pair["reference"], pair["low"] <= 0) == ("a", True)
    assert scale[["grid_scale", "scale", "low"]].tolist() == [2, "head.weight.gain", 1]


def test_scalar_scales_and_the_reason_for_stopping_are_kept(tmp_path):
    def method(bnn, train, seed):
        samples = chains(bnn, train, seed)
        samples.weights["head.weight.log_gain"] = torch.linspace(0, 1, 6).view(3, 2)
        samples.settings["stopped"] = "converged"
        return samples

    priors = {"inferred": {"head.weight": bk.priors.Auto(), "*": None}}
    for _ in range(2):
        study = sweep(priors=priors, method=method, out=tmp_path)
        (row,) = study.scales.itertuples()
        assert row.scale == "head.weight.gain"
        assert np.log([row.low, row.median, row.high]) == pytest.approx([0.025, 0.5, 0.975])
        assert study.table["stopped"].tolist() == ["converged"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": None}, "test set, or folds=5"),
        ({"test": TEST}, "one or the other"),
        ({"folds": 1}, "at least 2"),
        ({"folds": 25, "train": (X, Y, WEIGHTS)}, "only 24 rows"),
        ({"grid": {"fold": [1]}}, "column of the table"),
        ({"train": (X, ["a"] * 31 + ["b"])}, "checking fold"),
    ],
)
def test_a_mistake_about_folds_is_refused_before_any_work(options, message, ran):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(**{"test": None, "folds": 2} | options)
    assert not ran
