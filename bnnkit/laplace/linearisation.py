"""A net at fixed weights: its outputs and their derivatives, a bounded run of rows at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bnnkit.checks import listed
from bnnkit.data.inputs import Inputs, count_rows, in_pieces, map_inputs, slice_rows
from bnnkit.laplace.taps import Call, HeadJacobian, Jacobian, Taps
from bnnkit.likelihoods.fisher import Fisher
from bnnkit.model.bnn import BNN
from bnnkit.model.site import Site
from bnnkit.posterior.base import Draw
from bnnkit.priors.matern import times_blocks
from bnnkit.runtime import vmap_fallback, without_cudnn

_PIECE_NUMBERS = 2**23
_OUTPUT_COPIES = 128  # Each output turns into draws.


class Whitening:
    """w = loc + S z for one site, with S S' its prior covariance. Filters are the last axes."""

    def __init__(self, site: Site) -> None:
        root = site.density.covariance_root()
        root = site.std * (np.eye(1) if root is None else root)
        self._root, self._inverse = map(site.loc.new_tensor, (root, np.linalg.inv(root)))
        self.log_determinant = site.size * float(np.log(root.diagonal()).mean())

    def to_weights(self, z: Tensor) -> Tensor:
        """S z."""
        return times_blocks(z, self._root)

    def from_weights(self, deviation: Tensor) -> Tensor:
        """S⁻¹ (w - loc)."""
        return times_blocks(deviation, self._inverse)

    def gradient(self, gradient: Tensor) -> Tensor:
        """S' g: a derivative by w, as one by z."""
        return times_blocks(gradient, self._root.T)


@dataclass(frozen=True)
class Plan:
    """How each site of the subset is differentiated. It holds plain values, for files."""

    structure: str
    sites: list[str]
    tapped: list[str]  # used only by known layers that keep the rows apart. The rest go row by row.
    factored: list[str]  # of those, the ones of dense and convolution layers
    is_head: bool  # one dense layer or convolution that gives the outputs, which needs no autograd
    width: int  # of a run of outputs, whose covariance is kept
    vectorise: bool = False
    dim: int = -1  # of the outputs, along which those runs lie


class Local(NamedTuple):
    """The linear model of some rows, by the whitened weights of each block."""

    outputs: Tensor
    jacobians: Sequence[Jacobian | HeadJacobian]


class CentredNet:
    """Runs the net in eval mode with no weight that asks for a gradient, unless it is given one."""

    def __init__(self, bnn: BNN, centre: Draw) -> None:
        self.bnn = bnn
        self.centre = centre
        self.weights = {name: tensor.detach() for name, tensor in bnn.net.named_parameters()}
        self.weights |= {name: w for name, w in centre.weights.items() if name in self.weights}
        self._network = bnn.network.replacing_all()

    def __call__(
        self, x: Inputs, weights: Mapping[str, Tensor] | None = None, taps: Taps | None = None
    ) -> Tensor:
        """The outputs, as logits if the net returns probabilities."""
        taps = taps or Taps({})
        x, weights = map_inputs(Tensor.clone, x), self.weights | dict(weights or {})
        with self._differentiable_recurrence(), taps:
            outputs = self._network(weights, x, "eval", self.centre.statistics)
        return self.bnn.likelihood.logits(outputs, taps.logits_of(outputs))

    def leaves(self, sites: Iterable[str]) -> dict[str, Tensor]:
        return {name: self.weights[name].detach().requires_grad_() for name in sites}

    def _differentiable_recurrence(self) -> AbstractContextManager[Any]:
        # cuDNN's recurrent layers have neither forward nor batched derivatives.
        if self.bnn.device.type != "cpu" and any(
            isinstance(layer, nn.RNNBase) for layer in self.bnn.net.modules()
        ):
            return without_cudnn()
        return nullcontext()


class Linearisation:
    def __init__(self, net: CentredNet, plan: Plan) -> None:
        self.net = net
        self.plan = plan
        self.whitening = {name: Whitening(net.bnn.sites[name]) for name in plan.sites}

    def pieces(
        self,
        batches: Iterable[tuple[Inputs, Tensor | None]],
        with_fisher: Callable[..., Fisher] | None = None,
        draws: int = 0,
    ) -> Iterator[tuple[Local, Any]]:
        """Each run of rows with its targets. `with_fisher(outputs, y)`, Jacobians are times √Λ.

        The first run is one row, which shows how many fit in memory, with their `draws`.
        """
        most = 1
        for batch, y in batches:
            for rows, x in in_pieces(batch):
                start = 0
                while start < count_rows(x):
                    own = None if y is None else y[rows][start : start + most]
                    fisher = with_fisher and partial(with_fisher, y=own)
                    local = self._local(slice_rows(x, start, start + most), fisher)
                    count = len(local.outputs)
                    yield local, own
                    size = sum(jacobian.footprint() for jacobian in local.jacobians)
                    size += max(_OUTPUT_COPIES, draws) * local.outputs.numel() * (fisher is None)
                    start, most = start + count, max(1, _PIECE_NUMBERS * count // size)

    def _local(self, x: Inputs, fisher: Callable[[Tensor], Fisher] | None) -> Local:
        plan, rows = self.plan, count_rows(x)
        taps = Taps({name: self.net.weights[name] for name in plan.tapped})
        with torch.inference_mode(False), torch.set_grad_enabled(not plan.is_head):
            attached = self.net(x, taps=taps)
            outputs = attached.detach()
            _check_calls(taps.calls, plan.tapped, rows)
            weighting = (
                fisher(outputs) if fisher else Fisher(outputs.new_ones(()).expand_as(outputs))
            )
            weighting = replace(weighting, dim=plan.dim)
            if plan.is_head:
                return Local(outputs, self._head(taps.calls[0], rows, fisher and weighting))
            seeds = torch.stack([root.to(outputs) for root in weighting.roots()])
            found = tapped_jacobians(attached, taps.calls, seeds)
            if rest := [name for name in plan.sites if name not in plan.tapped]:
                found |= row_jacobians(self.net, x, rest, seeds, vectorise=plan.vectorise)
        jacobians = [self._whitened(name, found[name]) for name in plan.sites]
        if plan.structure == "full":
            jacobians = [Jacobian.of_dense(torch.cat([j.dense() for j in jacobians], 2).double())]
        return Local(outputs, jacobians)

    def _head(self, call: Call, rows: int, fisher: Fisher | None) -> list[HeadJacobian]:
        roles = {site: role for role, site in call.sites.items()}
        return [
            HeadJacobian(fisher, self.whitening[name].gradient(call.features(roles[name], rows)))
            for name in self.plan.sites
        ]

    def _whitened(self, name: str, jacobian: Jacobian) -> Jacobian:
        whiten = self.whitening[name].gradient
        if name in self.plan.factored:
            return Jacobian(jacobian.grads, whiten(jacobian.inputs))
        return Jacobian.of_dense(whiten(jacobian.dense()))


def tapped_jacobians(outputs: Tensor, calls: Sequence[Call], seeds: Tensor) -> dict[str, Jacobian]:
    """One backward pass per seed serves all rows, as each row has its own activations."""
    if not calls:
        return {}
    each = [gradients(outputs, [call.output for call in calls], seed) for seed in seeds]
    uses: dict[str, list[Jacobian]] = {}
    for call, grads in zip(calls, zip(*each, strict=True), strict=True):
        for site, jacobian in call.jacobians(torch.stack(grads), len(outputs)):
            uses.setdefault(site, []).append(jacobian)
    return {site: Jacobian.of_uses(found) for site, found in uses.items()}


def row_jacobians(
    net: CentredNet, x: Inputs, sites: Sequence[str], seeds: Tensor, *, vectorise: bool
) -> dict[str, Jacobian]:
    """For weights that may be used in any way: each row is differentiated on its own."""

    def by_transform(row: Inputs, row_seeds: Tensor) -> list[Tensor]:
        row = map_inputs(lambda tensor: tensor.unsqueeze(0), row)
        pull = torch.func.vjp(lambda w: net(row, w)[0], {n: net.weights[n] for n in sites})[1]
        return list(torch.vmap(pull)(row_seeds)[0].values())

    def by_autograd(place: int) -> list[Tensor]:
        leaves = net.leaves(sites)
        outputs = net(slice_rows(x, place, place + 1), leaves)[0]
        each = [gradients(outputs, list(leaves.values()), seed) for seed in seeds[:, place]]
        return [torch.stack(grads) for grads in zip(*each, strict=True)]

    if vectorise:
        with vmap_fallback("ignore"):
            found = [g.transpose(0, 1) for g in torch.vmap(by_transform, (0, 1))(x, seeds)]
    else:
        by_row = map(by_autograd, range(count_rows(x)))
        found = [torch.stack(grads, 1) for grads in zip(*by_row, strict=True)]
    return {
        name: Jacobian.of_dense(grads.reshape(*grads.shape[:2], -1))
        for name, grads in zip(sites, found, strict=True)
    }


def gradients(outputs: Tensor, inputs: Sequence[Tensor], seed: Tensor) -> list[Tensor]:
    """Zero for inputs that the outputs do not depend on."""
    live = [tensor for tensor in inputs if tensor.requires_grad and outputs.requires_grad]
    found = live and torch.autograd.grad(outputs, live, seed, retain_graph=True, allow_unused=True)
    known = {id(t): grad for t, grad in zip(live, found, strict=True) if grad is not None}
    return [known[id(t)] if id(t) in known else torch.zeros_like(t) for t in inputs]


def _check_calls(calls: Sequence[Call], tapped: Sequence[str], rows: int) -> None:
    ran = {site for call in calls for site in call.sites.values()}
    odd = {site for call in calls if not call.fits(rows) for site in call.sites.values()}
    if lost := [site for site in tapped if site in odd or site not in ran]:
        raise ValueError(
            f"The net sends only some rows through {listed(lost)}, which it did not do for the "
            "first training rows. Leave these weights out of subset."
        )
