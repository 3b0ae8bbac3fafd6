"""Likelihoods of class labels."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn import functional

from bnnkit.checks import check_choice
from bnnkit.data.labels import Classes, class_indices, find_classes
from bnnkit.likelihoods.base import Likelihood, Quantity
from bnnkit.likelihoods.fisher import Fisher, in_runs

_RESHAPES = ("View", "Squeeze", "Unsqueeze", "Select", "Slice", "Reshape", "Alias", "Clone")


@dataclass(frozen=True)
class Classification(Likelihood):
    task = "classification"
    outputs: str = "logits"

    @abstractmethod
    def label_shape(self, output_shape: Sequence[int]) -> tuple[tuple[int, ...], int]:
        """The shape of the labels, and the number of classes."""

    def target_shape(self, output_shape: Sequence[int]) -> tuple[int, ...]:
        return self.label_shape(output_shape)[0]

    def names(self, y: Any, output_shape: Sequence[int]) -> Classes | None:
        return find_classes(y, *self.label_shape(output_shape))

    def targets(self, y: Any, output_shape: Sequence[int], names: Classes | None) -> Tensor:
        return class_indices(y, *self.label_shape(output_shape), names)

    def log_prob(self, outputs: Tensor, y: Tensor, log_noise: None = None) -> Tensor:
        return self.log_probs(outputs).gather(-1, y.unsqueeze(-1)).squeeze(-1)

    def parameters(self, outputs: Tensor, log_noise: None = None) -> tuple[Tensor, ...]:
        return (self.log_probs(outputs),)

    def distribution(self, *parameters: Tensor) -> dist.Categorical:
        return dist.Categorical(logits=parameters[0])

    def quantities(self, prediction: Any, row: int | None) -> dict[str, Quantity]:
        if row is None:
            return {}
        outputs = prediction.draws[:, row].double()
        # Without the floor, a class masked by -inf or -1e9 would swamp the centring.
        log_probs = self.log_probs(outputs).clamp(
            math.log(torch.finfo(prediction.probs.dtype).tiny)
        )
        logits = log_probs - log_probs.mean(-1, keepdim=True)
        first = int(logits.shape[-1] == 2)  # Of two centred logits, one only mirrors the other.
        return {"logit": Quantity(logits, outputs.max().abs() + log_probs.abs().max(), first)}

    def unexplained(self, outputs: Tensor, y: Tensor) -> Tensor:
        entropy = torch.special.entr(y.flatten().bincount() / y.numel()).sum()
        return -self.log_prob(outputs, y).mean() / entropy

    def on_logits(self) -> Likelihood:
        return replace(self, outputs="logits")


@dataclass(frozen=True)
class Categorical(Classification):
    """One of C classes per row, from a net whose last dimension has C entries.

    Attributes:
        outputs: What the net returns: "logits", "probs" or "log_probs".

    Examples:
        >>> bnn = bk.lift(net_with_softmax, likelihood=bk.likelihoods.Categorical("probs"))
    """

    def __post_init__(self) -> None:
        check_choice("outputs", self.outputs, ("logits", "probs", "log_probs"))

    def label_shape(self, output_shape: Sequence[int]) -> tuple[tuple[int, ...], int]:
        return tuple(output_shape[:-1]), output_shape[-1]

    def log_probs(self, outputs: Tensor) -> Tensor:
        return _safe_log(outputs) if self.outputs == "probs" else outputs.log_softmax(-1)

    def logits(self, outputs: Tensor, unsquashed: Tensor | None) -> Tensor:
        if self.outputs != "logits" and unsquashed is not None:
            return unsquashed
        floor = torch.finfo(outputs.dtype).tiny ** 0.5
        return outputs.clamp_min(floor).log() if self.outputs == "probs" else outputs

    def fisher(self, outputs: Tensor) -> Fisher:
        return Fisher(in_runs(outputs.softmax(-1)), is_softmax=True)

    def check_outputs(self, outputs: Tensor) -> None:
        if outputs.ndim < 2 or outputs.shape[-1] < 2:
            raise ValueError(
                f"Categorical needs one output per class, but the net returns shape "
                f"{tuple(outputs.shape)}. For one output use likelihoods.Bernoulli, and for "
                "regression likelihoods.Gaussian."
            )
        if self.outputs == "logits":
            if _are_probabilities(outputs) or _last_operation(outputs).startswith("Softmax"):
                raise ValueError(
                    "The net ends in softmax, but the likelihood takes its outputs for logits. "
                    'Remove the softmax, or use likelihoods.Categorical(outputs="probs").'
                )
        elif not _are_probabilities(outputs if self.outputs == "probs" else outputs.exp()):
            raise ValueError(
                f"The likelihood was given outputs={self.outputs!r}, but the net's outputs are "
                'not normalised over their last dimension. For raw scores use outputs="logits".'
            )


@dataclass(frozen=True)
class Bernoulli(Classification):
    """A yes or no for each output of the net. Predictions have two columns: no, then yes.

    Attributes:
        outputs: What the net returns: "logits" or "probs".

    Examples:
        >>> bnn = bk.lift(nn.Linear(4, 1), likelihood=bk.likelihoods.Bernoulli())
    """

    def __post_init__(self) -> None:
        check_choice("outputs", self.outputs, ("logits", "probs"))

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

    def fisher(self, outputs: Tensor) -> Fisher:
        return Fisher(in_runs(outputs.sigmoid() * (-outputs).sigmoid()))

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
