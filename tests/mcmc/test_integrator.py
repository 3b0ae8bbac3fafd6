import itertools
import math

import pytest
import torch

from bnnkit.layout import Layout
from bnnkit.mcmc.integrator import Integrator

CHAINS = 40_000  # One draw from each, so the draws are independent.


def on_a_gaussian(position, precision):
    def add_gradient(out, batch, alpha):
        return out.add_(position, alpha=-alpha * precision)

    layout, generator = Layout({"w": torch.Size([1])}), torch.Generator().manual_seed(0)
    return Integrator(position, layout, add_gradient, itertools.repeat(None), generator)


@pytest.mark.parametrize("temperature", [1.0, 0.1])
@pytest.mark.parametrize(("decay", "refresh"), [(0.0, 1), (0.8, 1), (0.9, 4)])
@pytest.mark.parametrize(("h", "mass"), [(0.3, 1.0), (1.2, 4.0)])
def test_stationary_law_is_the_known_one(temperature, decay, refresh, h, mass):
    precision = 2.0
    chains = on_a_gaussian(torch.zeros(CHAINS, 1), precision)
    chains.redraw(0.0, torch.tensor([mass]))
    chains.advance([h] * 150, temperature, decay, refresh)
    variance = temperature / (precision * (1 - h**2 * precision / mass / 4))
    momentum = chains.whitened_momentum(-precision * chains.position)
    # Var z² = 2. Four standard errors are 2.8%, against a step-size bias of 5% and 22%.
    tolerance = 4 * math.sqrt(2 / CHAINS)
    assert chains.position.square().mean() == pytest.approx(variance, rel=tolerance)
    assert momentum.square().mean() == pytest.approx(temperature, rel=tolerance)


def test_without_noise_it_is_sgd_with_momentum():
    h, decay = 0.1, 0.9
    chains = on_a_gaussian(torch.ones(1, 1, dtype=torch.float64), 2.0)
    chains.state.momentum -= h  # makes the opening half kick a whole one, as in SGD's first step
    weight = torch.ones(1, dtype=torch.float64, requires_grad=True)
    sgd = torch.optim.SGD([weight], lr=h**2 * (1 + decay) / 2, momentum=decay)
    for _ in range(30):
        chains.advance([h], 0.0, decay)
        weight.grad = 2.0 * weight.detach()
        sgd.step()
    assert chains.position.item() == pytest.approx(weight.item(), rel=1e-10)
