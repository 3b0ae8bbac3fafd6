"""What reaches a net's outputs: all of the random weights should, and no other row."""

import torch
from torch import Tensor, nn

from bnnkit.checks import listed
from bnnkit.data.inputs import Inputs, count_rows, in_pieces, map_inputs, take_rows
from bnnkit.errors import warn
from bnnkit.model.bnn import BNN
from bnnkit.model.network import Mode

_MORE_ROWS = 256  # for a net that sends each row through some of its layers
_ROUNDING, _HALF_ROUNDING = 0.01, 0.05  # as shares of the largest output


def checked_reach(bnn: BNN, few: Inputs, x: Inputs, mode: Mode = "eval") -> Tensor:
    """The outputs for `few` of the rows `x`, once it is known which sites get a gradient.

    They keep their graph, which tells a likelihood what the net ends in.
    """
    outputs, missed, foreign, is_reentrant = _follow_gradient(bnn, few, mode)
    if missed and (count := min(_MORE_ROWS, count_rows(x))) > count_rows(few):
        spread = take_rows(x, [row * count_rows(x) // count for row in range(count)])
        also = _follow_gradient(bnn, next(in_pieces(spread))[1], mode)[1]
        missed = [name for name in missed if name in also]
    if not missed:
        return outputs
    if is_reentrant:
        raise ValueError(
            f"{listed(missed)} get no gradient, because the net calls torch.utils.checkpoint "
            "with use_reentrant=True. Pass use_reentrant=False there."
        )
    if foreign:
        raise ValueError(
            f"The net's outputs use layers outside bnnkit's copy of it, and not {listed(missed)}. "
            "A lambda, a closure or a global keeps the original layers. Call them through self, "
            "in a method of the module."
        )
    if len(missed) == len(bnn.net_sites):
        raise ValueError(
            "The net's outputs have no gradient with respect to the random weights. Remove "
            "any no_grad, detach or argmax between them, or give other weights a prior."
        )
    if mode == "eval":
        warn(
            f"The net's outputs have no gradient with respect to {listed(missed)}, so the data "
            "cannot inform them. Remove any no_grad or detach on the way, or keep them fixed "
            "with a prior of None."
        )
    return outputs


def warn_if_rows_mix(bnn: BNN, x: Inputs, outputs: Tensor) -> None:
    """Two parts of the rows are tried, since a maximum over all of them lies in one only."""
    weights, rows = bnn.net_weights(), len(outputs)
    rounding = _HALF_ROUNDING if bnn.network.has_half_precision else _ROUNDING
    for part in [(0, 1), (rows - 2, rows - 1)] if rows > 2 else []:
        alone = bnn.network(weights, take_rows(x, part))
        if (alone - outputs[part[0] : part[1] + 1]).abs().max() > rounding * outputs.abs().max():
            warn(
                "In eval mode, the net's output for a row is random or depends on the other "
                "rows, so the result will depend on the batches. Recurrent and attention "
                "layers need batch_first=True."
            )
            return


def _follow_gradient(bnn: BNN, x: Inputs, mode: Mode) -> tuple[Tensor, list[str], bool, bool]:
    """The outputs, the sites off their graph, and if foreign layers or checkpoints are on it."""
    weights = {name: value.clone().requires_grad_() for name, value in bnn.net_weights().items()}
    with torch.enable_grad():
        # Torch leaves a reentrant checkpoint out of the graph unless its input is on it.
        x = map_inputs(
            lambda t: t.detach().clone().requires_grad_(t.is_floating_point()).clone(), x
        )
        outputs = bnn.network(weights, x, mode)
    nodes, waiting = set(), [outputs.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [following for following, _ in node.next_functions]
    leaves = {id(node.variable): node.variable for node in nodes if hasattr(node, "variable")}
    own = set(map(id, bnn.net.parameters()))
    return (
        outputs,
        [name for name in bnn.net_sites if id(weights[name]) not in leaves],
        any(isinstance(leaf, nn.Parameter) and key not in own for key, leaf in leaves.items()),
        any(node.name() == "CheckpointFunctionBackward" for node in nodes),
    )
