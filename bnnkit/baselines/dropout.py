"""MC dropout: trained weights that predict with dropout left on."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from bnnkit.baselines.masks import FixedMasks
from bnnkit.baselines.training import Ensemble
from bnnkit.checks import listed
from bnnkit.data.inputs import Inputs, Nodes, map_inputs
from bnnkit.errors import warn
from bnnkit.model import BNN
from bnnkit.model.instances import copy_of
from bnnkit.model.layers import dropout_rates
from bnnkit.model.watcher import Call, Watcher
from bnnkit.posterior.base import Draw, Posterior
from bnnkit.posterior.batched_nets import net_tensors
from bnnkit.posterior.prediction import Prediction
from bnnkit.run.context import start_run
from bnnkit.run.residuals import site_modes
from bnnkit.runtime import seeded
from bnnkit.torch_internals import DROPOUTS

_DRAWS = 100
_ROWS_A_BATCH = 512
_ATTENTION = "scaled_dot_product_attention"


class MCDropout(Posterior):
    """Trained nets whose draws are their dropout masks (Gal and Ghahramani, 2016).

    The masks fall on activations, so `sample` and `to_module` give the trained weights as they are.

    Examples:
        >>> bk.mc_dropout(bk.lift(trained_net)).predict(x_test, seed=0)
    """

    kind = "mc_dropout"
    _mode = "dropout"
    single_fit = (
        "Dropout masks are independent draws around one fit, so they would pass R-hat however "
        "wrong the fit. Judge them by their scores on held-out data."
    )

    def __init__(self, nets: Ensemble, rates: dict[str, float]) -> None:
        super().__init__(nets.bnn, "MC dropout", nets.settings | {"dropout": rates})
        self._nets = nets
        self.default_draws = -(-_DRAWS // nets.chains) * nets.chains  # as many for each member

    def describe(self) -> list[str]:
        rates = self.settings["dropout"]
        sizes = ", ".join(f"{rate:g}" for rate in sorted(set(rates.values())))
        members = self._nets.describe() if self._nets.chains > 1 else []
        return [f"dropout of {sizes} in {listed(rates)}", *members]

    @classmethod
    def restore(cls, bnn: BNN, tensors: dict[str, Tensor], header: dict[str, Any]) -> Self:
        # The file's own check runs the net in eval mode, where the rates do not show.
        stored, own = header["settings"]["dropout"], _rates(bnn)
        if bnn.schema.example is None:  # Without rows, the net's calls do not show either.
            own |= {name: rate for name, rate in stored.items() if name.endswith(")")}
        _check_same_rates(stored, own)
        return cls(Ensemble.restore(bnn, tensors, header), stored)

    def _state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return self._nets._state()

    def _draws(self, count: int, generator: torch.Generator) -> Iterator[Draw]:
        return self._nets._draws(count, generator)

    def _batched(self, draws: Draw, generator: torch.Generator) -> nn.Module:
        rates, layers = self.settings["dropout"], dict(self.bnn.net.named_modules())
        # Recurrent and attention layers draw their masks inside one call to torch.
        inner = [
            name
            for name in rates
            if name.startswith(_ATTENTION)
            or isinstance(layers.get(name), nn.RNNBase | nn.MultiheadAttention)
        ]
        problem = f"A predictor cannot fix the masks of the dropout inside {listed(inner)}"
        if len(inner) == len(rates):
            raise ValueError(f"{problem}, and the net has no other. Use predict.")
        if inner:
            warn(f"{problem}. It stays off, so the uncertainty is lower than that of predict.")
        reached = [rate for name, rate in rates.items() if name not in inner]
        return FixedMasks(self.bnn, net_tensors(self.bnn, draws), reached, generator)

    def _predict(self, x: Inputs, count: int, generator: torch.Generator, index: Any) -> Prediction:
        own = own_dropout(self.bnn, x)
        if own.out_of_reach:
            warn(
                f"The net's forward method applies {listed(map(str, own.out_of_reach))} in "
                "training mode, in a way that cannot be switched on alone. It stays off, so the "
                "uncertainty is too low. Use an nn.Dropout or nn.MultiheadAttention layer there."
            )
        with Switch(own.switchable) if own.switchable else nullcontext():
            prediction = super()._predict(x, count, generator, index)
        members = self._nets.chains
        same_member = prediction.draws[::members]
        if len(same_member) > 1 and all(torch.equal(same_member[0], d) for d in same_member):
            warn(
                "Dropout changed none of these outputs, so they carry no uncertainty about the "
                "weights. Check that the net's forward method calls its dropout layers."
            )
        return prediction


def mc_dropout(bnn: BNN | Ensemble, data: Any = None, *, seed: int | None = 0) -> MCDropout:
    """Predict with dropout on, and all else, BatchNorm included, in eval mode.

    It covers `nn.Dropout` and its kin, the dropout inside recurrent and attention layers, and calls
    such as `F.dropout(x, training=self.training)`.

    Args:
        bnn: A lifted net that was trained with dropout, or the result of `bk.train`.
        data: Rows that give the labels and columns, and inferred noise: the size of the net's
            residuals. Held-out rows give the more honest noise. A net whose only dropout is
            `F.dropout` needs them too, unless it comes from `bk.train`.
        seed: For a Dataset's random transforms. The masks follow the seed of `predict`.

    Examples:
        >>> posterior = bk.mc_dropout(bk.train(bnn, (x, y)))
        >>> posterior.predict(x_test, seed=0).epistemic
    """
    if not isinstance(bnn, BNN | Ensemble):
        raise TypeError(
            f"Expected a lifted model or the result of bk.train, got {type(bnn).__name__}. "
            "Pass bk.lift(net, ...)."
        )
    if isinstance(bnn, BNN) and bnn.likelihood_sites and data is None:
        raise ValueError(
            "The likelihood's noise is unknown, and the net's weights do not show it. Pass data, "
            "bk.mc_dropout(bnn, (x, y)), or lift the net with Gaussian(std=...)."
        )
    nets = (
        bnn
        if isinstance(bnn, Ensemble)
        else _as_trained(bnn.with_fixed_scales("MC dropout").adapted())
    )
    if data is not None:
        nets = _fitted_to(nets, data, seed)
    return MCDropout(nets, _checked(_rates(nets.bnn)))


def _as_trained(bnn: BNN) -> Ensemble:
    weights = {name: weight[None, None] for name, weight in bnn.net_weights().items()}
    return Ensemble.of_run(bnn, weights, "your own training", {})


def _fitted_to(nets: Ensemble, data: Any, seed: int | None) -> Ensemble:
    weights = dict(nets.weights)
    bnn = nets.bnn
    with start_run(bnn, data, batch_size=_ROWS_A_BATCH, seed=seed, device=bnn.device) as run:
        members = nets._draws(nets.chains, run.generator) if bnn.likelihood_sites else ()
        modes = [site_modes(run.bnn, run.batches, *draw) for draw in members]
    for name in bnn.likelihood_sites:
        weights[name] = torch.stack([mode[name] for mode in modes])[:, None]
    return Ensemble.of_run(run.bnn, weights, nets.method, nets.settings, statistics=nets.statistics)


def _rates(bnn: BNN) -> dict[str, float]:
    """Of the layers and, once the model has met data, of the calls that its `forward` makes."""
    rates = dropout_rates(bnn.net)
    if bnn.schema.example is not None:
        own = own_dropout(bnn, bnn.schema.example)
        rates |= {str(call): call.rate for call in own.always_on + own.switchable}
    return rates


def _checked(rates: Mapping[str, float]) -> dict[str, float]:
    if not rates:
        raise ValueError(
            "The net has no dropout layer, so all draws would be the same. If it calls "
            "F.dropout(x, training=self.training), pass rows so that the call can be found: "
            "bk.mc_dropout(bnn, (x, y)). Otherwise train it with nn.Dropout layers, or use "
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


class Dropout(NamedTuple):
    """A call in the net's own `forward`, such as F.dropout(x, p, training=self.training)."""

    function: str
    rate: float

    def __str__(self) -> str:
        return f"{self.function}(p={self.rate:g})"


class OwnDropout(NamedTuple):
    """The calls that act in training, by what becomes of them in eval mode.

    Training mode would switch them on, but with all else that the same `forward` does in training.
    """

    always_on: list[Dropout]
    switchable: list[Dropout]
    out_of_reach: list[Dropout]  # skipped, given a rate of 0, or like a call that is always off


class Switch(Watcher):
    """While it is active, `calls` act. It counts the dropout that it sees, as that was called."""

    def __init__(self, calls: Collection[Dropout] = ()) -> None:
        super().__init__(self._switch)
        self._calls = calls
        self.on: Counter[Dropout] = Counter()
        self.off: Counter[Dropout] = Counter()

    def _switch(self, call: Call) -> Any:
        if call.name == _ATTENTION:
            if rate := call.arguments("q", "k", "v", "mask", "dropout_p").get("dropout_p"):
                self.on[Dropout(call.name, float(rate))] += 1
        elif "dropout" in call.name and (named := call.arguments("input", "p", "train")).get("p"):
            seen = Dropout(call.name, float(named["p"]))
            flag = "training" if "training" in named else "train"
            (self.on if named[flag] else self.off)[seen] += 1
            if seen in self._calls:
                return call.function(**(named | {flag: True}))
        return call.run()


def own_dropout(bnn: BNN, x: Inputs) -> OwnDropout:
    """From a trial in each mode, on a copy, since training mode may change buffers."""
    net = copy_of(bnn.net)
    for layer in net.modules():
        if isinstance(layer, DROPOUTS):
            layer.forward = nn.Identity().forward
    # Twice the first row, because BatchNorm refuses to train on one.
    rows = bnn.conversion(x)(map_inputs(lambda tensor: tensor[[0, 0]], x))
    predicting, training = Switch(), Switch()
    for seen in (predicting, training):
        net.train(seen is training)
        inputs = map_inputs(torch.clone, rows.graph.tensors if isinstance(rows, Nodes) else rows)
        args, kwargs = ((), inputs) if isinstance(inputs, dict) else ((inputs,), {})
        # A net may need more than x to train, or refuse made-up rows. Its calls so far still count.
        with seeded(0, bnn.device), torch.no_grad(), seen, suppress(Exception):
            net(*args, **kwargs)
    switchable = [call for call in predicting.off if training.on[call] and not training.off[call]]
    reached = predicting.on + Counter({call: predicting.off[call] for call in switchable})
    return OwnDropout(list(predicting.on), switchable, list(training.on - reached))
