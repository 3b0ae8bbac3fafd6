import math
import random
import signal
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from tqdm import tqdm

import bnnkit as bk
from tests.lab import problems
from tests.lab.problems import BASELINE, PRIORS, SAMPLER, TEST, TRAIN, prior_draws, stored, sweep

ONE_PRIOR = {"Gaussian": bk.priors.Gaussian()}


def jitter(x, generator):
    return x + 0.3 * torch.randn(x.shape, generator=generator)


def test_each_row_is_the_fit_that_its_labels_name():
    ood = 5 * TEST[0].flip(0)
    grid = {"temperature": np.array([0.1, 1.0]), "augment": [None, jitter]}
    options = {"method": SAMPLER, "baseline": BASELINE, "repeats": 2, "seed": 7, "ood": ood}
    table = sweep(grid=grid, **options).table
    assert list(table) == [
        *("prior", "temperature", "augment", "repeat", "seed", "error", "nll", "brier", "ece"),
        *("classwise_ece", "ood_auroc", "r_hat", "verdict", "seconds", "reason"),
    ]
    assert table["prior"].value_counts().to_dict() == {"Gaussian": 8, "Laplace": 8, "SGD": 4}
    assert table.query("prior == 'SGD'")["temperature"].isna().all()

    def check(query, posterior):
        (row,) = table.query(f"augment == 'jitter' and repeat == 1 and {query}").itertuples()
        scores = bk.evaluate(posterior.predict(TEST[0]), TEST[1], ood=posterior.predict(ood))
        expected = (scores["nll"], 1 - scores["accuracy"], scores["ood_auroc"])
        assert (row.nll, row.error, row.ood_auroc) == expected

    bnn = bk.lift(problems.make_net(), PRIORS["Laplace"])
    shared = {"seed": 8, "augment": jitter}
    check(
        "prior == 'Laplace' and temperature == 0.1", SAMPLER(bnn, TRAIN, temperature=0.1, **shared)
    )
    # With any weight on the prior, this one would give another result.
    bnn = bk.lift(problems.make_net(), bk.priors.Laplace())
    check(
        "prior == 'SGD'",
        bk.train(bnn, TRAIN, optimizer="sgd", prior_weight=0, **BASELINE, **shared),
    )


def test_the_verdict_and_r_hat_are_those_of_diagnose():
    def apart(bnn, train, seed):
        generator = torch.Generator().manual_seed(seed)
        draws = {n: torch.randn(2, 20, *s.shape, generator=generator) for n, s in bnn.sites.items()}
        return bk.Samples(
            bnn,
            {
                name: w + torch.tensor([0, 5]).view(2, *[1] * (w.ndim - 1))
                for name, w in draws.items()
            },
        )

    study = sweep(priors=ONE_PRIOR, method=apart)
    report = bk.diagnose(apart(bk.lift(problems.make_net()), TRAIN, 0), TEST)
    (row,) = study.table.itertuples()
    assert row.verdict == report.verdict == "not converged"
    assert row.r_hat == report.diagnostics.mixing.typical_rhat
    assert "1 of 1 cells did not converge" in str(study)


SHORT = {"schedule": bk.schedules.Cyclical(2, 3), "compile": False}


@pytest.mark.parametrize(
    ("method", "grid"),
    [
        (partial(bk.train, epochs=3, compile=False), {"members": [1, 2]}),
        (partial(bk.swag, epochs=8, rank=2, draws=2, compile=False), {"lr": [0.01, 0.02]}),
        (
            lambda bnn, train, **o: bk.svi(bk.guides.mean_field(bnn), train, **SHORT, **o),
            {"kl_weight": {"cold": 0.1, "Bayes": 1.0}},
        ),
    ],
    ids=["train", "swag", "svi"],
)
def test_every_method_sweeps_a_regression_under_rules(method, grid):
    train, test = ((x, x.sum(1)) for x, _ in (TRAIN, TEST))
    priors = {"head": {"head.*": bk.priors.Laplace(), "*": None}}
    likelihood = bk.likelihoods.Gaussian(std=1.0)
    options = {"priors": priors, "likelihood": likelihood, "baseline": BASELINE}
    study = sweep(problems.make_net(outputs=1), train, test, method=method, grid=grid, **options)
    scores = study.table[["rmse", "nll", "coverage", "crps"]]
    assert np.isfinite(scores).all(axis=None)
    assert scores["nll"].nunique() == 3
    assert "RMSE" in study._repr_html_()


def test_a_diverged_cell_is_recorded_and_the_rest_go_on(tmp_path, ran):
    options = {
        "priors": ONE_PRIOR,
        "method": SAMPLER,
        "grid": {"lr": [1e30, 0.01]},
        "out": tmp_path,
    }
    study = sweep(**options)
    bad, good = study.table.itertuples()
    assert (bad.verdict, math.isnan(bad.nll), math.isfinite(good.nll)) == ("diverged", True, True)
    assert "diverged" in bad.reason
    assert "1 of 2 cells did not converge" in study._repr_html_()
    pd.testing.assert_frame_equal(sweep(**options).table, study.table)
    assert len(ran) == 2


def test_a_sweep_in_which_all_diverges_says_so_and_still_has_a_page():
    with pytest.warns(UserWarning, match="Every cell"):
        study = sweep(grid={"temperature": [math.inf]}, repeats=2)
    assert set(study.table["verdict"]) == {"diverged"}
    assert "4 of 4 cells did not converge" in study._repr_html_()


def _with_a_bug(bnn):
    return bnn.sites["haed.weight"]


def _cut_short(bnn):
    samples = prior_draws(bnn, TRAIN, 0)
    samples.settings["interrupted"] = True
    return samples


def _built_on_a_stage_cut_short(bnn):
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    return prior_draws(bnn, TRAIN, 0)


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (_with_a_bug, KeyError),
        (lambda bnn: None, TypeError),
        (_cut_short, KeyboardInterrupt),
        (_built_on_a_stage_cut_short, KeyboardInterrupt),
    ],
)
def test_a_bug_or_ctrl_c_stops_the_sweep_and_is_not_stored(fault, error, tmp_path, ran):
    def method(bnn, train, seed):
        return fault(bnn) if seed == 1 else prior_draws(bnn, train, seed)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    try:
        with pytest.raises(error) as caught:
            sweep(priors=ONE_PRIOR, method=method, repeats=3, out=tmp_path)
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert (len(ran), len(stored(tmp_path))) == (2, 1)
    assert error is KeyboardInterrupt or "repeat=1" in caught.value.__notes__[0]


def test_cells_show_no_bars_and_their_warnings_come_once(capsys):
    def noisy(bnn, train, seed):
        list(tqdm(range(3)))
        bk.errors.warn("Mind the gap.")
        return prior_draws(bnn, train, seed)

    with pytest.warns(UserWarning, match="In 2 of 2 fits: Mind the gap") as caught:
        sweep(method=noisy)
    assert len(caught) == 1
    assert capsys.readouterr().err == ""


def test_a_method_that_drops_a_setting_is_noticed():
    with pytest.warns(UserWarning, match="temperature made no difference"):
        sweep(
            method=lambda bnn, train, **o: prior_draws(bnn, train, 0), grid={"temperature": [1, 2]}
        )


def test_the_callers_state_neither_matters_nor_changes():
    net = problems.make_net()
    first = sweep(net, method=SAMPLER)
    torch.manual_seed(5)
    states = torch.get_rng_state(), random.getstate()
    seen = []

    def method(bnn, train, seed):
        seen.append(torch.get_num_threads())
        return SAMPLER(bnn, train, seed=seed)

    with bk.runtime.threads(2):
        second = sweep(net, method=method)
        assert torch.get_num_threads() == 2
    assert seen == [1, 1]
    pd.testing.assert_frame_equal(
        problems.results(first), problems.results(second), check_exact=True
    )
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate()
    assert net.training


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"temprature": [1]}}, "no setting 'temprature'. Did you mean 'temperature'"),
        ({"method": partial(bk.sgmcmc, chain=2)}, "Did you mean 'chains'"),
        ({"baseline": {"epoch": 2}}, "baseline train has no setting 'epoch'"),
        ({"baseline": bk.train}, "options for bk.train"),
        ({"method": bk.svi}, "takes a guide"),
        ({"method": "sgmcmc"}, "must be a function"),
        ({"method": lambda bnn, train: None}, "seed"),
        ({"method": partial(bk.sgmcmc, seed=0)}, "own seed"),
        ({"method": partial(bk.sgmcmc, checkpoint="x")}, "share that file"),
        ({"method": bk.sgmcmc, "grid": {"gain": [1, 3]}}, "option of a prior"),
        ({"method": bk.sgmcmc, "grid": {"temperature": [1, 0]}}, "must be positive"),
        ({"grid": {"temperature": 0.1}}, "must be a list"),
        ({"grid": {"temperature": []}}, "is empty"),
        ({"grid": {"temperature": [1, 1.0]}}, "read the same"),
        ({"grid": {"temperature": [lambda x: x, lambda x: -x]}}, "name them"),
        ({"grid": {"prior": [1]}}, "column of the table"),
        ({"grid": {"nll_se": [1]}}, "column of the table"),
        ({"grid": {"temperature": range(1, 6000)}}, "11,998 cells"),
        ({"priors": [bk.priors.Gaussian()]}, "must map labels"),
        ({"priors": {}}, "is empty"),
        ({"priors": {"SGD": bk.priors.Gaussian()}, "baseline": True}, "baseline's"),
        ({"priors": {**PRIORS, "last": bk.priors.Matern()}}, "(?s)no filter.*prior 'last'"),
        ({"repeats": 0}, "at least 1"),
        ({"workers": 0}, "at least 1"),
        ({"executor": "dask"}, "Dask Client"),
        ({"test": (TEST[0], TEST[1][:3])}, "checking the test data"),
        ({"ood": torch.full((3, 3), math.nan)}, "checking the ood data"),
        ({"out": __file__}, "not a writable folder"),
    ],
)
def test_a_mistake_is_refused_before_any_work(options, message, ran):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(**options)
    assert not ran


@pytest.mark.parametrize("make", [torch.tensor, lambda values: torch.tensor(values).numpy()])
def test_single_precision_values_are_labelled_as_typed_and_passed_as_they_are(make):
    values = make([0.1, 1.0])
    table, exact = (sweep(grid={"temperature": v}).table for v in (values, values.tolist()))
    assert table["temperature"].unique().tolist() == [0.1, 1.0]
    assert table["nll"].equals(exact["nll"])
