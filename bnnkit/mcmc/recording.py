"""What is measured at each draw, so that a run can be judged without its training data."""

import torch
from torch import Tensor

from bnnkit.engine.run import Run
from bnnkit.mcmc.integrator import Langevin

_FEWEST_FOR_CONTROL = 20


class Recorder:
    def __init__(self, run: Run, chains: Langevin) -> None:
        self._run, self._chains = run, chains
        sites = run.bnn.sites.items()
        self._centre = run.layout.flatten({name: s.loc.expand(s.shape) for name, s in sites})
        self._records: list[dict[str, Tensor]] = []

    def record(self) -> Tensor:
        """Measure every chain over one whole epoch, and return the potentials."""
        run, position = self._run, self._chains.position
        gradient = torch.zeros_like(position)
        log_likelihood = position.new_zeros(len(position), dtype=torch.float64)
        for batch in run.batches.epoch(len(position)):
            share = batch.y.shape[1] / run.num_rows
            log_likelihood += self._chains.add_gradient(gradient, batch, share)
        log_prior = run.bnn.log_prior(run.layout.views(position)).double()
        deviation = position - self._centre
        others = (deviation.sum(0) - deviation) / max(1, len(position) - 1)
        self._records.append(
            {
                "log_likelihood": log_likelihood,
                "log_prior": log_prior,
                "potential": -log_likelihood - log_prior,
                "kinetic_temperature": run.layout.means(
                    self._chains.whitened_momentum(gradient).square()
                ),
                "virial": -run.layout.means(deviation * gradient),
                "control": -run.layout.means(others * gradient),
            }
        )
        return self._records[-1]["potential"]

    def stats(self) -> dict[str, Tensor]:
        """{name: [chains, draws]}, with one more dimension for the sites in the temperatures."""
        stats = {
            name: torch.stack([record[name] for record in self._records], dim=1).cpu()
            for name in self._records[0]
        }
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
