"""One way into ArviZ, for its 0.23 and 1.x lines alike."""

import functools
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

ONLY_TOTAL = (
    "These draws hold only the total log-likelihood, in sample_stats. Leave-one-out and WAIC need "
    "that of each row: call bk.loo(samples, data), or pass the training data to to_arviz."
)


@functools.cache
def import_arviz() -> Any:
    """The `arviz` module, without the notices that it gives on import."""
    silenced = logging.root.manager.disable
    logging.disable(max(silenced, logging.INFO))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                import arviz
            except OSError:  # ArviZ 0.23 notes in the user's cache that it has given its notice.
                with _temporary_cache():
                    import arviz
    finally:
        logging.disable(silenced)
    return arviz


def to_arviz(
    posterior: Mapping[str, np.ndarray], sample_stats: Mapping[str, np.ndarray], **others: Any
) -> Any:
    """Arrays [chains, draws, ...] and other groups, as InferenceData (0.23) or a DataTree (1.x)."""
    import xarray

    arviz = import_arviz()
    # Not `from_dict`: its signature differs between the lines, and it warns about
    # more chains than draws and about a statistic named "log_likelihood".
    groups = {"posterior": to_dataset(posterior)} if posterior else {}
    if sample_stats:
        groups["sample_stats"] = to_dataset(sample_stats)
    groups |= others
    has_only_total = "log_likelihood" in sample_stats and "log_likelihood" not in others
    if arviz.__version__.startswith("0."):
        from bnnkit.posterior.inference_data import InferenceData

        kind = InferenceData if has_only_total else arviz.InferenceData
        return kind(**groups)
    from bnnkit.posterior.data_tree import DataTree

    return (DataTree if has_only_total else xarray.DataTree).from_dict(groups)


def to_dataset(arrays: Mapping[str, np.ndarray]) -> Any:
    """Arrays [chains, draws, ...] as an `xarray.Dataset` with ArviZ's names of dimensions."""
    import xarray

    dataset = xarray.Dataset(
        {
            name: (["chain", "draw", *(f"{name}_dim_{i}" for i in range(array.ndim - 2))], array)
            for name, array in arrays.items()
        }
    )
    return dataset.assign_coords({dim: np.arange(size) for dim, size in dataset.sizes.items()})


def labelled(values: np.ndarray, dims: Mapping[str, Any]) -> Any:
    """A group whose one variable is "y", with the coordinates of each dimension."""
    import xarray

    return xarray.Dataset({"y": (list(dims), values)}, dict(dims))


def draws_of(values: np.ndarray, dims: Mapping[str, Any]) -> Any:
    """As `labelled`, for values with [chains, draws] in front."""
    chains, draws = map(np.arange, values.shape[:2])
    return labelled(values, {"chain": chains, "draw": draws, **dims})


@contextmanager
def _temporary_cache() -> Iterator[None]:
    before = os.environ.get("XDG_CACHE_HOME")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        try:
            yield
        finally:
            os.environ.pop("XDG_CACHE_HOME")
            os.environ.update({} if before is None else {"XDG_CACHE_HOME": before})
