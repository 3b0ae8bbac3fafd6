"""A sampler's mass, as `samples.settings` holds it."""

from collections.abc import Mapping

from torch import Tensor


class Mass(dict[str, float]):
    """{site name: mean diagonal}, with the tensors of the whole matrix behind it."""

    def __init__(self, diagonal: Mapping[str, float], tensors: Mapping[str, Tensor]) -> None:
        super().__init__(diagonal)
        self._diagonal, self._tensors = dict(diagonal), dict(tensors)


def matrix_of(mass: object) -> dict[str, Tensor]:
    """Empty for any other mass, and for one whose values were edited."""
    return mass._tensors if isinstance(mass, Mass) and mass == mass._diagonal else {}
