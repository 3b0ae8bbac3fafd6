"""A sampler that the package has never heard of."""

import math
from dataclasses import dataclass
from functools import partial

import pytest
import torch

import bnnkit as bk
from bnnkit.mcmc.samplers.base import Sampler
from tests.oracles import assert_gaussian, coefficients, linear_regression


@dataclass
class MalaState:
    step_size: float = 0.01
    acceptance: torch.Tensor | None = None


class Mala(Sampler):
    """The Metropolis-adjusted Langevin algorithm. It has no momentum."""

    def __init__(self, target, plan):
        super().__init__(target, plan)
        self.state = MalaState()

    def advance(self, block):
        target, h, values = self.target, self.state.step_size, []
        position, now = target.position, target.evaluate()
        for _ in block.steps:
            start, before = position.clone(), now
            momentum = target.run.randn(*position.shape)
            half = momentum + h / 2 * before.gradient
            position += h * half
            now = target.evaluate()
            gain = now.log_likelihood + now.log_prior - before.log_likelihood - before.log_prior
            gain += (momentum.square() - (half + h / 2 * now.gradient).square()).sum(1) / 2
            self.state.acceptance = gain.exp().clamp(max=1)
            uniform = torch.rand(len(position), generator=target.run.generator)
            rejected = uniform >= self.state.acceptance
            for new, old in zip((position, *now), (start, *before), strict=True):
                new[rejected] = old[rejected]
            values.append(now.log_likelihood)
        return torch.stack(values)

    def adapt(self, block):
        if block.steps[-1].burning_in:
            self.state.step_size *= math.exp(self.state.acceptance.mean() - 0.6)

    def diagnostics(self, gradient):
        return {"acceptance": self.state.acceptance}

    def settings(self):
        return {"step_size": self.state.step_size}


def sample(bnn, data, cycles, **options):
    schedule = bk.schedules.Cyclical(cycles, 40, burn_in=4)
    options = {"chains": 16, "seed": 0, "progress": False, "sampler": Mala} | options
    return bk.sgmcmc(bnn.float(), data, schedule=schedule, **options)


def test_it_gets_the_posterior_predictions_and_a_report():
    bnn, (x, y), mean, covariance = linear_regression(targets=1)
    samples = sample(bnn, (x, y), 34)
    assert_gaussian(coefficients(samples.weights), mean, covariance, most_error=0.4)
    assert samples.settings["sampler"] == "mala"
    assert samples.settings["step_size"] > 0.01
    assert "kinetic_temperature" not in samples.stats
    assert samples.predict(x).mean.shape == y.shape
    assert bk.diagnose(samples, (x, y)).verdict == "converged"


def test_it_gets_checkpoints(tmp_path):
    path = tmp_path / "run.safetensors"
    run = partial(sample, *linear_regression(targets=1)[:2])
    run(5, checkpoint=path)
    resumed, whole = run(7, checkpoint=path), run(7)
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
    with pytest.raises(ValueError, match="sampler is"):
        run(7, checkpoint=path, sampler="langevin")
