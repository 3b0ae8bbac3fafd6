"""A linear net as a design matrix, in float64.

With columns that are collinear or far from 0, float32 resolves neither the posterior's narrowest
direction in the weights nor its widest in the gradient.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bnnkit.data.batches import Batch
from bnnkit.likelihoods.base import BuiltIn
from bnnkit.mcmc.linear.masses import Dense, Matrix, from_tensors
from bnnkit.model.scales import scale_sites
from bnnkit.posterior.mass import matrix_of
from bnnkit.run.context import Run

_MOST_OUTPUTS = 2**22  # of all chains that are evaluated together


@dataclass(frozen=True)
class LinearModel:
    """The outputs are x W', where the bias is the weight of a column of ones.

    Its methods take w as [chains, entries]: W row by row, then the likelihood's own sites.

    Attributes:
        run: In float64, with the design matrix as its inputs. Its net is never called.
        entries: The place of each entry of w in a sampler's position.
        output_shape: Of one row.
        is_dense: Whether the mass is a full matrix, and not Kronecker factors.
        has_funnel: Whether the noise can fall to 0, so that the mass must follow it.
        dtype: Of the user's net.
    """

    run: Run
    x: Tensor
    y: Tensor
    entries: Tensor
    output_shape: torch.Size
    is_dense: bool
    has_funnel: bool
    dtype: torch.dtype

    @property
    def width(self) -> int:
        return self.output_shape.numel()

    @property
    def size(self) -> int:
        """Of W."""
        return self.width * self.x.shape[1]

    @cached_property
    def loc(self) -> Tensor:
        sites = self.run.bnn.sites.items()
        return self.run.layout.flatten({n: s.loc.expand(s.shape) for n, s in sites})[self.entries]

    @cached_property
    def std(self) -> Tensor:
        stds = self.x.new_tensor([site.std for site in self.run.bnn.sites.values()])
        return self.run.layout.spread(stds)[self.entries]

    @cached_property
    def has_scales(self) -> bool:
        return bool(scale_sites(self.run.bnn.sites))

    def given_matrix(self, mass: object) -> Matrix | None:
        """The one behind a `settings["mass"]`, unless it is of other sizes than this model's."""
        if not (tensors := matrix_of(mass)):
            return None
        matrix = from_tensors({name: t.to(self.x.device) for name, t in tensors.items()})
        fits = len(matrix.diagonal()) == len(self.entries)
        is_unsuited = self.has_funnel if isinstance(matrix, Dense) else self.has_scales
        return matrix if fits and not is_unsuited else None

    def factors(self, position: Tensor) -> Tensor:
        """exp(Σ u) of each entry, so that w = loc + factors (z - loc)."""
        log_factors, views = torch.zeros_like(position), self.run.layout.views
        values, sums = views(position), views(log_factors)
        for name, site in self.run.bnn.sites.items():
            for u in site.log_scales(values):
                sums[name] += u
        return log_factors[:, self.entries].exp_()

    def weights(self, position: Tensor) -> Tensor:
        z = position[:, self.entries]
        return self.loc.lerp(z, self.factors(position)) if self.has_scales else z

    def outputs(self, w: Tensor, x: Tensor) -> Tensor:
        """[chains, rows, ...]. `x` is shared, or has the chains first."""
        matrices = w[:, : self.size].reshape(len(w), self.width, -1)
        if x.ndim == 2:  # One product reads the design once for all chains.
            columns = (matrices.flatten(0, 1) @ x.T).view(len(w), self.width, -1)
        else:
            columns = matrices @ x.mT
        return columns.mT.reshape(len(w), -1, *self.output_shape)

    def own_sites(self, w: Tensor) -> dict[str, Tensor]:
        """The likelihood's, as [chains, columns]."""
        sites = self.run.bnn.likelihood_sites
        parts = w[:, self.size :].split([site.size for site in sites.values()], dim=1)
        return dict(zip(sites, parts, strict=False))

    def log_likelihood(self, w: Tensor, batch: Batch | None = None) -> Tensor:
        """Of each chain, on all rows or on its own batch."""
        bnn = self.run.bnn
        x, y = batch or (self.x, self.y.expand(len(w), *self.y.shape))
        assert isinstance(x, Tensor)
        outputs, sites = self.outputs(w, x), self.own_sites(w)
        if sites and not isinstance(bnn.likelihood, BuiltIn):  # It may expect one draw of them.
            each = ({name: site[c] for name, site in sites.items()} for c in range(len(w)))
            return torch.stack([terms.sum() for terms in map(bnn.pointwise, outputs, y, each)])
        rows, outputs = outputs.shape[1], outputs.flatten(0, 1)
        for name, site in sites.items():
            shape = bnn.likelihood.target_shape(outputs.shape)
            sites[name] = site.repeat_interleave(rows, 0).view(shape)
        return bnn.pointwise(outputs, y.flatten(0, 1), sites).reshape(len(w), -1).sum(1)

    def with_gradient(self, w: Tensor, batch: Batch | None = None) -> tuple[Tensor, Tensor]:
        """The log-likelihoods, and their gradients."""
        if batch is None and len(w) > (most := max(1, _MOST_OUTPUTS // len(self.x) // self.width)):
            values, gradients = zip(*map(self.with_gradient, w.split(most)), strict=True)
            return torch.cat(values), torch.cat(gradients)
        with torch.enable_grad():
            leaf = w.detach().requires_grad_()
            value = self.log_likelihood(leaf, batch)
            return value.detach(), torch.autograd.grad(value.sum(), leaf)[0]

    def prior_precision(self, squares: Tensor) -> Tensor:
        """Of the Gaussian that pulls as the prior does, at deviations of these mean squares.

        Far out in a heavy tail that is much less than 1 / std².
        """
        layout = self.run.layout
        deviations = self.x.new_ones(layout.size).index_copy_(0, self.entries, squares.sqrt())
        pulls = torch.zeros_like(deviations)
        parts = (layout.views(each).values() for each in (deviations, pulls))
        for site, deviation, pull in zip(self.run.bnn.sites.values(), *parts, strict=True):
            site.density.scorer(deviation.new_tensor(site.std))(pull, deviation, -1.0)
        precision = (pulls / deviations)[self.entries]
        return precision.where(precision.isfinite() & (precision > 0), self.std**-2)
