"""Fit a Bayesian network to a data set, and write a report that says whether to trust it."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import bnnkit as bk
from bnnkit.cli import choices, shared

_CALIBRATIONS = ("temperature", "vector", "dirichlet")
_TABLE_FLAGS = ("target", "task", "holdout", "drop", "categories", *shared.READING_FLAGS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    sets = ", ".join(choices.DATA)
    add("--data", default="digits", help=f"a CSV, TSV or Parquet file, or {sets}; {shared.DEFAULT}")
    shared.add_arguments(parser, out="bnnkit-run")
    usual = "default: auto, or gaussian with --gain or another --method"
    add("--prior", choices=list(choices.PRIORS), help=usual)
    add("--sampler", choices=choices.SAMPLERS, help="of sgmcmc; default: auto")
    add("--temperature", type=float, help="of sgmcmc; default: 1")
    add("--until", choices=["converged"], help="of sgmcmc: go on until the diagnostics pass")
    add("--max-time", type=float, metavar="SECONDS", help="of sgmcmc: the time to fit the run to")
    add("--calibrate", choices=_CALIBRATIONS, help="also calibrate, on half of the test rows")
    add = parser.add_argument_group("a table of your own").add_argument
    add("--target", metavar="COLUMN", help="what to predict")
    add("--task", choices=["classes", "numbers"], help="default: judged by the target's values")
    add("--holdout", type=float, metavar="SHARE", help="of the rows, for the scores; default: 0.2")
    add("--drop", nargs="+", metavar="COLUMN", help="columns to leave out")
    add("--categories", nargs="+", metavar="COLUMN", help="columns whose numbers are only codes")
    shared.add_reading_arguments(parser)


def run(options: argparse.Namespace) -> int:
    if options.data not in choices.DATA:
        from bnnkit.cli import run_table  # here, since it loads pandas and scikit-learn

        return run_table.run(options)
    shared.refuse_given(options, _TABLE_FLAGS, "is for a table of your own, as in --data FILE")
    fit = choices.METHODS[options.method][0]
    settings = shared.fixed_settings(options) | shared.given(options, shared.SAMPLER_FLAGS)
    prior = shared.prior_of(options.prior or _default_prior(options), options)
    train, test = choices.load_data(options.data, options.root, options.download)
    net, build = shared.build_net(options, train)
    bnn = bk.lift(net, prior)
    out = shared.out_folder(options)

    posterior = fit(bnn, train, seed=options.seed, **settings)
    posterior.save(out / "posterior.safetensors")
    status = shared.publish(bk.diagnose(posterior, test), posterior, options.method, out)
    if options.calibrate:
        _calibrate(posterior, test, options.calibrate, out)
    print(f"Posterior: bk.load({str(out / 'posterior.safetensors')!r}, {_as_code(build)})")
    return status


def _default_prior(options: argparse.Namespace) -> str:
    """Only the sampler infers scales well. A gain is a scale that the user has chosen."""
    return "auto" if options.method == "sgmcmc" and options.gain is None else "gaussian"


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
