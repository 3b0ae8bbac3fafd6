"""The rough size of the inputs: unscaled ones, and ones in other units than in training."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bnnkit.data.inputs import Inputs, Nodes, named_inputs
from bnnkit.errors import warn

_FAR = 15  # times larger or smaller. Rows that are merely out of distribution stay within it.
_UNSCALED_ABOVE, _UNSCALED_BELOW = 20, 1e-3
_MOST_COLUMNS = 4096  # A wider table, like an image, counts as one column.
_SAMPLE_VALUES = 2**18
_FEWEST_VALUES = 8  # that are not zero. Fewer may all be small by chance.


class Magnitude(NamedTuple):
    """Of the absolute values in each column of an input, to two digits."""

    typical: tuple[float, ...]  # the median of those that are not zero
    largest: tuple[float, ...]


Magnitudes = Mapping[str, Magnitude]


def magnitudes_of(x: Inputs, earlier: Magnitudes | None = None) -> dict[str, Magnitude]:
    """Of the real-valued inputs. With those of `earlier` batches, the widest range of all."""
    found = {}
    for name, tensor in _tensors(x).items():
        if tensor.is_floating_point() and tensor.numel():
            values = _sample(tensor).flatten(0, 1).abs()
            typical = values.where(values > 0, torch.nan).nanmedian(0).values
            low, high = _by_column(tensor).flatten(0, 1).aminmax(dim=0)
            largest = torch.maximum(-low, high).cpu().double()
            if earlier and len(earlier[name].largest) == len(largest):
                old_typical, old_largest = values.new_tensor(earlier[name])
                typical = typical.fmin(old_typical.where(old_typical > 0, torch.nan))
                largest = largest.maximum(old_largest)
            found[name] = Magnitude(_rounded(typical.nan_to_num()), _rounded(largest))
    return found


def why_unscaled(magnitudes: Magnitudes, columns: Sequence[str] | None) -> str | None:
    for name, (typical, largest) in magnitudes.items():
        if (size := max(typical)) > _UNSCALED_ABOVE:
            name = _column(name, typical.index(size), len(typical), columns)
        elif not 0 < (size := max(largest)) < _UNSCALED_BELOW:
            continue
        return (
            f"The inputs are not scaled: {name} has values of about {size:g}, while priors and "
            "step sizes suit a scale of about 1. Standardise each column by the training rows' "
            "mean and sd, or divide pixels by 255."
        )
    return None


def warn_if_rescaled(fitted: Magnitudes, x: Inputs, columns: Sequence[str] | None) -> None:
    """Most rows must be far too large, or all too small, so that a few outliers do not count."""
    given = _tensors(x)
    if len(given) == len(fitted) == 1:  # A dict's only entry may have gone to the net by position.
        given = dict(zip(fitted, given.values(), strict=True))
    for name in [name for name in fitted if name in given]:
        signed = _sample(given[name])
        typical, largest = signed.new_tensor(fitted[name])
        if signed.shape[2] != len(largest) or not signed.numel():
            continue
        by_row = signed.abs().amax(1)
        usual, most = by_row.median(0).values, by_row.amax(0)
        is_large = (usual > _FAR * largest) & (largest > 0)
        is_small = (_FAR * most < typical) & (signed != signed[:1, :1]).flatten(0, 1).any(0)
        is_small &= signed.flatten(0, 1).count_nonzero(0) >= _FEWEST_VALUES
        for at in (is_large | is_small).nonzero().flatten().tolist()[:1]:
            warn(
                f"The inputs are on another scale than in training: "
                f"{_column(name, at, len(largest), columns)} has values up to {most[at]:.3g}, "
                f"where those of the fit were about {typical[at]:g}, and up to {largest[at]:g}. "
                "Scale them as the training rows were, such as pixels by 1 / 255."
            )
            return


def _tensors(x: Inputs) -> dict[str, Tensor]:
    found = named_inputs(x.graph.tensors if isinstance(x, Nodes) else x)
    return {name: t for name, t in found.items() if t.layout == torch.strided and t.ndim}


def _by_column(tensor: Tensor) -> Tensor:
    """[rows, values, columns]."""
    is_table = tensor.ndim == 2 and tensor.shape[1] <= _MOST_COLUMNS
    return tensor.unsqueeze(1) if is_table else tensor.reshape(len(tensor), -1, 1)


def _sample(tensor: Tensor) -> Tensor:
    rows = tensor[:: 1 + tensor.numel() // _SAMPLE_VALUES]
    return _by_column(rows).cpu().double()


def _rounded(values: Tensor) -> tuple[float, ...]:
    return tuple(float(f"{value:.2g}") for value in values.tolist())


def _column(name: str, place: int, count: int, columns: Sequence[str] | None) -> str:
    if columns and len(columns) == count:
        return f"column {columns[place]!r} of {name}"
    return f"column {place} of {name}" if count > 1 else name
