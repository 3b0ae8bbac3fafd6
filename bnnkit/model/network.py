"""A private copy of the user's net, as a pure function of its weights."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from bnnkit.data.inputs import Inputs, Nodes, map_inputs
from bnnkit.model import spectral
from bnnkit.model.instances import Layers, Template, copy_of, layers_of, put
from bnnkit.model.layers import dropout_rates
from bnnkit.model.watcher import Call, Watcher
from bnnkit.torch_internals import NORMS_WITH_STATISTICS, convert_tensors, unwatched

Weights = Mapping[str, Tensor]

# "eval": as the net predicts. "sample": the same, but norm layers that are random use the batch's
# statistics. "train": also dropout, and whatever else the net does in training.
# "dropout": as "eval", but with dropout on.
Mode = Literal["eval", "sample", "train", "dropout"]

_continued: ContextVar[tuple[nn.Module, Layers] | None] = ContextVar("continued", default=None)


@dataclass(frozen=True)
class Behaviour:
    """What a forward pass in one mode does beside computing the outputs.

    Attributes:
        state: What it changes, and a later pass may read.
        carried: The shapes of the tensors and numbers that a draw keeps of that state.
        rewritten: The random weights that it writes to.
        differentiates: Whether it takes derivatives itself.
    """

    state: tuple[str, ...] = ()
    carried: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    rewritten: tuple[str, ...] = ()
    is_random: bool = False
    differentiates: bool = False

    @property
    def changes(self) -> tuple[str, ...]:
        return self.state + self.rewritten


class Network:
    """Runs `module` with the tensors named in `random` replaced.

    Each call works on its own instance of the module. So `module` never changes, any number of
    threads may call at once, and a block that is recomputed in the backward pass finds its weights.

    Attributes:
        behaviours: Of the modes that `bnnkit.model.examination` has tried.
    """

    def __init__(
        self, module: nn.Module, random: Collection[str], padding_rows: Mapping[str, int]
    ) -> None:
        self.module = module.eval()
        self.template = Template(module)
        self.behaviours: dict[Mode, Behaviour] = {}
        self._forward: Callable[..., Any] = _run_whole
        self._padding_rows = padding_rows
        self._needs_autograd = False
        self.float_dtypes = list({p.dtype: 0 for p in module.parameters() if p.is_floating_point()})
        self._slots = {name: slots for name, slots in _slots_of(module).items() if name in random}
        self._dtype = module.get_parameter(next(iter(self._slots))).dtype
        held = [slot for slots in self._slots.values() for slot in slots]
        layers = layers_of(module)

        def paths(test: Callable[[Any], bool]) -> list[str]:
            return [path for path, layer in layers.items() if test(layer)]

        norms = paths(_has_running_statistics)
        self.live_norms = [path for path in norms if _is_live(path, layers[path], held)]
        holders = {slot.rpartition(".")[0] for slot in held}
        self._normalised = [path for path in paths(spectral.is_normalised) if path in holders]
        self._recurrent = paths(lambda layer: isinstance(layer, nn.RNNBase))
        resting = {*norms, *paths(spectral.iterates_in_training)} - {*self.live_norms}
        self._training: dict[Mode, set[str]] = {
            "eval": set(),
            "sample": set(self.live_norms),
            "train": layers.keys() - resting,
            # In eval mode, encoder layers take a fused path that skips their dropout layers.
            "dropout": {
                *dropout_rates(module),
                *paths(lambda layer: isinstance(layer, nn.TransformerEncoderLayer)),
            },
        }
        self._no_statistics = dict.fromkeys(self._own_statistics())

    @property
    def has_statistics(self) -> bool:
        """Whether each draw needs its own running statistics to predict."""
        return bool(self.live_norms)

    @property
    def has_half_precision(self) -> bool:
        return any(dtype.itemsize < 4 for dtype in self.float_dtypes)

    def replaced_state(self) -> set[str]:
        """The names of torch's own state, which each call sets afresh."""
        names = set(self._no_statistics)
        for path in self._normalised:
            names |= {name for name, _ in self.module.get_submodule(path).named_buffers(path)}
        return names

    def calling(self, forward: Callable[..., Any]) -> "Network":
        """The same net, but `forward(layers, *inputs)` runs on the instance that holds a draw."""
        network = copy.copy(self)
        network._forward = forward
        return network

    def around(self, prepare: Callable[[Layers], None]) -> "Network":
        """The same net, but `prepare` first changes the layers of each instance."""

        def forward(layers: Layers, /, *args: Any, **kwargs: Any) -> Any:
            prepare(layers)
            return self._forward(layers, *args, **kwargs)

        return self.calling(forward)

    def replacing_all(self) -> "Network":
        """The same net, but it is given its fixed parameters too."""
        network = copy.copy(self)
        network._slots = _slots_of(self.module)
        return network

    def __call__(
        self, weights: Weights, x: Inputs, mode: Mode = "eval", statistics: Weights | None = None
    ) -> Tensor:
        """The outputs. `statistics` stand in for the net's running statistics and other state."""
        state: dict[str, Any] = self.state(weights)
        behaviour = self.behaviours.get("eval")
        if behaviour is not None and not torch.is_grad_enabled():  # They may be stored draws.
            state |= {name: state[name].clone() for name in behaviour.rewritten}
        if mode in ("sample", "train"):
            state |= self._no_statistics
        state |= {name: value.clone() for name, value in (statistics or {}).items()}
        if not self._needs_autograd:
            try:
                return _as_outputs(self._run(state, x, mode), x, self._dtype)
            except RuntimeError as error:
                if "does not require grad" not in str(error):
                    raise
        outputs = _as_outputs(self._run_with_autograd(state, x, mode), x, self._dtype)
        self._needs_autograd = True
        return outputs if torch.is_grad_enabled() else outputs.detach()

    @contextmanager
    def continuing(self, layers: Layers) -> Iterator[None]:
        """Within the block, this thread's calls run on `layers`, so that their state goes on."""
        token = _continued.set((self.module, layers))
        try:
            yield
        finally:
            _continued.reset(token)

    def state(self, weights: Weights) -> dict[str, Tensor]:
        """Each weight under every name that holds it."""
        state = {}
        for name, slots in self._slots.items():
            value = self.pinned(name, weights[name])
            state.update(dict.fromkeys(slots, value))
        return state

    def pinned(self, name: str, value: Tensor) -> Tensor:
        """`value`, with any leading dimensions, and with the net's own padding row."""
        if name not in self._padding_rows:
            return value
        own = self.module.get_parameter(name).detach()
        is_padding = torch.arange(len(own), device=own.device) == self._padding_rows[name]
        return torch.where(is_padding.unsqueeze(1), own, value)

    @torch.no_grad()
    def statistics(
        self, weights: Weights, batches: Iterable[Inputs], state: Weights | None = None
    ) -> dict[str, Tensor]:
        """The running statistics that suit `weights` and `state`: the mean over `batches`."""
        statistics = {name: torch.zeros_like(t) for name, t in self._own_statistics().items()}
        count = 0

        def average(layers: Layers) -> None:
            for name, buffer in statistics.items():
                put(layers, name, buffer)
            for path in self.live_norms:
                vars(layers[path])["momentum"] = 1 / count

        for x in batches if statistics else ():
            count += 1
            self.around(average)(weights, x, "sample", state)
        return statistics

    def plain(self, weights: Weights, statistics: Weights | None = None) -> nn.Module:
        """An ordinary copy of the net that holds one draw, in eval mode."""
        layers = layers_of(copy_of(self.module))
        module, parameters = layers[""], dict(layers[""].named_parameters())
        with torch.no_grad(), torch.inference_mode(False):
            for name in self._slots:
                parameters[name].data.copy_(self.pinned(name, weights[name]))
            for name, value in (statistics or {}).items():
                if name in parameters:
                    parameters[name].data.copy_(value)
                else:
                    put(layers, name, value.clone())
            for path in self._normalised:
                spectral.set_singular_vectors(layers[path])
        return module

    @torch.inference_mode(False)
    def converted(self, convert: Callable[[Tensor], Tensor]) -> "Network":
        """A copy on another device or in another dtype."""
        convert_tensors(module := copy_of(self.module), convert)
        return Network(module, self._slots, self._padding_rows)

    def _run(self, state: dict[str, Any], x: Inputs, mode: Mode) -> Any:
        module, layers = _continued.get() or (None, {})
        if module is self.module:
            for name, value in state.items():
                put(layers, name, value)
            if mode in ("eval", "dropout"):  # An earlier pass in training has taken these out.
                for name, buffer in self._own_statistics().items():
                    put(layers, name, state.get(name, buffer))
        else:
            layers = self.template.instance(state)
        training = self._training[mode]
        for path, layer in layers.items() if training or module else ():
            object.__setattr__(layer, "training", path in training)
        for path in self._recurrent:  # cuDNN differentiates them only in training mode.
            if path not in training and torch.is_grad_enabled():
                vars(layers[path]).update(training=True, dropout=0.0)
        for path in self._normalised:
            with unwatched():
                spectral.set_singular_vectors(layers[path])
        if isinstance(x, Nodes):
            x = {name: tensor.clone() for name, tensor in x.graph.tensors.items()}
        args, kwargs = ((), x) if isinstance(x, dict) else ((x,), {})
        behaviour = self.behaviours.get("eval")
        keeps_graph = behaviour is not None and behaviour.differentiates and mode != "train"
        with Watcher(_keeping_graph) if keeps_graph else nullcontext():
            return self._forward(layers, *args, **kwargs)

    def _run_with_autograd(self, state: dict[str, Any], x: Inputs, mode: Mode) -> Any:
        """For a net that differentiates by its inputs, even where the caller wants no gradient."""

        def usable(value: Any) -> Any:
            return value.clone() if value is not None and value.is_inference() else value

        with torch.inference_mode(False), torch.enable_grad():
            x = map_inputs(lambda t: t.clone().requires_grad_() if t.is_floating_point() else t, x)
            return self._run({name: usable(value) for name, value in state.items()}, x, mode)

    def _own_statistics(self) -> dict[str, Tensor]:
        return {
            name: buffer
            for path in self.live_norms
            for name, buffer in self.module.get_submodule(path).named_buffers(path, recurse=False)
        }


def _run_whole(layers: Layers, /, *args: Any, **kwargs: Any) -> Any:
    return layers[""](*args, **kwargs)


def _keeping_graph(call: Call) -> Any:
    """`create_graph=self.training` is common, and would cut the derivative off from the weights."""
    if call.function is torch.autograd.grad:
        call.kwargs.update(create_graph=True, retain_graph=True)
    return call.run()


def _as_outputs(result: Any, x: Inputs, dtype: torch.dtype) -> Tensor:
    outputs = getattr(result, "logits", result)
    if not isinstance(outputs, Tensor):
        raise TypeError(
            f"The net returns a {type(result).__name__}. It must return one tensor, or an "
            "object with .logits. Wrap it in a module that picks the output."
        )
    rows = (next(iter(x.values())) if isinstance(x, dict) else x).shape[:1]
    if isinstance(x, Nodes):
        outputs = x.pick(outputs)
    elif rows == (1,) and outputs.shape[:1] != rows:  # The net ends in squeeze().
        outputs = outputs.unsqueeze(0)
    # Only the net works in half precision. The likelihood does not.
    is_half = outputs.dtype in (torch.bfloat16, torch.float16)
    return outputs.to(dtype) if is_half else outputs


def _slots_of(net: nn.Module) -> dict[str, list[str]]:
    """For each parameter, under its first name, every attribute that holds it."""
    holders: dict[int, list[str]] = {}
    for prefix, layer in layers_of(net).items():
        for name, tensor in layer.named_parameters(prefix, recurse=False, remove_duplicate=False):
            holders.setdefault(id(tensor), []).append(name)
    return {names[0]: names for names in holders.values()}


def _has_running_statistics(layer: nn.Module) -> bool:
    return isinstance(layer, NORMS_WITH_STATISTICS) and layer.running_mean is not None


def _is_live(name: str, norm: nn.Module, random_slots: list[str]) -> bool:
    """A norm layer is fixed with its parameters or, if it has none, with the block around it."""
    owner = name if norm.affine else name.rpartition(".")[0]
    return any(slot.startswith(f"{owner}.") or not owner for slot in random_slots)
