"""When importance sampling can leave a row out: the draws follow the posterior of these rows.

Each function returns a sentence with the cause and the fix, or None.
"""

from typing import TYPE_CHECKING

import numpy as np

from bnnkit.posterior.base import Posterior
from bnnkit.posterior.pointwise import Pointwise

if TYPE_CHECKING:
    from bnnkit.posterior.samples import Samples

HELD_OUT = "Score held-out rows with bk.evaluate, or cross-validate with bk.sweep(folds=...)."
# What rounding may change in a draw's total: shares of its sd over the draws, and of its terms.
_OF_SPREAD, _OF_TERMS = 0.1, 1e-4


def why_not_the_posterior(posterior: Posterior) -> str | None:
    if posterior.kind not in ("samples", "variational"):
        return (
            f"The result of {posterior.method} holds no draws from the posterior, so reweighting "
            f"them does not leave a row out. Sample with bk.sgmcmc. {HELD_OUT}"
        )
    for name in ("temperature", "kl_weight"):
        if (value := posterior.settings.get(name, 1)) != 1:
            return (
                f"The posterior is tempered, with {name}={value:g}, so dividing by a row's "
                f"likelihood does not leave it out. Fit with {name}=1. {HELD_OUT}"
            )
    return None


def why_other_rows(samples: "Samples", found: Pointwise) -> str | None:
    """The sampler recorded each draw's total log-likelihood, which knows no order of the rows."""
    fix = "Pass the training data, with its weights. Other rows are scored by bk.evaluate."
    if (rows := samples.settings.get("rows", found.total_rows)) != found.total_rows:
        return f"The fit had {rows:,} rows, and this data has {found.total_rows:,}. {fix}"
    if not _has_comparable_totals(samples):
        return None
    recorded = samples.stats["log_likelihood"].double().numpy()
    gap = np.sqrt(np.mean((found.log_likelihood.sum(2) - recorded) ** 2))
    if gap > _OF_SPREAD * recorded.std() + _OF_TERMS * abs(found.log_likelihood).sum(2).mean():
        return (
            "These are not the rows of the fit, or a Dataset transforms them at random: a draw's "
            f"log-likelihood differs by about {gap:.3g} from what the sampler recorded. {fix}"
        )
    return None


def why_approximate(samples: "Samples") -> str | None:
    if samples.kind == "variational":
        cause = f"The draws of {samples.method} only approximate the posterior, often too narrowly"
    elif samples.settings.get("augment"):
        cause = "The fit saw augmented rows, and not these"
    elif samples.statistics:
        cause = "The net keeps statistics or a state, as BatchNorm does, to which each row adds"
    else:
        return None
    return f"{cause}, so the estimate is biased, whatever the Pareto k. {HELD_OUT}"


def why_unconfirmed(samples: "Samples") -> str | None:
    if _has_comparable_totals(samples):
        return None
    return (
        "These draws hold no record by which to confirm that the data is that of the fit. On any "
        "other rows the estimate is wrong."
    )


def _has_comparable_totals(samples: "Samples") -> bool:
    settings = samples.settings
    is_plain = not settings.get("augment") and settings.get("precision", "fp32") == "fp32"
    is_plain &= not samples.statistics and not samples.bnn.may_draw()
    return is_plain and "log_likelihood" in samples.stats
