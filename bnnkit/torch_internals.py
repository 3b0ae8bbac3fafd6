"""All that bnnkit takes from torch's private names, each with a public way in case it is gone."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution


def find(module: str, name: str = "") -> Any:
    """torch.`module`, or its dotted attribute `name`. None if this torch has no such thing."""
    try:
        found = importlib.import_module(f"torch.{module}".rstrip("."))
        return attrgetter(name)(found) if name else found
    except (ImportError, AttributeError):
        return None


# Arithmetic

_foreach_add, _fused_adam = find("", "_foreach_add_"), find("", "_fused_adam_")


def add_each(targets: Sequence[Tensor], terms: Sequence[Tensor], alpha: float) -> None:
    if _foreach_add is not None:
        _foreach_add(targets, terms, alpha=alpha)
        return
    for target, term in zip(targets, terms, strict=True):
        target.add_(term, alpha=alpha)


def adam_ascent(
    position: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    count: Tensor,
    lr: float | Tensor,
    betas: tuple[float, float],
) -> None:
    """Adam's step number `count`, in place."""
    first, second = betas
    if _fused_adam is not None:
        _fused_adam(
            *([position], [gradient], [mean], [square], [], [count]),
            lr=lr.float() if isinstance(lr, Tensor) else lr,  # CUDA reads no other dtype.
            beta1=first,
            beta2=second,
            weight_decay=0.0,
            eps=1e-8,
            amsgrad=False,
            maximize=True,
        )
        return
    mean.lerp_(-gradient, 1 - first)  # of the loss, as in the fused step and so in checkpoints
    square.lerp_(gradient.square(), 1 - second)
    spread = (square / (1 - second ** count.double())).sqrt_().add_(1e-8)
    position.sub_(mean / spread * (lr / (1 - first ** count.double())))


# Tensors


def memory_of(tensor: Tensor) -> int:
    """The same for all views of one storage while that lives, and 0 if there is none."""
    try:
        storage = tensor.untyped_storage()
    except RuntimeError:  # It is sparse, or inside vmap.
        return 0
    return getattr(storage, "_cdata", None) or id(storage)


def version_of(tensor: Tensor) -> object:
    """Changes when the tensor is written to."""
    if (version := getattr(tensor, "_version", None)) is not None:
        return version
    return hash(tensor.detach().double().cpu().numpy().tobytes())


# Modes

_no_torch_function = find("", "_C.DisableTorchFunction")
outside_transforms = find("", "_C._DisableFuncTorch")  # a block beyond torch.func, or None
_top_hooks, _pop_hooks, _push_hooks = (
    find("", f"_C._autograd._{verb}_saved_tensors_default_hooks") for verb in ("top", "pop", "push")
)
_dispatch_mode = find("utils._python_dispatch", "TorchDispatchMode")
CAN_WATCH_OPERATIONS = _dispatch_mode is not None


class OperationWatcher(_dispatch_mode or object):  # type: ignore[misc]
    """Its `__torch_dispatch__` gets each operation of this thread, if `CAN_WATCH_OPERATIONS`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first operation imports it, which takes seconds


def unwatched() -> AbstractContextManager[Any]:
    """Spares torch's function modes the calls in the block."""
    return (_no_torch_function or nullcontext)()


def keeping_activations() -> AbstractContextManager[Any]:
    """Undoes any `checkpoint` around the block, so that there is no second pass."""
    if not (_top_hooks and _pop_hooks and _push_hooks):
        return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    hooks = _top_hooks(False)
    if hooks is not None and hooks[0] is not Tensor.detach:
        _pop_hooks()
        _push_hooks(Tensor.detach, Tensor.detach)
    return nullcontext()


# Operations


@cache
def name_of(operation: Any) -> str:
    """Without its overload: "add" for aten.add.Tensor."""
    return operation.__name__.partition(".")[0]


@cache
def written_arguments(operation: Any) -> dict[int, str] | None:
    """The places and names of those that an operation writes to. None if it does not say."""
    try:
        slots = enumerate(operation._schema.arguments)
        return {at: s.name for at, s in slots if s.alias_info and s.alias_info.is_write}
    except AttributeError:
        return None


# Layers


def _member(register: Callable[[nn.Module], object]) -> str:
    """The attribute in which a module keeps what `register` gives it."""
    register(probe := nn.Module())
    return next(name for name, value in vars(probe).items() if isinstance(value, dict) and value)


def _reader(member: str) -> Callable[[Any], Any]:
    return lambda layer: getattr(layer, member)


MEMBERS = (
    _member(lambda layer: layer.add_module("one", None)),
    _member(lambda layer: layer.register_parameter("one", None)),
    _member(lambda layer: layer.register_buffer("one", None)),
)
# Each gives a layer's own dict, to read or to write.
children_of, parameters_of, buffers_of = map(_reader, MEMBERS)
pre_hooks_of = _reader(_member(lambda layer: layer.register_forward_pre_hook(print)))
hooks_of = _reader(_member(lambda layer: layer.register_forward_hook(print)))


def _kinds(module: str, base: str, *words: str) -> tuple[type[Any], ...]:
    """A private base class, or else torch's public layers that have one of `words` in the name."""
    public = (kind for name, kind in vars(nn).items() if any(word in name for word in words))
    return (found,) if (found := find(f"nn.modules.{module}", base)) else tuple(public)


CONVOLUTIONS = _kinds("conv", "_ConvNd", "Conv")
DROPOUTS = _kinds("dropout", "_DropoutNd", "Dropout")
NORMS_WITH_STATISTICS = _kinds("batchnorm", "_NormBase", "BatchNorm", "InstanceNorm")


def is_spectral_parametrization(layer: nn.Module) -> bool:
    is_torchs = type(layer).__module__ == nn.utils.parametrizations.__name__
    return is_torchs and hasattr(layer, "n_power_iterations")


def convert_tensors(
    layer: nn.Module, function: Callable[[Tensor], Tensor], as_plain: bool = False
) -> None:
    """What `.to()` does to each tensor, in place. `as_plain` skips the layer's own override."""
    if apply := getattr(nn.Module if as_plain else type(layer), "_apply", None):
        apply(layer, function)
        return
    with torch.no_grad():
        for tensor in (*layer.parameters(), *layer.buffers()):
            tensor.data = function(tensor.data)


def convolve(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As a convolution layer would with these tensors for its own."""
    if hasattr(layer, "_conv_forward"):
        return layer._conv_forward(x, weight, bias)
    twin = object.__new__(layer.__class__)
    vars(twin).update(layer.__dict__, weight=weight, bias=bias)
    return type(twin).forward(twin, x)


def validates_by_default() -> bool:
    return getattr(Distribution, "_validate_args", __debug__)


def stop_validating(law: Distribution) -> None:
    law._validate_args = False


def forget_workers(loader: Any) -> None:
    """Of a copy of a DataLoader, whose persistent workers may be running."""
    loader._iterator = None


# Nests of tuples, lists and dicts


class _Container(NamedTuple):
    kind: Any
    context: Any
    parts: tuple["_Container | None", ...]


class _PlainTrees:
    """What bnnkit uses of torch's pytree. A structure is a `_Container`, or None for a leaf."""

    def __init__(self) -> None:
        self._kinds: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {}

    def register_pytree_node(self, kind: type, split: Any, join: Any) -> None:
        self._kinds[kind] = split, join

    def tree_flatten(self, nest: Any) -> tuple[list[Any], _Container | None]:
        if type(nest) in self._kinds:
            parts, context = self._kinds[type(nest)][0](nest)
        elif isinstance(nest, dict):
            parts, context = nest.values(), list(nest)
        elif isinstance(nest, list | tuple) and not isinstance(nest, torch.Size):
            parts, context = nest, None
        else:
            return [nest], None
        flat = [self.tree_flatten(part) for part in parts]
        structure = _Container(type(nest), context, tuple(each for _, each in flat))
        return [leaf for leaves, _ in flat for leaf in leaves], structure

    def tree_unflatten(self, leaves: Iterable[Any], structure: _Container | None) -> Any:
        leaves = iter(leaves)
        if structure is None:
            return next(leaves)
        kind, parts = structure.kind, [self.tree_unflatten(leaves, s) for s in structure.parts]
        if kind in self._kinds:
            return self._kinds[kind][1](parts, structure.context)
        if hasattr(structure.kind, "_fields"):
            return kind(*parts)
        is_dict = issubclass(kind, dict)
        return kind(zip(structure.context, parts, strict=True) if is_dict else parts)

    def tree_leaves(self, nest: Any) -> list[Any]:
        return self.tree_flatten(nest)[0]

    def tree_structure(self, nest: Any) -> _Container | None:
        return self.tree_flatten(nest)[1]

    def tree_map_only(self, kind: type, function: Callable[[Any], Any], nest: Any) -> Any:
        leaves, structure = self.tree_flatten(nest)
        changed = (function(leaf) if isinstance(leaf, kind) else leaf for leaf in leaves)
        return self.tree_unflatten(changed, structure)


pytree = find("utils._pytree")
if not all(hasattr(pytree, name) for name in vars(_PlainTrees) if not name.startswith("_")):
    pytree = _PlainTrees()
