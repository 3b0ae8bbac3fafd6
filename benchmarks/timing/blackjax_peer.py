"""BlackJAX's SGHMC dynamics for dense nets, with a whole epoch of all chains under one `jit`.

`blackjax.sghmc` takes several gradients of one batch per step and drops the momentum after it. Its
integrator is used directly here, so that a step is one gradient, as it is for the others.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from blackjax.sgmcmc import diffusions, gradients
from blackjax.util import generate_gaussian_noise
from torch import nn

from timing import stepping
from timing.problems import BATCH, DF, Pair, Problem, Weights
from timing.turns import Result, Turns

_ACTIVATIONS = {nn.ReLU: jax.nn.relu, nn.Tanh: jnp.tanh, nn.Flatten: jnp.ravel}

Tree = dict[str, jax.Array]


class SGHMC:
    def __init__(self, problem: Problem, *, vmap: bool) -> None:
        self.chains, self.steps, self._problem = problem.chains, problem.per_epoch, problem
        self._estimate = gradients.grad_estimator(
            self._log_prior, self._log_likelihood, problem.rows
        )
        self._data = _batch_to_jax(problem.data)
        self._shuffler = np.random.default_rng(0)  # far faster than XLA's, which sorts
        self._rows = np.tile(np.arange(problem.rows), (self.chains, 1))
        position = {n: jnp.stack([w] * self.chains) for n, w in _to_jax(problem.start()).items()}
        first, second = jax.random.split(jax.random.key(0))
        momentum = generate_gaussian_noise(first, position)
        self._state = position, momentum, jax.random.split(second, self.chains)

        def all_chains(state: Any, rows: jax.Array, data: Any) -> Any:
            epoch = partial(self._epoch, data)
            return jax.vmap(epoch)((state, rows)) if vmap else jax.lax.map(epoch, (state, rows))

        jitted = jax.jit(all_chains, donate_argnums=0)
        self._run = jitted.lower(self._state, self._order(), self._data).compile()

    def advance(self) -> None:
        self._state = jax.block_until_ready(self._run(self._state, self._order(), self._data))

    def weights(self) -> Weights:
        position = self._state[0].items()
        return {n: torch.tensor(np.asarray(w.mT if w.ndim == 3 else w)) for n, w in position}

    def gradient(self, weights: Weights, batch: Pair) -> Weights:
        tree = jax.jit(self._estimate)(_to_jax(weights), _batch_to_jax(batch))
        return {name: torch.tensor(np.asarray(part).T) for name, part in tree.items()}

    def _order(self) -> np.ndarray:
        rows = self._shuffler.permuted(self._rows, axis=1)
        return rows.astype(np.int32).reshape(self.chains, -1, BATCH)

    def _epoch(self, data: Any, chain: Any) -> Any:
        (position, momentum, key), order = chain
        step_size = self._problem.step_size
        integrate = diffusions.sghmc(alpha=self._problem.friction)

        def step(state: Any, given: Any) -> Any:
            key, rows = given
            batch = tuple(part.at[rows].get(mode="promise_in_bounds") for part in data)
            # At the old position, the gradient would make the step unstable at any useful size.
            moved = jax.tree.map(lambda w, m: w + step_size * m, *state)
            return integrate(key, *state, self._estimate(moved, batch), step_size), None

        keys = jax.random.split(key, self.steps + 1)
        (position, momentum), _ = jax.lax.scan(step, (position, momentum), (keys[1:], order))
        return position, momentum, keys[0]

    def _log_prior(self, weights: Tree) -> jax.Array:
        penalty = sum(
            jnp.log1p((weights[name] - centre) ** 2 / (DF * scale**2)).sum()
            for name, (centre, scale) in self._problem.prior.items()
        )
        return -(DF + 1) / 2 * penalty

    def _log_likelihood(self, weights: Tree, row: Any) -> jax.Array:
        x, y = row
        for name, layer in self._problem.net.named_children():
            if isinstance(layer, nn.Linear):
                x = x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]
            else:
                x = _ACTIVATIONS[type(layer)](x)
        return (jax.nn.log_softmax(x) * jax.nn.one_hot(y, len(x))).sum()


def _to_jax(weights: Weights) -> Tree:
    """Matrices become [inputs, outputs], as in Flax."""
    return {name: jnp.array(weight.numpy().T) for name, weight in weights.items()}


def _batch_to_jax(batch: Pair) -> tuple[jax.Array, jax.Array]:
    return jnp.asarray(batch[0].numpy()), jnp.asarray(batch[1].int().numpy())


def time_sghmc(problem: Problem, turns: Turns, *, vmap: bool) -> Result:
    return stepping.time_steps(lambda: SGHMC(problem, vmap=vmap), turns)


def sample(problem: Problem, turns: Turns, *, draws: int, epochs_apart: int, vmap: bool) -> Result:
    return stepping.sample(lambda: SGHMC(problem, vmap=vmap), problem, turns, draws, epochs_apart)
