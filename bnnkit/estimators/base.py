"""What the regressor and the classifier share: the fit, the report and the file."""

import copy
import dataclasses
import json
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, column_or_1d
from torch import Tensor

from bnnkit.checks import check_positive
from bnnkit.data.arrays import is_reordered
from bnnkit.errors import warn
from bnnkit.estimators import architecture, imputation
from bnnkit.estimators.encoder import TableEncoder, as_frame, counted, note
from bnnkit.estimators.methods import Method, check_method, fit_posterior
from bnnkit.estimators.recipe import Task
from bnnkit.files import PathLike, Stored, write_stored
from bnnkit.posterior.base import Posterior
from bnnkit.posterior.prediction import Prediction
from bnnkit.runtime import choose_seed

_REPORT_ROWS = 1000
_SMALL_WEIGHT = 0.25
_PIECE_ROWS = 4096  # A prediction holds every draw for each of its rows.
_OWN_ARGUMENTS = {name: name for name in ("net", "prior", "likelihood", "method")} | {
    "seed": "random_state",
    "weights": "sample_weight",
}


class TableEstimator(BaseEstimator):
    _task: ClassVar[Task]
    _report: Any
    _report_data: Any  # some training rows, or None after `load`

    def __init__(
        self,
        *,
        net: Any = None,
        prior: Any = None,
        likelihood: Any = None,
        method: str | Method = "sgmcmc",
        max_time: float | None = None,
        options: Mapping[str, Any] | None = None,
        random_state: Any = None,
        progress: bool = False,
    ) -> None:
        self.net = net
        self.prior = prior
        self.likelihood = likelihood
        self.method = method
        self.max_time = max_time
        self.options = options
        self.random_state = random_state
        self.progress = progress

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit a DataFrame or an array. Rows with no target are left out, with a note.

        A row with a `sample_weight` of 2 counts as two rows.
        """
        started = time.monotonic()
        self._check_options()
        frame, target, weights = self._usable_rows(X, y, sample_weight)
        if weights is not None and weights.mean() < _SMALL_WEIGHT:
            note(
                f"A sample weight counts rows, so these {len(weights):,} count as only "
                f"{weights.sum():.3g}. If the weights are relative, divide them by their mean."
            )
        targets, classes = self._learn_targets(target)
        encoder = TableEncoder.of(frame)
        if target.name in frame and frame[target.name].equals(target):
            note(f"X holds the target {target.name!r} itself. Drop that column.")
        x = torch.from_numpy(encoder.transform(frame))
        options = {"progress": self.progress, **(self.options or {})}
        if self.max_time is not None:
            options["max_time"] = max(self.max_time - (time.monotonic() - started), 1e-3)
        model = {name: getattr(self, name) for name in ("net", "prior", "likelihood", "method")}
        seed = self._seed()
        posterior = fit_posterior(x, targets, weights, self._task, **model, seed=seed, **options)
        self._hold(encoder, posterior, classes)
        self.target_name_ = str(target.name)
        rows = torch.linspace(0, len(x) - 1, min(len(x), _REPORT_ROWS)).round().long()
        self._report_data = x[rows], targets[rows] if classes is None else classes[targets[rows]]
        return self

    def predict_distribution(self, X: Any) -> Prediction:
        """The whole `Prediction`, for `bk.evaluate`, `bk.calibration` and `bk.decisions`."""
        prediction = self._predict(self._inputs(X))
        prediction.index = X.index if isinstance(X, pd.DataFrame) else None
        return prediction

    def diagnose(self, X: Any, y: Any) -> Any:
        """The `Report` on the fit, with scores on these rows, which are best held out."""
        frame, target, _ = self._usable_rows(X, y, None)
        check_is_fitted(self)
        x = self.encoder_.transform(frame)
        return self._diagnose((x, self._scored_targets(target)))

    @property
    def report_(self) -> Any:
        """The `Report` on the fit, made on first use. Its scores are those of training rows."""
        check_is_fitted(self)
        if self._report_data is None:
            raise AttributeError("A file holds no rows to make report_ from. Use diagnose(X, y).")
        if self._report is None:
            self._report = self._diagnose(self._report_data)
        return self._report

    def save(self, path: PathLike) -> None:
        """Write the preprocessing, the architecture and the posterior as one safetensors file.

        `bk.load(path)` reads it. Only a net that is no `nn.Sequential` of torch's usual layers
        must be passed to it too. Of the constructor's options, the file keeps the plain values.
        """
        check_is_fitted(self)
        kind, tensors, header = self.posterior_.stored()
        classes = getattr(self, "classes_", None)
        plain = {}
        for name, value in self.get_params(deep=False).items():
            with suppress(TypeError):
                plain[name] = json.loads(json.dumps(value))
        own = {
            "task": self._task,
            "target": self.target_name_,
            "posterior": kind,
            "architecture": architecture.describe(self.posterior_.bnn.net),
            "encoder": self.encoder_.record(),
            "classes": None if classes is None else classes.tolist(),
            "options": plain,
        }
        write_stored(path, Stored("estimator", tensors, header | {"estimator": own}))

    @classmethod
    def restore(cls, record: dict[str, Any], posterior: Posterior) -> Self:
        """The inverse of `save`, for `bk.load`."""
        model = cls(**record["options"])
        classes = None if record["classes"] is None else np.array(record["classes"])
        model._hold(TableEncoder.restore(record["encoder"]), posterior, classes)
        model.target_name_ = record["target"]
        return model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _learn_targets(self, target: pd.Series) -> tuple[Tensor, np.ndarray | None]:
        """The targets as the likelihood takes them, and the classes if there are any."""
        raise NotImplementedError

    def _scored_targets(self, target: pd.Series) -> np.ndarray:
        return target.to_numpy()

    def _missing_targets(self, target: pd.Series) -> np.ndarray:
        return target.isna().to_numpy()

    def _hold(self, encoder: TableEncoder, posterior: Posterior, classes: Any) -> None:
        self.encoder_, self.posterior_ = encoder, posterior
        bnn = posterior.bnn  # The report names the inputs by these.
        bnn.schema = dataclasses.replace(bnn.schema, columns=tuple(encoder.features))
        self.n_features_in_ = len(encoder.names)
        self.__dict__.pop("feature_names_in_", None)
        if encoder.is_named:
            self.feature_names_in_ = np.array(encoder.names, dtype=object)
        self._in_float64 = _in_float64(posterior)
        self._report = self._report_data = None

    def _diagnose(self, data: tuple[Any, Any]) -> Any:
        """The next step is worded as a fit, since an estimator's user has no `bnn` to sample."""
        from bnnkit.report import diagnose  # here, since it loads ArviZ and matplotlib

        report = diagnose(self.posterior_, data)
        if report.next_step:
            uncut = "" if self.max_time is None else ", max_time=None"
            call = f"model.set_params(options=report.next_step{uncut}).fit(X, y)"
            report._contents["next_call"] = call
        return report

    def _inputs(self, table: Any) -> np.ndarray:
        check_is_fitted(self)
        x = self.encoder_.with_unknowns(table, type(self).__name__)
        if np.isnan(x).any():
            self.encoder_.note_unknown(table, imputation.consequence(self.posterior_))
        return x

    def _predict(self, x: np.ndarray) -> Prediction:
        return imputation.predict(self._in_float64, x, self.encoder_.stand_ins)

    def _predictions(self, table: Any) -> Iterator[Any]:
        x = self._inputs(table)
        for start in range(0, len(x), _PIECE_ROWS):
            yield self._predict(x[start : start + _PIECE_ROWS])

    def _check_options(self) -> None:
        check_method(self.method, self.likelihood, self._task)
        if not isinstance(self.options, Mapping | None):
            raise TypeError(f'options must be a dict like {{"chains": 8}}, got {self.options!r}.')
        for name in _OWN_ARGUMENTS.keys() & (self.options or {}).keys():
            raise ValueError(f"options cannot hold {name!r}. Pass {_OWN_ARGUMENTS[name]}= instead.")
        if self.max_time is not None:
            check_positive("max_time", self.max_time)
            if isinstance(self.method, str) and self.method != "sgmcmc":
                raise ValueError(
                    f'max_time needs method="sgmcmc". Shorten {self.method!r} through options=.'
                )

    def _seed(self) -> int:
        checkpoint = (self.options or {}).get("checkpoint")
        if self.random_state is None and checkpoint is not None:  # A later call must repeat it.
            return zlib.crc32(bytes(Path(checkpoint).expanduser().resolve()))
        if self.random_state is None or isinstance(self.random_state, Integral):
            return choose_seed(self.random_state)  # type: ignore[arg-type]
        return int(check_random_state(self.random_state).randint(2**31))

    def _usable_rows(
        self, table: Any, y: Any, sample_weight: Any
    ) -> tuple[pd.DataFrame, pd.Series, Tensor | None]:
        frame, is_named = as_frame(table)
        if not is_named:
            frame = frame.set_axis(range(frame.shape[1]), axis=1)
        target = _as_target(y, len(frame))
        if isinstance(table, pd.DataFrame) and is_reordered(table.index, y):
            warn(
                "y has the index labels of X in another order, and rows are matched by position. "
                "Pass y.loc[X.index] to match by label, or y.to_numpy() if the order is right."
            )
        usable = ~self._missing_targets(target)
        if not usable.any():
            raise ValueError("Input y contains NaN in every row, so there is nothing to learn.")
        if not usable.all():
            note(f"Left out because the target is missing: {counted(int((~usable).sum()), 'row')}.")
        if sample_weight is None:
            return frame[usable], target[usable], None
        weights = _as_weights(sample_weight, len(frame))
        usable &= weights > 0
        return frame[usable], target[usable], torch.tensor(weights[usable])


def _as_target(y: Any, rows: int) -> pd.Series:
    if y is None:
        raise ValueError("The model requires y to be passed, but the target y is None.")
    if isinstance(y, pd.DataFrame) and y.shape[1] == 1:
        y = y.iloc[:, 0]
    if not isinstance(y, pd.Series):
        # NumPy would turn a NaN among texts into the text "nan".
        is_text = isinstance(y, list) and any(isinstance(value, str) for value in y)
        y = pd.Series(column_or_1d(np.asarray(y, object if is_text else None), warn=True))
    if len(y) != rows:
        raise ValueError(f"X has {rows:,} rows and y has {len(y):,}. Give one target per row.")
    return y if y.name is not None else y.rename("y")


def _as_weights(values: Any, rows: int) -> np.ndarray:
    weights = check_array(values, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight needs the shape ({rows},), got {weights.shape}.")
    if weights.min() < 0 or weights.max() == 0:
        raise ValueError("Sample weights must not be negative, and must not all be zero.")
    return weights


def _in_float64(posterior: Posterior) -> Posterior:
    """In float32, the last digits of a row's prediction would depend on the rows beside it."""
    tensors, state = posterior._state()
    wide = {name: t.double() if t.is_floating_point() else t for name, t in tensors.items()}
    header = {"method": posterior.method, "settings": posterior.settings, "state": state}
    return posterior.restore(copy.copy(posterior.bnn).double(), wide, header)
