"""The evidence lower bound: its gradient for all restarts at once, and what a run keeps."""

from dataclasses import InitVar, dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from bnnkit.data.batches import Batch
from bnnkit.gradients.coefficients import Coefficient, add_product, add_through
from bnnkit.gradients.gradient import Gradient
from bnnkit.guides.family import Family
from bnnkit.run.context import Run
from bnnkit.run.divergence import Watch
from bnnkit.variational.prior_terms import AtPoint, ClosedForm, prior_terms

_POINTS_PER_CYCLE = 100
_FEWEST_STEPS = 10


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

    def next_arguments(self) -> tuple[bool, int, float]:
        """Count a step: whether it mirrors the noise, its component, and the KL's share in it."""
        step, self.state.step = self.state.step, self.state.step + 1
        annealed = self._annealing.at(step) if self._annealing else 1.0
        return step % 2 == 1, step % self._family.components, annealed

    def add_to(
        self,
        out: Tensor,
        batch: Batch,
        alpha: float,
        is_mirrored: bool,
        component: int,
        annealed: Coefficient,
    ) -> Tensor:
        """Put `alpha` times the gradient in `out`, which is zero. Returns log p(y | x, w) a row."""
        if out is not self._out:
            self._aim_at(out)
        family, state, rows = self._family, self.state, batch.y.shape[1]
        if is_mirrored:
            state.noise.neg_()
        else:
            state.noise.normal_(generator=self._run.generator)
        scale = self._log_scale.exp()
        deviation = family.deviation(scale, self._cov_factor, state.noise)
        torch.add(self._mean, deviation, out=self._draw)
        if self._point_prior is not None:
            self._point_copy.copy_(self._point)
            self._point_prior.add_gradient(self._by_point, alpha * self._kl_weight)
        inputs = (*batch, *self._choices[component])
        value = self.likelihood.add_to(self._by_loc, inputs, alpha * self._run.num_rows / rows)
        weight = alpha * self._kl_weight * annealed / family.components
        for term, by_mean in self._sampled:
            add_through(term.add_gradient, by_mean, scale=weight)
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

    def _pass_through_draw(self, scale: Tensor, deviation: Tensor, weight: Coefficient) -> None:
        """From the gradient at the draw to those by log σ and V, plus the entropy's."""
        torch.mul(self._by_mean, deviation, out=self._by_log_scale).add_(weight)
        if self._cov_factor is not None:
            capacitance = self._family.capacitance(self._cov_factor)
            shared = self.state.noise[:, self._family.size :, None]
            torch.mul(shared, (self._by_mean * scale).unsqueeze(1), out=self._by_cov_factor)
            if isinstance(weight, Tensor):
                self._by_cov_factor.baddbmm_(weight * _inverse(capacitance), self._cov_factor)
            else:
                inverse = torch.linalg.inv_ex(capacitance).inverse
                self._by_cov_factor.baddbmm_(inverse, self._cov_factor, alpha=weight)

    def _add_closed_forms(self, scale: Tensor, weight: Coefficient) -> None:
        variance = self._family.variance(scale, self._cov_factor)
        for span, term, by_mean, by_log_scale in self._closed:
            own = variance[:, span]
            curvature = add_through(term.add_gradients, by_mean, own, scale=weight)
            add_product(by_log_scale, curvature, own, -weight)
            if self._cov_factor is not None:
                pull = (curvature * scale[:, span].square()).unsqueeze(1)
                by_cov_factor = self._by_cov_factor[..., span]
                add_product(by_cov_factor, pull, self._cov_factor[..., span], -weight)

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


def _inverse(matrices: Tensor) -> Tensor:
    """Of positive definite ones, by Gauss-Jordan. A graph cannot hold all of CUDA's solvers."""
    size = matrices.shape[-1]
    identity = torch.eye(size, dtype=matrices.dtype, device=matrices.device)
    both = torch.cat([matrices, identity.expand_as(matrices)], dim=2)
    for k in range(size):
        row = both[:, k : k + 1] / both[:, k : k + 1, k : k + 1]
        both = torch.addcmul(both, both[:, :, k : k + 1], row, value=-1)
        both[:, k : k + 1] = row
    return both[..., size:]


class ElboTrace(NamedTuple):
    """Estimates for the whole training set, in nats, each over the steps since the one before.

    Attributes:
        steps: [points]: how many steps had been taken.
        elbo: [chains, points]: expected log-likelihood - kl_weight × kl, whatever the annealing.
        kl: [chains, points]. For a rank-1 guide it includes -log p of the point estimates.
    """

    steps: Tensor
    elbo: Tensor
    kl: Tensor

    def __repr__(self) -> str:
        chains, points = self.elbo.shape
        return f"ElboTrace(chains={chains}, points={points}, steps={int(self.steps[-1])})"


@dataclass
class TraceRecorder:
    """Each point has its step, the mean log-likelihood per row since the last one, and the KL."""

    cycle_steps: int
    steps: list[int] = field(default_factory=list)
    means: list[Tensor] = field(default_factory=list)
    kls: list[Tensor] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)  # since the last point

    def add(self, value: Tensor, elbo: Elbo, watch: Watch) -> None:
        """Take a step's log-likelihood per row. Points are counted back from a cycle's end."""
        self.values.append(value)
        cycle, steps_left = self.cycle_steps, -watch.step % self.cycle_steps
        stride = max(1, cycle // _POINTS_PER_CYCLE, min(_FEWEST_STEPS, cycle // 20))
        if steps_left % stride or (steps_left and len(self.values) < stride):
            return
        mean, kl, self.values = torch.stack(self.values).double().mean(0), elbo.kl(), []
        self.means.append(mean)
        self.kls.append(kl)
        self.steps.append(watch.step)
        watch.require((mean + kl).isfinite(), "its ELBO is not finite")

    def trace(self, rows: int, kl_weight: float, cycles: int) -> ElboTrace:
        """Of the first `cycles`, since an interrupted one has left no guide."""
        steps = [step for step in self.steps if step <= cycles * self.cycle_steps]
        mean, kl = (torch.stack(each[: len(steps)], 1).cpu() for each in (self.means, self.kls))
        return ElboTrace(torch.tensor(steps, device="cpu"), rows * mean - kl_weight * kl, kl)


@dataclass
class KeptGuides:
    """Follows `position`. Over the `averaged` steps, it follows the mean of it."""

    position: InitVar[Tensor]
    averaged: InitVar[range]
    average: Tensor | None = field(init=False)

    def __post_init__(self, position: Tensor, averaged: range) -> None:
        self._position, self._averaged = position, averaged
        self.average = position.clone() if averaged else None
        self._guides: list[Tensor] = []

    @property
    def count(self) -> int:
        return len(self._guides)

    def follow(self, step: int, keep: bool) -> None:
        """`step` has just been taken, counting from 0."""
        if self.average is not None and step in self._averaged:
            self.average.lerp_(self._position, 1 / (step - self._averaged.start + 1))
        if keep:
            self._guides.append((self._position if self.average is None else self.average).clone())

    def since(self, first: int) -> dict[str, Tensor]:
        """{"parameters": [chains, guides, parameters]}, from guide number `first` on."""
        return {"parameters": torch.stack(self._guides[first:], dim=1)}

    def put_back(self, tensors: dict[str, Tensor]) -> None:
        self._guides += tensors["parameters"].to(self._position.device).unbind(1)
