"""A likelihood from outside the package is served as the built-in ones are."""

import ast
from dataclasses import dataclass
from pathlib import Path

import pyro.distributions as dist
import pytest
import torch
from torch import nn

import bnnkit as bk
from bnnkit.metrics.mixture import GaussianMixture

SHARE = 0.2


@dataclass(frozen=True)
class RelativeError(bk.likelihoods.Likelihood):
    """The net returns log means, and the noise is an unknown share of the mean."""

    def sites(self):
        return {"log_share": bk.likelihoods.ScalePrior(median=1.0, log_std=2.0)}

    def distribution(self, outputs, share):
        return dist.Normal(outputs.exp(), share * outputs.exp())

    def predictive(self, outputs, log_share):
        return GaussianMixture(*self.moments(outputs, log_share))


def rows(count):
    x = torch.randn(count, 2)
    return x, (0.5 * x[:, 0] + 1).exp() * (1 + SHARE * torch.randn(count))


def test_it_gets_checkpoints_files_predictions_and_a_report(tmp_path):
    bnn, train, (x, y) = bk.lift(nn.Linear(2, 1), likelihood=RelativeError()), rows(400), rows(1000)
    options = {"seed": 0, "checkpoint": tmp_path / "run", "progress": False}
    options["schedule"] = bk.schedules.Cyclical(12, 100)
    samples = bk.sgmcmc(bnn, train, **options)
    assert bk.sgmcmc(bnn, train, **options).weights["weight"].equal(samples.weights["weight"])
    # The sd of 400 residuals errs by 3.5%, and a share of 1,000 rows by 0.01.
    assert samples.weights["log_share"].exp().mean() == pytest.approx(SHARE, rel=4 * 0.035)
    report = bk.diagnose(samples, (x, y))
    assert report.metrics["coverage"] == pytest.approx(0.9, abs=4 * 0.015)
    assert "mean[0]" in report.summary.index
    report.save(tmp_path / "report.html")
    assert "RelativeError" in (tmp_path / "report.html").read_text(encoding="utf-8")
    samples.save(tmp_path / "posterior")
    assert bk.load(tmp_path / "posterior", bnn).predict(x).std.equal(samples.predict(x).std)


def particular_likelihoods(source):
    """The lines that use a built-in likelihood's class other than to build one."""
    tree, kinds = ast.parse(source), {"Classification", "Regression"}
    kinds |= set(bk.likelihoods.__all__) - {"Likelihood", "ScalePrior"}
    imported = {
        alias.asname or alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and "likelihoods" in (node.module or "")
        for alias in node.names
        if alias.name in kinds
    }
    names = imported | {f"{start}likelihoods.{kind}" for kind in kinds for start in ("", "bk.")}
    questions = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare | ast.MatchClass)
        or (isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"))
    ]
    return [
        node.lineno
        for question in questions
        for node in ast.walk(question)
        if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in names
    ]


def test_no_other_code_asks_which_likelihood_it_has():
    planted = "from bnnkit.likelihoods import Gaussian\nisinstance(a, Gaussian | int)\n"
    assert particular_likelihoods(planted + "type(a) is likelihoods.Bernoulli") == [2, 3]
    package = Path(bk.__file__).parent
    for path in package.rglob("*.py"):
        if path.parent.name not in ("likelihoods", "native"):  # The kernel has a table of them.
            assert particular_likelihoods(path.read_text(encoding="utf-8")) == [], path
