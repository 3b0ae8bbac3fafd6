"""What makes a run this run and no other: its model, its data and its options."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from bnnkit.data.batches import Batch
from bnnkit.data.inputs import Inputs, named_inputs, slice_rows
from bnnkit.run.context import Run
from bnnkit.runtime import seeded
from bnnkit.storage.checksum import as_bytes, checksum, short

_PROBE_ROWS = 4
_MOST_OUTPUTS = 64
_ROUNDING = 0.01  # leaves room for another processor or GPU
_OUTPUTS = "outputs"


def identify(run: Run, options: Mapping[str, Any]) -> dict[str, Any]:
    """{what a message calls it: JSON value}. The net's own values of random weights are left out,
    since a script that starts again draws them anew.
    """
    bnn = run.bnn
    facts = {**options, **run.settings, "compile": run.compile, "device": bnn.device.type}
    facts["augment"] = _without_addresses(str(facts["augment"]))
    facts |= {"the dtype": str(bnn.dtype), "the likelihood": _text(bnn.likelihood)}
    facts["the list of labels"] = _text(bnn.schema.names)
    for name, layer in bnn.net.named_modules():
        if not any(layer.children()):
            facts[f"layer {name}".strip()] = _text(layer)
    for name, site in bnn.sites.items():
        facts[f"the shape of {name}"] = list(site.shape)
        facts[f"the prior of {name}"] = f"{_text(site.prior)} with std {site.std:.6g}"
        if site.prior.center == "net":
            facts[f"the checksum of the centre of {name}"] = checksum([site.loc])
    for name, tensor in (*bnn.net.named_parameters(), *bnn.net.named_buffers()):
        if name not in bnn.sites:
            facts[f"the checksum of {name}, which is fixed,"] = checksum([tensor])
    return json.loads(json.dumps(facts | _data_facts(run)))


def differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """One clause for each fact that differs between two results of `identify`."""
    found = [
        f"{name} is {stored.get(name, 'absent')} there and {given.get(name, 'absent')} here"
        for name in {**stored, **given}
        if name != _OUTPUTS and stored.get(name) != given.get(name)
    ]
    if not found and not _agree(stored.get(_OUTPUTS, []), given.get(_OUTPUTS, [])):
        return ["with the same weights and inputs, the net computes other outputs"]
    return found


def _data_facts(run: Run) -> dict[str, Any]:
    """A Dataset whose transforms do not follow the seed is known by its targets alone."""
    first, again = (_first_batch(run) for _ in range(2))
    is_repeatable = len({checksum(named_inputs(b.x).values()) for b in (first, again)}) == 1
    digests: dict[str, Any] = defaultdict(hashlib.sha256)
    with seeded(0, run.bnn.device):
        for x, y in run.batches.in_order():
            digests["the data's targets"].update(as_bytes(y))
            for name, tensor in named_inputs(x).items() if is_repeatable else ():
                digests[f"the data's input {name}"].update(as_bytes(tensor))
    facts: dict[str, Any] = {f"the checksum of {k}": short(v) for k, v in digests.items()}
    if is_repeatable:
        facts[_OUTPUTS] = _outputs(run, slice_rows(first.x, 0, _PROBE_ROWS))
    return facts


def _first_batch(run: Run) -> Batch:
    with seeded(0, run.bnn.device):
        return next(run.batches.in_order())


def _outputs(run: Run, x: Inputs) -> list[float]:
    """They show a change in the net's `forward`, which no list of its layers does."""
    with seeded(0, run.bnn.device) as generator:
        weights = run.layout.views(replace(run, generator=generator).fresh_weights(1)[0])
        return run.bnn.network(weights, x).flatten()[:_MOST_OUTPUTS].nan_to_num().tolist()


def _agree(stored: list[float], given: list[float]) -> bool:
    a, b = (torch.tensor(values, dtype=torch.float64, device="cpu") for values in (stored, given))
    return a.shape == b.shape and bool((a - b).norm() <= _ROUNDING * a.norm())


def _text(value: object) -> str:
    if type(value).__repr__ is object.__repr__:
        return _without_addresses(f"{type(value).__name__}({getattr(value, '__dict__', '')})")
    return _without_addresses(repr(value))


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)
