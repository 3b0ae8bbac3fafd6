"""The error on new rows of a net that overfits a small table, from its training rows alone.

Such a net's residuals understate the noise, and the evidence at its weights overstates it. The
linearised net is a Gaussian process, which can be fitted exactly and left one row out at a time.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bnnkit.data.batches import Minibatches
from bnnkit.data.inputs import Nodes, named_inputs
from bnnkit.data.weights import packed
from bnnkit.laplace.linearisation import CentredNet, Linearisation
from bnnkit.laplace.planning import make_plan
from bnnkit.laplace.taps import Jacobian
from bnnkit.storage.fingerprint import checksum

MOST_ROWS = 3000  # for one target. The work grows with their cube.
_MOST_TARGETS = 16
_MOST_NUMBERS = 2**25  # in the Jacobians of all rows
_FEWEST_ROWS = 10
_ROWS_PER_WEIGHT = 4  # With more, the evidence is right.
_MOST_DISAGREEMENT = 4  # between the two estimates of the squared error


class Errors(NamedTuple):
    """Mean squares for each target column, in the units of y."""

    total: Tensor
    noise: Tensor  # the part that more rows would not remove from this centre


def errors_on_new_rows(net: CentredNet, batches: Minibatches, sites: list[Tensor]) -> Errors | None:
    """None for a net that is linear or has few weights, or for data that is no small table."""
    bnn, rows = net.bnn, len(batches.rows)
    shapes = [site.shape for site in bnn.net_sites.values()]
    x, first = next(batches.in_order())
    first = first[..., 0] if batches.rows.weighted else first
    columns = first[0].numel()
    is_small = columns <= _MOST_TARGETS and columns * rows**3 <= MOST_ROWS**3 and first.ndim <= 2
    if isinstance(x, Nodes) or not is_small or sum(len(shape) > 1 for shape in shapes) < 2:
        return None
    y, weights = _distinct_targets(batches)
    fewest = int(weights.count_nonzero(0).min())
    if not _FEWEST_ROWS <= fewest < _ROWS_PER_WEIGHT * sum(shape.numel() for shape in shapes):
        return None
    if (found := _linearised(net, batches)) is None:
        return None
    outputs, factors = found
    # The kernel counts only up to a factor, so the targets may stay in their units.
    mean = bnn.likelihood.moments(outputs, *sites)[0].view(rows, columns)
    each = [
        _errors(_kernel(factors, c), y[:, c], mean[:, c], weights[:, c]) for c in range(columns)
    ]
    errors = Errors(*torch.stack(each, 1))
    return errors if all(((part > 0) & (part < math.inf)).all() for part in errors) else None


def _distinct_targets(batches: Minibatches) -> tuple[Tensor, Tensor]:
    """The targets and their weights, as [rows, columns].

    A row's first copy takes the weight of the others, which would give it away when it is left out.
    """
    keys: list[str] = []
    targets = []
    for x, y in batches.in_order():
        parts = zip(*(tensor.cpu() for tensor in named_inputs(x).values()), strict=True)
        keys += map(checksum, parts)
        targets.append(y if batches.rows.weighted else packed(y, torch.ones_like(y)))
    y, weights = torch.cat(targets).double().view(len(keys), -1, 2).unbind(-1)
    merged = torch.zeros_like(weights)
    for column, values in enumerate(y.T.tolist()):
        seen: dict[tuple[str, float], int] = {}
        firsts = [seen.setdefault(key, at) for at, key in enumerate(zip(keys, values, strict=True))]
        merged[:, column].index_add_(0, torch.tensor(firsts, device=y.device), weights[:, column])
    return y, merged


def _linearised(net: CentredNet, batches: Minibatches) -> tuple[Tensor, list[Jacobian]] | None:
    """The outputs and the Jacobians by all weights, unless those are too large."""
    pieces = []
    try:
        linear = Linearisation(net, make_plan(net, batches.rows, "diag", "all"))
        for local, y in linear.pieces(batches.in_order()):
            own = [Jacobian(*j) for j in local.jacobians]
            own = [Jacobian.of_dense(j.dense()) if j.is_shared else j for j in own]
            if sum(j.footprint() for j in own) * len(batches.rows) > _MOST_NUMBERS * len(y):
                return None
            pieces.append((local.outputs, own))
    except ValueError:  # Laplace over all weights would be refused.
        return None
    outputs, jacobians = zip(*pieces, strict=True)
    joined = [
        Jacobian(torch.cat([j.grads for j in site], 1), torch.cat([j.inputs for j in site]))
        for site in zip(*jacobians, strict=True)
    ]
    return torch.cat(outputs).double(), joined


def _kernel(jacobians: list[Jacobian], column: int) -> Tensor:
    """J J' of one output, for the whitened weights."""
    total = jacobians[0].grads.new_zeros((), dtype=torch.float64)
    for grads, inputs in jacobians:
        by_output, by_input = (t[:, 0].transpose(0, 1).double() for t in (grads[column], inputs))
        for g, a in zip(by_output, by_input, strict=True):  # the groups
            total = total + (g @ g.T) * (a @ a.T)
    return total


def _errors(kernel: Tensor, y: Tensor, fitted: Tensor, weights: Tensor) -> Tensor:
    """The total is the geometric mean of two estimates, which err on opposite sides.

    One is the leave-one-out error of the process with the most evidence, plus the net's distance
    from that process. It is low, as the kernel has seen the rows. The other is the generalised
    cross-validation of the process that fits as closely as the net does. It is high, as such a
    process swings more between the rows than a trained net.
    """
    kept = weights > 0
    root = (weights[kept] / weights[kept].mean()).sqrt()  # Scaled by it, all rows count alike.
    centred = root * (y - (weights * y).sum() / weights.sum())[kept]
    residuals = root * (y - fitted)[kept]
    values, vectors = torch.linalg.eigh(kernel[kept][:, kept].nan_to_num() * root.outer(root))
    values = (values / values.mean()).clamp(min=0)
    ridges = torch.logspace(-6, 3, 91).to(values).unsqueeze(1)
    left = ridges / (values + ridges)  # the share of each direction that stays in the residuals
    along = vectors.T @ centred
    noises = (along.square() * left).mean(1)
    best = (len(root) * noises.log() - left.log().sum(1)).argmin()
    own = vectors @ (along * left[best])
    distance = (own - residuals).square().mean()
    low = (own / (vectors.square() @ left[best])).square().mean() + distance

    training = residuals.square().mean().clamp(min=1e-300)
    alike = ((along * left).square().mean(1) / training).log().abs().argmin()
    high = training / left[alike].mean().square()
    high = high.clamp(low, _MOST_DISAGREEMENT * low)
    total = (low * high).sqrt().maximum(training)
    return torch.stack([total, total * ((noises[best] + distance) / low).clamp(max=1)])
