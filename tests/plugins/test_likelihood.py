"""A likelihood from outside the package is served as the built-in ones are."""

import ast
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

import bnnkit as bk

SHARE = 0.2


@dataclass(frozen=True)
class RelativeError(bk.likelihoods.Likelihood):
    """The net returns log medians, and log y has Laplace noise of an unknown scale."""

    def sites(self):
        return {"log_share": bk.likelihoods.ScalePrior(median=0.2, log_std=1.0)}

    def distribution(self, outputs, share):
        noise = torch.distributions.Laplace(outputs, share)
        return torch.distributions.TransformedDistribution(
            noise, torch.distributions.ExpTransform()
        )


def rows(count):
    x = torch.randn(count, 2)
    return x, RelativeError().distribution(0.5 * x[:, 0] + 1, SHARE).sample()


def test_it_gets_checkpoints_files_predictions_and_a_report(tmp_path):
    bnn, train, (x, y) = bk.lift(nn.Linear(2, 1), likelihood=RelativeError()), rows(400), rows(1000)
    options = {"seed": 0, "checkpoint": tmp_path / "run", "progress": False}
    options["schedule"] = bk.schedules.Cyclical(12, 100)
    samples = bk.sgmcmc(bnn, train, **options)
    assert bk.sgmcmc(bnn, train, **options).weights["weight"].equal(samples.weights["weight"])
    # The scale of 400 residuals errs by 5%, and the coverage, with that, by 0.015.
    assert samples.weights["log_share"].exp().mean() == pytest.approx(SHARE, rel=4 * 0.05)
    report = bk.diagnose(samples, (x, y))
    assert report.metrics["coverage"] == pytest.approx(0.9, abs=4 * 0.015)
    assert "mean[0]" in report.summary.index
    report.save(tmp_path / "report.html")
    assert "RelativeError" in (tmp_path / "report.html").read_text(encoding="utf-8")
    samples.save(tmp_path / "posterior")
    assert bk.load(tmp_path / "posterior", bnn).predict(x).std.equal(samples.predict(x).std)
    laplace = bk.guides.laplace(
        bnn, train, at=bk.train(bnn, train, seed=0, progress=False), progress=False
    )
    assert bk.evaluate(laplace.predict(x), y)["nll"] == pytest.approx(
        report.metrics["nll"], abs=0.02
    )


class Classes(bk.likelihoods.Likelihood):
    task = "classification"

    def target_shape(self, output_shape):
        return tuple(output_shape[:-1])

    def log_probs(self, outputs):
        return outputs.log_softmax(-1)

    def distribution(self, outputs):
        return torch.distributions.Categorical(logits=outputs)


def test_a_classifier_gets_the_report_of_the_built_in_one():
    net, data = nn.Linear(2, 3), (torch.randn(30, 2), torch.randint(3, (30,)))
    options = {"schedule": bk.schedules.Cyclical(4, 4), "compile": False, "progress": False}
    own = bk.sgmcmc(bk.lift(net, likelihood=Classes()), data, seed=0, **options)
    reports = [bk.diagnose(each, data) for each in (own, bk.Samples(bk.lift(net), own.weights))]
    assert reports[0].metrics == pytest.approx(reports[1].metrics)
    assert reports[0].summary["mean"].tolist() == pytest.approx(reports[1].summary["mean"].tolist())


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
