"""The gradient of the evidence lower bound, for all restarts at once."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bnnkit.data.batches import Batch
from bnnkit.gradients.gradient import Gradient
from bnnkit.guides.family import Family
from bnnkit.run.context import Run
from bnnkit.variational.prior_terms import AtPoint, ClosedForm, prior_terms


class Annealing(NamedTuple):
    """The KL's weight rises in a line over the first `steps` of each `period`."""

    steps: int
    period: int

    def at(self, step: int) -> float:
        return min(1.0, (step % self.period + 1) / max(1, self.steps))


@dataclass
class ElboState:
    noise: Tensor  # of the latest draw
    step: int = 0


class Elbo:
    """(N / B) E_q Σ log p(y | x, w) - λ KL at `position`, a [chains, parameters] buffer.

    Only the net goes through autograd, at one draw of the latents. The chain rule from there to
    the guide's parameters is a few operations on flat buffers. Each step serves one component of
    a mixture, in turn, and every second step mirrors the noise of the one before: that halves the
    cost of the noise, and cancels its first-order effect in the optimiser's momentum.
    """

    def __init__(
        self,
        run: Run,
        family: Family,
        position: Tensor,
        kl_weight: float,
        annealing: Annealing | None = None,
        steps: int = 0,
    ) -> None:
        self.state = ElboState(position.new_zeros(len(position), family.size + family.rank))
        self._run, self._family = run, family
        self._kl_weight, self._annealing = kl_weight, annealing
        parts = family.layout.views(position)
        self._log_scale, self._cov_factor = parts["log_scale"], parts.get("cov_factor")
        latents = parts["loc"].clone()
        self._point, self._mean = self._split(parts["loc"])
        self._point_copy, self._draw = self._split(latents)
        self.likelihood = Gradient(
            family.log_likelihood, family.latents, latents, run, steps=steps, row_parts=2
        )
        self._choices = family.choices(len(position))
        self._point_prior = AtPoint(family.points, self._point) if family.points else None
        self._terms = list(
            prior_terms(family.gaussians, self._mean, self._draw, is_diagonal=not family.rank)
        )
        self._out: Tensor | None = None

    def add_to(self, out: Tensor, batch: Batch, alpha: float) -> Tensor:
        """Put `alpha` times the gradient in `out`, which is zero. Returns log p(y | x, w) a row."""
        if out is not self._out:
            self._aim_at(out)
        family, state, rows = self._family, self.state, batch.y.shape[1]
        if state.step % 2:
            state.noise.neg_()
        else:
            state.noise.normal_(generator=self._run.generator)
        scale = self._log_scale.exp()
        deviation = family.deviation(scale, self._cov_factor, state.noise)
        torch.add(self._mean, deviation, out=self._draw)
        if self._point_prior is not None:
            self._point_copy.copy_(self._point)
            self._point_prior.add_gradient(self._by_point, alpha * self._kl_weight)
        inputs = (*batch, *self._choices[state.step % family.components])
        value = self.likelihood.add_to(self._by_loc, inputs, alpha * self._run.num_rows / rows)
        annealed = self._annealing.at(state.step) if self._annealing else 1.0
        state.step += 1
        weight = alpha * self._kl_weight * annealed / family.components
        for term, by_mean in self._sampled:
            term.add_gradient(by_mean, weight)
        self._pass_through_draw(scale, deviation, weight)
        if self._closed:
            self._add_closed_forms(scale, weight)
        return value / rows

    def kl(self) -> Tensor:
        """Of each chain, with -log p for point estimates. Sampled terms use the latest draw."""
        family = self._family
        variance = family.variance(self._log_scale.exp(), self._cov_factor)
        cross = sum(term.value(variance[:, span]) for span, term in self._terms)
        kl = -(family.entropy(self._log_scale, self._cov_factor) + cross) / family.components
        return kl if self._point_prior is None else kl - self._point_prior.value()

    def _pass_through_draw(self, scale: Tensor, deviation: Tensor, weight: float) -> None:
        """From the gradient at the draw to those by log σ and V, plus the entropy's."""
        torch.mul(self._by_mean, deviation, out=self._by_log_scale).add_(weight)
        if self._cov_factor is not None:
            inverse = torch.linalg.inv_ex(self._family.capacitance(self._cov_factor)).inverse
            shared = self.state.noise[:, self._family.size :, None]
            torch.mul(shared, (self._by_mean * scale).unsqueeze(1), out=self._by_cov_factor)
            self._by_cov_factor.baddbmm_(inverse, self._cov_factor, alpha=weight)

    def _add_closed_forms(self, scale: Tensor, weight: float) -> None:
        variance = self._family.variance(scale, self._cov_factor)
        for span, term, by_mean, by_log_scale in self._closed:
            own = variance[:, span]
            curvature = term.add_gradients(by_mean, own, weight)
            by_log_scale.addcmul_(curvature, own, value=-weight)
            if self._cov_factor is not None:
                pull = (curvature * scale[:, span].square()).unsqueeze(1)
                self._by_cov_factor[..., span].addcmul_(
                    pull, self._cov_factor[..., span], value=-weight
                )

    def _aim_at(self, out: Tensor) -> None:
        """Take the views of `out` once."""
        self._out, parts = out, self._family.layout.views(out)
        self._by_loc, self._by_log_scale = parts["loc"], parts["log_scale"]
        self._by_cov_factor = parts.get("cov_factor", out[:, :0])
        self._by_point, self._by_mean = self._split(self._by_loc)
        self._sampled, self._closed = [], []
        for span, term in self._terms:
            if isinstance(term, ClosedForm):
                self._closed.append(
                    (span, term, self._by_mean[:, span], self._by_log_scale[:, span])
                )
            else:
                self._sampled.append((term, self._by_mean[:, span]))

    def _split(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        return latents[:, : -self._family.size], latents[:, -self._family.size :]
