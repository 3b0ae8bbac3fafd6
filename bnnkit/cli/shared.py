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
from bnnkit.priors import Prior
from bnnkit.runtime import choose_seed, seeded

DEFAULT = "default: %(default)s"


def add_arguments(parser: argparse.ArgumentParser, out: str) -> None:
    add = parser.add_argument
    add("--data", choices=choices.DATA, default="digits", help=DEFAULT)
    add("--net", choices=choices.NETS, default="fcnn", help=DEFAULT)
    add("--gain", type=float, help="widens the prior; default: 3 for the digits, else 1")
    add("--method", choices=list(choices.METHODS), default="sgmcmc", help=DEFAULT)
    add("--chains", type=int, help="chains, restarts of a guide, or members of an ensemble")
    add("--epochs", type=int, help="about how many passes over the data; default: chosen for you")
    add("--seed", type=int, default=0, help=DEFAULT)
    add("--device", help="such as cpu or cuda:0; default: a GPU if there is one")
    add("--root", metavar="DIR", help="the folder of data sets; default: $BNNKIT_DATA")
    add("--download", action="store_true", help="fetch the data set if it is missing")
    add("--out", metavar="DIR", type=Path, default=Path(out), help=DEFAULT)


def prior_of(name: str, options: argparse.Namespace) -> Prior:
    gain = choices.GAINS.get(options.data, 1.0) if options.gain is None else options.gain
    return choices.PRIORS[name](gain=gain)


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


def out_folder(options: argparse.Namespace) -> Path:
    writable_folder(options.out, "--out ")
    return options.out.expanduser()
