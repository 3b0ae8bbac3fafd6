"""Finished cells on disk: one JSON file each, which only the driver writes.

A file is named by its key: a digest of what makes this cell and no other. Labels do not, so
renaming one keeps its cells.
"""

import base64
import functools
import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import bnnkit
from bnnkit.baselines import train
from bnnkit.data.sources import LazyRows, open_data
from bnnkit.errors import warn
from bnnkit.files import FORMAT_VERSION, newer_version, write_atomically
from bnnkit.lab.held_out import HeldOut
from bnnkit.lab.job import Job, Outcome
from bnnkit.lab.plan import Cell, unwrap
from bnnkit.mcmc import sgmcmc
from bnnkit.model import lift
from bnnkit.runtime import seeded
from bnnkit.storage.code import FIRST_RELEASE
from bnnkit.storage.fingerprint import Fingerprints
from bnnkit.storage.identity import Identity

_FORMAT = "bnnkit cell"


def identify_cells(job: Job, fingerprint: Fingerprints) -> list[Identity]:
    """For each cell, a digest of each thing that its result depends on."""
    shared = {
        "bnnkit": FIRST_RELEASE,
        "net": fingerprint((job.net, job.default_dtype), blank=tuple(job.net.parameters())),
        "likelihood": fingerprint(job.likelihood),
        "train": _training_data(job.train, fingerprint),
        "ood": fingerprint(job.ood),
    }
    digests: dict[int, str] = {}

    def once(value: Any) -> str:
        return digests.get(id(value)) or digests.setdefault(id(value), fingerprint(value))

    priors = {id(cell.prior): cell.prior for cell in job.cells}

    @functools.cache
    def weights(prior: int, starts_afresh: bool) -> str:
        return fingerprint(_weights_in_use(job, priors[prior], starts_afresh))

    @functools.cache
    def test(fold: int) -> str:
        if job.fold_of_row is None:
            return fingerprint(tuple(job.test))
        return fingerprint(("fold", (job.fold_of_row == fold).tobytes()))

    return [
        {
            **shared,
            "test": test(cell.fold),
            "weights": weights(id(cell.prior), _starts_afresh(cell)),
            "prior": once(cell.prior),
            "method": once(cell.method),
            "settings": fingerprint(sorted((k, once(v)) for k, v in cell.settings.items())),
            "seed": str(cell.seed),
        }
        for cell in job.cells
    ]


def key_of(identity: Mapping[str, Any]) -> str:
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
    digest = own((replace(source), batch_size, rows))
    fingerprint.modules |= own.modules
    return digest


def _rows(
    source: LazyRows, fingerprint: Fingerprints, most: int | None = None, targets_only: bool = False
) -> list[str]:
    with seeded(0, torch.device("cpu")):
        batches = itertools.islice(source.scan(), most)
        return [fingerprint(y if targets_only else (x, y)) for x, y in batches]


class CellStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.writers: set[tuple[str, int]] = set()  # the release and format of each cell in use

    def read(self, key: str) -> Outcome | None:
        path = self.folder / f"{key}.json"
        if not path.exists():
            return None
        try:
            record = json.loads(path.read_bytes())
            if record["format"] != _FORMAT:
                raise ValueError(f"its format is {record['format']!r}")
            if (version := record["format_version"]) <= FORMAT_VERSION:
                checksum = record.pop("checksum", None)
                if (version != 1 or checksum) and checksum != key_of(record):
                    raise ValueError("its content does not match its checksum")
                if key_of(record["identity"]) != key:
                    raise ValueError("it is another cell's file")
                self.writers.add((record.get("release", FIRST_RELEASE), version))
                return _outcome(record)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            warn(f"{path} is damaged ({error!r}), so its cell runs again.")
            return None
        raise newer_version(path, version)

    def write(self, identity: Identity, labels: dict[str, Any], outcome: Outcome) -> None:
        record = {
            "format": _FORMAT,
            "format_version": FORMAT_VERSION,
            "release": bnnkit.__version__,
            "labels": {name: _stored(label) for name, label in labels.items()},
            "identity": identity,
            "verdict": outcome.verdict,
            "reason": outcome.reason,
            "metrics": {name: _stored(value) for name, value in outcome.metrics.items()},
            "r_hat": _stored(outcome.r_hat),
            "seconds": outcome.seconds,
            "warnings": outcome.warnings,
            **_optional_entries(outcome),
        }
        record = json.loads(json.dumps(record, allow_nan=False, default=str))
        text = json.dumps(record | {"checksum": key_of(record)}, indent=1) + "\n"
        self.writers.add((bnnkit.__version__, FORMAT_VERSION))
        write_atomically(self.folder / f"{key_of(identity)}.json", text.encode())

    def warn_of_other_weights(self, missing: Iterable[Identity]) -> None:
        """The usual reason for a script's not going on where it stopped."""
        wanted = {key_of(identity | {"weights": ""}): identity["weights"] for identity in missing}
        for path in self.folder.glob("*.json") if wanted else ():
            with suppress(ValueError, TypeError, KeyError, OSError):
                identity = json.loads(path.read_bytes())["identity"]
                weights = identity["weights"]  # A damaged cell is missing, yet has the same.
                if wanted.get(key_of(identity | {"weights": ""}), weights) == weights:
                    continue
                warn(
                    f"{self.folder} holds cells of this sweep for a net with other weights, which "
                    "the fit may use, so they run again. If the net is untrained, call "
                    "torch.manual_seed before you build it."
                )
                return


def _optional_entries(outcome: Outcome) -> dict[str, Any]:
    scales = {
        name: {key: _stored(value) for key, value in quantiles.items()}
        for name, quantiles in outcome.scales.items()
    }
    entries: dict[str, Any] = {"stopped": outcome.stopped, "scales": scales}
    if (rows := outcome.held_out) is not None:
        entries["held_out"] = {
            "train_rows": rows.train_rows,
            "nll_without_chain": [_stored(nll) for nll in rows.nll_without_chain],
            "log_density": _encoded(rows.log_density),
            "weights": None if rows.weights is None else _encoded(rows.weights),
        }
    return {name: entry for name, entry in entries.items() if entry}


def _outcome(record: dict[str, Any]) -> Outcome:
    metrics = {name: float(value) for name, value in record["metrics"].items()}
    scales = {
        name: {key: float(value) for key, value in quantiles.items()}
        for name, quantiles in record.get("scales", {}).items()
    }
    return Outcome(
        verdict=record["verdict"],
        reason=record["reason"],
        metrics=metrics,
        r_hat=float(record["r_hat"]),
        seconds=float(record["seconds"]),
        warnings=list(record["warnings"]),
        held_out=_held_out(record["held_out"]) if "held_out" in record else None,
        stopped=record.get("stopped"),
        scales=scales,
    )


def _held_out(entry: dict[str, Any]) -> HeldOut:
    weights = None if entry["weights"] is None else _decoded(entry["weights"])
    chains = [float(nll) for nll in entry["nll_without_chain"]]
    return HeldOut(_decoded(entry["log_density"]), weights, chains, float(entry["train_rows"]))


def _encoded(values: np.ndarray) -> str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode()


def _decoded(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text, validate=True), "<f4")


def _stored(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are the texts that `float` reads."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
