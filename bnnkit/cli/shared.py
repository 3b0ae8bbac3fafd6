"""The flags that `run` and `sweep` share, and what they make of them."""

import argparse
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bnnkit.checks import check_count
from bnnkit.cli import choices
from bnnkit.files import writable_folder
from bnnkit.posterior.base import Posterior
from bnnkit.priors import Prior
from bnnkit.runtime import choose_seed, seeded

DEFAULT = "default: %(default)s"
SAMPLER_FLAGS = ("sampler", "temperature", "until", "max_time")
READING_FLAGS = ("sep", "decimal", "thousands", "encoding", "header")


def add_arguments(parser: argparse.ArgumentParser, out: str) -> None:
    add = parser.add_argument
    add("--net", choices=choices.NETS, default="fcnn", help=DEFAULT)
    add("--gain", type=float, help="widens the prior; default: 1, or 3 for a fixed prior on digits")
    add("--method", choices=list(choices.METHODS), default="sgmcmc", help=DEFAULT)
    add("--chains", type=int, help="chains, restarts of a guide, or members of an ensemble")
    add("--epochs", type=int, help="about how many passes over the data; default: chosen for you")
    add("--seed", type=int, default=0, help=DEFAULT)
    add("--device", help="such as cpu or cuda:0; default: a GPU if there is one")
    add("--root", metavar="DIR", help="the folder of data sets; default: $BNNKIT_DATA")
    add("--download", action="store_true", help="fetch the data set if it is missing")
    add("--out", metavar="DIR", type=Path, default=Path(out), help=DEFAULT)


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("how a CSV or TSV file is written").add_argument
    add("--sep", metavar="MARK", help="such as ';' or tab; default: a comma, or tab for .tsv")
    add("--decimal", metavar="MARK", help="default: a point")
    add("--thousands", metavar="MARK", help="that groups digits; default: none")
    add("--encoding", help="such as cp1252 or utf-16; default: utf-8")
    add("--header", type=int, metavar="ROW", help="of the columns' names, from 1; default: first")


def prior_of(name: str, options: argparse.Namespace) -> Prior:
    usual = 1.0 if name in ("auto", "horseshoe") else choices.GAINS.get(options.data, 1.0)
    return choices.PRIORS[name](gain=usual if options.gain is None else options.gain)


def build_net(options: argparse.Namespace, train: Any) -> tuple[torch.nn.Module, partial[Any]]:
    """The net, with weights that follow the seed, and the call that built it."""
    shape, classes = tuple(train[0].shape[1:]), int(train[1].max()) + 1
    build = choices.net_builder(options.net, options.data, shape, classes, options.method)
    with seeded(choose_seed(options.seed), torch.device("cpu")):
        return build(), build


def fixed_settings(options: argparse.Namespace) -> dict[str, Any]:
    epochs = None if options.epochs is None else check_count("--epochs", options.epochs)
    return {"epochs": epochs, "device": options.device, **given(options, ["chains"])}


def given(options: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Those of the flags that were given. The method must take them."""
    settings = {name: value for name in names if (value := getattr(options, name)) is not None}
    for name in settings:
        if name not in choices.METHODS[options.method][1]:
            flag = name.replace("_", "-")
            raise ValueError(f"--method {options.method} has no --{flag}. Leave it out.")
    return settings


def refuse_given(options: argparse.Namespace, names: Iterable[str], why: str) -> None:
    for name in names:
        if (value := getattr(options, name)) is not None and value is not False:
            raise ValueError(f"--{name} {why}. Leave it out.")


def publish(report: Any, posterior: Posterior, method: str, out: Path) -> int:
    """Write and print the report. Returns the exit status."""
    report.save(out / "report.html")
    report.save(out / "report.json")
    print(report)
    if "stopped" in posterior.settings:
        print(f"Stopped: {posterior.settings['stopped']}.")
    if report.next_step and "until" in posterior.settings:
        print("With this command, raise --max-time, or --epochs if you gave no time.")
    elif report.next_step:
        print("With this command, pass --until converged, or raise --epochs or --max-time.")
    elif report.verdict == "not converged" and method != "sgmcmc":
        print("This command tunes its own steps, so the setting to raise here is --epochs.")
    print(f"Report: {out / 'report.html'}")
    return 130 if posterior.interrupted else 0


def out_folder(options: argparse.Namespace) -> Path:
    writable_folder(options.out, "--out ")
    return options.out.expanduser()
