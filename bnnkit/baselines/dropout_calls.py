"""Dropout that a net's own `forward` calls, as in F.dropout(x, p, training=self.training).

Training mode would switch it on, but with all else that the same `forward` does in training.
"""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from bnnkit.data.inputs import Inputs, map_inputs
from bnnkit.model import BNN
from bnnkit.model.network import copy_of
from bnnkit.model.watcher import Call, Watcher
from bnnkit.runtime import seeded

_ATTENTION = "scaled_dot_product_attention"


class Dropout(NamedTuple):
    function: str
    rate: float

    def __str__(self) -> str:
        return f"{self.function}(p={self.rate:g})"


class OwnDropout(NamedTuple):
    """The calls that act in training, by what becomes of them in eval mode."""

    always_on: list[Dropout]
    switchable: list[Dropout]
    out_of_reach: list[Dropout]  # skipped, given a rate of 0, or like a call that is always off


class Switch(Watcher):
    """While it is active, `calls` act. It counts the dropout that it sees, as that was called."""

    def __init__(self, calls: Collection[Dropout] = ()) -> None:
        super().__init__(self._switch)
        self._calls = calls
        self.on: Counter[Dropout] = Counter()
        self.off: Counter[Dropout] = Counter()

    def _switch(self, call: Call) -> Any:
        if call.name == _ATTENTION:
            if rate := call.arguments("q", "k", "v", "mask", "dropout_p").get("dropout_p"):
                self.on[Dropout(call.name, float(rate))] += 1
        elif "dropout" in call.name and (named := call.arguments("input", "p", "train")).get("p"):
            seen = Dropout(call.name, float(named["p"]))
            flag = "training" if "training" in named else "train"
            (self.on if named[flag] else self.off)[seen] += 1
            if seen in self._calls:
                return call.function(**(named | {flag: True}))
        return call.run()


def own_dropout(bnn: BNN, x: Inputs) -> OwnDropout:
    """From a trial in each mode, on a copy, since training mode may change buffers."""
    net = copy_of(bnn.net)
    for layer in net.modules():
        if isinstance(layer, nn.modules.dropout._DropoutNd):
            layer.forward = nn.Identity().forward
    # Twice the first row, because BatchNorm refuses to train on one.
    rows = bnn.conversion(x)(map_inputs(lambda tensor: tensor[[0, 0]], x))
    predicting, training = Switch(), Switch()
    for seen in (predicting, training):
        net.train(seen is training)
        inputs = map_inputs(torch.clone, rows)
        args, kwargs = ((), inputs) if isinstance(inputs, dict) else ((inputs,), {})
        # A net may need more than x to train, or refuse made-up rows. Its calls so far still count.
        with seeded(0, bnn.device), torch.no_grad(), seen, suppress(Exception):
            net(*args, **kwargs)
    switchable = [call for call in predicting.off if training.on[call] and not training.off[call]]
    reached = predicting.on + Counter({call: predicting.off[call] for call in switchable})
    return OwnDropout(list(predicting.on), switchable, list(training.on - reached))
