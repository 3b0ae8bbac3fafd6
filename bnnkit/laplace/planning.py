"""Trial runs on a few rows, which show what the net does with each weight."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from bnnkit.checks import listed
from bnnkit.data.batches import Rows
from bnnkit.data.inputs import Inputs
from bnnkit.laplace.linearisation import (
    CentredNet,
    Plan,
    gradients,
    row_jacobians,
    tapped_jacobians,
)
from bnnkit.laplace.taps import Taps
from bnnkit.likelihoods.fisher import in_runs
from bnnkit.memory import require_memory

Subset = str | Sequence[str]

TRIAL_ROWS = 5  # a prime, which other dimensions are seldom multiples of
MOST_OUTPUTS = 1024  # per row, where each takes a backward pass
# "auto" takes all weights only if a row's Jacobian costs at most this many multiplications.
_AUTO_WORK = 1_000_000
_AUTO_WIDTH = 1024
_EIGH_COPIES = 4


def make_plan(net: CentredNet, rows: Rows, structure: str, subset: Subset) -> Plan:
    """Choose the sites and the way to differentiate each, and refuse work that is too large."""
    x = next(
        rows.read([torch.arange(TRIAL_ROWS, device=net.bnn.device) * len(rows) // TRIAL_ROWS])
    ).x
    names = list(net.bnn.net_sites)
    with torch.enable_grad():
        if subset == "auto" and (plan := _plan_if_small(net, x, structure, names, len(rows))):
            return plan
        if subset in ("auto", "last_layer"):
            names = _last_layer(net, x, names)
        elif subset != "all":
            names = _matching(net, names, subset)
        plan, outputs, _ = _inspect(net, x, structure, names)
        _check_size(net, plan, outputs)
        return replace(plan, vectorise=_can_vectorise(net, x, plan, outputs))


def _plan_if_small(
    net: CentredNet, x: Inputs, structure: str, names: list[str], rows: int
) -> Plan | None:
    size = sum(net.weights[name].numel() for name in names)
    # With more weights than that, a classifier's curvature overstates how many of them it used.
    most = rows // 2 if net.bnn.likelihood.task == "classification" else _AUTO_WORK
    if size > min(most, _AUTO_WIDTH if structure == "full" else _AUTO_WORK):
        return None
    plan, outputs, work = _inspect(net, x, structure, names)
    count = outputs[0].numel()
    is_cheap = plan.tapped == names and work * count <= _AUTO_WORK and count <= MOST_OUTPUTS
    is_narrow = all(side <= _AUTO_WIDTH for name in names for side in net.weights[name].shape)
    return plan if is_cheap and is_narrow else None


def _matching(net: CentredNet, names: list[str], globs: Sequence[str]) -> list[str]:
    parameters = net.bnn.net.named_parameters(remove_duplicate=False)
    sites = {id(net.bnn.net.get_parameter(name)): name for name in names}
    aliases = {alias: sites[id(tensor)] for alias, tensor in parameters if id(tensor) in sites}
    chosen = set()
    for glob in globs:
        matched = {site for alias, site in aliases.items() if fnmatchcase(alias, glob)}
        if not matched:
            raise ValueError(
                f"subset's {glob!r} matches no random weight. Those are {listed(names, 12)}. "
                'A layer\'s tensors are matched by "layer.*".'
            )
        chosen |= matched
    return [name for name in names if name in chosen]


def _last_layer(net: CentredNet, x: Inputs, names: list[str]) -> list[str]:
    """The matrix that runs last on the way to the outputs, and the vectors used from then on.

    Outputs that are joined from two heads, such as a mean and a scale, have two last layers.
    """
    leaves = net.leaves(names)
    taps = Taps(leaves, record_layers=False)
    outputs = net(x, leaves, taps).reshape(TRIAL_ROWS, -1)
    layers: list[set[str]] = [set()]
    for used in taps.uses:
        if any(_is_matrix(name, leaves[name]) for name in used):
            layers.append(set())
        layers[-1].update(used)
    chosen: set[str] = set()
    for column in {0, outputs.shape[1] - 1}:
        seed = torch.zeros_like(outputs)
        seed[:, column] = torch.arange(1, TRIAL_ROWS + 1).sqrt()
        for layer in reversed(layers):
            if any(grad.any() for grad in gradients(outputs, [leaves[n] for n in layer], seed)):
                chosen |= layer
                break
    return [name for name in names if name in (chosen or layers[-1])]


def _is_matrix(name: str, tensor: Tensor) -> bool:
    """A scale or shift may be shaped (1, C) to broadcast, like the weight for a single output."""
    return tensor.ndim > 1 and (len(tensor) > 1 or "weight" in name)


def _inspect(
    net: CentredNet, x: Inputs, structure: str, names: list[str]
) -> tuple[Plan, Tensor, int]:
    """The plan, the outputs, and the multiplications per row in the layers that were recorded."""
    leaves = net.leaves(names)
    # A derivative that the net takes uses a layer's weights a second time, out of sight.
    taps = Taps(leaves, record_layers=not net.bnn.behaviour(x).differentiates)
    outputs = net(x, leaves, taps)
    calls = [call for call in taps.calls if call.fits(TRIAL_ROWS)]
    # Recorded layers are cut off from their weights, so a gradient shows a use by something else.
    elsewhere: Sequence[Tensor | None] = [None] * len(names)
    if outputs.requires_grad:
        elsewhere = torch.autograd.grad(
            outputs.sum(), list(leaves.values()), retain_graph=True, allow_unused=True
        )
    odd = {name for name, grad in zip(names, elsewhere, strict=True) if grad is not None}
    odd |= {s for call in taps.calls if not call.fits(TRIAL_ROWS) for s in call.sites.values()}
    # Seed k is zero outside row k, so it must reach no other row's share of a layer.
    others = ~torch.eye(TRIAL_ROWS, dtype=torch.bool, device=outputs.device)
    seeds = torch.randn_like(outputs).expand(TRIAL_ROWS, *outputs.shape).clone()
    seeds[others] = 0
    jacobians = tapped_jacobians(outputs, calls, seeds)
    odd |= {name for name, jacobian in jacobians.items() if jacobian.grads[others].any()}

    tapped = [name for name in names if name in jacobians and name not in odd]
    of_norms = {site for call in calls if call.is_norm for site in call.sites.values()}
    dim, is_head = net.bnn.likelihood.coupled_dim, tapped == names and len(calls) == 1
    if dim is None:  # The runs may then follow the channels of a convolution.
        shape = net.bnn.likelihood.target_shape(outputs.shape)
        joins_channels = shape != outputs.shape and shape[2 - outputs.ndim :] == outputs.shape[2:]
        is_convolution = is_head and outputs.ndim > 2 and calls[0].gives(outputs, 1)
        dim = 1 if outputs.ndim > 2 and (joins_channels or is_convolution) else -1
    is_head = is_head and calls[0].gives(outputs, dim) and structure != "full"
    width = in_runs(outputs, dim).shape[2]
    factored = [name for name in tapped if name not in of_norms]
    work = sum(leaves[name].numel() * jacobians[name].inputs.shape[1] for name in tapped)
    plan = Plan(structure, names, tapped, factored, is_head, width, dim=dim)
    return plan, outputs.detach(), work


def _check_size(net: CentredNet, plan: Plan, outputs: Tensor) -> None:
    device, count = net.bnn.device, outputs[0].numel()
    size = sum(net.weights[name].numel() for name in plan.sites)
    if plan.structure == "full":
        require_memory(
            _EIGH_COPIES * 8 * size**2,
            device,
            f"A full Hessian over {size:,} weights is {8 * size**2 / 1e9:,.1f} GB. Factorising it",
            'Use structure="kron", or a smaller subset.',
        )
    if plan.structure == "kron":
        shapes = [(len(w), w[0].numel()) for w in map(net.weights.__getitem__, plan.factored)]
        require_memory(
            _EIGH_COPIES * 8 * sum(side**2 for shape in shapes for side in shape),
            device,
            f"Kronecker factors up to {max(map(max, shapes), default=0):,} wide",
            'Use structure="diag", or leave the widest layer out of subset.',
        )
    if plan.is_head:
        return
    if count > MOST_OUTPUTS:
        raise ValueError(
            f"The net has {count:,} outputs per row, shaped {tuple(outputs.shape[1:])}, and "
            f"Laplace would need a backward pass for each. The limit is {MOST_OUTPUTS:,}. There is "
            'none for subset="last_layer" with structure "kron" or "diag", if an nn.Linear or a '
            "convolution gives the outputs. Otherwise use bk.swag or bk.train(members=5)."
        )
    dense = sum(net.weights[n].numel() for n in plan.sites if n not in plan.tapped)
    require_memory(
        3 * count * dense * outputs.element_size(),
        device,
        f"One row's Jacobian, of {count:,} outputs by {dense:,} weights,",
        "Use a smaller subset.",
    )


def _can_vectorise(net: CentredNet, x: Inputs, plan: Plan, outputs: Tensor) -> bool:
    rest = [name for name in plan.sites if name not in plan.tapped]
    if not rest:
        return False
    # Not 1 or TRIAL_ROWS seeds: torch's rule for PReLU mixes them up with the rows, and broadcasts.
    seeds = outputs.new_ones(2, *outputs.shape)
    try:
        row_jacobians(net, x, rest, seeds, vectorise=True)
    except (RuntimeError, ValueError):  # recurrent layers, or control flow that reads the data
        return False
    return True
