"""The guides that a run keeps."""

import torch
from torch import Tensor


class KeptGuides:
    """Follows `position`. Over the `averaged` steps, it follows the mean of it."""

    SAVED = ("_average",)

    def __init__(self, position: Tensor, averaged: range) -> None:
        self._position, self._averaged = position, averaged
        self._average = position.clone() if averaged else None
        self._guides: list[Tensor] = []

    @property
    def count(self) -> int:
        return len(self._guides)

    def follow(self, step: int, keep: bool) -> None:
        """`step` has just been taken, counting from 0."""
        if self._average is not None and step in self._averaged:
            self._average.lerp_(self._position, 1 / (step - self._averaged.start + 1))
        if keep:
            self._guides.append(
                (self._position if self._average is None else self._average).clone()
            )

    def since(self, first: int) -> dict[str, Tensor]:
        """{"parameters": [chains, guides, parameters]}, from guide number `first` on."""
        return {"parameters": torch.stack(self._guides[first:], dim=1)}

    def put_back(self, tensors: dict[str, Tensor]) -> None:
        self._guides += tensors["parameters"].to(self._position.device).unbind(1)
