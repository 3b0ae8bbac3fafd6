"""MC dropout: trained weights that predict with dropout left on."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from bnnkit.baselines.training import Ensemble
from bnnkit.checks import listed
from bnnkit.data.inputs import Inputs
from bnnkit.engine.residuals import best_log_noise
from bnnkit.engine.run import start_run
from bnnkit.model import BNN
from bnnkit.model.bnn import NOISE
from bnnkit.model.layers import dropout_rates
from bnnkit.posterior.base import Draw, Posterior
from bnnkit.posterior.prediction import Prediction

_DRAWS = 100
_ROWS_A_BATCH = 512


class MCDropout(Posterior):
    """Trained nets whose draws are their dropout masks (Gal and Ghahramani, 2016).

    The masks fall on activations, so `sample` and `to_module` give the trained weights as they are.

    Example:
        >>> bk.mc_dropout(bk.lift(trained_net)).predict(x_test, seed=0)
    """

    kind = "mc_dropout"
    single_fit = (
        "Dropout masks are independent draws around one fit, so they would pass R̂ however wrong "
        "the fit. Judge them by their scores on held-out data."
    )

    def __init__(self, nets: Ensemble) -> None:
        rates = dropout_rates(nets.bnn.net)
        super().__init__(nets.bnn, "MC dropout", nets.settings | {"dropout": _checked(rates)})
        self._nets = nets
        self.default_draws = -(-_DRAWS // nets.chains) * nets.chains  # as many for each member

    def describe(self) -> list[str]:
        rates = self.settings["dropout"]
        sizes = ", ".join(f"{rate:g}" for rate in sorted(set(rates.values())))
        members = self._nets.describe() if self._nets.chains > 1 else []
        return [f"dropout of {sizes} in {listed(rates)}", *members]

    @classmethod
    def restore(
        cls,
        bnn: BNN,
        method: str,
        settings: dict[str, Any],
        tensors: dict[str, Tensor],
        state: dict[str, Any],
    ) -> Self:
        # The file's own check runs the net in eval mode, where the rates do not show.
        _check_same_rates(settings["dropout"], dropout_rates(bnn.net))
        return cls(Ensemble.restore(bnn, method, settings, tensors, state))

    def _state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return self._nets._state()

    def _draws(self, count: int, generator: torch.Generator) -> Iterator[Draw]:
        return self._nets._draws(count, generator)

    def _run(self, draw: Draw, x: Inputs) -> Tensor:
        return self.bnn.network(draw.weights, x, "dropout", draw.statistics)

    def _predict(self, x: Inputs, count: int, generator: torch.Generator, index: Any) -> Prediction:
        prediction = super()._predict(x, count, generator, index)
        members = self._nets.chains
        same_member = prediction.draws[::members]
        if len(same_member) > 1 and all(torch.equal(same_member[0], d) for d in same_member):
            warnings.warn(
                "Dropout changed none of these outputs, so they carry no uncertainty about the "
                "weights. Check that the net's forward method calls its dropout layers.",
                stacklevel=3,
            )
        return prediction


def mc_dropout(bnn: BNN | Ensemble, data: Any = None) -> MCDropout:
    """Predict with dropout on, and all else, BatchNorm included, in eval mode.

    It covers `nn.Dropout` and its kin, and the dropout inside recurrent and attention layers.

    Args:
        bnn: A lifted net that was trained with dropout, or the result of `bk.train`.
        data: Rows that give the labels and columns, and inferred noise: the size of the net's
            residuals. Held-out rows give the more honest noise.

    Example:
        >>> posterior = bk.mc_dropout(bk.train(bnn, (x, y)))
        >>> posterior.predict(x_test, seed=0).epistemic
    """
    if not isinstance(bnn, BNN | Ensemble):
        raise TypeError(
            f"Expected a lifted model or the result of bk.train, got {type(bnn).__name__}. "
            "Pass bk.lift(net, ...)."
        )
    _checked(dropout_rates(bnn.net if isinstance(bnn, BNN) else bnn.bnn.net))
    if isinstance(bnn, BNN) and NOISE in bnn.sites and data is None:
        raise ValueError(
            "The likelihood's noise is unknown, and the net's weights do not show it. Pass data, "
            "bk.mc_dropout(bnn, (x, y)), or lift the net with Gaussian(std=...)."
        )
    nets = bnn if isinstance(bnn, Ensemble) else _as_trained(bnn.adapted())
    return MCDropout(nets if data is None else _fitted_to(nets, data))


def _as_trained(bnn: BNN) -> Ensemble:
    weights = {name: weight[None, None] for name, weight in bnn.net_weights().items()}
    return Ensemble.of_run(bnn, weights, "your own training", {})


def _fitted_to(nets: Ensemble, data: Any) -> Ensemble:
    weights = dict(nets.weights)
    with start_run(nets.bnn, data, batch_size=_ROWS_A_BATCH, seed=0, device=nets.bnn.device) as run:
        if NOISE in weights:
            members = nets._draws(nets.chains, run.generator)
            weights[NOISE] = torch.stack([best_log_noise(run, *draw) for draw in members])[:, None]
    return Ensemble.of_run(run.bnn, weights, nets.method, nets.settings, statistics=nets.statistics)


def _checked(rates: Mapping[str, float]) -> dict[str, float]:
    if not rates:
        raise ValueError(
            "The net has no dropout layer, so all draws would be the same. Train it with "
            "nn.Dropout layers (calls of F.dropout cannot be switched on), or use "
            "bk.guides.laplace or bk.swag, which need none."
        )
    if not any(rates.values()):
        raise ValueError(
            f"The dropout in {listed(rates)} has p=0, so all draws would be the same. Train the "
            "net with a rate above 0, or use bk.guides.laplace or bk.swag, which need none."
        )
    return {name: rate for name, rate in rates.items() if rate}


def _check_same_rates(stored: Mapping[str, float], own: Mapping[str, float]) -> None:
    differences = [
        f"{name} has {stored.get(name, 0):g} in the file and {own.get(name, 0):g} in the net"
        for name in {**stored, **own}
        if stored.get(name, 0) != own.get(name, 0)
    ]
    if differences:
        raise ValueError(
            f"The file is of a net with other dropout: {listed(differences)}. "
            "Pass a net with the rates that it was trained with."
        )
