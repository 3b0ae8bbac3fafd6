"""What makes a cell this cell and no other. Labels do not, so renaming one keeps its cells."""

import functools
import hashlib
import itertools
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bnnkit.baselines import train
from bnnkit.data.sources import LazyRows, open_data
from bnnkit.lab.job import Job
from bnnkit.lab.plan import Cell, unwrap
from bnnkit.mcmc import sgmcmc
from bnnkit.model import lift
from bnnkit.runtime import seeded
from bnnkit.storage.code import FIRST_RELEASE
from bnnkit.storage.fingerprint import Fingerprints
from bnnkit.storage.identity import Identity


def identify_cells(job: Job, fingerprint: Fingerprints) -> list[Identity]:
    """For each cell, a digest of each thing that its result depends on."""
    shared = {
        "bnnkit": FIRST_RELEASE,
        "net": fingerprint((job.net, job.default_dtype), blank=tuple(job.net.parameters())),
        "likelihood": fingerprint(job.likelihood),
        "train": _training_data(job.train, fingerprint),
        "test": fingerprint(tuple(job.test)),
        "ood": fingerprint(job.ood),
    }
    digests: dict[int, str] = {}

    def once(value: Any) -> str:
        return digests.get(id(value)) or digests.setdefault(id(value), fingerprint(value))

    priors = {id(cell.prior): cell.prior for cell in job.cells}

    @functools.cache
    def weights(prior: int, starts_afresh: bool) -> str:
        return fingerprint(_weights_in_use(job, priors[prior], starts_afresh))

    return [
        {
            **shared,
            "weights": weights(id(cell.prior), _starts_afresh(cell)),
            "prior": once(cell.prior),
            "method": once(cell.method),
            "settings": fingerprint(sorted((k, once(v)) for k, v in cell.settings.items())),
            "seed": str(cell.seed),
        }
        for cell in job.cells
    ]


def key_of(identity: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:32]


def _starts_afresh(cell: Cell) -> bool:
    function, bound = unwrap(cell.method)
    return function in (sgmcmc, train) and (bound | cell.settings).get("init", "fresh") == "fresh"


def _weights_in_use(job: Job, prior: Any, starts_afresh: bool) -> dict[str, Tensor]:
    """Values that a fit is known to discard are left out: each run of a script draws them anew."""
    weights: dict[str, Any] = dict(job.net.named_parameters())
    if starts_afresh:
        for name, site in lift(job.net, prior, job.likelihood).sites.items():
            if name in weights and site.padding_row is None:
                weights[name] = site.loc, site.std
    return weights


def _training_data(data: Any, fingerprint: Fingerprints) -> str:
    batch_size = getattr(data, "batch_size", None)
    source = open_data(data)
    if not isinstance(source, LazyRows):
        return fingerprint((tuple(source), batch_size))
    # The rows show a changed file, and the object a changed transform. The rows also stand for
    # anything opaque in the object, such as an open HDF5 file.
    own = Fingerprints()
    first, again = (_rows(source, own, most=1) for _ in range(2))
    rows = _rows(source, own, targets_only=first != again)
    digest = own((source, batch_size, rows))
    fingerprint.modules |= own.modules
    return digest


def _rows(
    source: LazyRows, fingerprint: Fingerprints, most: int | None = None, targets_only: bool = False
) -> list[str]:
    with seeded(0, torch.device("cpu")):
        batches = itertools.islice(source.scan(), most)
        return [fingerprint(y if targets_only else (x, y)) for x, y in batches]
