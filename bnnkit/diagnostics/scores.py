"""Whether the stated uncertainty fits the rows given, which converged chains do not promise."""

import math
from collections.abc import Iterator, Mapping

from scipy import stats

from bnnkit.diagnostics.verdict import Finding, Status
from bnnkit.posterior.prediction import Prediction

_FALSE_ALARM_RATE = 0.01
_LEVEL = 0.9
_FAIR_COVERAGE = (0.82, 0.97)
_FAIR_ECE = 0.1  # beyond what chance gives a calibrated classifier
_BINS = 15


def check_scores(prediction: Prediction, metrics: Mapping[str, float]) -> Iterator[Finding]:
    """Far from nominal, by more than chance. The targets of one row count as one."""
    rows = len(prediction)
    if not math.isnan(coverage := metrics.get("coverage", math.nan)):
        # An interval of whole counts holds more than its level.
        is_discrete = prediction.mixture.is_discrete
        found = f"The 90% intervals hold {coverage:.0%} of these {rows:,} rows, so they are too"
        if coverage < _FAIR_COVERAGE[0] and _is_beyond_chance(coverage, rows):
            yield Finding(
                Status.WARNING,
                f"{found} narrow. The fit may overfit, or miss a mode, or these rows differ from "
                "the training rows. Try bk.sgmcmc with inferred noise, or calibrate on held-out "
                "rows.",
            )
        elif coverage > _FAIR_COVERAGE[1] and not is_discrete and _is_beyond_chance(coverage, rows):
            yield Finding(
                Status.WARNING,
                f"{found} wide, unless these are the training rows. Check any fixed noise. If the "
                "noise differs between rows, use bk.likelihoods.Heteroscedastic.",
            )
    if "ece" in metrics and metrics["ece"] > _FAIR_ECE + _ece_by_chance(prediction):
        confidence, accuracy = float(prediction.confidence.mean()), metrics["accuracy"]
        yield Finding(
            Status.WARNING,
            f"The probabilities are poorly calibrated on these {rows:,} rows: the calibration "
            f"error is {metrics['ece']:.2f}, with a mean confidence of {confidence:.0%} and an "
            f"accuracy of {accuracy:.0%}. Try another prior, or bk.calibration on held-out rows.",
        )


def _is_beyond_chance(coverage: float, rows: int) -> bool:
    hits = stats.binom(rows, _LEVEL)
    count = round(coverage * rows)
    return bool(min(hits.cdf(count), hits.sf(count - 1)) < _FALSE_ALARM_RATE / 2)


def _ece_by_chance(prediction: Prediction) -> float:
    """The mean ECE that these confidences would have if they were right."""
    confidence = prediction.confidence.double().flatten()
    bins = (confidence * _BINS).long().clamp(max=_BINS - 1)
    sds = bins.bincount(confidence * (1 - confidence)).sqrt() / len(confidence)
    mean, sd = math.sqrt(2 / math.pi) * sds.sum(), math.sqrt(1 - 2 / math.pi) * sds.norm()
    return float(mean + max(0.0, 3 * sd - _FAIR_ECE))
