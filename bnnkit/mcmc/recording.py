"""What is measured at each draw, so that a run can be judged without its training data."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from bnnkit.mcmc.samplers.base import Sampler
from bnnkit.mcmc.target import Target, in_groups

_FEWEST_FOR_CONTROL = 20
_PROFILE_BINS = 10


@dataclass
class RecordsState:
    columns: dict[str, list[Tensor]] = field(default_factory=dict)
    cycle_values: list[Tensor] = field(default_factory=list)


class DrawRecords:
    """Keeps one record, {name: [chains, ...]}, per draw."""

    def __init__(self, target: Target) -> None:
        self._run, self._target, self.state = target.run, target, RecordsState()
        centres = {name: s.loc.expand(s.shape) for name, s in target.run.bnn.sites.items()}
        self._centre = target.run.layout.flatten(centres)

    def record(self, sampler: Sampler) -> Tensor:
        """Measure every chain. Returns their potentials."""
        layout, position = self._run.layout, self._target.position
        log_likelihood, log_prior, gradient = self._target.evaluate()
        total = position.sum(0) - len(position) * self._centre

        def per_tensor(position: Tensor, gradient: Tensor) -> Tensor:
            deviation = position - self._centre
            others = (total - deviation) / max(1, len(log_prior) - 1)
            return torch.stack([layout.means(-w * gradient) for w in (deviation, others)], dim=1)

        virial, control = in_groups(per_tensor, position, gradient).unbind(1)
        record = {
            "log_likelihood": log_likelihood,
            "log_prior": log_prior,
            "potential": -log_likelihood - log_prior,
            "virial": virial,
            "control": control,
        }
        for name, value in (record | sampler.diagnostics(gradient)).items():
            self.state.columns.setdefault(name, []).append(value)
        return record["potential"]

    def follow(self, values: Tensor) -> None:
        """Take the batches' log-likelihoods, as [steps, chains], in a cycle that gives draws."""
        self.state.cycle_values.append(values)

    def end_cycle(self, draws: int) -> None:
        """Give the cycle's draws the mean log-likelihood of all rows in each part of it."""
        if self.state.cycle_values:
            values, self.state.cycle_values = torch.cat(self.state.cycle_values), []
            epochs = values.double().unflatten(0, (-1, self._run.batches.per_epoch)).sum(1)
            parts = epochs.tensor_split(min(_PROFILE_BINS, len(epochs)))
            profile = torch.stack([part.mean(0) for part in parts], dim=1)
            self.state.columns.setdefault("cycle_log_likelihood", []).extend([profile] * draws)

    def stats(self, draws: int) -> dict[str, Tensor]:
        """{name: [chains, draws]}, with one more dimension for the sites in the temperatures."""
        stats = {name: torch.stack(c[:draws], 1).cpu() for name, c in self.state.columns.items()}
        temperature = _controlled(stats.pop("virial"), stats.pop("control"))
        return stats | {"configurational_temperature": temperature}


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
