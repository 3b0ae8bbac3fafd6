"""Users' inputs to the device and dtypes that a net runs on."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bnnkit.checks import listed
from bnnkit.data.inputs import (
    Graph,
    Inputs,
    Nodes,
    count_rows,
    map_inputs,
    named_inputs,
    slice_rows,
)
from bnnkit.model.indices import checked_indices

_TRIAL_ROWS = 3
_MOST_COLUMNS = 32


@dataclass(frozen=True)
class Conversion:
    """Floats take `dtype`, and so do the integer and boolean inputs in `features`."""

    device: torch.device
    dtype: torch.dtype
    features: tuple[str, ...] = ()
    by_position: bool = False  # a dict's only entry, which the net knows by another name

    def __call__(self, x: Inputs) -> Inputs:
        if isinstance(x, Nodes):
            tensors = {k: self._convert(f"x[{k!r}]", t) for k, t in x.graph.tensors.items()}
            is_same = all(tensors[key] is tensor for key, tensor in x.graph.tensors.items())
            graph = x.graph if is_same else Graph(tensors, x.graph.size)
            return Nodes(x["nodes"].to(self.device), graph)
        if self.by_position and isinstance(x, dict):
            (x,) = x.values()
        converted = [self._convert(name, tensor) for name, tensor in named_inputs(x).items()]
        return dict(zip(x, converted, strict=True)) if isinstance(x, dict) else converted[0]

    def has_indices(self, x: Inputs) -> bool:
        return any(t.dtype == torch.int64 for t in named_inputs(self(slice_rows(x, 0, 1))).values())

    def _convert(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() or name in self.features:
            return tensor.to(self.device, self.dtype)
        return tensor.to(self.device, torch.bool if tensor.dtype == torch.bool else torch.int64)


def find_conversion(
    run: Callable[[Inputs], Tensor], x: Inputs, device: torch.device, dtypes: Sequence[torch.dtype]
) -> Conversion:
    """How `x` reaches the net that `run` calls. Refuses inputs that it cannot run on.

    Floats take the first of `dtypes` that the net accepts.
    """
    try:
        return _find_dtypes(run, x, device, dtypes)
    except TypeError as error:
        if isinstance(x, Tensor):
            raise
        if len(_given(x)) > 1:
            raise TypeError(
                f"The net cannot be called with the keywords {listed(_given(x))}: {error}. Name "
                "the inputs after the arguments of its forward method, and leave out all else."
            ) from error
    (only,) = x.values()
    return replace(_find_dtypes(run, only, device, dtypes), by_position=True)


def _find_dtypes(
    run: Callable[[Inputs], Tensor], x: Inputs, device: torch.device, dtypes: Sequence[torch.dtype]
) -> Conversion:
    """Only the net knows whether integers are indices or features, so it is tried on both."""
    trial = _trial_rows(x)
    given = named_inputs(_given(x))
    discrete = [name for name, tensor in given.items() if not tensor.is_floating_point()]
    failures = []
    for dtype, count in itertools.product(dtypes, range(len(discrete) + 1)):
        for features in itertools.combinations(discrete, count):
            conversion = Conversion(device, dtype, features)
            try:
                with torch.no_grad(), checked_indices(device):
                    outputs = run(map_inputs(Tensor.clone, conversion(trial)))
                    if isinstance(trial, Tensor) and trial.ndim == 1:
                        # A square layer takes a vector for one row, and its outputs look like rows.
                        run(conversion(trial.repeat(2)))
            except (RuntimeError, IndexError, ValueError, AssertionError) as error:
                failures.append(error)
                continue
            if outputs.shape[:1] == (count_rows(trial),):
                return conversion
            raise ValueError(
                f"For {count_rows(trial)} rows the net returns shape {tuple(outputs.shape)}. "
                f"Rows must come first, in x and in the outputs.{_vector_hint(x)}"
            )
    shapes = ", ".join(f"{name} of shape {tuple(t.shape)}" for name, t in given.items())
    causes = "; ".join(dict.fromkeys(str(error).partition("\n")[0] for error in failures))
    raise ValueError(
        f"The net cannot run on {shapes}: {causes}. Check that x has the features that the net "
        f"expects, with rows first.{_vector_hint(x)}"
    ) from failures[0]


def _trial_rows(x: Inputs) -> Inputs:
    """The first rows, and those with the extreme integers, which an embedding may lack."""
    rows = list(range(min(_TRIAL_ROWS, count_rows(x))))
    for tensor in named_inputs(x).values():
        if not tensor.is_floating_point() and tensor.dtype != torch.bool and tensor.numel():
            width = tensor[0].numel()
            if width <= _MOST_COLUMNS:  # Each column of a table may have an embedding of its own.
                columns = tensor.reshape(-1, width)
                rows += torch.cat([columns.argmin(0), columns.argmax(0)]).tolist()
            else:
                rows += [int(at) // width for at in (tensor.argmin(), tensor.argmax())]
    return map_inputs(lambda tensor: torch.stack([tensor[row] for row in sorted(set(rows))]), x)


def _given(x: Inputs) -> Inputs:
    return x.graph.tensors if isinstance(x, Nodes) else x


def _vector_hint(x: Inputs) -> str:
    if isinstance(x, Nodes):
        lengths = {key: len(t) for key, t in x.graph.tensors.items() if t.ndim}
        return (
            f" Unless they are a graph's, the inputs must have the same number of rows: {lengths}."
        )
    if isinstance(x, Tensor) and x.ndim == 1:
        return " For one feature pass x.reshape(-1, 1), and for one row x.reshape(1, -1)."
    return ""
