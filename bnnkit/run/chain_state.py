"""The state of a net that changes as it runs, which each chain keeps for itself."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from bnnkit.checks import listed
from bnnkit.data.inputs import Inputs, map_inputs, slice_rows, take_rows
from bnnkit.errors import warn
from bnnkit.model.bnn import BNN
from bnnkit.model.examination import carried_state, check_fit_for_sampling
from bnnkit.model.instances import Layers, copy_of, layers_of, put
from bnnkit.model.network import Behaviour, Mode, Network, Weights
from bnnkit.model.reach import checked_reach
from bnnkit.runtime import seeded


def chain_states(bnn: BNN, x: Inputs, mode: Mode) -> "ChainStates | None":
    """Check the net for a run in `mode`. None if a forward pass leaves it as it was."""
    x = slice_rows(x, 0, 3)
    if mode == "train":
        with seeded(0, bnn.device):
            checked_reach(bnn, pair := take_rows(x, (0, 1)), pair, mode)
    else:
        check_fit_for_sampling(bnn.network, bnn.net_weights(), x)
    behaviour = bnn.behaviour(x, mode)
    return ChainStates(bnn.network, behaviour, x) if behaviour.changes else None


class ChainStates:
    """One lasting instance of the net for each chain, as in plain PyTorch.

    Args:
        x: A few rows, on which to check that a draw holds all the state that it needs.
    """

    def __init__(self, network: Network, behaviour: Behaviour, x: Inputs) -> None:
        self.names = behaviour.changes
        self._network, self._shapes, self._x = network, behaviour.carried, x
        self._instances: dict[int, Layers] = {}
        self._has_warned = False

    def of(self, chain: int) -> AbstractContextManager[None]:
        """Within the block, the net runs on this chain's state, and changes it."""
        return self._network.continuing(self._instance(chain))

    def for_draw(self, chain: int, weights: Weights) -> dict[str, Tensor]:
        """What a draw of this chain needs beside its weights and BatchNorm's statistics."""
        state = carried_state(self._instance(chain), self._shapes)
        if not self._has_warned and not self._is_enough(chain, weights, state):
            self._has_warned = True
            warn(
                f"The net changes {listed(self.names)} as it runs, and the draws cannot keep all "
                "of that, so they predict otherwise than the net did at that step. Hold such "
                "state in buffers or numbers whose shape does not follow the batch."
            )
        return state

    @property
    def state(self) -> dict[str, dict[str, Tensor]]:
        """For checkpoints."""
        return {str(c): carried_state(own, self._shapes) for c, own in self._instances.items()}

    @state.setter
    def state(self, stored: dict[str, dict[str, Tensor]]) -> None:
        for chain, values in stored.items():
            for name, value in values.items():
                put(self._instance(int(chain)), name, value)

    def _instance(self, chain: int) -> Layers:
        if chain not in self._instances:
            self._instances[chain] = self._network.template.instance({}, share=False)
        return self._instances[chain]

    def _is_enough(self, chain: int, weights: Weights, state: Weights) -> bool:
        if self._network.template.generators:
            return True  # No two passes agree.
        weights = {name: weight.clone() for name, weight in weights.items()}
        twin = layers_of(copy_of(self._instances[chain][""], self._network.module.parameters()))
        for path, layer in layers_of(self._network.module).items():
            if "forward" not in vars(layer):  # A rank-1 guide has put its own there.
                vars(twin[path]).pop("forward", None)
        with seeded(0, next(iter(weights.values())).device), self._network.continuing(twin):
            own = self._network(weights, map_inputs(Tensor.clone, self._x))
        with seeded(0, own.device):
            kept = self._network(weights, map_inputs(Tensor.clone, self._x), "eval", state)
        return torch.allclose(kept, own, rtol=1e-3, atol=1e-5, equal_nan=True)
