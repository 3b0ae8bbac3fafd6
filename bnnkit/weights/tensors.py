"""From trained nets, as users hold them, to the values of each parameter."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from bnnkit.checks import listed
from bnnkit.model.bnn import BNN
from bnnkit.model.layers import role_of
from bnnkit.model.lifting import check_net
from bnnkit.posterior.samples import Samples
from bnnkit.priors.base import Role

TrainedNets = nn.Module | Iterable[nn.Module] | Samples

_NEGLIGIBLE = 1e-6  # as a share of the layer's default std
_LARGEST = 1e30
_FIXES = {
    Mapping: "Load a state dict into its net first.",
    pd.DataFrame: "Pass the nets that the table was made from.",
    BNN: "Train it first, with bk.train.",
}


@dataclass(frozen=True, eq=False)
class Parameter:
    """One parameter, with its value in each net.

    Attributes:
        names: All that it goes by, if it is tied.
        layer: The module that holds it in the first net.
        is_random: Whether `lift` should give it a prior.
    """

    names: Sequence[str]
    layer: nn.Module
    role: Role
    is_random: bool
    copies: Sequence[Tensor]

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.copies[0].shape)

    def deviations(self) -> np.ndarray:
        """[nets, *shape] distances from the prior's centre, without an embedding's padding row.

        Equal copies count once. Values that have decayed to nearly nothing become zero.
        """
        distinct: list[Tensor] = []
        for copy in self.copies:
            values = copy.detach().cpu().double() - self.role.centre
            if not any(torch.equal(values, other) for other in distinct):
                distinct.append(values)
        stacked = torch.stack(distinct).numpy()
        if self.role.padding_row is not None:
            stacked = np.delete(stacked, self.role.padding_row, axis=1)
        stacked[np.abs(stacked) < _NEGLIGIBLE * self.role.std] = 0
        return stacked

    def as_filters(self, deviations: np.ndarray) -> np.ndarray | None:
        """[nets, outputs, inputs, taps], or None if this is no matrix and no convolution."""
        if not self.role.is_matrix or (self.role.kernel is None and len(self.shape) != 2):
            return None
        filters = deviations.reshape(*deviations.shape[:3], -1)
        return filters.swapaxes(1, 2) if self.role.input_axis == 0 else filters


def parameters_of(trained_nets: TrainedNets) -> dict[str, Parameter]:
    """Every parameter that has entries, in the net's order. Tied ones go by their first name."""
    nets = _nets(trained_nets)
    tables = [dict(net.named_parameters()) for net in nets]
    for place, table in enumerate(tables):
        _check_alike(tables[0], table, place)
        for name, tensor in table.items():
            _check_values(tensor, name if len(nets) == 1 else f"{name} of net {place}")
    fixed = trained_nets.bnn.fixed if isinstance(trained_nets, Samples) else ()
    aliases: dict[int, list[str]] = {}
    for name, tensor in nets[0].named_parameters(remove_duplicate=False):
        aliases.setdefault(id(tensor), []).append(name)
    parameters = {}
    for name, tensor in tables[0].items():
        if tensor.numel():
            path, _, attribute = name.rpartition(".")
            layer = nets[0].get_submodule(path)
            role = role_of(layer, attribute, tensor)
            is_random = tensor.requires_grad and name not in fixed
            copies = [table[name] for table in tables]
            parameters[name] = Parameter(aliases[id(tensor)], layer, role, is_random, copies)
    if not parameters:
        raise ValueError(f"The {type(nets[0]).__name__} has no parameters. Pass a trained net.")
    return parameters


def _nets(given: object) -> list[nn.Module]:
    if isinstance(given, Samples):  # The draws within a chain are not independent nets.
        return [given.net(chain) for chain in range(given.chains)]
    is_one = isinstance(given, nn.Module | str | Mapping | Tensor | pd.DataFrame)
    nets: list[Any] = list(given) if isinstance(given, Iterable) and not is_one else [given]
    if not nets:
        raise ValueError("trained_nets is empty. Pass at least one net.")
    for net in nets:
        if isinstance(net, BNN) or not isinstance(net, nn.Module):
            got = f"{'' if net is given else 'a list that holds '}{type(net).__name__}"
            fix = "".join(f" {text}" for kind, text in _FIXES.items() if isinstance(net, kind))
            raise TypeError(
                "trained_nets must be a net, a list of nets or the result of bk.train, got "
                f"{got}.{fix}"
            )
        check_net(net)
    return nets


def _check_alike(first: Mapping[str, Tensor], other: Mapping[str, Tensor], place: int) -> None:
    if different := [
        name
        for name in {**first, **other}
        if name not in first or name not in other or first[name].shape != other[name].shape
    ]:
        raise ValueError(
            f"Net {place} differs from net 0 in {listed(different)}. Pass nets of one "
            "architecture, or study each on its own."
        )


def _check_values(tensor: Tensor, name: str) -> None:
    if tensor.is_meta or tensor.is_complex():
        kind = "has no values, being on the meta device" if tensor.is_meta else "is complex"
        raise ValueError(f"{name} {kind}. Pass a net with real, trained weights.")
    if tensor.numel() and not (largest := float(tensor.detach().abs().max())) < _LARGEST:
        raise ValueError(
            f"{name} has a value of {largest:g}, so training has blown up. Train it again with "
            "a lower learning rate."
        )
