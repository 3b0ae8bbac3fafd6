"""The scripts in priors/ and guides/, at a tiny size on generated data."""

import re
import runpy
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import matplotlib.figure
import numpy as np
import pytest
import scipy.io
import torch
from scipy import stats
from torch import nn

import bnnkit as bk
from tests.docs.small import shrink

ROOT = Path(__file__).parents[1]
SWEEP = "--workers 1 --chains 1 --cycles 1 --burn-in 0 --epochs 2 --draws 1 --temperatures 1"


def images(*shape):
    pair = torch.rand(20, *shape), torch.arange(20) % 10
    return lambda: (pair, pair)


@pytest.fixture
def run(monkeypatch, tmp_path):
    def lossy_cifar10():
        warnings.warn("holds CIFAR-10 as JPEG", stacklevel=1)
        return images(3, 8, 8)()

    shrink(monkeypatch)
    x = torch.randn(20, 2)
    monkeypatch.setattr(bk.datasets, "mnist", images(1, 28, 28))
    monkeypatch.setattr(bk.datasets, "fashion_mnist", images(1, 28, 28))
    monkeypatch.setattr(bk.datasets, "cifar10", lossy_cifar10)
    monkeypatch.setattr(bk.datasets, "uci", lambda name, split: [(x, x[:, 0].sin())] * 2)
    # Tracing the real net and rendering pictures would take most of the time.
    small = nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    monkeypatch.setattr(bk.nets, "resnet20", lambda: nn.Sequential(*small, nn.Linear(8, 10)))
    monkeypatch.setattr(matplotlib.figure.Figure, "savefig", lambda *args, **options: None)
    for folder in ("priors", "guides"):
        monkeypatch.syspath_prepend(ROOT / folder)

    def page_of(name, options):
        monkeypatch.setattr(sys, "argv", [name, *options.split(), "--out", str(tmp_path)])
        runpy.run_path(str(ROOT / f"{name}.py"), run_name="__main__")
        (page,) = tmp_path.glob("*.md")
        return page.read_text(encoding="utf-8")

    yield page_of
    for module in ("common", "curves", "protocol", "shared"):
        sys.modules.pop(module, None)


def test_weights(run):
    page = run("priors/weights", "--nets fcnn --fcnn-epochs 1 --fcnn-members 2")
    assert "the small size, with changes" in page
    assert "Nets: 2. Epochs: 1, of 20 rows" in page
    assert "| dense2.weight |" in page


def test_fcnn_with_the_appendix_options_resumes_to_the_same_page(run, tmp_path):
    options = f"{SWEEP} --data mnist --repeats 1 --sgd-epochs 1 --priors Laplace fitted "
    options += "--variance 4 --depth 2 --activation tanh"
    page = run("priors/fcnn", options)
    assert "2 layers, 100 wide, with tanh" in page
    assert "| fitted | 1.0 | 0." in page
    cells = {path: path.stat().st_mtime_ns for path in (tmp_path / "cells").iterdir()}
    assert run("priors/fcnn", options) == page
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "cells").iterdir()} == cells


def test_cnn_under_the_published_protocol(run):
    options = "--data mnist --repeats 1 --sgd-epochs 1 --priors Matern --channels 2"
    page = run("priors/cnn", f"--paper {SWEEP} {options}")
    assert "the published protocol, with changes" in page
    assert "the first 67% of each without noise" in page
    assert "| Matern | 1.0 | 0." in page


def test_tails_gives_each_difference_with_its_interval(run):
    options = "--workers 1 --data mnist --rows 20 --cold-rows 20 --temperatures 0.5 1 --width 2"
    page = run("priors/tails", options + " --steps 2")
    for label in ("Laplace − Gaussian", "horseshoe − Gaussian, inferred", "Student-t"):
        assert re.search(rf"\| {label} \| \**[+−]\d\.\d+ \[", page)
    assert re.search(r"layer by layer: [\d.]+ and [\d.]+ on 20 rows", page)


def test_filters_gives_the_inferred_lengthscale(run):
    page = run("priors/filters", "--workers 1 --nets 9 --rows 20 --channels 1 --steps 2")
    assert "## Signals, filters of 9 taps" in page
    assert re.search(r"95% interval: [\d.]+ \[[\d.]+, [\d.]+\] on 20 rows", page)


def test_uci(run):
    page = run("priors/uci", f"{SWEEP} --data yacht --splits 2 --priors Student-t")
    assert "| Student-t | 1.0 |" in page
    assert "| 0.0000 ± 0.0000 |" in page  # T = 1 against itself


@pytest.mark.parametrize("has_svhn", [False, True])
def test_resnet20_says_what_was_not_run(run, tmp_path, monkeypatch, has_svhn):
    monkeypatch.chdir(tmp_path)
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 3, 5), dtype=np.uint8)
    scipy.io.savemat("test_32x32.mat", {"X": pixels})
    options = f"{SWEEP} --priors Matern --kl-weights 1 --sgd-epochs 1 --vi-epochs 2"
    page = run("priors/resnet20", options + " --svhn ." * has_svhn)
    assert "only a proof" in page
    assert "a JPEG copy" in page
    assert ("OOD AUROC |" in page, "OOD was not run" in page) == (has_svhn, not has_svhn)


@pytest.mark.parametrize(
    ("label", "law"),
    [("Gaussian", stats.norm), ("Laplace", stats.laplace), ("Student-t", stats.t)],
)
@pytest.mark.usefixtures("run")
def test_the_papers_scale_is_by_input_channels_for_every_family(label, law):
    import protocol

    net = nn.Conv2d(5, 2, 3, bias=False).double()
    bnn = bk.lift(net, protocol.prior(label, net, SimpleNamespace(scales="paper", variance=4)))
    shape = [3] if label == "Student-t" else []
    expected = law.logpdf(net.weight.detach(), *shape, scale=2 * (2 / 5) ** 0.5).sum()
    assert bnn.log_prior(bnn.net_weights()).item() == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Runs this short earn warnings of our own.
def test_every_method_gets_a_row(run):
    page = run("guides/methods", "--data wine --repeats 1 --workers 1")
    import shared

    assert [method for method in shared.METHODS if f"| {method} | 0." not in page] == []


@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")  # Pyro's NUTS uses it.
def test_nuts_is_at_no_distance_from_itself(run):
    page = run("guides/nuts", "--methods Laplace --draws 4 --warmup 2")
    assert "| NUTS | 0.000 | 0.000 | 1.000 | 1.000 | 1.000 |" in page
    assert "| Laplace |" in page


def test_rank1_beside_its_rivals(run):
    page = run("guides/rank1", "--epochs 2 --members 2 --draws 2 --severities 5")
    assert "WRN-10-1 on CIFAR-10 (a JPEG copy" in page
    assert all(f"| {name} | 0." in page for name in ("plain", "rank-1", "ensemble of 2"))
