"""The Gauss-Newton matrix of a linear model, averaged over the points that it is shown."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from bnnkit.mcmc.linear.masses import Dense, Kronecker, Matrix
from bnnkit.mcmc.linear.model import LinearModel

_MOST_POINTS = 4  # of one observation
_MEMORY = 5  # observations


@dataclass
class CurvatureState:
    means: dict[str, Tensor] = field(default_factory=dict)
    count: int = 0


class Curvature:
    """The design is fixed, so only Λ is averaged, and the costly product is taken once."""

    def __init__(self, model: LinearModel) -> None:
        self._model, self.state = model, CurvatureState()

    def observe(self, w: Tensor, squares: Tensor) -> None:
        """`squares` are the mean squared deviations of z, which set the prior's precision."""
        model, state, w = self._model, self.state, w[:_MOST_POINTS]
        if model.has_funnel:  # One noise is enough, as the matrix is scaled to each chain's own.
            w, state.count = w[:1], 0
        each = [self._fisher(point) for point in w.split(1)]
        found = {name: torch.stack([one[name] for one in each]).mean(0) for name in each[0]}
        found |= {"own": own_derivatives(model, w)[1].mean(0).clamp(min=0), "squares": squares}
        found |= {"gradient": model.with_gradient(w)[1].mean(0), "centre": w.mean(0)}
        if all(value.isfinite().all() for value in found.values()) or not state.count:
            state.count += 1
            share = 1 / min(state.count, _MEMORY)
            state.means = {n: state.means.get(n, v).lerp(v, share) for n, v in found.items()}

    def matrix(self, precision: Tensor | None = None) -> Matrix:
        model, means = self._model, self.state.means
        if precision is None:
            precision = model.prior_precision(means["squares"])
        return self._dense(precision) if model.is_dense else self._kronecker(precision)

    def _dense(self, precision: Tensor) -> Dense:
        model, means, x = self._model, self.state.means, self._model.x
        blocks = x.new_empty(model.width, x.shape[1], model.width, x.shape[1])
        for a in range(model.width):
            for b in range(a + 1):
                blocks[a, :, b] = blocks[b, :, a] = x.T @ (means["rows"][:, a, b, None] * x)
        information = torch.block_diag(blocks.view(model.size, -1), means["own"].diag())
        pull = means["gradient"] + information @ (means["centre"] - model.loc)
        return Dense(information, pull, precision)

    def _kronecker(self, precision: Tensor) -> Kronecker:
        model, means = self._model, self.state.means
        by_input = precision[: model.size].view(model.width, -1).mean(0)
        x = (model.x * by_input.rsqrt()).mul_(means["rows"].sqrt().unsqueeze(1))
        if len(x) < x.shape[1]:
            _, values, directions = torch.linalg.svd(x, full_matrices=False)
            values, directions = values.square(), directions.T
        else:
            values, directions = torch.linalg.eigh(x.T @ x)
        total = means["total"]
        shares, basis = torch.linalg.eigh(total / total.trace().clamp(min=1e-300))
        eigenvalues = shares.clamp(min=0).outer(values.clamp(min=0))
        own = means["own"] + precision[model.size :]
        return Kronecker(
            basis, directions, eigenvalues, by_input, own, means["centre"][model.size :]
        )

    def _fisher(self, w: Tensor) -> dict[str, Tensor]:
        """Λ of each row or, for Kronecker factors, its trace and its sum over the rows."""
        model, bnn = self._model, self._model.run.bnn
        [outputs] = model.outputs(w, model.x)
        if (counts := bnn.unpack(model.y, outputs.shape)[1]) is None:
            counts = outputs.new_ones(bnn.likelihood.target_shape(outputs.shape))
        sites = (site[0] for site in model.own_sites(w).values())
        fisher = bnn.likelihood.fisher(outputs, counts, *sites)
        if not model.is_dense:
            return {"rows": fisher.diagonal().sum(1).clamp(min=0), "total": fisher.total()}
        roots = torch.stack([root.reshape(len(outputs), -1) for root in fisher.roots()], dim=2)
        return {"rows": roots @ roots.mT}


def own_derivatives(model: LinearModel, w: Tensor) -> tuple[Tensor, Tensor]:
    """The log-likelihood's slope and curvature in each of the likelihood's own sites."""
    matrix, own = w.tensor_split([model.size], dim=1)
    if not own.numel():
        return own, own
    with torch.enable_grad():
        own = own.clone().requires_grad_()
        values = model.log_likelihood(torch.cat([matrix, own], dim=1))
        (slope,) = torch.autograd.grad(values.sum(), own, create_graph=True)
        (change,) = torch.autograd.grad(slope.sum(), own)
    return slope.detach(), -change
