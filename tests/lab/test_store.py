import dataclasses
import json
import math
import shutil
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import bnnkit as bk
from bnnkit.lab.store import CellStore, key_of
from bnnkit.storage.fingerprint import Fingerprints
from tests.fixtures import sweeps
from tests.lab import problems
from tests.lab.problems import PRIORS, SAMPLER, TEST, TRAIN, make_net, prior_draws, stored, sweep

FIXTURE = Path(__file__).with_name("version_1")
ONE = {"priors": {"Gaussian": bk.priors.Gaussian()}, "grid": {"temperature": [1.0]}}


def test_a_larger_sweep_keeps_the_old_cells_whatever_their_labels(tmp_path, ran):
    old = sweep(**ONE, baseline=problems.BASELINE, out=tmp_path).table
    files = stored(tmp_path)
    ran.clear()
    priors = {"Laplace": PRIORS["Laplace"], "renamed": bk.priors.Gaussian()}
    grid = {"temperature": [0.5, 1.0]}
    new = sweep(priors=priors, grid=grid, repeats=2, baseline=problems.BASELINE, out=tmp_path).table
    assert len(ran) == len(new) - len(old) == 8
    assert files.items() <= stored(tmp_path).items()
    kept = new.query("prior != 'Laplace' and temperature != 0.5 and repeat == 0")
    assert (
        kept[["nll", "seconds"]].to_numpy().tolist() == old[["nll", "seconds"]].to_numpy().tolist()
    )


def _nudged(rows, place=0):
    x, y = (tensor.clone() for tensor in rows)
    if place:
        y[-1] = 1 - y[-1]
    else:
        x[-1, -1] += 1e-3
    return x, y


class OtherForward(problems.Net):
    def forward(self, x):
        return self.head(self.hidden(x).relu())


def _other_forward():
    net = make_net()
    net.__class__ = OtherForward
    return net


CHANGES = {
    "code of the net": {"net": _other_forward()},
    "a frozen layer": {
        "net": make_net().apply(
            lambda m: getattr(m, "in_features", 0) == 3 and m.requires_grad_(False)
        )
    },
    "a training input": {"train": _nudged(TRAIN)},
    "a training label": {"train": _nudged(TRAIN, 1)},
    "a test input": {"test": _nudged(TEST)},
    "a test label": {"test": _nudged(TEST, 1)},
    "ood": {"ood": TEST[0] + 1},
    "prior": {"priors": {"Gaussian": bk.priors.Gaussian(gain=1.01)}},
    "setting": {"grid": {"temperature": {1.0: 1.01}}},
    "bound option": {"method": partial(prior_draws, temperature=2.0), "grid": None},
    "method": {"method": lambda *data, **o: prior_draws(*data, **o)},
    "seed": {"seed": 1},
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_is_served_a_stale_cell(change, tmp_path, ran):
    sweep(**ONE, out=tmp_path)
    sweep(**ONE, out=tmp_path)
    assert len(ran) == 1
    sweep(**ONE | CHANGES[change], out=tmp_path)
    assert len(ran) == 2


def test_the_likelihood_counts_to_its_last_digit(tmp_path, ran):
    train, test = ((x, x.sum(1)) for x, _ in (TRAIN, TEST))
    for shift in (0, 0, 1e-6):
        likelihood = bk.likelihoods.Gaussian(1.0, standardize=train[1].double() + shift)
        sweep(make_net(outputs=1), train, test, **ONE, likelihood=likelihood, out=tmp_path)
    assert len(ran) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"method": prior_draws},
        {"method": partial(SAMPLER, init="net")},
        {"method": SAMPLER, "priors": {"near": bk.priors.Gaussian(center="net")}},
        {"method": SAMPLER, "priors": {"head": {"head.*": bk.priors.Gaussian(), "*": None}}},
    ],
)
def test_weights_count_wherever_the_fit_may_use_them(options, tmp_path, ran):
    sweep(make_net(0), **ONE | options, out=tmp_path)
    with pytest.warns(UserWarning, match="other weights.*manual_seed"):
        sweep(make_net(1), **ONE | options, out=tmp_path)
    assert len(ran) == 2


def test_weights_that_the_fit_discards_do_not_count(tmp_path, ran):
    options = ONE | {"method": SAMPLER, "baseline": problems.BASELINE}
    sweep(make_net(0), **options, out=tmp_path)
    served = sweep(make_net(1).eval(), **options, out=tmp_path)
    assert len(ran) == 2
    fresh = sweep(make_net(1).eval(), **options)
    pd.testing.assert_frame_equal(*map(problems.results, (served, fresh)), check_exact=True)


class OnDisk(Dataset):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 8

    def __getitem__(self, row):
        return np.load(self.path)[row] + torch.randn(3).numpy(), row % 2


def test_a_dataset_counts_by_its_rows_and_its_loader(tmp_path, ran):
    path = tmp_path / "x.npy"
    for x, size, total in ((TRAIN[0], 4, 1), (TRAIN[0], 4, 1), (TRAIN[0], 2, 2), (-TRAIN[0], 2, 3)):
        np.save(path, x.numpy())
        sweep(train=DataLoader(OnDisk(path), size, shuffle=True), **ONE, out=tmp_path)
        assert len(ran) == total


def test_frames_with_named_classes_are_stored_too(tmp_path, ran):
    for names, total in ((["a", "b"], 1), (["a", "b"], 1), (["b", "a"], 2)):
        train, test = (
            (pd.DataFrame(x.numpy(), columns=list("uvw")), pd.Series([names[k] for k in y]))
            for x, y in (TRAIN, TEST)
        )
        sweep(train=train, test=test, **ONE, method=SAMPLER, out=tmp_path)
        assert len(ran) == total


def test_what_cannot_be_seen_into_is_not_stored_or_sent(tmp_path):
    local = threading.local()

    def method(bnn, train, seed):
        return prior_draws(bnn, train, seed, getattr(local, "temperature", 1.0))

    with pytest.raises(TypeError, match="stale"):
        sweep(method=method, out=tmp_path)
    with pytest.raises(TypeError, match="workers=1"):
        sweep(method=method, workers=2)
    assert len(sweep(method=method).table) == 2


def test_a_damaged_cell_runs_again_and_a_newer_one_is_refused(tmp_path):
    first = sweep(**ONE, out=tmp_path)
    (path,) = (tmp_path / "cells").iterdir()
    path.write_bytes(path.read_bytes()[:50])
    with pytest.warns(UserWarning, match="damaged"):
        pd.testing.assert_frame_equal(
            problems.results(sweep(**ONE, out=tmp_path)), problems.results(first)
        )
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        sweep(**ONE, out=tmp_path)


def test_a_cell_of_version_1_opens_and_is_written_the_same(tmp_path):
    (path,) = FIXTURE.iterdir()
    record = json.loads(path.read_text())
    store = CellStore(shutil.copytree(FIXTURE, tmp_path / "old"))
    outcome = store.read(key_of(record["identity"]))
    assert (outcome.verdict, outcome.metrics["nll"]) == ("not assessed", record["metrics"]["nll"])
    assert math.isnan(outcome.r_hat)
    CellStore(tmp_path).write(record["identity"], record["labels"], outcome)
    written = json.loads((tmp_path / path.name).read_text())
    assert written.keys() - record.keys() == {"release", "checksum"}
    assert {key: written[key] for key in record} == record | {"format_version": 2}


def test_a_cell_with_its_rows_opens_and_is_written_the_same(tmp_path):
    (path,) = FIXTURE.with_name("version_2").iterdir()
    record = json.loads(path.read_text())
    outcome = CellStore(path.parent).read(path.stem)
    rows = outcome.held_out
    assert rows.weights.tolist() == [1, 2, 3, 1, 2]
    assert -np.average(rows.log_density, weights=rows.weights) == pytest.approx(
        outcome.metrics["nll"]
    )
    CellStore(tmp_path).write(record["identity"], record["labels"], outcome)
    unsigned = {"release": "", "checksum": ""}
    assert json.loads((tmp_path / path.name).read_text()) | unsigned == record | unsigned


def test_cells_of_version_1_are_served_but_support_no_claim(tmp_path, ran):
    before = sweep(repeats=2, out=tmp_path)
    for path in (tmp_path / "cells").iterdir():
        record = json.loads(path.read_text()) | {"format_version": 1}
        del record["held_out"], record["release"], record["checksum"]
        path.write_text(json.dumps(record))
    after = sweep(repeats=2, out=tmp_path)
    assert len(ran) == 4
    (old,), (new,) = (study.differences.itertuples() for study in (after, before))
    assert old.difference == pytest.approx(new.difference, abs=1e-6)
    assert (math.isnan(old.low), math.isnan(new.low)) == (True, False)
    assert after.findings[0].startswith("No claim about the priors")
    assert "earlier bnnkit" in after.findings[0]


@pytest.mark.filterwarnings("ignore:.*looks untrained")
@pytest.mark.skipif(not torch.__version__.startswith("2.13.0"), reason="keys name torch's release")
@pytest.mark.parametrize("folder", sorted(Path(sweeps.__file__).parent.glob("version_*/sweep")))
def test_the_cells_of_each_release_are_reused(folder, tmp_path, ran):
    out = shutil.copytree(folder, tmp_path / "sweep")
    tables = [sweeps.classes(out).table, sweeps.values(out).table]
    assert not ran
    scores = [json.loads(cell)["metrics"]["nll"] for cell in stored(folder).values()]
    assert sorted(nll for table in tables for nll in table["nll"]) == sorted(scores)


def test_a_key_outlives_a_moved_class_and_a_new_option_at_its_default(monkeypatch):
    before = Fingerprints()(bk.likelihoods.Bernoulli())
    fields = [("outputs", str, "logits"), ("later", int, 0)]
    moved = dataclasses.make_dataclass("Bernoulli", fields)
    moved.__module__ = "bnnkit.likelihoods.base"
    monkeypatch.setattr("bnnkit.likelihoods.base.Bernoulli", moved, raising=False)
    assert Fingerprints()(moved()) == before != Fingerprints()(moved(later=1))
