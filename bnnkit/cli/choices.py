"""What the names on the command line stand for."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import bnnkit as bk

PRIORS = {
    "auto": bk.priors.Auto,
    "gaussian": bk.priors.Gaussian,
    "laplace": bk.priors.Laplace,
    "student-t": bk.priors.StudentT,
    "matern": bk.priors.Matern,
    "horseshoe": bk.priors.Horseshoe,
}
DATA = ("digits", "mnist", "fashion-mnist", "cifar10", "wine")
SAMPLERS = ("auto", "langevin", "isokinetic")
NETS = ("fcnn", "cnn", "resnet20", "wide-resnet")

# Dense nets sized to the small sets.
_FCNN_OPTIONS: dict[str, dict[str, Any]] = {
    "digits": {"depth": 2},
    "wine": {"width": 20, "activation": "tanh"},
}
# Pixels in [0, 1] need a wider prior than He's scale, unless the prior infers its own.
GAINS = {"digits": 3.0}

_CYCLES = 24
_DROPOUT = 0.2


def load_data(name: str, root: str | None, download: bool) -> Any:
    if name == "digits":
        return bk.datasets.digits()
    return getattr(bk.datasets, name.replace("-", "_"))(root, download=download)


def net_builder(
    name: str, data: str, shape: tuple[int, ...], classes: int, method: str
) -> partial[Any]:
    options: dict[str, Any] = {"dropout": _DROPOUT} if method == "mc-dropout" else {}
    if name == "fcnn":
        options |= _FCNN_OPTIONS.get(data, {})
        return partial(bk.nets.fcnn, math.prod(shape), classes, **options)
    if len(shape) != 3:
        raise ValueError(f"--net {name} needs images, and {data} is a table. Use --net fcnn.")
    if name == "cnn":
        return partial(bk.nets.cnn, shape, classes, **options)
    if name == "resnet20" and options:
        raise ValueError("resnet20 has no dropout. Use --net wide-resnet with mc-dropout.")
    build = bk.nets.resnet20 if name == "resnet20" else bk.nets.wide_resnet
    return partial(build, classes, in_channels=shape[0], **options)


def _schedule(epochs: int | None) -> bk.schedules.Cyclical | None:
    if epochs is None:
        return None
    return bk.schedules.Cyclical(min(_CYCLES, epochs), max(1, round(epochs / _CYCLES)))


def length_of(method: str, epochs: int) -> dict[str, Any]:
    """--epochs as an argument of the method's own function."""
    has_schedule = method in ("sgmcmc", "mean-field", "low-rank", "rank1")
    return {"schedule": _schedule(epochs)} if has_schedule else {"epochs": epochs}


def _sgmcmc(bnn: bk.BNN, data: Any, epochs: int | None, **options: Any) -> bk.Posterior:
    return bk.sgmcmc(bnn, data, schedule=_schedule(epochs), **options)


def _svi(
    guide: Callable[[bk.BNN], Any], bnn: bk.BNN, data: Any, epochs: int | None, **options: Any
) -> bk.Posterior:
    return bk.svi(guide(bnn), data, schedule=_schedule(epochs), **options)


def _ensemble(bnn: bk.BNN, data: Any, chains: int = 5, **options: Any) -> bk.Posterior:
    return bk.train(bnn, data, members=chains, **options)


def _laplace(bnn: bk.BNN, data: Any, epochs: int | None, **options: Any) -> bk.Posterior:
    return bk.guides.laplace(bnn, data, at=bk.train(bnn, data, epochs=epochs, **options), **options)


def _mc_dropout(bnn: bk.BNN, data: Any, **options: Any) -> bk.Posterior:
    return bk.mc_dropout(bk.train(bnn, data, **options))


# Each method, and the flags that it takes beside --epochs, --seed and --device.
METHODS: dict[str, tuple[Callable[..., bk.Posterior], tuple[str, ...]]] = {
    "sgmcmc": (_sgmcmc, ("chains", "sampler", "temperature", "until", "max_time")),
    "mean-field": (partial(_svi, bk.guides.mean_field), ("chains", "kl_weight")),
    "low-rank": (partial(_svi, bk.guides.low_rank), ("chains", "kl_weight")),
    "rank1": (partial(_svi, bk.guides.rank1), ("chains", "kl_weight")),
    "laplace": (_laplace, ()),
    "swag": (bk.swag, ()),
    "map": (bk.train, ()),
    "ensemble": (_ensemble, ("chains",)),
    "mc-dropout": (_mc_dropout, ()),
}
