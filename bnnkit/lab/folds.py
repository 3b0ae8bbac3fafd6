"""Cross-validation: which fold holds each row out, and the rows of a fold in the user's form."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from bnnkit.data.arrays import as_pandas, is_pandas
from bnnkit.data.batches import ArrayRows, Rows
from bnnkit.data.inputs import Nodes, as_inputs, map_inputs
from bnnkit.data.loaders import rows_of, worker_options
from bnnkit.data.sources import LazyRows, open_data
from bnnkit.data.weights import apart, padded_targets
from bnnkit.lab.noise import effective_count
from bnnkit.likelihoods.base import Likelihood
from bnnkit.likelihoods.regression import Scaling

_READ_ROWS = 256


def read_targets(rows: Rows) -> tuple[Tensor, Tensor]:
    """The checked targets and their weights, each as [rows, targets of a row]."""
    if isinstance(rows, ArrayRows):
        y = rows.y
    else:
        batches = rows.read(torch.arange(len(rows)).split(_READ_ROWS))
        y = padded_targets([batch.y for batch in batches], rows.weighted)
    targets, weights = y.unbind(-1) if rows.weighted else (y, torch.ones(y.shape))
    return targets.reshape(len(y), -1).double(), weights.reshape(len(y), -1).double()


def effective_rows(weights: Tensor) -> float:
    return effective_count(weights.sum(1).numpy())


def assign_folds(
    targets: Tensor, weights: Tensor, count: int, seed: int, stratify: bool
) -> np.ndarray:
    """The fold of each row. Shuffled rows are dealt out class by class, and masked ones last."""
    counts = (weights.sum(1) > 0).numpy()
    if count > counts.sum():
        raise ValueError(
            f"folds is {count:,}, but only {counts.sum():,} rows have a target. Ask for fewer."
        )
    has_classes = stratify and targets.shape[1] == 1
    strata = np.where(counts, targets[:, 0].round().numpy() if has_classes else 0, np.inf)
    shuffled = np.random.default_rng(seed).permutation(len(strata))
    folds = np.empty(len(strata), dtype=np.int64)
    folds[shuffled[strata[shuffled].argsort(kind="stable")]] = np.arange(len(strata)) % count
    return folds


def restandardized(likelihood: Any, targets: Tensor, weights: Tensor) -> Likelihood:
    """`standardize` from a fold's own training targets, so that no held-out one leaks into it."""
    if not isinstance(likelihood.standardize, Scaling):
        return likelihood
    known = targets.where(weights > 0, torch.nan).reshape(-1, len(likelihood.standardize.std))
    return replace(likelihood, standardize=Scaling.of(known, skip_missing=True))


def subset(data: Any, is_kept: np.ndarray) -> Any:
    """Some rows of `data`, which are counted in the order in which `bind` reads them."""
    places = np.flatnonzero(is_kept)
    if isinstance(data, torch_data.DataLoader):
        return _loader_of(data, np.sort(rows_of(data))[places].tolist())
    if isinstance(data, torch_data.Dataset):
        return torch_data.Subset(data, places.tolist())
    if isinstance(source := open_data(data), LazyRows):
        raise TypeError("folds cannot split batches. Pass the Dataset or the DataLoader itself.")
    x, y, weights = source[0], *apart(source[1])
    return tuple(_take(values, places) for values in (x, y, weights) if values is not None)


def _loader_of(loader: Any, rows: list[int]) -> Any:
    order: dict[str, Any] = {"sampler": rows, "batch_size": loader.batch_size}
    if loader.batch_size is None:
        order = {"batch_sampler": torch_data.BatchSampler(rows, _READ_ROWS, drop_last=False)}
    options = {"num_workers": loader.num_workers, **dict(worker_options(loader))}
    return torch_data.DataLoader(loader.dataset, collate_fn=loader.collate_fn, **order, **options)


def _take(values: Any, places: np.ndarray) -> Any:
    values = as_pandas(values)
    if isinstance(values, Mapping):
        if isinstance(inputs := as_inputs(values), Nodes):  # The net still sees the whole graph.
            return map_inputs(lambda nodes: nodes[places], inputs)
        return {key: _take(value, places) for key, value in values.items()}
    if isinstance(values, list | tuple | range):
        return [values[place] for place in places]
    return values.iloc[places] if is_pandas(values) else values[places]
