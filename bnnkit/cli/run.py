"""Fit a Bayesian network to a data set, and write a report that says whether to trust it."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import bnnkit as bk
from bnnkit.cli import choices, shared

_CALIBRATIONS = ("temperature", "vector", "dirichlet")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_arguments(parser, out="bnnkit-run")
    add = parser.add_argument
    add("--prior", choices=list(choices.PRIORS), default="gaussian", help=shared.DEFAULT)
    add("--temperature", type=float, help="of sgmcmc; default: 1")
    add("--until", choices=["converged"], help="of sgmcmc: go on until the diagnostics pass")
    add("--max-time", type=float, metavar="SECONDS", help="of sgmcmc: the time to fit the run to")
    add("--calibrate", choices=_CALIBRATIONS, help="also calibrate, on half of the test rows")


def run(options: argparse.Namespace) -> int:
    fit = choices.METHODS[options.method][0]
    flags = shared.given(options, ["temperature", "until", "max_time"])
    settings = shared.fixed_settings(options) | flags
    prior = shared.prior_of(options.prior, options)
    train, test = choices.load_data(options.data, options.root, options.download)
    net, build = shared.build_net(options, train)
    bnn = bk.lift(net, prior)
    out = shared.out_folder(options)

    posterior = fit(bnn, train, seed=options.seed, **settings)
    posterior.save(out / "posterior.safetensors")
    report = bk.diagnose(posterior, test)
    report.save(out / "report.html")
    report.save(out / "report.json")
    print(report)
    if "stopped" in posterior.settings:
        print(f"Stopped: {posterior.settings['stopped']}.")
    if report.next_step:
        print("With this command, pass --until converged, or raise --epochs or --max-time.")
    elif report.verdict == "not converged" and options.method != "sgmcmc":
        print("This command tunes its own steps, so the setting to raise here is --epochs.")
    if options.calibrate:
        _calibrate(posterior, test, options.calibrate, out)
    print(f"Report: {out / 'report.html'}")
    print(f"Posterior: bk.load({str(out / 'posterior.safetensors')!r}, {_as_code(build)})")
    return 130 if getattr(posterior, "interrupted", False) else 0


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
