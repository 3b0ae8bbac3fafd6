"""Dropout with one fixed mask for each draw, so that a draw is a function of x."""

import math
from collections.abc import Collection, Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor

from bnnkit.data.inputs import Inputs, named_inputs
from bnnkit.model.bnn import BNN
from bnnkit.model.watcher import Call, Watcher
from bnnkit.posterior.batched_nets import AnyNet

_KEY = "dropout key"  # No tensor of a net has a space in its name.
_PRIME = 2**31 - 1
_STRIDE = 2**24 + 43  # between the units of one call and those of the next
_SELU_FLOOR = -1.7580993408473766  # what alpha dropout sets a unit to


class FixedMasks(AnyNet):
    """A mask is a hash of the draw's key and the unit's place. All rows share it.

    The hash is a random cubic modulo a prime, under which any four units are independent. So no
    mask is stored, and rows may have any length.
    """

    def __init__(
        self,
        bnn: BNN,
        each: Mapping[str, Tensor],
        rates: Collection[float],
        generator: torch.Generator,
    ) -> None:
        self.rates = set(rates)
        shape = (len(next(iter(each.values()))), 4)
        keys = torch.randint(_PRIME, shape, generator=generator, device=generator.device)
        super().__init__(bnn, {**each, _KEY: keys})

    def one(self, each: dict[str, Tensor], shared: dict[str, Tensor], x: Inputs) -> Tensor:
        calls, rows = count(), next(iter(named_inputs(x).values())).shape[0]

        def drop(call: Call) -> Any:
            named = call.arguments("input", "p") if "dropout" in call.name else {}
            if named.get("p") not in self.rates:
                return call.run()
            if named["input"].shape[0] != rows:
                raise ValueError(
                    f"The net applies dropout to shape {tuple(named['input'].shape)}, where its "
                    f"{rows} rows do not come first, so they cannot share a mask. Use predict."
                )
            return _dropped(call.name, named["input"], named["p"], each[_KEY], next(calls))

        with Watcher(drop):
            return super().one({n: t for n, t in each.items() if n != _KEY}, shared, x)


def _dropped(function: str, values: Tensor, rate: float, key: Tensor, call: int) -> Tensor:
    shape = values.shape[1:]
    if function.endswith("d") or function.startswith("feature"):  # whole channels
        shape = torch.Size([shape[0], *[1] * (len(shape) - 1)])
    units = (torch.arange(math.prod(shape), device=values.device) + call * _STRIDE) % _PRIME
    hashed = key[0]
    for coefficient in key[1:].unbind():
        hashed = (hashed * units + coefficient) % _PRIME
    kept = (hashed >= int(rate * _PRIME)).view(shape).to(values.dtype)
    if "alpha" not in function:
        return values * kept / (1 - rate) if rate < 1 else values * kept
    scale = ((1 - rate) * (1 + rate * _SELU_FLOOR**2)) ** -0.5
    return scale * (values * kept + _SELU_FLOOR * (1 - kept - rate))
