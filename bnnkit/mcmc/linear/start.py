"""Start the chains at draws from a Laplace approximation, which Newton's method finds.

A prior that is at odds with the data gives two modes: one fits the data, and in the other the
noise explains them. So the search runs from both ends, and the chains share the modes that matter.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bnnkit import priors
from bnnkit.mcmc.linear.curvature import Curvature, own_derivatives
from bnnkit.mcmc.linear.masses import Root
from bnnkit.mcmc.linear.model import LinearModel
from bnnkit.model.scales import noncentred_log_prior

_ROUNDS_DENSE, _ROUNDS_KRONECKER, _STEPS_PER_ROUND = 40, 6, 6  # A round has one mass.
_HALVINGS = 60
_DRAWS = 4
_WEAK = 1e-12  # of the prior's precision, for a fit to the data alone
_NEGLIGIBLE = 6.0  # nats of evidence
_LEAST_LOG_SCALE = -3.0


class _Fit(NamedTuple):
    """Each is of one chain: [1, ...]."""

    mode: Tensor  # w
    position: Tensor  # holds the latent scales
    precision: Tensor  # of the Gaussian that stands in for the prior of w
    root: Root


def start_near_modes(model: LinearModel, position: Tensor, temperature: float) -> None:
    """In place. A chain that is already as probable as such a draw stays where it is."""
    search, sites = _Search(model, temperature), model.run.bnn.sites.values()
    is_gaussian = all(type(site.prior) is priors.Gaussian for site in sites)
    fits = [search.fit(model.loc.unsqueeze(0), model.std**-2)]
    is_determined = len(model.x) >= 2 * model.x.shape[1]
    if is_determined and (model.run.bnn.likelihood_sites or not is_gaussian):
        free = search.fit(fits[0].mode, _WEAK * model.std**-2, is_fixed=True).mode
        fits.append(search.fit(free, search.adapt_prior(free, model.std**2)[1]))
    evidence = [search.evidence(fit) for fit in fits]
    # Under other priors, the approximation may be off by about a nat for each weight.
    least = max(evidence) - _NEGLIGIBLE - (0 if is_gaussian else model.size)
    fits = [fit for fit, value in zip(fits, evidence, strict=True) if value >= least]
    starts = torch.empty_like(position)
    for place, fit in enumerate(fits):
        if count := len(starts[place :: len(fits)]):
            starts[place :: len(fits)] = search.positions(fit, search.draws(fit, count))
    new, old = search.log_joint(starts), search.log_joint(position)
    stays = (old - new).abs() < 4 * temperature * (1 + math.sqrt(position.shape[1]))
    position.copy_(torch.where((stays | ~new.isfinite()).unsqueeze(1), position, starts))


class _Search:
    def __init__(self, model: LinearModel, temperature: float) -> None:
        self._model, self._temperature = model, temperature
        self._is_net = torch.arange(len(model.entries), device=model.x.device) < model.size

    def fit(self, w: Tensor, precision: Tensor, is_fixed: bool = False) -> _Fit:
        """Newton's method for W. The noise and the prior follow by expectation-maximisation,
        since their joint mode with W would be a perfect fit, or no fit at all.
        """
        model, position = self._model, w.new_zeros(1, self._model.run.layout.size)
        w = self._noise_step(w, w)
        for _ in range(_ROUNDS_DENSE if model.is_dense else _ROUNDS_KRONECKER):
            (curvature := Curvature(model)).observe(w, model.std**2)
            root = curvature.matrix(precision).root()
            w, gain = self._ascend(w, precision, root)
            found = _Fit(w, position, precision, root)
            draws = self.draws(found, _DRAWS)
            w = self._noise_step(w, draws)
            if not is_fixed:
                position, precision = self.adapt_prior(w, (draws - w).square().mean(0))
            is_still = bool(((w - found.mode).abs() < len(model.x) ** -0.5).all())
            if is_still and gain < 0.05 * self._temperature * model.size:
                break
        return found._replace(mode=w, position=position)

    def adapt_prior(self, w: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """A position with latent scales that suit such weights, and the precision of w there."""
        model, layout = self._model, self._model.run.layout
        squares = (w[0] - model.loc).square() + variance
        position, sizes = w.new_zeros(2, layout.size)
        sizes[model.entries] = (squares.log() / 2 - model.std.log()).clamp(min=_LEAST_LOG_SCALE)
        for name, site in model.run.bnn.sites.items():
            left = layout.views(sizes)[name]  # The log of each size, less the scales so far.
            for place, u in enumerate(site.log_scales(layout.views(position)), 1):
                share = u.numel() / site.size
                if place < len(site.scales):
                    u.copy_(left.sum_to_size(u.shape) * share)
                else:
                    u.copy_(((2 * left).exp().sum_to_size(u.shape) * share).log() / 2)
                left -= u
        [factors] = model.factors(position := position.unsqueeze(0))
        return position, model.prior_precision(squares / factors**2) / factors**2

    def draws(self, fit: _Fit, count: int) -> Tensor:
        """Each is drawn in towards the mode, where the density falls faster than a Gaussian."""
        noise = self._model.run.randn(count, fit.mode.shape[1]) * math.sqrt(self._temperature)
        steps, most = fit.root.times(noise), noise.square().sum(1) + 2 * self._temperature
        top = self._objective(fit.mode, fit.precision)
        for _ in range(_HALVINGS):
            is_near = top - self._objective(fit.mode + steps, fit.precision) <= most
            if is_near.all():
                break
            steps = torch.where(is_near.unsqueeze(1), steps, 0.7 * steps)
        return fit.mode + steps

    def positions(self, fit: _Fit, w: Tensor) -> Tensor:
        model = self._model
        z = model.loc + (w - model.loc) / model.factors(fit.position)
        return fit.position.expand(len(w), -1).index_copy(1, model.entries, z)

    def log_joint(self, position: Tensor) -> Tensor:
        model, run = self._model, self._model.run
        prior = noncentred_log_prior(run.bnn.sites, run.layout.views(position))
        return model.log_likelihood(model.weights(position)) + prior

    def evidence(self, fit: _Fit) -> float:
        """The log of the mode's mass, up to a constant."""
        volume = fit.root.log_determinant() - self._model.factors(fit.position).log().sum()
        value = self.log_joint(self.positions(fit, fit.mode)) / self._temperature + volume
        return float(value.nan_to_num(-math.inf))

    def _objective(self, w: Tensor, precision: Tensor) -> Tensor:
        model = self._model
        return model.log_likelihood(w) - (w - model.loc).square() @ precision / 2

    def _ascend(self, w: Tensor, precision: Tensor, root: Root) -> tuple[Tensor, float]:
        """Conjugate gradients under the mass, whose first step is Newton's. Also the gain."""
        model, size = self._model, 1.0
        value = first = float(self._objective(w, precision))
        direction, earlier = torch.zeros_like(w), torch.ones_like(w)
        for _ in range(_STEPS_PER_ROUND):
            gradient = model.with_gradient(w)[1] - precision * (w - model.loc)
            slope = root.transposed_times(gradient * self._is_net)
            if not slope.square().sum() > 0.01 * self._temperature:
                break
            kept = ((slope * (slope - earlier)).sum() / earlier.square().sum()).clamp(min=0)
            direction, earlier = slope + kept * direction, slope
            if (direction * slope).sum() <= 0:
                direction = slope
            step, size = root.times(direction), min(1.0, 2 * size)
            for _ in range(_HALVINGS):
                if (trial := float(self._objective(w + size * step, precision))) > value:
                    w, value = w + size * step, trial
                    break
                size /= 2
            else:
                break
        return w, value - first

    def _noise_step(self, w: Tensor, draws: Tensor) -> Tensor:
        """Towards the likelihood's own sites that suit `draws`. For normal noise it is exact."""
        model, own = self._model, slice(self._model.size, None)
        if not model.run.bnn.likelihood_sites:
            return w
        draws, precision = draws.where(self._is_net, w), model.std**-2 * ~self._is_net
        slope, curvature = (each.mean(0) for each in own_derivatives(model, draws))
        slope = slope - (precision * (w[0] - model.loc))[own]
        ratio = 1 - 2 * slope / (curvature.clamp(min=0) + precision[own])
        step, value = torch.zeros_like(w), self._objective(draws, precision).mean()
        step[0, own] = -ratio.nan_to_num(1.0).clamp(1e-12, 1e12).log() / 2
        for _ in range(_HALVINGS):
            if self._objective(draws + step, precision).mean() >= value:
                return w + step
            step /= 2
        return w
