import json
import re

import pandas as pd
import pytest

import bnnkit as bk
from bnnkit.cli import main
from bnnkit.cli.choices import METHODS


def test_a_time_budget_is_passed_on_and_the_stop_is_named(tmp_path, capsys):
    assert main(["run", "--until", "converged", "--max-time", "0.5", "--out", str(tmp_path)]) == 0
    settings = json.loads((tmp_path / "report.json").read_text())["settings"]
    assert (settings["until"], settings["max_time"]) == ("converged", 0.5)
    assert "Stopped: max_time" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "prior", "sampler"),
    [
        ([], bk.priors.Auto(), None),
        (["--gain", "2", "--sampler", "langevin"], bk.priors.Gaussian(gain=2.0), "langevin"),
    ],
    ids=["plain", "given"],
)
def test_the_prior_is_auto_unless_a_scale_is_given(flags, prior, sampler, tmp_path, monkeypatch):
    calls = []

    def sgmcmc(bnn, data, **options):
        calls.append((next(iter(bnn.net_sites.values())).prior, options.get("sampler")))
        raise KeyboardInterrupt

    monkeypatch.setattr(bk, "sgmcmc", sgmcmc)
    main(["run", *flags, "--out", str(tmp_path)])
    assert calls == [(prior, sampler)]


@pytest.mark.parametrize("method", [name for name in METHODS if name != "sgmcmc"])
def test_every_method_writes_a_posterior_that_loads_as_printed(method, tmp_path, capsys):
    flags = ["--method", method, "--epochs", "24", "--calibrate", "temperature"]
    assert main(["run", *flags, "--out", str(tmp_path)]) == 0
    posterior = eval(re.search("Posterior: (.*)", capsys.readouterr().out)[1], {"bk": bk})
    x, y = bk.datasets.digits().test
    scores = bk.evaluate(posterior.predict(x, seed=0), y)
    assert scores == pytest.approx(json.loads((tmp_path / "report.json").read_text())["metrics"])
    assert scores["accuracy"] > 0.8
    assert "temperature" in repr(bk.load(tmp_path / "calibration.safetensors"))


def test_a_sweep_writes_its_page_and_table_and_a_rerun_only_reads(tmp_path, capsys):
    flags = ["--prior", "gaussian", "laplace", "--temperature", "0.1", "1", "--repeats", "1"]
    command = ["sweep", *flags, "--epochs", "3", "--chains", "1", "--workers", "1"]
    tables = []
    for _ in range(2):
        assert main([*command, "--out", str(tmp_path)]) == 0
        tables.append(pd.read_csv(tmp_path / "study.csv"))
    pd.testing.assert_frame_equal(*tables)  # with the same seconds
    assert tables[0]["prior"].tolist() == ["gaussian"] * 2 + ["laplace"] * 2 + ["SGD"]
    assert tables[0]["nll"].nunique() == 5
    assert "No claim about the priors" in capsys.readouterr().out
    assert "No claim about the priors" in (tmp_path / "study.html").read_text()


def test_a_sweep_cross_validates(tmp_path, capsys):
    flags = ["--prior", "gaussian", "laplace", "--folds", "2", "--repeats", "2", "--method", "map"]
    assert main(["sweep", *flags, "--epochs", "2", "--workers", "1", "--out", str(tmp_path)]) == 0
    assert pd.read_csv(tmp_path / "study.csv")["fold"].tolist() == [0, 1] * 6
    printed = " ".join(capsys.readouterr().out.split())
    assert "fold (2)" in printed
    assert "(interval " in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["run", "--data", "imagenet"], "is none of digits, mnist"),
        (["run", "--data", "mnist", "--root", "."], "--download"),
        (["run", "--prior", "matern"], "meets no filter"),
        (["run", "--chains", "0"], "chains must be at least 1"),
        (["run", "--temperature", "-1"], "temperature must be positive"),
        (["run", "--method", "swag", "--temperature", "0.1"], "has no --temperature"),
        (["run", "--device", "gpu"], "cannot be used"),
        (["run", "--out", "taken/run"], "not a writable folder"),
        (["sweep", "--out", "taken/run"], "--out taken/run is not a writable folder"),
        (["sweep", "--prior", "gaussian", "matern"], "meets no filter"),
        (["sweep", "--temperature", "1", "-1"], "--temperature must be positive"),
        (["sweep", "--kl-weight", "0.1"], "has no --kl-weight"),
        (["sweep", "--method", "laplace", "--augment", "flip"], "has no --augment"),
        (["sweep", "--ood", "digits"], "another data set"),
        (["sweep", "--workers", "2", "--scheduler", "x"], "not allowed with"),
    ],
)
def test_a_mistake_gets_one_line(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").touch()
    try:
        status = main(flags)
    except SystemExit as stop:
        status = stop.code
    (line,) = capsys.readouterr().err.splitlines()
    assert status != 0
    assert message in line
