"""Rank-1 guides that train on the likelihood of their mixture, row by row."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from bnnkit.data.inputs import map_inputs
from bnnkit.guides.rank_one import RankOne
from bnnkit.model.site import Site


class RankOneMixture(RankOne):
    """Σ_rows log mean_k p(y | x, w_k) replaces the mean of the components' log-likelihoods.

    The KL is still the mean of the components', and every step runs all of them.
    """

    objective = "mixture"

    def log_likelihood(self, latents: dict[str, Tensor], batch: Any) -> Tensor:
        x, y = batch
        one_hots = torch.eye(self.components, dtype=self.bnn.dtype, device=self.bnn.device)
        each = [
            self._log_probs(latents, map_inputs(Tensor.clone, x), y, one_hot)  # A net may write x.
            for one_hot in one_hots
        ]
        return _log_mean([entries.reshape(len(y), -1).sum(1) for entries in each]).sum()

    def choices(self, chains: int) -> list[tuple[Tensor, ...]]:
        return [()] * self.components

    def pyro_guide(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        locs = self.latents.views(parts["loc"])
        scales = self.spreads.views(parts["log_scale"].exp())

        def law(site: Site) -> Any:
            if site.name in scales:
                return dist.Normal(locs[site.name], scales[site.name]).to_event(2)
            return dist.Delta(locs[site.name], event_dim=len(site.shape))

        return self._one_component(self._sample_latents(law))

    def _model(self, x: Any, y: Any = None, *, num_data: int | None = None) -> Tensor:
        latents = self._sample_latents(lambda site: site.distribution())
        weights = self._one_component(latents)
        if y is None:
            return self.bnn.observe(weights, x, None, num_data=num_data)
        observe, each = poutine.trace(self.bnn.observe), []
        with poutine.block():
            outputs = self.bnn.observe(weights, x, None, num_data=num_data)
            for component in range(self.components):
                trace = observe.get_trace(
                    self._weights(latents, component), x, y, num_data=num_data
                )
                seen: Any = trace.nodes["obs"]
                each.append(seen["fn"].log_prob(seen["value"]))
        with pyro.plate("rows", each[0].shape[-1], dim=-1):
            pyro.factor("obs", seen["scale"] * _log_mean(each))
        return outputs

    def _sample_latents(self, law: Callable[[Site], Any]) -> dict[str, Tensor]:
        points = {site.name: pyro.sample(site.name, law(site)) for site in self.points}
        with poutine.scale(scale=1 / self.components):
            return points | {s.name: pyro.sample(s.name, law(s)) for s in self.gaussians}

    def _one_component(self, latents: dict[str, Tensor]) -> dict[str, Tensor]:
        """The weights of a random component, which differs between a plate's particles."""
        particles = latents[self.gaussians[0].name].shape[:-2]
        component = self._sample_component().reshape(particles)
        one_hot = torch.nn.functional.one_hot(component, self.components)
        factors = {
            site.name: (latents[site.name] * one_hot.unsqueeze(-1)).sum(-2)
            for site in self.gaussians
        }
        return self._multiplied_out(latents | factors)


def _log_mean(log_probs: list[Tensor]) -> Tensor:
    return torch.stack(log_probs).logsumexp(0) - math.log(len(log_probs))


OBJECTIVES = {family.objective: family for family in (RankOne, RankOneMixture)}
