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


def to_arviz(posterior: Mapping[str, np.ndarray], sample_stats: Mapping[str, np.ndarray]) -> Any:
    """Arrays [chains, draws, ...] as InferenceData (ArviZ 0.23) or a DataTree (1.x)."""
    import xarray

    arviz = import_arviz()
    # Not `from_dict`: its signature differs between the lines, and it warns about
    # more chains than draws and about a statistic named "log_likelihood".
    groups = {"posterior": to_dataset(posterior)}
    if sample_stats:
        groups["sample_stats"] = to_dataset(sample_stats)
    if arviz.__version__.startswith("0."):
        from bnnkit.posterior.inference_data import InferenceData

        kind = InferenceData if "log_likelihood" in sample_stats else arviz.InferenceData
        return kind(**groups)
    return xarray.DataTree.from_dict(groups)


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
