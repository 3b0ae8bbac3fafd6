"""The public face of a sweep."""

from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from torch import nn

import bnnkit
from bnnkit.checks import check_count, listed
from bnnkit.errors import warn
from bnnkit.files import PathLike, writable_folder
from bnnkit.lab.executors import check_executor, run_cells
from bnnkit.lab.job import DIVERGED, Job, Outcome, prepare_job
from bnnkit.lab.plan import Method, name_of, plan_cells, read_grid, read_priors
from bnnkit.lab.store import CellStore, identify_cells, key_of
from bnnkit.lab.study import MOST_WARNINGS, Study
from bnnkit.lab.tables import METRICS, Design, idle_settings, in_groups, tabulate
from bnnkit.likelihoods import Categorical
from bnnkit.likelihoods.base import Likelihood
from bnnkit.mcmc import sgmcmc
from bnnkit.run.progress import progress_bar, start_at
from bnnkit.runtime import choose_seed
from bnnkit.storage.fingerprint import Fingerprints

_MIXED_RELEASES = (
    "Some cells in {} were fitted by another release of bnnkit, whose methods may differ. "
    "For an even comparison, pass a new out= folder."
)


def sweep(
    net: nn.Module,
    train: Any,
    test: Any = None,
    *,
    priors: Mapping[str, Any],
    grid: Mapping[str, Any] | None = None,
    repeats: int = 3,
    folds: int | None = None,
    method: Method = sgmcmc,
    likelihood: Likelihood = Categorical(),
    ood: Any = None,
    baseline: bool | Mapping[str, Any] | None = True,
    seed: int = 0,
    out: PathLike | None = None,
    executor: Any = None,
    workers: int | None = None,
    progress: bool = True,
) -> Study:
    """Fit every prior at every point of the grid, `repeats` times, and score each fit on `test`.

    A cell that diverges is recorded. Any other error, or Ctrl-C, stops the sweep.

    Args:
        priors: {label: a prior, or a mapping of rules, as for `lift`}.
        grid: {setting: a list of values, or {label: value}}.
        folds: Cross-validates on `train`, in place of `test`. Classes are spread evenly, and a
            likelihood's `standardize` is taken from each fold's own training targets.
        method: Called as `method(bnn, train, seed=..., **settings)`, for a Posterior.
            `functools.partial` fixes its other options.
        likelihood: As for `lift`, with the same default.
        ood: Out-of-distribution inputs, for the column "ood_auroc".
        baseline: Adds rows "SGD": the net trained with no prior, once per repeat and `augment`.
            A mapping gives it options of `bk.train`, such as {"epochs": 30}.
        seed: Repeat r of every cell has the seed `seed + r`, and fold f of it
            `seed + r * folds + f`. It also draws the folds, which all repeats share.
        out: A folder that keeps each finished cell. A later sweep skips the cells that it holds.
        executor: A `concurrent.futures.Executor` or a Dask `Client`. None starts local processes.
        workers: How many local processes. None is one per GPU, or else per core. 1 runs the
            cells in this process.

    Examples:
        >>> priors = {"Gaussian": bk.priors.Gaussian(), "Laplace": bk.priors.Laplace()}
        >>> grid = {"temperature": [0.01, 0.1, 1.0]}
        >>> study = bk.sweep(net, train, test, priors=priors, grid=grid, out="study")
        >>> study.save("study.html")
    """
    first = choose_seed(check_count("seed", seed, minimum=0))
    repeats, folds = check_count("repeats", repeats), _check_folds(folds, test)
    seeds = range(first, first + repeats * (folds or 1))
    check_executor(executor, workers)
    has_baseline = baseline is not None and baseline is not False
    priors, axes = read_priors(priors, has_baseline), read_grid(grid)
    cells = plan_cells(priors, axes, seeds, folds, method, baseline)
    job = prepare_job(net, likelihood, train, test, ood, cells, folds)
    store = None if out is None else CellStore(writable_folder(out, "out=", "cells"))
    outcomes = _outcomes(job, store, executor, workers, progress)
    labels = {name: list(axis) for name, axis in axes.items()}
    design = Design(list(priors), labels, _metrics(job), repeats, has_baseline, folds)
    cells, outcomes = in_groups(cells, design), in_groups(outcomes, design)
    table = tabulate(cells, outcomes, design)
    notes = _notes(outcomes, idle_settings(table, design))
    if store is not None and len(store.writers) > 1:
        notes.insert(0, _MIXED_RELEASES.format(store.folder))
    for note in notes[:MOST_WARNINGS]:
        warn(note)
    return Study(table, design, _facts(job, priors, has_baseline), notes, outcomes)


def _check_folds(folds: int | None, test: Any) -> int | None:
    if folds is None and test is None:
        raise TypeError("The sweep has no rows to score on. Pass a test set, or folds=5.")
    if folds is not None and test is not None:
        raise ValueError(
            f"folds={folds!r} cross-validates in place of a test set. Pass one or the other."
        )
    return None if folds is None else check_count("folds", folds, minimum=2)


def _outcomes(
    job: Job, store: CellStore | None, executor: Any, workers: int | None, progress: bool
) -> list[Outcome]:
    fingerprint = Fingerprints()
    identities = identify_cells(job, fingerprint)
    if store is not None and fingerprint.opaque:
        raise TypeError(
            f"The net, a prior or the method holds a {listed(sorted(fingerprint.opaque))}, in "
            "which a change cannot be seen, so a stored cell could be stale. Remove it, or pass "
            "out=None."
        )
    keys = [key_of(identity) for identity in identities]
    if fingerprint.opaque:
        keys = [f"{key} {place}" for place, key in enumerate(keys)]
    known = {key: found for key in keys if store is not None and (found := store.read(key))}
    missing = list({key: place for place, key in enumerate(keys) if key not in known}.values())
    if store is not None:
        store.warn_of_other_weights(identities[place] for place in missing)
    rest = replace(job, cells=[job.cells[place] for place in missing])
    with (
        progress_bar(len(known) + len(missing), "Sweep", progress, unit="cell") as bar,
        closing(run_cells(rest, fingerprint.modules, executor, workers)) as finished,
    ):
        start_at(bar, len(known))
        for index, outcome in finished if missing else ():
            place = missing[index]
            if store is not None:
                store.write(identities[place], job.cells[place].labels, outcome)
            known[keys[place]] = outcome
            bar.update()
    return [known[key] for key in keys]


def _metrics(job: Job) -> list[str]:
    return [*METRICS[job.likelihood.task], *([] if job.ood is None else ["ood_auroc"])]


def _facts(job: Job, priors: dict[str, Any], has_baseline: bool) -> dict[str, str]:
    size = sum(tensor.numel() for tensor in job.net.parameters())
    return {
        "net": f"{type(job.net).__name__} with {size:,} weights",
        "likelihood": name_of(job.likelihood),
        **{f"prior {label}": name_of(prior) for label, prior in priors.items()},
        "method": name_of(job.cells[0].method),
        "baseline": name_of(job.cells[-1].method) if has_baseline else "none",
        "bnnkit": bnnkit.__version__,
    }


def _notes(outcomes: list[Outcome], idle: list[str]) -> list[str]:
    """Doubts about the sweep, then the warnings of its cells, which workers cannot show."""
    notes = [f"{name} made no difference in any cell. Does the method pass it on?" for name in idle]
    if all(outcome.verdict == DIVERGED for outcome in outcomes):
        notes.append(f"Every cell of the sweep diverged. The first: {outcomes[0].reason}")
    said = Counter(text for outcome in outcomes for text in outcome.warnings)
    return notes + [f"In {n} of {len(outcomes)} fits: {text}" for text, n in said.most_common()]
