"""The one answer to "is this the same model, and the same data?".

An identity is a flat dict of JSON values. A key is a kind of `_PHRASES` and, after a slash, the
name of a layer or a tensor. Checkpoints store all of it, and saved results its `architecture`.
A sweep, which can simply run a cell again, goes by the `Fingerprints` of its arguments alone.
"""

import dis
import hashlib
import inspect
import json
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bnnkit.data.batches import Minibatches
from bnnkit.data.inputs import Inputs, Nodes, named_inputs, slice_rows
from bnnkit.errors import warn
from bnnkit.model.bnn import BNN
from bnnkit.runtime import seeded
from bnnkit.storage.code import function_parts, unused_options
from bnnkit.storage.fingerprint import Fingerprints, as_bytes, checksum

Identity = dict[str, Any]

OTHER_OUTPUTS = "with the same weights and inputs, the net computes other outputs"
_PROBE_ROWS = 4
_MOST_OUTPUTS = 64
_ROUNDING = 0.01  # leaves room for another processor or GPU
_PHRASES = {
    "dtype": "the dtype",
    "likelihood": "the likelihood",
    "labels": "the list of labels",
    "layer": "layer {}",
    "shape": "the shape of {}",
    "prior": "the prior of {}",
    "centre": "the checksum of the centre of {}",
    "fixed": "the checksum of {}, which is fixed,",
    "input": "the checksum of the data's input {}",
    "targets": "the checksum of the data's targets",
    "outputs": "outputs",
}


def identify(bnn: BNN, batches: Minibatches) -> Identity:
    """Leaves out the net's own values of random weights, which each run of a script draws anew."""
    found = {"dtype": str(bnn.dtype), "likelihood": _text(bnn.likelihood)}
    found["labels"] = _text(bnn.schema.names)
    found |= {f"layer/{name}": _text(layer) for name, layer in leaf_layers(bnn.net).items()}
    tensors = dict(bnn.net.named_parameters()) | dict(bnn.net.named_buffers())
    found |= {f"fixed/{n}": checksum([t]) for n, t in tensors.items() if n not in bnn.sites}
    for name, site in bnn.sites.items():
        found[f"prior/{name}"] = f"{_text(site.prior)} with std {site.std:.6g}"
        if site.prior.center == "net":
            found[f"centre/{name}"] = checksum([site.loc])
    shapes = {f"shape/{name}": site.shape for name, site in bnn.sites.items()}
    code = _code(bnn, batches.augment, blank=tuple(tensors.values()))
    return json.loads(json.dumps(shapes | found | _data(bnn, batches) | code))


def differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """A clause for each entry that differs. Outputs and code speak only if nothing plainer does."""
    found = [
        f"{_phrase(key)} is {stored.get(key, 'absent')} there and {given.get(key, 'absent')} here"
        for key in {**stored, **given}
        if key not in ("outputs", "code", "software")
        and _in_any_torch(stored.get(key)) != _in_any_torch(given.get(key))
    ]
    if found:
        return found
    outputs = (torch.tensor(each.get("outputs", []), device="cpu") for each in (stored, given))
    if not agree(*outputs):
        return [OTHER_OUTPUTS]
    changed = [part for part, old in stored.get("code", {}).items() if given["code"][part] != old]
    if changed and stored["software"] != given["software"]:
        warn(
            f"The stored run used {stored['software']}, so its code cannot be compared with this "
            "run's. It goes on. If you have changed the model's code since, start afresh."
        )
        return []
    return [f"the code of the {part}, or a value that it reads, has changed" for part in changed]


def from_version_1(facts: Mapping[str, Any]) -> Identity:
    """The identity in a checkpoint of format version 1, whose keys were the phrases."""
    found = {}
    for key, value in facts.items():
        for kind, phrase in _PHRASES.items():
            if match := re.fullmatch(phrase.replace(" {}", " ?(.*)"), key):
                found["/".join([kind, *match.groups()])] = value
    return found


def leaf_layers(net: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in net.named_modules() if not any(layer.children())}


def agree(stored: Tensor, given: Tensor) -> bool:
    """Whether two sets of outputs are equal but for rounding."""
    stored, given = stored.double(), given.double()
    bound = _ROUNDING * stored.norm() + 1e-6
    return stored.shape == given.shape and bool((stored - given).norm() <= bound)


def _in_any_torch(entry: Any) -> Any:
    """Only newer versions print a norm layer's `bias`, and the tensors' own entries show it."""
    if isinstance(entry, str) and re.match(r"\w*Norm\w*\(", entry):
        return re.sub(r", bias=(True|False)", "", entry)
    return entry


def _code(bnn: BNN, augment: Any, blank: tuple[Tensor, ...]) -> Identity:
    """Digests of all the user's code that the model can reach, and of the values that it reads."""
    priors = [site.prior for site in bnn.sites.values()]
    parts = {"net": bnn.net, "likelihood": bnn.likelihood, "augment": _stateless(augment)}
    fingerprint = Fingerprints()
    digests = {name: fingerprint(part, blank=blank) for name, part in parts.items()}
    python = ".".join(map(str, sys.version_info[:2]))
    return {
        "code": digests | {"prior": fingerprint(sorted(set(map(fingerprint, priors))))},
        "software": f"Python {python} and torch {torch.__version__.partition('+')[0]}",
    }


def _stateless(augment: Any) -> Any:
    """An augmentation without what may change as it runs, such as a count of its calls."""
    if not inspect.isfunction(augment):
        return type(augment) if hasattr(augment, "__name__") else augment
    *code, reached = function_parts(augment)
    written = {step.argval for step in dis.get_instructions(augment) if "STORE" in step.opname}
    plain: Any = (int, float, str, tuple, Callable)
    return code, {k: v for k, v in reached.items() if isinstance(v, plain) and k not in written}


def _data(bnn: BNN, batches: Minibatches) -> Identity:
    """A Dataset whose transforms do not follow the seed is known by its targets alone."""

    def first_inputs() -> Inputs:
        with seeded(0, bnn.device):
            return next(batches.in_order()).x

    first, again = first_inputs(), first_inputs()
    is_repeatable = len({checksum(named_inputs(x).values()) for x in (first, again)}) == 1
    digests: dict[str, Any] = defaultdict(hashlib.sha256)
    with seeded(0, bnn.device):
        for batch in batches.in_order():
            digests["targets"].update(as_bytes(batch.y))
            for name, tensor in named_inputs(batch.x).items() if is_repeatable else ():
                digests[f"input/{name}"].update(as_bytes(tensor))
    for name, tensor in first.graph.tensors.items() if isinstance(first, Nodes) else ():
        entries = tensor.to_sparse_coo().coalesce()
        digests[f"input/x[{name!r}]"].update(
            checksum([entries.indices(), entries.values()]).encode()
        )
    found: Identity = {key: digest.hexdigest()[:12] for key, digest in digests.items()}
    if is_repeatable:
        found["outputs"] = _outputs(bnn, slice_rows(first, 0, _PROBE_ROWS))
    return found


def _outputs(bnn: BNN, x: Inputs) -> list[float]:
    """At weights that follow from the sites alone."""
    with seeded(0, bnn.device) as generator:
        weights = {
            name: s.loc + s.start_std * s.loc.new_empty(s.shape).normal_(generator=generator)
            for name, s in bnn.sites.items()
        }
        return bnn.network(weights, x).flatten()[:_MOST_OUTPUTS].nan_to_num().tolist()


def _phrase(key: str) -> str:
    kind, _, name = key.partition("/")
    return _PHRASES.get(kind, key).replace("{}", name).strip()


def _text(value: object) -> str:
    """Its `repr`, less what varies between processes or releases."""
    text = repr(value)
    if type(value).__repr__ is object.__repr__:
        text = f"{type(value).__name__}({getattr(value, '__dict__', '')})"
    for part in (value, getattr(value, "base", None)):
        for name in unused_options(part):
            text = text.replace(f", {name}={getattr(part, name)!r}", "")
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)
