"""Likelihoods of class labels."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn import functional

from bnnkit.checks import check_choice, check_positive, listed
from bnnkit.data.labels import Classes, class_indices, find_classes
from bnnkit.data.weights import Weighted, apart, fill_labels, times, weighted_labels
from bnnkit.errors import warn
from bnnkit.likelihoods.base import BuiltIn, Likelihood
from bnnkit.likelihoods.fisher import Fisher, SoftmaxFisher

_RESHAPES = ("View", "Squeeze", "Unsqueeze", "Select", "Slice", "Reshape", "Alias", "Clone")
_KEEP_ORDER = (
    *("View", "UnsafeView", "Slice", "Alias", "Clone", "Upsample", "Softmax", "LogSoftmax"),
    *("AddBackward", "MulBackward", "DivBackward"),
)


class _Unstated(int):
    """A default that can be told from the same number, given on purpose."""


LAST = _Unstated(-1)


@dataclass(frozen=True, repr=False)
class Classification(BuiltIn):
    task = "classification"
    outputs: str = "logits"
    class_weight: Any = field(default=None, kw_only=True)  # becomes weights, or (label, weight)s

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.class_weight is not None:
            object.__setattr__(self, "class_weight", _checked_class_weight(self.class_weight))

    def weight_of_each_class(self, count: int, names: Classes | None) -> Tensor | None:
        if self.class_weight is None:
            return None
        weights, labels = self.class_weight, names or range(count)
        if isinstance(weights[0], tuple):
            if unknown := [label for label, _ in weights if label not in labels]:
                raise ValueError(
                    f"class_weight names {listed(unknown)}, but the classes are {listed(labels)}."
                )
            weights = [dict(weights).get(label, 1.0) for label in labels]
        if len(weights) != count:
            raise ValueError(
                f"class_weight has {len(weights)} entries, but the net has {count} classes. Give "
                "one weight per class, or {label: weight}."
            )
        return torch.tensor(weights, dtype=torch.float64, device="cpu")

    @abstractmethod
    def label_shape(self, output_shape: Sequence[int]) -> tuple[tuple[int, ...], int]:
        """The shape of the labels, and the number of classes."""

    def target_shape(self, output_shape: Sequence[int]) -> tuple[int, ...]:
        return self.label_shape(output_shape)[0]

    def names(self, y: Any, output_shape: Sequence[int]) -> Classes | None:
        labels, _ = fill_labels(apart(y)[0], self.missing == "skip", 0)
        return find_classes(labels, *self.label_shape(output_shape))

    def targets(self, y: Any, output_shape: Sequence[int], names: Classes | None) -> Tensor:
        return class_indices(y, *self.label_shape(output_shape), names)

    def weighted_targets(
        self, y: Any, output_shape: Sequence[int], names: Classes | None
    ) -> tuple[Tensor, Tensor | None]:
        shape, count = self.label_shape(output_shape)
        by_class = self.weight_of_each_class(count, names)
        return weighted_labels(y, shape, count, names, self.missing == "skip", by_class)

    def log_prob(self, outputs: Tensor, y: Tensor, log_noise: None = None) -> Tensor:
        return self.log_probs(outputs).gather(-1, y.long().unsqueeze(-1)).squeeze(-1)

    def parameters(self, outputs: Tensor, log_noise: None = None) -> tuple[Tensor, ...]:
        return (self.log_probs(outputs),)

    def distribution(self, *parameters: Tensor) -> dist.Categorical:
        return dist.Categorical(logits=parameters[0])

    def unexplained(self, outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        shares = y.long().flatten().bincount(weights.flatten()) / weights.sum()
        nll = -times(weights, self.log_prob(outputs, y)).sum() / weights.sum()
        return nll / torch.special.entr(shares).sum()

    def on_logits(self) -> Likelihood:
        return replace(self, outputs="logits")


@dataclass(frozen=True, repr=False)
class Categorical(Classification):
    """One of C classes per row, pixel or token. The label -100 is left out, as in torch.

    Attributes:
        outputs: What the net returns: "logits", "probs" or "log_probs".
        class_dim: The dimension of the outputs that holds the classes: 1 for [N, C, H, W].
            Predicted probabilities have the classes last in any case.
        class_weight: How many times a target of each class counts, in the fit and in the scores:
            one number per class, or {label: weight}.
        missing: "skip" leaves out labels that are NaN or None.

    Examples:
        >>> bnn = bk.lift(net_with_softmax, likelihood=bk.likelihoods.Categorical("probs"))
    """

    class_dim: int = field(default=LAST, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("outputs", self.outputs, ("logits", "probs", "log_probs"))
        if not isinstance(self.class_dim, int) or self.class_dim == 0:
            raise ValueError(
                f"class_dim must be a dimension after the rows, such as 1 or -1, got "
                f"{self.class_dim!r}."
            )

    @property
    def coupled_dim(self) -> int:
        return int(self.class_dim)

    @property
    def final_activation(self) -> str:
        return {"logits": "identity", "probs": "softmax", "log_probs": "log_softmax"}[self.outputs]

    def label_shape(self, output_shape: Sequence[int]) -> tuple[tuple[int, ...], int]:
        shape = list(output_shape)
        count = shape.pop(self.class_dim)
        return tuple(shape), count

    def weighted_targets(
        self, y: Any, output_shape: Sequence[int], names: Classes | None
    ) -> tuple[Tensor, Tensor | None]:
        given, shape = tuple(getattr(apart(y)[0], "shape", ())), tuple(output_shape)
        is_other = given not in (self.target_shape(shape), (*self.target_shape(shape), 1))
        if len(shape) > 2 and is_other and given == shape[:1] + shape[2:] and self.class_dim == -1:
            raise ValueError(
                f"y has shape {given} and the net's outputs {shape}, so the classes seem to be in "
                "dimension 1, and not last. Use likelihoods.Categorical(class_dim=1)."
            )
        if given == shape and self.class_dim != -1:  # one-hot, laid out like the outputs
            one_hot = torch.as_tensor(apart(y)[0]).movedim(self.class_dim, -1)
            y = Weighted(one_hot, apart(y)[1])
        return super().weighted_targets(y, output_shape, names)

    def log_probs(self, outputs: Tensor) -> Tensor:
        dim = self.coupled_dim
        found = _safe_log(outputs) if self.outputs == "probs" else outputs.log_softmax(dim)
        return found if dim == -1 else found.movedim(dim, -1)

    def logits(self, outputs: Tensor, unsquashed: Tensor | None) -> Tensor:
        if self.outputs != "logits" and unsquashed is not None:
            return unsquashed
        floor = torch.finfo(outputs.dtype).tiny ** 0.5
        return outputs.clamp_min(floor).log() if self.outputs == "probs" else outputs

    def fisher(self, outputs: Tensor, weights: Tensor) -> Fisher:
        probs = outputs.softmax(self.coupled_dim)
        return SoftmaxFisher(weights.unsqueeze(self.coupled_dim) * probs, probs)

    def _stated(self) -> list[str]:
        names = [name for name in super()._stated() if name != "class_dim"]
        return names if isinstance(self.class_dim, _Unstated) else [*names, "class_dim"]

    def _check_class_dim(self, outputs: Tensor) -> None:
        shape = tuple(outputs.shape)
        if len(shape) > 1 and not -len(shape) < self.class_dim < len(shape):
            raise ValueError(
                f"class_dim is {self.class_dim}, but the net returns shape {shape}. Give the "
                "dimension that holds the classes."
            )
        if not isinstance(self.class_dim, _Unstated) or len(shape) < 3 or shape[1] < 2:
            return
        question = (
            f"The net returns shape {shape}, so its classes may be in dimension 1 or in the last. "
            "Say which, with likelihoods.Categorical(class_dim=1) or class_dim=-1."
        )
        source = _source_of_logits(outputs)
        if source == "convolution":
            raise ValueError(f"{question} It ends in a convolution, whose channels are in 1.")
        is_like_images = len(shape) > 3 and shape[1] < shape[-1]
        if source != "dense" and (shape[1] == shape[-1] or is_like_images):
            warn(f"{question} The last is assumed.")

    def check_outputs(self, outputs: Tensor) -> None:
        self._check_class_dim(outputs)
        if outputs.ndim < 2 or outputs.shape[self.class_dim] < 2:
            raise ValueError(
                f"Categorical needs one output per class, but the net returns shape "
                f"{tuple(outputs.shape)}. For one output use likelihoods.Bernoulli, and for "
                "regression likelihoods.Gaussian."
            )
        last = outputs.movedim(self.coupled_dim, -1)
        if self.outputs == "logits":
            if _are_probabilities(last) or _last_operation(outputs).startswith("Softmax"):
                raise ValueError(
                    "The net ends in softmax, but the likelihood takes its outputs for logits. "
                    'Remove the softmax, or use likelihoods.Categorical(outputs="probs").'
                )
        elif not _are_probabilities(last if self.outputs == "probs" else last.exp()):
            raise ValueError(
                f"The likelihood was given outputs={self.outputs!r}, but the net's outputs are "
                'not normalised over the classes. For raw scores use outputs="logits".'
            )


@dataclass(frozen=True, repr=False)
class Bernoulli(Classification):
    """A yes or no for each output of the net. Predictions have two columns: no, then yes.

    Attributes:
        outputs: What the net returns: "logits" or "probs".
        class_weight: As for `Categorical`: how many times a no counts, then a yes.
        missing: "skip" leaves out labels that are NaN or None. The label -100 always is.

    Examples:
        >>> bnn = bk.lift(nn.Linear(4, 1), likelihood=bk.likelihoods.Bernoulli())
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("outputs", self.outputs, ("logits", "probs"))

    @property
    def final_activation(self) -> str:
        return "sigmoid" if self.outputs == "probs" else "identity"

    def label_shape(self, output_shape: Sequence[int]) -> tuple[tuple[int, ...], int]:
        is_column = len(output_shape) > 1 and output_shape[-1] == 1
        return tuple(output_shape[:-1] if is_column else output_shape), 2

    def log_probs(self, outputs: Tensor) -> Tensor:
        outputs = outputs.reshape(self.label_shape(outputs.shape)[0])
        if self.outputs == "probs":
            return _safe_log(torch.stack([1 - outputs, outputs], dim=-1))
        return -functional.softplus(torch.stack([outputs, -outputs], dim=-1))

    def logits(self, outputs: Tensor, unsquashed: Tensor | None) -> Tensor:
        if self.outputs == "logits":
            return outputs
        return outputs.logit(torch.finfo(outputs.dtype).eps) if unsquashed is None else unsquashed

    def fisher(self, outputs: Tensor, weights: Tensor) -> Fisher:
        return Fisher(weights.reshape(outputs.shape) * outputs.sigmoid() * (-outputs).sigmoid())

    def check_outputs(self, outputs: Tensor) -> None:
        if self.outputs == "logits" and _last_operation(outputs).startswith(("Sigmoid", "Softmax")):
            raise ValueError(
                "The net ends in sigmoid or softmax, but the likelihood takes its outputs for "
                'logits. Remove it, or use likelihoods.Bernoulli(outputs="probs").'
            )
        if self.outputs == "probs" and (
            bool(((outputs < 0) | (outputs > 1)).any())
            or _last_operation(outputs).startswith(("Addmm", "Mm"))
        ):
            raise ValueError(
                'The likelihood was given outputs="probs", but the net\'s outputs are not bound '
                'to [0, 1]. For raw scores use outputs="logits".'
            )


def _checked_class_weight(given: Any) -> tuple[Any, ...]:
    if isinstance(given, Mapping) or hasattr(given, "iloc"):
        given = [(getattr(label, "item", lambda x=label: x)(), w) for label, w in given.items()]
    entries = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(entries, list | tuple) or not entries:
        raise TypeError(
            f"class_weight must be one number per class, or {{label: weight}}, got {given!r}. "
            "For balanced classes, give rows / (classes * count of each class)."
        )

    def checked(weight: Any) -> float:
        return check_positive("class_weight", weight, or_zero=True)

    return tuple(
        (entry[0], checked(entry[1])) if isinstance(entry, list | tuple) else checked(entry)
        for entry in entries
    )


def _source_of_logits(outputs: Tensor) -> str | None:
    """ "convolution" or "dense", if the outputs keep the layout that such a layer gave them."""
    node, is_reshaped = outputs.grad_fn, False
    while node is not None and node.name().startswith(_KEEP_ORDER):
        is_reshaped |= "View" in node.name()
        node = node.next_functions[0][0]
    name = "" if node is None else node.name()
    if name.startswith("Convolution") and not is_reshaped:
        return "convolution"
    return "dense" if name.startswith(("Addmm", "Mm", "Bmm")) else None


def _safe_log(probs: Tensor) -> Tensor:
    return probs.clamp_min(torch.finfo(probs.dtype).tiny).log()


def _are_probabilities(outputs: Tensor) -> bool:
    return bool((outputs >= 0).all() and ((outputs.sum(-1) - 1).abs() < 1e-4).all())


def _last_operation(outputs: Tensor) -> str:
    """Asks autograd, since a fresh net's logits often lie in [0, 1] by chance."""
    node = outputs.grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return "" if node is None else node.name()
