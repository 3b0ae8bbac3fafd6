"""The report warns of scores far from nominal, and works wherever it is run."""

import os
import subprocess
import sys

import matplotlib
import pytest
import torch
from torch import nn

import bnnkit as bk
from bnnkit.diagnostics.scores import check_scores
from bnnkit.posterior.prediction import ClassPrediction, RegressionPrediction


def is_flagged(prediction, y):
    return any(check_scores(prediction, bk.evaluate(prediction, y)))


def values(rows, sd):
    return RegressionPrediction(torch.zeros(1, rows), sd), torch.randn(rows)


def classes(rows, sharpening):
    logits = 1.5 * torch.randn(rows, 4)
    y = torch.distributions.Categorical(logits=logits).sample()
    return ClassPrediction(sharpening * logits[None], lambda z: z.log_softmax(-1)), y


@pytest.mark.parametrize("rows", [5, 30, 100, 1000])
@pytest.mark.parametrize("case", [values, classes])
def test_calibrated_predictions_are_seldom_flagged(case, rows):
    # At a rate of 1%, more than 6 of 200 has a probability of 0.004.
    assert sum(is_flagged(*case(rows, 1.0)) for _ in range(200)) <= 6


@pytest.mark.parametrize(
    ("case", "rows", "factor"),
    [(values, 67, 0.5), (values, 67, 3.0), (classes, 300, 5.0), (classes, 300, 0.2)],
)
def test_miscalibrated_ones_are(case, rows, factor):
    assert is_flagged(*case(rows, factor))


def test_the_warning_leaves_the_verdict_and_reaches_the_page(tmp_path):
    x, y = torch.zeros(100, 1), torch.randn(100)
    bnn = bk.lift(nn.Linear(1, 1, bias=False), likelihood=bk.likelihoods.Gaussian(0.3))
    report = bk.diagnose(bk.Samples(bnn, {"weight": torch.randn(4, 200, 1, 1)}), (x + 0.01, y))
    assert report.verdict == "converged"
    assert any("too narrow" in text for text in report.warnings)
    report.save(tmp_path / "report.html")
    assert "too narrow" in (tmp_path / "report.html").read_text()


SCRIPT = """
import importlib.metadata as metadata
import torch

find = metadata.distribution
metadata.distribution = lambda name: find("no such package" if name == "bnnkit" else name)
import bnnkit as bk

x = torch.randn(20, 3)
data, net = (x, (x[:, 0] > 0).long()), torch.nn.Linear(3, 2)
short = {"compile": False, "progress": False}
for posterior in (
    bk.sgmcmc(bk.lift(net), data, schedule=bk.schedules.Cyclical(24, 2), **short),
    bk.train(bk.lift(net), data, epochs=2, **short),
):
    print(posterior, bk.diagnose(posterior, data))
priors = {"Gaussian": bk.priors.Gaussian()}
print(bk.sweep(net, data, data, priors=priors, method=bk.train, repeats=1, workers=1))
"""


def test_it_prints_in_cp1252_with_no_cache_and_no_installation(tmp_path):
    (tmp_path / "file").touch()
    odd = {"PYTHONIOENCODING": "cp1252", "XDG_CACHE_HOME": str(tmp_path / "file")}
    odd["MPLCONFIGDIR"] = matplotlib.get_cachedir()  # Its list of fonts is slow.
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | odd, capture_output=True)
    assert done.returncode == 0, done.stderr.decode("cp1252")
    assert done.stdout.count(b"Verdict") == 2
