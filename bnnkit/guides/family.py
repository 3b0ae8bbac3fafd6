"""The mathematics of a guide, apart from any values of its parameters."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from bnnkit.layout import Layout
from bnnkit.model.bnn import BNN
from bnnkit.model.network import Weights
from bnnkit.model.site import Site
from bnnkit.run.context import Run

Randn = Callable[..., Tensor]  # standard normals, from the sizes of their dimensions

_FIRST_SCALE = 0.01  # of a site's start_std
_FIRST_COV_FACTOR = 0.01  # Zero would be a stationary point.


class Training(NamedTuple):
    """How `svi` trains a family, unless it is told otherwise."""

    mean_lr: float  # as a share of each tensor's size
    anneal: float
    anneals_every_cycle: bool
    fewest_epochs: int  # of a cycle


class Family:
    """Gaussians over latent tensors: z = loc + σ (ε + V'η), with ε and η standard normal.

    σ is exp(log_scale) and V is cov_factor, of shape [rank, size], so rank 0 is mean-field. Here
    the latents are the model's weights. A subclass may derive the weights from other latents,
    and make some of those point estimates, which come first in `loc` and have no σ.

    Parameters are flat, as `layout` lays them out, and may have leading dimensions.
    """

    components = 1
    # Under the whole KL, noise silences units before they learn. Each new rise revives them.
    # A longer rise would leave the variances too few steps to reach their optimum.
    training = Training(mean_lr=0.05, anneal=0.7, anneals_every_cycle=True, fewest_epochs=10)

    def __init__(self, bnn: BNN, rank: int = 0) -> None:
        self.bnn = bnn
        self.points, self.gaussians = self._latent_sites()
        self.latents = Layout({site.name: site.shape for site in self.points + self.gaussians})
        self.size = sum(site.size for site in self.gaussians)
        self.rank = min(rank, self.size)
        shapes = {"loc": [self.latents.size], "log_scale": [self.size]}
        shapes |= {"cov_factor": [self.rank, self.size]} if self.rank else {}
        self.layout = Layout({name: torch.Size(shape) for name, shape in shapes.items()})
        self.spreads = Layout({site.name: site.shape for site in self.gaussians})

    @property
    def name(self) -> str:
        return "low-rank" if self.rank else "mean-field"

    def for_run(self, run: Run) -> "Family":
        """The same family for the model as the data has shaped it."""
        return Family(run.bnn, self.rank)

    def around(self, bnn: BNN) -> Self:
        """The same family for a model with the same sites and layers."""
        family = copy.copy(self)
        family.bnn = bnn
        return family

    def options(self) -> dict[str, Any]:
        """What rebuilds this family around a model, as plain JSON values."""
        return {"rank": self.rank}

    def describe(self) -> list[str]:
        return [f"covariance: diagonal plus rank {self.rank}"] if self.rank else []

    def start(self, weights: Weights, randn: Randn) -> Tensor:
        """The parameters of a narrow guide around `weights`."""
        loc = self.latents.flatten(weights)
        scales = loc.new_tensor([self._first_scale(site) for site in self.gaussians])
        parts = {"loc": loc, "log_scale": self.spreads.spread(scales.log())}
        parts["cov_factor"] = _FIRST_COV_FACTOR * randn(self.rank, self.size)
        return self.layout.flatten(parts)

    def by_latent(self, parameters: Tensor) -> dict[tuple[str, str], Tensor]:
        """Views of the parameters, as {(kind, latent): tensor}."""
        return {
            (kind, name): view
            for kind, part in self.layout.views(parameters).items()
            for name, view in (self.latents if kind == "loc" else self.spreads).views(part).items()
        }

    def deviation(self, scale: Tensor, cov_factor: Tensor | None, noise: Tensor) -> Tensor:
        """z - loc, from `size + rank` standard normals."""
        if cov_factor is None:
            return scale * noise
        own, shared = noise.split([self.size, self.rank], dim=-1)
        return scale * (own + (shared.unsqueeze(-2) @ cov_factor).squeeze(-2))

    def variance(self, scale: Tensor, cov_factor: Tensor | None) -> Tensor:
        variance = scale.square()
        return variance if cov_factor is None else variance * (1 + cov_factor.square().sum(-2))

    def capacitance(self, cov_factor: Tensor) -> Tensor:
        """Q = I + V V'. The covariance has log determinant log det Q + 2 Σ log σ."""
        gram = cov_factor @ cov_factor.mT
        gram.diagonal(dim1=-2, dim2=-1).add_(1)
        return gram

    def entropy(self, log_scale: Tensor, cov_factor: Tensor | None) -> Tensor:
        entropy = log_scale.sum(-1).double() + self.size * math.log(2 * math.pi * math.e) / 2
        if cov_factor is None:
            return entropy
        return entropy + self.capacitance(cov_factor).slogdet().logabsdet / 2

    def draw(self, parameters: Tensor, noise: Tensor, component: int) -> dict[str, Tensor]:
        """One draw of the model's weights."""
        parts = self.layout.views(parameters)
        latents = parts["loc"].clone()
        scale = parts["log_scale"].exp()
        latents[-self.size :] += self.deviation(scale, parts.get("cov_factor"), noise)
        return self._weights(self.latents.views(latents), component)

    def latent_moments(self, parameters: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The mean of every latent, and the variance of those that have one."""
        parts = self.layout.views(parameters)
        variance = self.variance(parts["log_scale"].exp(), parts.get("cov_factor"))
        return self.latents.views(parts["loc"]), self.spreads.views(variance)

    def moments(self, parameters: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The mean and the variance of every weight."""
        return self.latent_moments(parameters)

    def log_likelihood(self, latents: dict[str, Tensor], batch: Any) -> Tensor:
        """Of one chain's batch: (x, y), then the one-hot component if there are factors."""
        return self.bnn.log_likelihood(latents, *batch)

    def choices(self, chains: int) -> list[tuple[Tensor, ...]]:
        """For each component, what `log_likelihood` needs after x and y."""
        return [()]

    def pyro_guide(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        loc, scale = parts["loc"], parts["log_scale"].exp()
        if not self.rank:
            scales = self.latents.views(scale)
            return {
                name: pyro.sample(name, dist.Normal(mean, scales[name]).to_event(mean.ndim))
                for name, mean in self.latents.views(loc).items()
            }
        joint = dist.LowRankMultivariateNormal(loc, (parts["cov_factor"] * scale).T, scale.square())
        flat = pyro.sample("_weights", joint, infer={"is_auxiliary": True})
        return {
            name: pyro.sample(name, dist.Delta(value, event_dim=len(self.latents.shapes[name])))
            for name, value in self.latents.views(flat).items()
        }

    @property
    def pyro_model(self) -> Callable[..., Tensor]:
        return self.bnn

    def _latent_sites(self) -> tuple[list[Site], list[Site]]:
        """The point estimates, and the latents with a spread."""
        return [], list(self.bnn.sites.values())

    def _first_scale(self, site: Site) -> float:
        return _FIRST_SCALE * site.start_std

    def _weights(self, latents: dict[str, Tensor], component: int) -> dict[str, Tensor]:
        return latents
