"""What a gradient costs, estimated from its operations.

Nothing here is timed, so a seeded run takes the same path whatever else the machine is doing.
The rates are those of one core of an ordinary server, and need only be right within a factor of 3.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

_SECONDS_PER_CALL = 4e-6
_PRODUCTS_PER_SECOND = 3e10
_BYTES_PER_SECOND = 4e9
_MATRIX_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")


@dataclass
class Cost:
    operations: int = 0
    products: int = 0  # multiplications in matrix products and convolutions
    bytes: int = 0  # of all results
    largest_image: int = 0  # bytes of the largest result of a convolution

    def count(self, operation: Any, sources: list[Tensor], results: list[Tensor]) -> None:
        """Add one operation. `results` are the tensors that it allocated."""
        self.operations += 1
        self.bytes += sum(result.nbytes for result in results)
        name = operation._opname
        if results and name in _MATRIX_PRODUCTS:
            self.products += results[0].numel() * sources[-1].shape[-2]
        elif results and name == "convolution":
            self.products += results[0].numel() * sources[1].shape[1:].numel()
            self.largest_image = max(self.largest_image, results[0].nbytes)
        elif name == "convolution_backward":
            passes = sum(result.ndim > 1 for result in results)
            self.products += passes * sources[0].numel() * sources[2].shape[1:].numel()

    @property
    def overhead(self) -> float:
        """Seconds spent calling the operations."""
        return self.operations * _SECONDS_PER_CALL

    @property
    def traffic(self) -> float:
        """Seconds spent moving their results through memory."""
        return self.bytes / _BYTES_PER_SECOND

    @property
    def work(self) -> float:
        """Seconds spent inside them."""
        return self.traffic + self.products / _PRODUCTS_PER_SECOND
