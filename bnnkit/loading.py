"""A file back to the type that wrote it."""

from typing import Any

import torch
from torch import Tensor, nn

from bnnkit.baselines import SWAG, Ensemble, MCDropout
from bnnkit.calibration.calibrator import Calibrator
from bnnkit.calibration.conformity import Conformal
from bnnkit.files import PathLike, Stored, blaming_damage, read_stored, unnest
from bnnkit.laplace import Laplace
from bnnkit.memory import fits_with_room
from bnnkit.model.bnn import BNN
from bnnkit.model.lifting import check_net
from bnnkit.posterior.base import Posterior
from bnnkit.posterior.samples import Origin, Samples
from bnnkit.schedules import from_record
from bnnkit.storage.migration import origin_record, schedule_record
from bnnkit.storage.model_record import restore_model
from bnnkit.variational import VariationalFit

_POSTERIORS: list[type[Posterior]] = [Samples, VariationalFit, Ensemble, SWAG, MCDropout, Laplace]


@torch.inference_mode(False)  # The result may be fitted further.
def load(path: PathLike, net: nn.Module | None = None) -> Any:
    """Read what `save` wrote. Nothing in the file is run as code.

    Args:
        net: Gives the architecture and the device, and is left untouched. The file holds all
            else: fixed weights, priors, likelihood, scaling and labels. For a prior of your own,
            pass the lifted model. A calibration needs none, nor does an estimator.

    Examples:
        >>> samples.save("posterior.safetensors")
        >>> samples = bk.load("posterior.safetensors", net)
    """
    stored = read_stored(path)
    kind = stored.kind
    if kind == "calibration":
        with blaming_damage(path, stored):
            return Calibrator.restore(stored)
    if kind == "conformal":
        return Conformal.restore(stored)
    if kind.startswith("checkpoint"):
        raise ValueError(
            f"{path} is a checkpoint. Repeat the run's call with checkpoint= set to it."
        )
    if kind == "estimator":
        return _estimator(path, stored, net)
    return _posterior(path, stored, net)


def _estimator(path: PathLike, stored: Stored, net: nn.Module | None) -> Any:
    from bnnkit.estimators import BNNClassifier, BNNRegressor, architecture  # loads scikit-learn

    record = stored.header["estimator"]
    if net is None and record["architecture"] is not None:
        net = architecture.build(record["architecture"])
    posterior = _posterior(path, stored._replace(kind=record["posterior"]), net)
    estimator = BNNRegressor if record["task"] == "regression" else BNNClassifier
    return estimator.restore(record, posterior)


def _posterior(path: PathLike, stored: Stored, net: nn.Module | None) -> Posterior:
    kind = stored.kind
    types = {posterior.kind: posterior for posterior in _POSTERIORS}
    if kind not in types:
        raise ValueError(f"{path} holds a {kind!r}, which this bnnkit cannot read. Upgrade bnnkit.")
    if net is None:
        raise TypeError(f"{path} holds weights but no code. Pass the net: bk.load(path, net).")
    check_net(net.net if isinstance(net, BNN) else net)
    with blaming_damage(path, stored):
        return _restored(types[kind], net, stored.tensors, stored.header)


def _restored(
    kind: type[Posterior], net: nn.Module, tensors: dict[str, Tensor], header: dict[str, Any]
) -> Posterior:
    bnn = restore_model(net, tensors, header["model"])
    own = unnest("state", tensors)
    # Draws that would crowd the device stay in their file.
    fits = fits_with_room(sum(w.nbytes for w in unnest("weights", own).values()), bnn.device)
    own |= {n: t.to(bnn.device) for n, t in own.items() if fits or not n.startswith("weights/")}
    posterior = kind.restore(bnn, own, header)
    if isinstance(posterior, Samples):
        posterior.schedule = from_record(schedule_record(header))
        if origin := origin_record(header):
            posterior.origin = Origin(**origin)
    return posterior
