"""The public face of the Laplace approximation."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from bnnkit.checks import check_choice, listed
from bnnkit.errors import warn
from bnnkit.laplace.leave_one_out import errors_on_new_rows
from bnnkit.laplace.linearisation import CentredNet, Linearisation
from bnnkit.laplace.planning import Subset, make_plan
from bnnkit.laplace.posterior import Laplace
from bnnkit.laplace.survey import survey, warn_if_untrained
from bnnkit.laplace.tuning import Tuned, adjusted, by_validation, matching
from bnnkit.model.binding import bind
from bnnkit.model.bnn import BNN, check_bnn
from bnnkit.posterior.base import Draw
from bnnkit.posterior.samples import Samples
from bnnkit.posterior.starts import with_names_of
from bnnkit.run.context import BatchSize, start_run
from bnnkit.run.progress import progress_bar
from bnnkit.runtime import Device

_ARRAY_BATCH_SIZE = 512
_SUBSETS = ("auto", "last_layer", "all")


def laplace(
    bnn: BNN,
    data: Any,
    *,
    structure: Literal["diag", "kron", "full"] = "kron",
    subset: Subset = "auto",
    at: Samples | None = None,
    tune: Literal["marglik", "validation"] | None = "marglik",
    validation: Any = None,
    link: Literal["mc", "probit"] = "mc",
    adjust: bool = True,
    batch_size: BatchSize = "auto",
    seed: int | None = None,
    device: Device | None = None,
    progress: bool = True,
) -> Laplace:
    """A Gaussian around trained weights, from one pass over the training data.

    The result is a `Posterior` and a Pyro guide. `print` shows which weights it covers, and how.

    Args:
        data: The training data: (x, y), a Dataset or a DataLoader.
        structure: The form of the Gauss-Newton curvature. With "kron", weights that are not those
            of a dense or convolution layer get the diagonal.
        subset: "last_layer" (the one that runs last), "all", or a list of name globs. The other
            weights stay at the centre. "auto" is all of a small net (for a classifier, one with
            at most half as many weights as rows), or else the last layer.
        at: The centre, from `bk.train` or as `bk.swag(...).swa`. None: the lifted net's weights.
        tune: How one factor on the precision of the model's prior is chosen. None keeps the prior.
            Inferred noise is estimated in any case.
        validation: Held-out data for tune="validation". Never the test data.
        link: How classes are predicted from Gaussian logits: by Monte Carlo, or by the probit
            formula, which ignores their correlations and cannot split the entropy.
        adjust: Under tune="marglik", make the uncertainty match the loss expected on new rows: of
            a classifier by its precision or logits, and of a net that can overfit a small table
            by its precision and noise. False gives the textbook result, often far too uncertain.
        batch_size: How many rows are read at once. The result does not depend on it.
        seed: For a Dataset's random transforms. The fit itself is not random.

    Examples:
        >>> posterior = bk.guides.laplace(bk.lift(trained_net), (x, y))
        >>> bk.evaluate(posterior.predict(x_test), y_test)
    """
    check_bnn(bnn)
    bnn = bnn.with_fixed_scales("Laplace")
    check_choice("structure", structure, ("diag", "kron", "full"))
    check_choice("link", link, ("mc", "probit"))
    check_choice("adjust", adjust, (True, False))
    _check_tuning(tune, validation)
    subset = _checked_subset(subset)
    _check_centre(bnn, at)
    bnn = with_names_of(bnn, at)
    if batch_size == "auto" and isinstance(data, tuple | list):
        batch_size = _ARRAY_BATCH_SIZE
    with start_run(bnn, data, batch_size=batch_size, seed=seed, device=device) as run:
        held_out = None if validation is None else bind(run.bnn, validation)[1]
        net = CentredNet(run.bnn, _centre(run.bnn, at))
        plan = make_plan(net, run.batches.rows, structure, subset)
        linear = Linearisation(net, plan)
        _warn_if_correlations_are_lost(run.bnn, plan.sites)
        with progress_bar(run.num_rows, "Curvature", progress, unit="row") as bar:
            found = survey(linear, run.batches, bar)
        warn_if_untrained(linear, run.batches, found)
        if tune == "marglik" and found.evidence.distance == 0:
            tune = None  # The evidence would shrink a prior that is centred on the fit to a point.
        adjust, errors = adjust and tune == "marglik", None
        if adjust and bnn.likelihood.is_quadratic:
            errors = errors_on_new_rows(net, run.batches, found.sites)
        adjust = errors is not None or (adjust and bnn.likelihood.task == "classification")
        if held_out is not None:
            tuned = by_validation(linear, found, replace(run.batches, rows=held_out), link)
        elif errors is not None:
            tuned = matching(linear, found, run.batches, errors)
        elif adjust:
            tuned = adjusted(linear, found, run.batches, link)
        elif tune == "marglik":
            tuned = Tuned(*found.evidence.best())
        else:
            tuned = Tuned(1.0, found.evidence.best_noise(1.0))
    weights = dict(net.centre.weights)
    sites = tuned.sites or [value + math.log(tuned.noise) for value in found.sites]
    for name, value in zip(bnn.likelihood_sites, sites, strict=True):
        weights[name] = value.to(run.bnn.dtype)
    settings = {"structure": structure, "subset": subset, "tune": tune, "link": link}
    return Laplace(
        Linearisation(CentredNet(run.bnn, Draw(weights, net.centre.statistics)), plan),
        [block._replace(eigenvalues=block.eigenvalues / tuned.noise**2) for block in found.blocks],
        settings | {"adjust": adjust, "at": "net" if at is None else at.method} | run.settings,
        precision_factor=tuned.precision,
        logit_scale=tuned.logit_scale,
        log_evidence=found.evidence(tuned.precision, tuned.noise),
    )


def _check_tuning(tune: str | None, validation: Any) -> None:
    check_choice("tune", tune, ("marglik", "validation", None))
    if tune == "validation" and validation is None:
        raise ValueError('tune="validation" needs held-out rows. Pass validation=(x, y).')
    if tune != "validation" and validation is not None:
        raise ValueError(f'With tune={tune!r}, validation would go unused. Add tune="validation".')


def _warn_if_correlations_are_lost(bnn: BNN, subset: Sequence[str]) -> None:
    priors = {name: bnn.sites[name].density for name in subset}
    if lost := [n for n, p in priors.items() if not p.independent and p.covariance_root() is None]:
        warn(
            f"The prior of {listed(lost)} correlates its entries but does not say how, so Laplace "
            "treats them as uncorrelated. Give the prior a method covariance_root."
        )


def _checked_subset(subset: Any) -> Subset:
    if isinstance(subset, str):
        if subset in _SUBSETS:
            return subset
    elif isinstance(subset, Sequence) and subset and all(isinstance(g, str) for g in subset):
        return list(subset)
    raise ValueError(
        f'subset must be {listed(_SUBSETS)} or a list of name globs such as ["head.*"], '
        f"got {subset!r}."
    )


def _check_centre(bnn: BNN, at: Any) -> None:
    if at is None:
        return
    if not isinstance(at, Samples):
        raise TypeError(
            f"at must be a result of bk.train, got {type(at).__name__}. To centre on a trained "
            "net, lift that net. For SWAG's mean, pass at=posterior.swa."
        )
    if at.default_draws > 1:
        raise ValueError(
            f"at holds {at.default_draws} sets of weights, and Laplace has one centre. Train with "
            "members=1, or lift one of them: bk.lift(at.net(0))."
        )
    own, given = ({n: s.shape for n, s in m.net_sites.items()} for m in (bnn, at.bnn))
    different = [name for name in own | given if own.get(name) != given.get(name)]
    theirs = dict(at.bnn.net.named_parameters())
    different += [
        name
        for name in bnn.fixed
        if name not in theirs or not theirs[name].cpu().equal(bnn.net.get_parameter(name).cpu())
    ]
    if bnn.likelihood.standardize != at.bnn.likelihood.standardize:
        different.append("standardize")
    if different:
        raise ValueError(
            f"at is a fit of another model, which differs in {listed(dict.fromkeys(different))}. "
            "Pass the model that was trained, and narrow it with subset=."
        )


def _centre(bnn: BNN, at: Samples | None) -> Draw:
    if at is None:
        return Draw({name: w for name, w in bnn.net_weights().items() if name in bnn.net_sites})
    buffers: dict[str, Any] = dict(bnn.net.named_buffers())
    return Draw(
        {n: w[0, 0].to(bnn.device, bnn.dtype) for n, w in at.weights.items() if n in bnn.net_sites},
        {n: s[0, 0].to(buffers.get(n, bnn.device)) for n, s in at.statistics.items()},
    )
