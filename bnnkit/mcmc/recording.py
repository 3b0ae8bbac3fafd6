"""What is measured at each draw, so that a run can be judged without its training data."""

import itertools

import torch
from torch import Tensor

from bnnkit.mcmc.groups import in_groups
from bnnkit.mcmc.integrator import Langevin
from bnnkit.model.gains import independent_log_prior
from bnnkit.run.context import Run

_FEWEST_FOR_CONTROL = 20
_NOISE_DIRECTIONS = 4
_PROFILE_BINS = 10


def evaluate_fully(run: Run, chains: Langevin) -> tuple[Tensor, Tensor, Tensor]:
    """Each chain's log-likelihood, log-prior and the gradient of their sum, over a whole epoch."""
    position = chains.position
    gradient = torch.zeros_like(position)
    log_likelihood = position.new_zeros(len(position), dtype=torch.float64)
    for batch in run.batches.epoch(len(position)):
        log_likelihood += chains.add_gradient(gradient, batch, batch.y.shape[1] / run.num_rows)
    return log_likelihood, log_prior_at(run, position), gradient


def log_prior_at(run: Run, position: Tensor) -> Tensor:
    sites, views = run.bnn.sites, run.layout.views
    return in_groups(lambda few: independent_log_prior(sites, views(few)), position).double()


class Recorder:
    """Keeps one record, {name: [chains, ...]}, per draw."""

    SAVED = ("_columns", "_cycle_values")

    def __init__(self, run: Run, chains: Langevin) -> None:
        self._run, self._chains = run, chains
        sites = run.bnn.sites.items()
        self._centre = run.layout.flatten({name: s.loc.expand(s.shape) for name, s in sites})
        self._columns: dict[str, list[Tensor]] = {}
        self._cycle_values: list[Tensor] = []

    def add(self, name: str, value: Tensor) -> None:
        self._columns.setdefault(name, []).append(value)

    def record(self) -> dict[str, Tensor]:
        """Measure every chain. The caller may `add` more to this draw."""
        layout, position = self._run.layout, self._chains.position
        log_likelihood, log_prior, gradient = evaluate_fully(self._run, self._chains)
        momentum = self._chains.whitened_momentum(gradient)
        total = position.sum(0) - len(position) * self._centre

        def per_tensor(position: Tensor, momentum: Tensor, gradient: Tensor) -> Tensor:
            deviation = position - self._centre
            others = (total - deviation) / max(1, len(log_prior) - 1)
            terms = momentum.square(), -deviation * gradient, -others * gradient
            return torch.stack([layout.means(term) for term in terms], dim=1)

        kinetic, virial, control = in_groups(per_tensor, position, momentum, gradient).unbind(1)
        record = {
            "log_likelihood": log_likelihood,
            "log_prior": log_prior,
            "potential": -log_likelihood - log_prior,
            "kinetic_temperature": kinetic,
            "virial": virial,
            "control": control,
        }
        if self._run.batches.per_epoch > 1:
            record["minibatch_temperature"] = self._along_noise(momentum, gradient)
        for name, value in record.items():
            self.add(name, value)
        return record

    def follow(self, values: Tensor) -> None:
        """Take the batches' log-likelihoods, as [steps, chains], in a cycle that gives draws."""
        self._cycle_values.append(values)

    def end_cycle(self, draws: int) -> None:
        """Give the cycle's draws the mean log-likelihood of all rows in each part of it."""
        if self._cycle_values:
            values, self._cycle_values = torch.cat(self._cycle_values), []
            epochs = values.double().unflatten(0, (-1, self._run.batches.per_epoch)).sum(1)
            parts = epochs.tensor_split(min(_PROFILE_BINS, len(epochs)))
            profile = torch.stack([part.mean(0) for part in parts], dim=1)
            for _ in range(draws):
                self.add("cycle_log_likelihood", profile)

    def stats(self, draws: int) -> dict[str, Tensor]:
        """{name: [chains, draws]}, with one more dimension for the sites in the temperatures."""
        stats = {name: torch.stack(c[:draws], dim=1).cpu() for name, c in self._columns.items()}
        temperature = _controlled(stats.pop("virial"), stats.pop("control"))
        return stats | {"configurational_temperature": temperature}

    def _along_noise(self, momentum: Tensor, gradient: Tensor) -> Tensor:
        """The kinetic temperature along the errors of fresh minibatch gradients.

        Those few directions decide the predictions and take nearly all of the noise's heat, which
        a mean over all weights hides.
        """
        readings, error = [], torch.empty_like(gradient)
        overall = momentum.norm(dim=1).square() / momentum.shape[1]
        for batch in itertools.islice(self._run.batches.endless(len(momentum)), _NOISE_DIRECTIONS):
            self._chains.add_gradient(torch.neg(gradient, out=error), batch, 1.0)
            length = error.div_(self._chains.root_mass).norm(dim=1)
            reading = (error.mul_(momentum).sum(1) / length).square()
            readings.append(torch.where(reading.isfinite(), reading, overall))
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
