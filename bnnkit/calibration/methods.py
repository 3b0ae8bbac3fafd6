"""The three calibration methods: what each accepts, and which numbers it fits."""

from collections.abc import Mapping

from torch import Tensor

from bnnkit.calibration.calibrator import Calibrator, choose_log_zero, class_texts, finite_logs
from bnnkit.calibration.fitting import (
    DiagonalMap,
    FullMap,
    LinearMap,
    choose_strengths,
    fit_inverse_temperature,
)
from bnnkit.checks import check_choice, check_positive, listed
from bnnkit.metrics.probabilities import (
    ClassProbabilities,
    as_probabilities,
    class_names,
    weighted_rows,
)

MOST_DIRICHLET_CLASSES = 200


def temperature(probs: object, y: object) -> Calibrator:
    """Temperature scaling, softmax(log p / t), with the t of least NLL. No predicted class changes.

    `probs` is a `Prediction` or any classifier's probabilities, for rows it was not trained on.

    If none of the N rows is misclassified, the NLL has no minimum, so t sharpens only until the
    mean confidence is (N + 1) / (N + 2). A probability of exactly 0 counts as half the least
    positive one, and as at most 0.001.

    Examples:
        >>> cal = bk.calibration.temperature([[0.9, 0.1]] * 4, [0, 0, 0, 1])
        >>> round(cal.temperature, 3), cal([[0.9, 0.1]]).round(3).tolist()
        (2.0, [[0.75, 0.25]])
    """
    table = as_probabilities(probs)
    z, truth, log_zero = _calibration_rows(table, y)
    slope = z.new_full((table.num_classes,), fit_inverse_temperature(z, truth))
    return Calibrator("temperature", 0 * slope, {}, class_texts(table), slope, log_zero)


def vector(probs: object, y: object, *, strengths: Mapping[str, float] | None = None) -> Calibrator:
    """Vector scaling, softmax(v * log p + b): a slope and a bias for each class.

    It is `dirichlet` without the off-diagonal weights, and takes any number of classes.

    Examples:
        >>> cal = bk.calibration.vector(probs_val, y_val)
    """
    table = as_probabilities(probs)
    return _fit("vector", DiagonalMap, table, y, strengths)


def dirichlet(
    probs: object, y: object, *, strengths: Mapping[str, float] | None = None
) -> Calibrator:
    """Dirichlet calibration (Kull et al., 2019), softmax(W log p + b), for up to 200 classes.

    It minimises the mean NLL plus three penalties, each a strength times a mean of squares:
    "off_diagonal" on W and "bias" on b, which make up ODIR, and "diagonal" on the distance of W's
    diagonal from 1 / t of temperature scaling. Five-fold cross-validation on the given rows
    chooses the strengths, and with many classes that can take a minute. If you give `strengths`,
    those left out are 0. Every class needs a calibration row, as it does for `vector`.

    Examples:
        >>> cal = bk.calibration.dirichlet(probs_val, y_val)
        >>> bk.metrics.nll(cal(probs_test), y_test)
    """
    table = as_probabilities(probs)
    if table.num_classes > MOST_DIRICHLET_CLASSES:
        raise ValueError(
            f"Dirichlet calibration takes up to {MOST_DIRICHLET_CLASSES} classes, and "
            f"{table.num_classes} would mean {table.num_classes**2:,} weights. "
            "Use calibration.vector or calibration.temperature."
        )
    return _fit("dirichlet", FullMap, table, y, strengths)


def _fit(
    method: str,
    family: type[LinearMap],
    table: ClassProbabilities,
    y: object,
    strengths: Mapping[str, float] | None,
) -> Calibrator:
    given = None if strengths is None else _check_strengths(strengths, family.penalties)
    z, truth, log_zero = _calibration_rows(table, y)
    counts = truth.bincount(minlength=table.num_classes).tolist()
    missing = [name for name, count in zip(class_names(table), counts, strict=True) if not count]
    if missing:
        raise ValueError(
            f"No calibration row is of class {listed(missing)}, so {method} calibration would "
            "learn to rule it out. Add such rows, or use calibration.temperature, which needs none."
        )
    problem = family(z, truth)
    chosen = choose_strengths(problem) if given is None else given
    slope, bias = problem.slope_and_bias(problem.solve(chosen))
    return Calibrator(method, bias, chosen, class_texts(table), slope, log_zero)


def _calibration_rows(table: ClassProbabilities, y: object) -> tuple[Tensor, Tensor, float]:
    table, truth, _ = weighted_rows(table, y)
    if len(truth) < 2:
        raise ValueError("Calibration got one row. Give held-out rows, a few hundred if you can.")
    log_zero = choose_log_zero(table)
    return finite_logs(table, log_zero).flatten(0, -2), truth, log_zero


def _check_strengths(strengths: Mapping[str, float], names: tuple[str, ...]) -> dict[str, float]:
    if not isinstance(strengths, Mapping):
        raise TypeError(f"strengths must map {listed(names)} to numbers, got {strengths!r}.")
    for name in strengths:
        check_choice("A key of strengths", name, names)
    return {
        name: check_positive(f"strengths[{name!r}]", strengths.get(name, 0.0), or_zero=True)
        for name in names
    }
