"""Fit a Bayesian network to a data set, and write a report that says whether to trust it."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

import bnnkit as bk
from bnnkit.checks import check_count
from bnnkit.cli import choices
from bnnkit.engine.runtime import choose_seed, seeded

_CALIBRATIONS = ("temperature", "vector", "dirichlet")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    default = "default: %(default)s"
    add("--data", choices=choices.DATA, default="digits", help=default)
    add("--net", choices=choices.NETS, default="fcnn", help=default)
    add("--prior", choices=list(choices.PRIORS), default="gaussian", help=default)
    add("--gain", type=float, help="widens the prior; default: 3 for the digits, else 1")
    add("--method", choices=list(choices.METHODS), default="sgmcmc", help=default)
    add("--temperature", type=float, help="of sgmcmc; default: 1")
    add("--chains", type=int, help="chains, restarts of a guide, or members of an ensemble")
    add("--epochs", type=int, help="about how many passes over the data; default: chosen for you")
    add("--calibrate", choices=_CALIBRATIONS, help="also calibrate, on half of the test rows")
    add("--seed", type=int, default=0, help=default)
    add("--device", help="such as cpu or cuda:0; default: a GPU if there is one")
    add("--root", metavar="DIR", help="the folder of data sets; default: $BNNKIT_DATA")
    add("--download", action="store_true", help="fetch the data set if it is missing")
    add("--out", metavar="DIR", type=Path, default=Path("bnnkit-run"), help=default)


def run(options: argparse.Namespace) -> int:
    fit, settings = choices.METHODS[options.method][0], _method_settings(options)
    gain = choices.GAINS.get(options.data, 1.0) if options.gain is None else options.gain
    prior = choices.PRIORS[options.prior](gain=gain)
    train, test = choices.load_data(options.data, options.root, options.download)
    shape, classes = tuple(train[0].shape[1:]), int(train[1].max()) + 1
    build = choices.net_builder(options.net, options.data, shape, classes, options.method)
    with seeded(choose_seed(options.seed), torch.device("cpu")):
        bnn = bk.lift(build(), prior)
    out = _writable_folder(options.out)

    posterior = fit(bnn, train, **settings)
    posterior.save(out / "posterior.safetensors")
    report = bk.diagnose(posterior, test)
    report.save(out / "report.html")
    report.save(out / "report.json")
    print(report)
    if report.verdict == "not converged":
        print("This command tunes its own steps, so the setting to raise here is --epochs.")
    if options.calibrate:
        _calibrate(posterior, test, options.calibrate, out)
    print(f"Report: {out / 'report.html'}")
    print(f"Posterior: bk.load({str(out / 'posterior.safetensors')!r}, {_as_code(build)})")
    return 130 if getattr(posterior, "interrupted", False) else 0


def _method_settings(options: argparse.Namespace) -> dict[str, Any]:
    epochs = None if options.epochs is None else check_count("--epochs", options.epochs)
    settings = {"epochs": epochs, "seed": options.seed, "device": options.device}
    for flag in ("chains", "temperature"):
        if getattr(options, flag) is not None:
            if flag not in choices.METHODS[options.method][1]:
                raise ValueError(f"--method {options.method} has no --{flag}. Leave it out.")
            settings[flag] = getattr(options, flag)
    return settings


def _writable_folder(path: Path) -> Path:
    """Tried before the fit, so that no work is lost to a bad --out."""
    folder = path.expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"--out {path} is not a writable folder ({error.strerror}).") from None
    return folder


def _calibrate(posterior: bk.Posterior, test: Any, method: str, out: Path) -> None:
    (x, y), fitted, scored = test, slice(0, None, 2), slice(1, None, 2)
    calibrator = getattr(bk.calibration, method)(posterior.predict(x[fitted], seed=0), y[fitted])
    calibrator.save(out / "calibration.safetensors")
    before = posterior.predict(x[scored], seed=0)
    for label, prediction in (("before", before), ("after", calibrator(before))):
        scores = ", ".join(f"{k} {v:.4g}" for k, v in bk.evaluate(prediction, y[scored]).items())
        print(f"Other half of the test rows, {label} calibration: {scores}")


def _as_code(build: partial[Any]) -> str:
    arguments = [*map(repr, build.args), *(f"{k}={v!r}" for k, v in build.keywords.items())]
    return f"bk.nets.{build.func.__name__}({', '.join(arguments)})"
