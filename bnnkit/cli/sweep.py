"""Compare priors across temperatures, and write a page that says which differences are real."""

import argparse
import importlib.util
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import bnnkit as bk
from bnnkit.checks import check_positive
from bnnkit.cli import choices, shared

_PRIORS = ["gaussian", "laplace", "student-t"]
_TEMPERATURES = [0.01, 0.1, 1.0]
_AUGMENTS = {"none": None, "flip": bk.augment.flip, "flip-and-crop": bk.augment.flip_and_crop}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_arguments(parser, out="bnnkit-sweep")
    add = parser.add_argument
    several = partial(add, nargs="+")
    add("--data", choices=choices.DATA, default="digits", help=shared.DEFAULT)
    usual = " ".join(_PRIORS)
    several("--prior", choices=list(choices.PRIORS), default=_PRIORS, help=f"default: {usual}")
    several("--temperature", type=float, metavar="T", help="of sgmcmc; default: 0.01 0.1 1")
    several("--kl-weight", type=float, metavar="W", help="of a guide; default: 1")
    several("--augment", choices=list(_AUGMENTS), help="default: none")
    add("--repeats", type=int, default=3, help=shared.DEFAULT)
    add("--folds", type=int, help="cross-validate on the training rows, in place of the test set")
    add("--ood", choices=choices.DATA, help="a data set of the same shape, for the OOD AUROC")
    add("--no-baseline", action="store_true", help="leave out the net trained by plain SGD")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--workers", type=int, help="local processes; default: one per GPU, or else per core")
    where("--scheduler", metavar="ADDRESS", help="run the cells on this Dask cluster")


def run(options: argparse.Namespace) -> int:
    settings, grid = shared.fixed_settings(options), _grid(options)
    priors = {name: shared.prior_of(name, options) for name in options.prior}
    train, test = choices.load_data(options.data, options.root, options.download)
    ood = _ood(options, test)
    net, _ = shared.build_net(options, train)
    out = shared.out_folder(options)
    with _executor(options.scheduler) as executor:
        study = bk.sweep(
            net,
            train,
            test if options.folds is None else None,
            priors=priors,
            grid=grid,
            repeats=options.repeats,
            folds=options.folds,
            method=partial(choices.METHODS[options.method][0], **settings),
            ood=ood,
            baseline=None if options.no_baseline else {"epochs": settings["epochs"]},
            seed=options.seed,
            out=out,
            executor=executor,
            workers=options.workers,
        )
    study.save(out / "study.csv")
    study.save(out / "study.html")
    print(
        study.summary[["prior", *grid, "error", "nll", "nll_se"]].to_string(index=False, na_rep="")
    )
    print(study)
    print(f"Page: {out / 'study.html'}\nTable: {out / 'study.csv'}")
    return 0


def _grid(options: argparse.Namespace) -> dict[str, Any]:
    grid = {"temperature": _TEMPERATURES} if options.method == "sgmcmc" else {}
    for name, values in shared.given(options, ["temperature", "kl_weight"]).items():
        grid[name] = [check_positive(f"--{name.replace('_', '-')}", value) for value in values]
    if options.augment is None:
        return grid
    if options.method == "laplace":
        raise ValueError("--method laplace has no --augment. Leave it out.")
    return {**grid, "augment": {name: _AUGMENTS[name] for name in options.augment}}


def _ood(options: argparse.Namespace, test: Any) -> Any:
    if options.ood is None:
        return None
    x, _ = choices.load_data(options.ood, options.root, options.download).test
    if options.ood == options.data or x.shape[1:] != test[0].shape[1:]:
        raise ValueError(
            f"--ood {options.ood} must be another data set than {options.data}, with rows of the "
            f"shape {tuple(test[0].shape[1:])}. Leave it out, or pair mnist and fashion-mnist."
        )
    return x


def _executor(address: str | None) -> AbstractContextManager[Any]:
    if address is None:
        return nullcontext()
    if importlib.util.find_spec("distributed") is None:
        raise ValueError('--scheduler needs Dask. Install it with pip install "bnnkit[dask]".')
    import distributed

    return distributed.Client(address, set_as_default=False)
