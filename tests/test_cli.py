import json
import re

import pytest

import bnnkit as bk
from bnnkit.cli import main
from bnnkit.cli.choices import METHODS


def test_the_plain_command_converges_on_the_digits(tmp_path, capsys):
    assert main(["run", "--out", str(tmp_path)]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["verdict"] == "converged"
    assert report["metrics"]["accuracy"] >= 0.965
    assert report["metrics"]["nll"] <= 0.16
    assert "Verdict: converged" in capsys.readouterr().out
    assert "converged" in (tmp_path / "report.html").read_text()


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


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "imagenet"], "invalid choice"),
        (["--data", "mnist", "--root", "."], "--download"),
        (["--prior", "matern"], "meets no filter"),
        (["--chains", "0"], "chains must be at least 1"),
        (["--temperature", "-1"], "temperature must be positive"),
        (["--method", "swag", "--temperature", "0.1"], "has no --temperature"),
        (["--device", "gpu"], "cannot be used"),
        (["--out", "taken/run"], "not a writable folder"),
    ],
)
def test_a_mistake_gets_one_line(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").touch()
    try:
        status = main(["run", *flags])
    except SystemExit as stop:
        status = stop.code
    (line,) = capsys.readouterr().err.splitlines()
    assert status != 0
    assert message in line
