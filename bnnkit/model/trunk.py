"""Cut a net into a fixed trunk, which need run only once a row, and the head that is random.

The cut is found by watching the net, so it needs no help from its class. A net that cannot be cut
with certainty is left whole.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bnnkit.data.inputs import Inputs, Nodes, count_rows, map_inputs, named_inputs, take_rows
from bnnkit.model.bnn import BNN
from bnnkit.model.indices import checked_indices
from bnnkit.model.instances import Layers
from bnnkit.model.network import Mode, Weights
from bnnkit.model.watcher import Call, Watcher, tensors_in
from bnnkit.torch_internals import CONVOLUTIONS, pytree

_FIRST_PROBE, _SECOND_PROBE = (0, 1, 2), (1, 2)
_ROUNDING, _HALF_ROUNDING = 1e-3, 0.03  # as shares of a tensor's largest entry
_HUGE = 300.0


@dataclass(frozen=True)
class Weight:
    name: str


@dataclass(frozen=True)
class Result:
    """Counts the tensors that earlier steps returned."""

    number: int


@dataclass(frozen=True)
class Given:
    """Counts the tensors that reach a step and owe nothing to the random weights."""

    number: int


class Step(NamedTuple):
    call: str | Callable[..., Any]  # the path of a layer, or a torch function between layers
    structure: Any  # of (args, kwargs)
    leaves: list[Any]  # with a Weight, Result or Given in place of each tensor


class Tape:
    """The part of one forward pass that depends on the random weights.

    A layer is one step, so that it stays free to change with the mode.
    """

    def __init__(self, bnn: BNN, weights: Weights, x: Inputs, mode: Mode) -> None:
        self.rows = count_rows(x)
        self.steps: list[Step] = []
        self.given: list[Tensor] = []
        self.is_whole = True  # False if a value left torch, where it may have steered the net
        self._varying = bnn.network.live_norms  # They differ between draws, weights or none.
        self._known: dict[int, Weight | Result] = {}
        self._results: list[Tensor] = []  # kept, so that no other tensor takes their ids
        self._open: list[Step | None] = []  # the layers that are running
        forward = partial(self._record, bnn.network.state(weights))
        self.outputs = bnn.network.calling(forward)(weights, map_inputs(Tensor.clone, x), mode)
        self.end = self._known.get(id(self.outputs))

    def _record(self, random: Iterable[str], layers: Layers, /, *args: Any, **kwargs: Any) -> Any:
        self._known = {id(attrgetter(name)(layers[""])): Weight(name) for name in random}
        for path, layer in layers.items():
            if not any(layer.children()) or isinstance(layer, nn.MultiheadAttention):
                enter = partial(self._enter, path)
                layer.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                layer.register_forward_hook(self._leave)
        try:
            with Watcher(self._follow):
                return layers[""](*args, **kwargs)
        finally:
            self._open += [None]  # A block that is recomputed in the backward pass adds no steps.

    def _follow(self, call: Call) -> Any:
        if self._open:
            return call.run()
        count = len(self.given)
        step = self._step(*call, is_varying=False)
        result = call.run()
        if call.is_query(result):
            del self.given[count:]
        elif step is not None:
            self._finish(step, result)
        return result

    def _enter(self, path: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self._open.append(None)
        if len(self._open) == 1:
            is_random = any(id(parameter) in self._known for parameter in layer.parameters())
            is_varying = is_random or path in self._varying
            self._open[0] = self._step(path, args, kwargs, is_varying=is_varying)

    def _leave(self, layer: nn.Module, args: Any, result: Any) -> None:
        if (step := self._open.pop()) is not None:
            self._finish(step, result)

    def _step(self, call: Any, args: Any, kwargs: Any, *, is_varying: bool) -> Step | None:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        if not (is_varying or any(id(leaf) in self._known for leaf in leaves)):
            return None
        return Step(call, structure, [self._reference(leaf) for leaf in leaves])

    def _reference(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            leaf = torch.tensor(leaf)  # An array cannot be compared as an argument can.
        if not isinstance(leaf, Tensor):
            return leaf
        if source := self._known.get(id(leaf)):
            return source
        # A copy, unless it is one of the net's own, since a later step may overwrite it.
        self.given.append(leaf if isinstance(leaf, nn.Parameter) else leaf.detach().clone())
        return Given(len(self.given) - 1)

    def _finish(self, step: Step, result: Any) -> None:
        self.steps.append(step)
        parts = [part for part in pytree.tree_leaves(result) if part is not None]
        if not parts or not all(isinstance(part, Tensor) for part in parts):
            self.is_whole = False
        for tensor in tensors_in(result):
            self._known[id(tensor)] = Result(len(self._results))
            self._results.append(tensor)


@dataclass(frozen=True)
class PerRow:
    """An argument that is a multiple of the number of rows, as in `view(len(x), -1)`."""

    count: int


class Head:
    """The recorded steps as a function of the trunk's features. It calls the net's own layers."""

    def __init__(self, net: nn.Module, first: Tape, second: Tape) -> None:
        """Two passes with different numbers of rows show what follows that number."""
        self._end = first.end
        used = (net.get_submodule(s.call) for s in first.steps if isinstance(s.call, str))
        self.has_convolutions = any(isinstance(layer, CONVOLUTIONS) for layer in used)
        self._steps = [
            Step(a.call, a.structure, [*map(_general, a.leaves, b.leaves)])
            for a, b in zip(first.steps, second.steps, strict=False)
        ]
        pairs = enumerate(zip(first.given, second.given, strict=False))
        self._constants = {place: a for place, (a, b) in pairs if a.shape == b.shape}
        # Of the features. Their sizes may change, as when each batch is padded to its own length.
        self._ndims = {p: t.ndim for p, t in enumerate(first.given) if p not in self._constants}

    def __call__(self, layers: Layers, /, *only: Tensor, **several: Tensor) -> Tensor:
        features = [*only, *several.values()]
        given = self._constants | dict(zip(self._ndims, features, strict=True))
        results: list[Tensor] = []

        def value(leaf: Any) -> Any:
            if isinstance(leaf, Weight):
                return attrgetter(leaf.name)(layers[""])
            if isinstance(leaf, Result | Given):
                return results[leaf.number] if isinstance(leaf, Result) else given[leaf.number]
            return _for_rows(leaf, len(features[0]))

        for call, structure, leaves in self._steps:
            args, kwargs = pytree.tree_unflatten([*map(value, leaves)], structure)
            function = layers[call] if isinstance(call, str) else call
            results += tensors_in(function(*args, **kwargs))
        return value(self._end)

    def features_of(self, other: Tape) -> Inputs | None:
        """The inputs on which this head repeats `other`, or None if that took other steps."""
        steps = [
            Step(call, structure, [_for_rows(leaf, other.rows) for leaf in leaves])
            for call, structure, leaves in self._steps
        ]
        given = other.given
        if not (
            self._ndims
            and other.is_whole
            and isinstance(other.end, Result)
            and (steps, self._end) == (other.steps, other.end)
            and all(torch.equal(given[place], c) for place, c in self._constants.items())
            and all(given[place].ndim == ndim for place, ndim in self._ndims.items())
            and all(given[place].shape[:1] == (other.rows,) for place in self._ndims)
        ):
            return None
        features = {str(place): given[place].contiguous() for place in self._ndims}
        return features if len(features) > 1 else features.popitem()[1]


class Cut(NamedTuple):
    whole: BNN
    head: Head

    @property
    def bnn(self) -> BNN:
        """The same model, on features in place of inputs."""
        whole = self.whole
        return BNN(whole.network.calling(self.head), whole.sites, whole.likelihood, whole.schema)

    def features(self, x: Inputs) -> Inputs | None:
        """None if the net treats these rows in another way than those that showed the cut."""
        with torch.no_grad():
            return self.head.features_of(Tape(self.whole, self.whole.net_weights(), x, "eval"))


def find_cut(bnn: BNN, x: Inputs, modes: Iterable[Mode] = ()) -> Cut | None:
    """A cut that holds in eval mode and in `modes`, judged on a few rows of `x`."""
    if not bnn.fixed or isinstance(x, Nodes):
        return None
    few, fewer = (take_rows(x, rows) for rows in (_FIRST_PROBE, _SECOND_PROBE))
    modes = dict.fromkeys(("eval", *modes))
    for behaviour in (bnn.behaviour(x, mode) for mode in modes):
        if behaviour.is_random or behaviour.differentiates or behaviour.changes:
            return None
    with torch.inference_mode(False), torch.enable_grad():
        # Other weights expose a feature that depends on them in a way that was not recorded.
        moved = {name: weight.requires_grad_() for name, weight in moved_weights(bnn).items()}
        first = Tape(bnn, bnn.net_weights(), few, "eval")
        cut = None
        for mode in modes:
            second = Tape(bnn, moved, fewer, mode)
            cut = cut or Cut(bnn, Head(bnn.net, first, second))
            if not _holds(cut, first, second, moved, mode):
                return None
    return cut if cut and _spares_work(few, first) and _keeps_rows_apart(cut, few, first) else None


def moved_weights(bnn: BNN) -> dict[str, Tensor]:
    """Near the net's own, which may be zeros that hide what the net does."""
    generator, moved = torch.Generator(bnn.device).manual_seed(0), {}
    for name, weight in bnn.net_weights().items():
        shift = weight.new_empty(weight.shape).normal_(generator=generator)
        moved[name] = weight + 0.1 * bnn.sites[name].std * shift
    return moved


def _holds(cut: Cut, first: Tape, second: Tape, weights: Weights, mode: Mode) -> bool:
    """Whether features ignore the weights and the other rows, and the head acts as the net does."""
    few, fewer = cut.head.features_of(first), cut.head.features_of(second)
    if few is None or fewer is None:
        return False
    shared = [tensor[1:] for tensor in named_inputs(few).values()]
    outputs = cut.bnn.network(weights, map_inputs(Tensor.clone, fewer), mode)
    seed = torch.arange(1, outputs.numel() + 1).to(outputs).sin().view_as(outputs)
    own, expected = (
        [f, *torch.autograd.grad(f, [*weights.values()], seed, materialize_grads=True)]
        for f in (outputs, second.outputs)
    )
    return _agree(cut, shared, tensors_in(fewer)) and _agree(cut, own, expected)


def _keeps_rows_apart(cut: Cut, few: Inputs, first: Tape) -> bool:
    """Whether a row's features stay the same beside a huge row, and beside one of NaN.

    Those move a maximum over the batch, and pass a gate or a clamp that is idle on ordinary rows.
    """
    expected = tensors_in(cut.head.features_of(first))
    for row, change in enumerate([lambda t: _HUGE * (t.abs() + 1), lambda t: t * torch.nan]):
        pair = take_rows(few, (row, row))
        for tensor in tensors_in(pair):
            if tensor.is_floating_point():
                tensor[1] = change(tensor[1])
        try:
            with checked_indices(cut.whole.device):
                features = cut.features(pair)
        except (ValueError, RuntimeError, IndexError, AssertionError):  # The net checks its inputs.
            features = cut.features(take_rows(few, (row, row)))
        found = [tensor[0] for tensor in tensors_in(features)]
        if not (found and _agree(cut, found, [tensor[row] for tensor in expected])):
            return False
    return True


def _spares_work(x: Inputs, first: Tape) -> bool:
    """False if all fixed weights come after the random ones, so that the features are just `x`."""
    inputs = [tensor.flatten() for tensor in named_inputs(x).values()]
    features = (given for given in first.given if given.shape[:1] == (first.rows,))
    return any(not any(torch.equal(f.flatten(), i) for i in inputs) for f in features)


def _agree(cut: Cut, found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    rounding = _HALF_ROUNDING if cut.whole.network.has_half_precision else _ROUNDING
    pairs = (
        (a.detach().double(), b.detach().double()) for a, b in zip(found, expected, strict=True)
    )
    return all(torch.allclose(a, b, rtol=0, atol=rounding * float(b.abs().max())) for a, b in pairs)


def _general(first: Any, second: Any) -> Any:
    if type(first) is int and first != second:
        return PerRow(first // len(_FIRST_PROBE))
    return first


def _for_rows(leaf: Any, rows: int) -> Any:
    return leaf.count * rows if isinstance(leaf, PerRow) else leaf
