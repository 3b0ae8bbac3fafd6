"""Leave-one-out cross-validation from one fit, by Pareto-smoothed importance sampling."""

import warnings
from typing import Any, cast

import numpy as np

from bnnkit.diagnostics.assess import recorded_fault
from bnnkit.errors import warn
from bnnkit.posterior import loo_conditions as conditions
from bnnkit.posterior.arviz_bridge import import_arviz, to_arviz, to_dataset
from bnnkit.posterior.base import Posterior, check_posterior
from bnnkit.posterior.pointwise import Pointwise, pointwise
from bnnkit.posterior.samples import Samples

__all__ = ["loo"]

_FEWEST_DRAWS = 25  # The Pareto tail is a fifth of them, and needs five.
_FEWEST_EFFECTIVE = 200
_FEWEST_IN_CHAIN = 4  # for ArviZ to estimate an autocorrelation
_PROBED_ROWS = 200
_MORE_DRAWS = "Keep more draws, as with cycles= or the schedule's draws=."


def loo(posterior: Posterior, data: Any) -> Any:
    """Estimate the log density of each training row, had it been left out (Vehtari et al., 2017).

    Returns ArviZ's pointwise PSIS-LOO result, in the units of y, which `arviz.compare` takes. All
    targets of a row are left out together, and rows that are wholly masked do not count. It needs
    64 bytes of free memory for each draw and row.

    It warns, and sets the result's `warning`, of a high Pareto k, under 200 effective draws, a
    fault in the sampler's records, a variational fit, augmentation, BatchNorm, weights, and data
    that it cannot confirm.

    Args:
        posterior: Draws at a temperature of 1, at least 25 of them.
        data: The training data. `arviz.compare` pairs the rows by place, so give every fit the
            same order.

    Raises:
        ValueError: For other rows, a tempered fit, or a method that does not sample the posterior.

    Examples:
        >>> result = bk.loo(samples, (x, y))
        >>> result.pareto_k.max(), result.warning
    """
    check_posterior(posterior)
    _refuse(conditions.why_not_the_posterior(posterior))
    samples = cast(Samples, posterior)
    if (count := samples.chains * samples.draws) < _FEWEST_DRAWS:
        _refuse(
            f"It needs {_FEWEST_DRAWS} draws, and hundreds to be good, got {count}. {_MORE_DRAWS}"
        )
    found = pointwise(samples, data)
    _refuse(_why_not_finite(found) or conditions.why_other_rows(samples, found))
    effective = min(count, _effective_draws(found.log_likelihood))
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Estimated shape parameter|The point-wise LOO")
        result = import_arviz().loo(
            to_arviz({}, {}, log_likelihood=found.group()),
            pointwise=True,
            reff=effective / count,
        )
    doubts = [conditions.why_approximate(samples), conditions.why_unconfirmed(samples)]
    # Chains that share a bias still agree, so neither the effective draws nor k would show it.
    if fault := recorded_fault(samples):
        doubts.append(f"The run has not converged, and bk.diagnose gives the next step. {fault}")
    if found.has_weights:
        doubts.append(
            "The targets have weights. A row counts as that many copies, all left out together, "
            "so the scores are not densities of y. Compare only fits with the same weights."
        )
    if effective < _FEWEST_EFFECTIVE:
        doubts.append(
            f"The {count:,} draws are worth about {effective:.0f} independent ones, and it needs "
            f"{_FEWEST_EFFECTIVE}. {_MORE_DRAWS} bk.diagnose tells whether the chains agree."
        )
    if (high := int((~(result.pareto_k.values <= result.good_k)).sum())) > 0:
        doubts.append(
            f"{high:,} of {len(found.rows):,} rows ({high / len(found.rows):.1%}) have a Pareto k "
            f"above {result.good_k:.2f}: the fit depends on them too much for reweighting, and "
            f"their scores are likely too high. {conditions.HELD_OUT}"
        )
    if any(doubts):
        result.warning = True
        warn("\n- ".join(["This leave-one-out estimate is in doubt.", *filter(None, doubts)]))
    return result


def _refuse(reason: str | None) -> None:
    if reason is not None:
        raise ValueError(f"bk.loo cannot be used here. {reason}")


def _why_not_finite(found: Pointwise) -> str | None:
    if np.isfinite(found.log_likelihood).all():
        return None
    chain, draw, row = np.argwhere(~np.isfinite(found.log_likelihood))[0]
    return (
        f"The log-likelihood of row {found.rows[row]} is not finite in draw {draw} of chain "
        f"{chain}. Check that this is the training data, and that the fit did not diverge."
    )


def _effective_draws(log_likelihood: np.ndarray) -> float:
    """The median over rows. ArviZ would go by the weights, in which equivalent nets differ."""
    chains, draws, rows = log_likelihood.shape
    if draws < _FEWEST_IN_CHAIN:
        return chains
    probes = log_likelihood[..., :: -(-rows // _PROBED_ROWS)]
    varies = np.ptp(probes, axis=(0, 1)) > 1e-6
    sizes = import_arviz().ess(to_dataset({"y": probes}), method="bulk")["y"].values
    return float(np.median(sizes[varies])) if varies.any() else 1.0
