"""The result of any method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from bnnkit.checks import check_count
from bnnkit.data.arrays import is_pandas
from bnnkit.data.inputs import (
    Inputs,
    Ragged,
    as_inputs,
    check_inputs_finite,
    count_rows,
    in_pieces,
    map_inputs,
    named_inputs,
    slice_rows,
)
from bnnkit.data.magnitudes import warn_if_rescaled
from bnnkit.data.sources import input_chunks
from bnnkit.files import PathLike, Stored, nest, write_stored
from bnnkit.memory import fits_with_room, require_memory
from bnnkit.model.bnn import BNN
from bnnkit.model.network import Mode
from bnnkit.posterior.batched_nets import batched
from bnnkit.posterior.over_draws import Draw, over_draws
from bnnkit.posterior.prediction import (
    ClassPrediction,
    Prediction,
    RegressionPrediction,
    joined,
    under,
)
from bnnkit.posterior.predictor import Predictor, held
from bnnkit.run.trunk import for_prediction
from bnnkit.runtime import choose_seed, seeded
from bnnkit.storage.model_record import record_model
from bnnkit.torch_internals import pytree


class Posterior(ABC):
    """A distribution over a model's weights, however it was found.

    Attributes:
        bnn: The model.
        method: The name of the method.
        settings: The options that the method ran with, those that it chose included.

    Examples:
        >>> bk.evaluate(posterior.predict(x_test), y_test)
    """

    kind: ClassVar[str]  # names the type in a file
    _mode: ClassVar[Mode] = "eval"
    default_draws = 100
    single_fit: str | None = None  # why R̂ cannot judge this posterior, if it cannot

    def __init__(self, bnn: BNN, method: str, settings: Mapping[str, Any]) -> None:
        self.bnn = bnn
        self.method = method
        self.settings = dict(settings)

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C or a divergence ended the run early."""
        return bool(self.settings.get("interrupted"))

    def predict(self, x: Any, *, draws: int | None = None, seed: int | None = None) -> Prediction:
        """Predictions with uncertainty for the rows of `x`.

        Args:
            x: The inputs, or a Dataset or DataLoader, whose targets are ignored. One that
                shuffles is read in the order of its dataset.
            draws: How many draws of the weights to average. None: all that are stored, or the
                method's default. Stored draws repeat if you ask for more than there are.

        Examples:
            >>> posterior.predict(x_test).probs
        """
        count = self.default_draws if draws is None else check_count("draws", draws)
        if isinstance(x, Ragged | Dataset | DataLoader):
            seed, chunks = choose_seed(seed), x if isinstance(x, Ragged) else input_chunks(x)
            parts = [self.predict(chunk, draws=draws, seed=seed) for chunk in chunks]
            return joined(parts) if len(parts) > 1 else parts[0]
        inputs = as_inputs(x, self.bnn.schema.columns)
        check_inputs_finite(inputs)
        warn_if_rescaled(self.bnn.schema.magnitudes or {}, inputs, self.bnn.schema.columns)
        seed, wait = choose_seed(seed), self.bnn.may_draw(self._mode)
        with seeded(seed, self.bnn.device, wait=wait) as generator, torch.no_grad():
            return self._predict(inputs, count, generator, x.index if is_pandas(x) else None)

    def sample(self, n: int, *, seed: int | None = None) -> dict[str, Tensor]:
        """`n` draws of the weights, as {name: tensor [n, ...]}.

        Examples:
            >>> posterior.sample(10, seed=0)["head.weight"].std(0)
        """
        count = check_count("n", n)
        with seeded(choose_seed(seed), self.bnn.device, wait=False) as generator, torch.no_grad():
            return collect(self.bnn, count, lambda: self._draws(count, generator), "Take fewer.")

    def to_module(self, *, seed: int | None = None) -> torch.nn.Module:
        """One random draw as a plain copy of the net, in eval mode.

        With `standardize=`, its outputs are z-scores.

        Examples:
            >>> net = posterior.to_module(seed=0)
        """
        with seeded(choose_seed(seed), self.bnn.device, wait=False) as generator, torch.no_grad():
            return self.bnn.network.plain(*next(self._draws(1, generator)))

    def predictor(self, draws: int | None = None, seed: int | None = None) -> Predictor:
        """A plain `nn.Module` that holds the draws, and works in the units of y.

        It is differentiable in x, and exports through `torch.export` and ONNX. `draws` and `seed`
        choose the draws, as in `predict`.

        Examples:
            >>> predictor = posterior.predictor(seed=0)
            >>> probs, entropy = predictor.moments(x_test)
        """
        source, count = self._source_of(draws)
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            seeded(choose_seed(seed), self.bnn.device) as generator,
        ):
            return source._predictor(count, generator)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, which `bk.load(path, net)` reads back.

        Examples:
            >>> posterior.save("posterior.safetensors")
        """
        write_stored(path, self.stored())

    def stored(self) -> Stored:
        """The content of the file that `save` writes."""
        tensors, model = record_model(self.bnn)
        own_tensors, own = self._state()
        header = {"model": model, "method": self.method, "settings": self.settings, "state": own}
        return Stored(self.kind, tensors | nest("state", own_tensors), header)

    def starts(self, count: int) -> dict[str, Tensor]:
        """Where `count` chains begin when this posterior is their `init`."""
        return self.sample(count)

    def describe(self) -> list[str]:
        """Facts about the fit that its settings do not show, for `print` and the report."""
        return ["interrupted: these are the results so far"] if self.interrupted else []

    def __getstate__(self) -> dict[str, Any]:
        """Pickle would store a whole buffer for each of its views."""
        return pytree.tree_map_only(Tensor, _compact, vars(self))

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __repr__(self) -> str:
        size = sum(site.size for site in self.bnn.sites.values())
        title = f"Posterior by {self.method}, for a model of {size:,} weights"
        return "\n  ".join([title, *self.describe()])

    @abstractmethod
    def _draws(self, count: int, generator: torch.Generator) -> Iterator[Draw]:
        """One draw at a time, so that only the predictions need memory."""

    @abstractmethod
    def _state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """All that `restore` needs beside the model: tensors, and plain JSON values."""

    @classmethod
    @abstractmethod
    def restore(cls, bnn: BNN, tensors: dict[str, Tensor], header: dict[str, Any]) -> Self:
        """The inverse of `save`, for `bk.load`. The tensors are those of `_state`."""

    def _source_of(self, draws: int | None) -> tuple["Posterior", int]:
        """Whose draws predict, and how many."""
        return self, self.default_draws if draws is None else check_count("draws", draws)

    def _predictor(self, count: int, generator: torch.Generator) -> Predictor:
        bnn, draws = self.bnn, held(self.bnn, count, self._draws(count, generator))
        sites = {name: draws.weights[name] for name in bnn.likelihood_sites}
        return Predictor(bnn, self._batched(draws, generator), bnn.likelihood, sites)

    def _batched(self, draws: Draw, generator: torch.Generator) -> torch.nn.Module:
        return batched(self.bnn, draws)

    def _predict(self, x: Inputs, count: int, generator: torch.Generator, index: Any) -> Prediction:
        outputs, sites = self._outputs(x, self._draws(count, generator), count)
        return make_prediction(self.bnn, outputs, sites, index)

    def _outputs(self, x: Inputs, draws: Iterable[Draw], count: int) -> tuple[Tensor, list[Tensor]]:
        """The net's outputs as [draws, rows, ...] and the likelihood's own sites, on the CPU."""
        bnn, x, convert = for_prediction(self.bnn, x, self._mode, count)
        device = bnn.device
        size = sum(tensor.nbytes for tensor in named_inputs(x).values())
        if device.type != "cpu" and fits_with_room(2 * size, device):
            x = convert(x)  # One copy to the device, and not one for each draw.
        sites = {n: s.loc.new_empty(count, *s.shape) for n, s in bnn.likelihood_sites.items()}

        def run(draw: Draw, rows: slice) -> Tensor:
            piece = convert(slice_rows(x, rows.start, rows.stop))
            own = map_inputs(Tensor.clone, piece)  # A net may overwrite it.
            return bnn.network(draw.weights, own, self._mode, draw.statistics)

        outputs = torch.empty(0)
        pieces = [rows for rows, _ in in_pieces(x)]
        for places, block, rows, results in over_draws(self.bnn, run, draws, count, pieces):
            if not len(outputs):
                outputs = room_for_outputs(count, count_rows(x), results[0, 0])
            outputs[places, rows] = results
            for name, values in sites.items():
                values[places] = block.weights[name]
        return outputs, [values.cpu() for values in sites.values()]


def check_posterior(posterior: object) -> None:
    if not isinstance(posterior, Posterior):
        raise TypeError(
            f"Expected a fitted posterior, got {type(posterior).__name__}. Pass the result of a "
            "method such as bk.sgmcmc, or an estimator's posterior_."
        )


def make_prediction(bnn: BNN, outputs: Tensor, sites: Sequence[Tensor], index: Any) -> Prediction:
    """From the net's outputs as [draws, rows, ...] and the likelihood's sites as [draws, columns].

    The prediction takes `outputs` over, and may overwrite them.
    """
    likelihood, names = bnn.likelihood, bnn.schema.names
    if likelihood.task == "classification":

        def to_log_probs(draws: Tensor) -> Tensor:
            return likelihood.log_probs(draws.flatten(0, 1)).unflatten(0, draws.shape[:2])

        classes = ClassPrediction(outputs, to_log_probs, classes=names, index=index)
        return under(classes, likelihood, outputs.shape[1:])
    between = [1] * (len(likelihood.target_shape(outputs.shape[1:])) - 1)
    law = likelihood.predictive(outputs, *(site.view(len(site), *between, -1) for site in sites))
    values = RegressionPrediction(law.draws, law.noise, mixture=law, columns=names, index=index)
    return under(values, likelihood, outputs.shape[1:])


def collect(bnn: BNN, count: int, draws: Callable[[], Any], fix: str) -> dict[str, Tensor]:
    """The weights of `count` draws, as {name: tensor [count, ...]}. Room is checked first."""
    size = sum(site.size for site in bnn.sites.values())
    what = f"{count:,} draws of {size:,} weights"
    require_memory(count * size * bnn.dtype.itemsize, bnn.device, what, fix)
    weights = {name: site.loc.new_empty(count, *site.shape) for name, site in bnn.sites.items()}
    for place, draw in enumerate(draws()):
        for name, values in weights.items():
            values[place] = bnn.network.pinned(name, draw.weights[name])
    return weights


def check_room_for_outputs(draws: int, rows: int, one_row: Tensor) -> None:
    what = f"The outputs of {draws:,} draws for {rows:,} rows"
    fix = "Predict fewer rows at a time, or pass fewer draws=."
    require_memory(draws * rows * one_row.nbytes, torch.device("cpu"), what, fix)


def room_for_outputs(draws: int, rows: int, one_row: Tensor) -> Tensor:
    check_room_for_outputs(draws, rows, one_row)
    return one_row.new_empty((draws, rows, *one_row.shape), device="cpu")


def _compact(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
