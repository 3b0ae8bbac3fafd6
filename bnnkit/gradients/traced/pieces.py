"""A batch in pieces, which fit the cache and can go to different cores."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bnnkit.gradients.objective import FlatObjective
from bnnkit.gradients.traced.costs import Cost

_CACHE_BYTES = 2**23  # for the largest image of a piece
_FEWEST_ROWS = 8
_SHORTEST_PIECE = 4e-3  # seconds
_BYTES_PER_WEIGHT_BYTE = 4  # Each piece makes a whole gradient, which must stay a small part.
_ROUNDING = 2e-5


def count_pieces(cost: Cost, rows: int, weight_bytes: int, idle_cores: float) -> int:
    """How many pieces pay, for a chain that costs `cost` and has `idle_cores` to itself."""
    wanted = max(math.ceil(cost.largest_image / _CACHE_BYTES), math.ceil(idle_cores))
    most = min(
        rows // _FEWEST_ROWS,
        int(cost.work / _SHORTEST_PIECE),
        cost.bytes // (_BYTES_PER_WEIGHT_BYTE * weight_bytes),
    )
    return max(1, min(wanted, most))


def split(leaves: Sequence[Tensor], with_rows: int, count: int) -> list[Sequence[Tensor]]:
    """One chain's batch in `count` pieces. The first `with_rows` leaves hold rows."""
    if count == 1:
        return [leaves]
    parts = zip(*(leaf.tensor_split(count) for leaf in leaves[:with_rows]), strict=True)
    return [(*part, *leaves[with_rows:]) for part in parts]


def is_sum_over_rows(
    objective: FlatObjective,
    parameters: Sequence[Tensor],
    leaves: Sequence[Tensor],
    with_rows: int,
    count: int,
) -> bool:
    """Whether no row sees another, or the size of its batch, by two trials on the net itself."""
    objective = replace(objective, in_bf16=False)
    pieces = split(leaves, with_rows, count)
    if _lets_nan_spread(objective, parameters, pieces[0], with_rows):
        return False
    whole = objective.value(*parameters, *leaves)
    values = torch.stack([objective.value(*parameters, *piece) for piece in pieces])
    return bool((values.sum() - whole).abs() <= _ROUNDING * values.abs().sum())


def _lets_nan_spread(
    objective: FlatObjective, parameters: Sequence[Tensor], leaves: Sequence[Tensor], with_rows: int
) -> bool:
    """NaN passes a gate that is zero or a clamp that is idle now, and may open later in the run."""
    leaves = [leaf.clone() for leaf in leaves]
    poisoned = [leaf for leaf in leaves[:with_rows] if leaf.is_floating_point()]
    for leaf in poisoned:
        leaf[0] = math.nan
        leaf.requires_grad_()
    with torch.enable_grad():
        value = objective.value(*parameters, *leaves)
    if not value.requires_grad:
        return False
    gradients = torch.autograd.grad(value, poisoned, materialize_grads=True)
    return any(gradient[1:].isnan().any() for gradient in gradients)
