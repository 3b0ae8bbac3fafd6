"""Pyro's SVI, a plain SGD step, and a step's matrix products with nothing around them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal, init_to_value
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from timing.problems import BATCH, DF, MOMENTUM, Problem
from timing.stepping import time_steps
from timing.turns import Result, Turns

Product = Callable[[], Any]


class PyroSVI:
    """A model written by hand, so that none of bnnkit's checks are charged to Pyro."""

    chains = steps = 1

    def __init__(self, problem: Problem) -> None:
        pyro.enable_validation(False)
        start = problem.start()
        priors = {
            name: dist.StudentT(DF, centre, scale).expand(start[name].shape).to_event()
            for name, (centre, scale) in problem.prior.items()
        }

        def model(x: Tensor, y: Tensor) -> None:
            weights = {name: pyro.sample(name, prior) for name, prior in priors.items()}
            logits = torch.func.functional_call(problem.net, weights, x)
            with pyro.plate("rows", BATCH), pyro.poutine.scale(scale=problem.per_epoch):
                pyro.sample("obs", dist.Categorical(logits=logits), obs=y)

        guide = AutoNormal(model, init_loc_fn=init_to_value(values=start), init_scale=0.01)
        optimiser = pyro.optim.Adam({"lr": 1e-3})
        self._svi = pyro.infer.SVI(model, guide, optimiser, pyro.infer.Trace_ELBO())
        self._batches = problem.batches()

    def advance(self) -> None:
        self._svi.step(*next(self._batches))


class SGD:
    chains = steps = 1

    def __init__(self, problem: Problem) -> None:
        self._net, self._batches = problem.net, problem.batches()
        self._optimiser = torch.optim.SGD(self._net.parameters(), problem.lr, momentum=MOMENTUM)

    def advance(self) -> None:
        x, y = next(self._batches)
        self._optimiser.zero_grad()
        cross_entropy(self._net(x), y).backward()
        self._optimiser.step()


class Products:
    """Each layer's output, weight gradient and (but for the first) input gradient."""

    steps = 1

    def __init__(self, problem: Problem) -> None:
        has_convolutions = any(isinstance(layer, nn.Conv2d) for layer in problem.net.modules())
        self.chains = 1 if has_convolutions else problem.chains
        self._products: list[Product] = []
        for layer in problem.net.modules():
            layer.register_forward_hook(self._note)
        with torch.no_grad():
            problem.net(problem.data[0][:BATCH])

    def advance(self) -> None:
        for product in self._products:
            product()

    def _note(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        is_first = not self._products
        if isinstance(layer, nn.Linear):
            x, w, y = (torch.stack([t] * self.chains) for t in (inputs[0], layer.weight, output))
            pairs = [(x, w.mT), (y.mT, x)] + ([] if is_first else [(y, w)])
            self._products += [partial(torch.bmm, a, b, out=a @ b) for a, b in pairs]
        elif isinstance(layer, nn.Conv2d):
            tensors = (inputs[0], layer.weight, output)
            x, w, y = (t.clone(memory_format=torch.channels_last) for t in tensors)
            form = (None, layer.stride, layer.padding, layer.dilation, False, (0, 0), layer.groups)
            wanted = (not is_first, True, False)
            self._products += [
                partial(torch.convolution, x, w, *form),
                partial(torch.ops.aten.convolution_backward, y, x, w, *form, wanted),
            ]


def time_pyro(problem: Problem, turns: Turns) -> Result:
    return time_steps(lambda: PyroSVI(problem), turns)


def time_sgd(problem: Problem, turns: Turns) -> Result:
    return time_steps(lambda: SGD(problem), turns)


def time_products(problem: Problem, turns: Turns) -> Result:
    return time_steps(lambda: Products(problem), turns)
