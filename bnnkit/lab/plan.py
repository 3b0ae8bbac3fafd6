"""From the arguments of a sweep to its cells, with all that can be checked before the work."""

import difflib
import inspect
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnnkit.baselines import train
from bnnkit.checks import check_positive, listed
from bnnkit.mcmc import sgmcmc
from bnnkit.posterior.base import Posterior
from bnnkit.priors import Gaussian

Method = Callable[..., Posterior]
Axes = dict[str, dict[Any, Any]]  # {setting: {label: value}}

BASELINE = "SGD"  # in the table's column of priors
MOST_CELLS = 10_000
_SCORES = ("error", "nll", "brier", "ece", "classwise_ece", "rmse", "coverage", "crps", "ood_auroc")
_COLUMNS = (
    *(*_SCORES, *(f"{score}_se" for score in _SCORES), "accuracy"),
    *("prior", "repeat", "r_hat", "verdict", "seconds", "reason"),
    *("finished", "not_converged", "not_assessed", "diverged"),
)
_NOT_SETTINGS = {
    "seed": "Each repeat gets its own seed. Pass seed= to sweep itself.",
    "checkpoint": "All cells would share that file. Pass out= to sweep, which keeps each cell.",
}
_OF_PRIORS = ("gain", "std", "df", "lengthscale", "nu")
_SHARED_WITH_BASELINE = ("augment", "device")


@dataclass(frozen=True, eq=False)
class Cell:
    """One fit: `method(lift(net, prior), train, seed=seed, **settings)`."""

    labels: dict[str, Any]  # the first columns of its row
    prior: Any
    method: Method
    settings: dict[str, Any]
    seed: int
    fold: int = 0

    @property
    def is_on_cpu(self) -> bool:
        return str(self.settings.get("device")).startswith("cpu")

    def __str__(self) -> str:
        return ", ".join(f"{name}={label!r}" for name, label in self.labels.items())


def read_priors(priors: Any, has_baseline: bool) -> dict[str, Any]:
    if not isinstance(priors, Mapping) or not all(isinstance(label, str) for label in priors):
        raise TypeError(
            "priors must map labels, as text, to priors, such as "
            f'{{"Gaussian": bk.priors.Gaussian()}}, got {priors!r}.'
        )
    if not priors:
        raise ValueError('priors is empty. Give one, such as {"Gaussian": bk.priors.Gaussian()}.')
    if has_baseline and BASELINE in priors:
        raise ValueError(f"The label {BASELINE!r} is the baseline's. Give the prior another.")
    return dict(priors)


def read_grid(grid: Any) -> Axes:
    grid = {} if grid is None else grid
    if not isinstance(grid, Mapping) or not all(isinstance(name, str) for name in grid):
        raise TypeError(f'grid must be such as {{"temperature": [0.1, 1.0]}}, got {grid!r}.')
    if taken := [name for name in grid if name in _COLUMNS]:
        raise ValueError(f"{listed(taken)} is a column of the table. Rename the setting.")
    return {name: _axis(name, values) for name, values in grid.items()}


def plan_cells(
    priors: dict[str, Any],
    axes: Axes,
    seeds: range,
    folds: int | None,
    method: Method,
    baseline: Any,
) -> list[Cell]:
    """Seed by seed, so that a sweep that is stopped early has compared everything.

    Each fold of each repeat has a seed of its own, so that their noise is independent.
    """
    if folds and "fold" in axes:
        raise ValueError("'fold' is a column of the table. Rename the setting.")
    count = len(seeds) * len(priors) * int(np.prod([len(a) for a in axes.values()], dtype=object))
    if count > MOST_CELLS:
        raise ValueError(
            f"The sweep has {count:,} cells, and {MOST_CELLS:,} is the most. Split it."
        )
    _check_call("method", method, axes)
    if unwrap(method)[0] is sgmcmc:
        for value in axes.get("temperature", {}).values():
            check_positive("temperature", value)
    arms = [(label, prior, method, axes) for label, prior in priors.items()]
    if (fit := _baseline_method(baseline, method)) is not None:
        shared = {name: axis for name, axis in axes.items() if name == "augment"}
        arms.append((BASELINE, Gaussian(), fit, shared))
    runs = [
        {"repeat": place // folds, "fold": place % folds} if folds else {"repeat": place}
        for place in range(len(seeds))
    ]
    return [
        Cell({"prior": label, **labels, **run}, prior, fit, settings, seed, run.get("fold", 0))
        for run, seed in zip(runs, seeds, strict=True)
        for label, prior, fit, own_axes in arms
        for labels, settings in _points(own_axes)
    ]


def unwrap(method: Method) -> tuple[Method, dict[str, Any]]:
    """The function under any `partial`, and the options bound to it."""
    if not isinstance(method, partial):
        return method, {}
    function, options = unwrap(method.func)
    return function, options | method.keywords


def name_of(value: Any) -> str:
    """A short text for a setting or a method, with no address in it."""
    if isinstance(value, partial):
        options = [*map(name_of, value.args)]
        options += [f"{name}={name_of(option)}" for name, option in value.keywords.items()]
        return f"{name_of(value.func)}({', '.join(options)})"
    if type(value).__repr__ is object.__repr__:
        return type(value).__name__
    return str(getattr(value, "__name__", value))


def _axis(name: str, values: Any) -> dict[Any, Any]:
    if isinstance(values, Tensor):
        values = values.numpy(force=True) if values.dtype == torch.float32 else values.tolist()
    if isinstance(values, np.ndarray):
        values = list(values) if values.ndim == 1 else values.tolist()
    if isinstance(values, str | set | frozenset) or not isinstance(values, Iterable):
        raise TypeError(
            f"grid[{name!r}] must be a list of values or {{label: value}}, got {values!r}. "
            "Fix a single value with functools.partial."
        )
    pairs = list(values.items()) if isinstance(values, Mapping) else [(v, v) for v in values]
    pairs = [(_as_typed(label), _plain(value)) for label, value in pairs]
    if not pairs:
        raise ValueError(f"grid[{name!r}] is empty. Give it a value, or leave it out.")
    is_numeric = all(isinstance(label, Real) and not isinstance(label, bool) for label, _ in pairs)
    labels = [label if is_numeric else name_of(label) for label, _ in pairs]
    if len(set(labels)) < len(labels):
        raise ValueError(
            f"grid[{name!r}] has values that read the same: {listed(labels)}. "
            "Drop the repeated one, or name them as {label: value}."
        )
    return {label: value for label, (_, value) in zip(labels, pairs, strict=True)}


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _as_typed(label: Any) -> Any:
    """0.1 in single precision would read 0.10000000149."""
    return float(str(label)) if isinstance(label, np.float32) else _plain(label)


def _points(axes: Axes) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    for point in itertools.product(*axes.values()):
        labels = dict(zip(axes, point, strict=True))
        yield labels, {name: axes[name][label] for name, label in labels.items()}


def _baseline_method(baseline: Any, method: Method) -> Method | None:
    if baseline is None or baseline is False:
        return None
    if baseline is not True and not isinstance(baseline, Mapping):
        raise TypeError(
            'baseline must be True, False or options for bk.train, such as {"epochs": 30}, '
            f"got {baseline!r}."
        )
    bound = unwrap(method)[1]
    options = {name: bound[name] for name in _SHARED_WITH_BASELINE if name in bound}
    options |= {"optimizer": "sgd", "prior_weight": 0.0} | (
        {} if baseline is True else {**baseline}
    )
    fit = partial(train, **options)
    _check_call("baseline", fit, ())
    return fit


def _check_call(role: str, method: Method, settings: Iterable[str]) -> None:
    if not callable(method):
        raise TypeError(f"method must be a function such as bk.sgmcmc, got {method!r}.")
    function, bound = unwrap(method)
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for name in (*bound, *settings):
        if name in _NOT_SETTINGS:
            raise ValueError(f"{name} cannot be a setting of a sweep. {_NOT_SETTINGS[name]}")
        if name not in parameters and not takes_any:
            hint = _hint(name, parameters)
            raise TypeError(f"The {role} {name_of(function)} has no setting {name!r}. {hint}")
    if next(iter(parameters), None) == "guide":
        raise TypeError(
            f"{name_of(function)} takes a guide, and a sweep passes the model. Use "
            "method=lambda bnn, train, **o: bk.svi(bk.guides.mean_field(bnn), train, **o)."
        )
    try:
        inspect.signature(method).bind("bnn", "train", seed=0, **dict.fromkeys(settings))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"The {role} is called as method(bnn, train, seed=..., **settings), which "
            f"{name_of(function)} does not allow: {error}."
        ) from None


def _hint(name: str, parameters: Collection[str]) -> str:
    if name in _OF_PRIORS:
        return "It is an option of a prior: give priors= one entry for each value."
    close = difflib.get_close_matches(name, parameters, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"It has {listed(parameters, 30)}."
