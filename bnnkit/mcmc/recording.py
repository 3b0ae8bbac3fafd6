"""What is measured at each draw, so that a run can be judged without its training data."""

import itertools

import torch
from torch import Tensor

from bnnkit.engine.run import Run
from bnnkit.mcmc.integrator import Langevin

_FEWEST_FOR_CONTROL = 20
_NOISE_DIRECTIONS = 4


def evaluate_fully(run: Run, chains: Langevin) -> tuple[Tensor, Tensor, Tensor]:
    """Each chain's log-likelihood, log-prior and the gradient of their sum, over a whole epoch."""
    position = chains.position
    gradient = torch.zeros_like(position)
    log_likelihood = position.new_zeros(len(position), dtype=torch.float64)
    for batch in run.batches.epoch(len(position)):
        log_likelihood += chains.add_gradient(gradient, batch, batch.y.shape[1] / run.num_rows)
    return log_likelihood, run.bnn.log_prior(run.layout.views(position)).double(), gradient


class Recorder:
    """Keeps one record, {name: [chains, ...]}, per draw."""

    def __init__(self, run: Run, chains: Langevin) -> None:
        self._run, self._chains = run, chains
        sites = run.bnn.sites.items()
        self._centre = run.layout.flatten({name: s.loc.expand(s.shape) for name, s in sites})
        self.records: list[dict[str, Tensor]] = []

    def record(self) -> dict[str, Tensor]:
        """Measure every chain. The caller may add to the record."""
        layout, position = self._run.layout, self._chains.position
        log_likelihood, log_prior, gradient = evaluate_fully(self._run, self._chains)
        momentum = self._chains.whitened_momentum(gradient)
        deviation = position - self._centre
        others = (deviation.sum(0) - deviation) / max(1, len(position) - 1)
        record = {
            "log_likelihood": log_likelihood,
            "log_prior": log_prior,
            "potential": -log_likelihood - log_prior,
            "kinetic_temperature": layout.means(momentum.square()),
            "virial": -layout.means(deviation * gradient),
            "control": -layout.means(others * gradient),
        }
        if self._run.batches.per_epoch > 1:
            record["minibatch_temperature"] = self._along_noise(momentum, gradient)
        self.records.append(record)
        return record

    def stats(self) -> dict[str, Tensor]:
        """{name: [chains, draws]}, with one more dimension for the sites in the temperatures."""
        stats = {
            name: torch.stack([record[name] for record in self.records], dim=1).cpu()
            for name in self.records[0]
        }
        temperature = _controlled(stats.pop("virial"), stats.pop("control"))
        return stats | {"configurational_temperature": temperature}

    def _along_noise(self, momentum: Tensor, gradient: Tensor) -> Tensor:
        """The kinetic temperature along the errors of fresh minibatch gradients.

        Those few directions decide the predictions and take nearly all of the noise's heat, which
        a mean over all weights hides.
        """
        readings = []
        for batch in itertools.islice(self._run.batches.endless(len(momentum)), _NOISE_DIRECTIONS):
            error = -gradient
            self._chains.add_gradient(error, batch, 1.0)
            error /= self._chains.root_mass
            reading = (momentum * error).sum(1).square() / error.square().sum(1)
            readings.append(torch.where(reading.isfinite(), reading, momentum.square().mean(1)))
        return torch.stack(readings).mean(0)


def _controlled(virial: Tensor, control: Tensor) -> Tensor:
    """The configurational temperature, with most of its noise removed.

    (w - c)' ∇U / d has mean T for any c that is independent of w, and the least noise when c is
    near w. The mean of the other chains is such a c, and a regression says how much of it to use.
    """
    if virial[..., 0].numel() < _FEWEST_FOR_CONTROL:
        return virial
    centred = (control - control.mean((0, 1))).double()
    slope = (centred * virial).sum((0, 1)) / centred.square().sum((0, 1))
    return virial - slope.nan_to_num(0.0).clamp(0, 1).to(virial.dtype) * control
