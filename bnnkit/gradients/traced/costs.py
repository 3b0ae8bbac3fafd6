"""What a gradient costs, estimated from its operations.

Nothing here is timed, so a seeded run takes the same path whatever else the machine is doing.
The rates are those of one core of an ordinary server, and need only be right within a factor of 3.
"""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

_SECONDS_PER_CALL = 4e-6
_PRODUCTS_PER_SECOND = 3e10
_BYTES_PER_SECOND = 4e9
_WORTH_A_WORKER = 1e-3  # seconds for a task
_WORTH_THREADS = 5e-4  # for an operation: each waits for its slowest thread, which may be shut out
_WORK_PER_OVERHEAD = 4  # workers take turns at the overhead, which holds Python's lock
_CACHE_BYTES = 2**23  # for the largest image of a piece
_FEWEST_ROWS = 8
_SHORTEST_PIECE = 4e-3  # seconds
_BYTES_PER_WEIGHT_BYTE = 4  # Each piece makes a whole gradient, which must stay a small part.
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
    def work(self) -> float:
        """Seconds spent inside the operations."""
        return self.bytes / _BYTES_PER_SECOND + self.products / _PRODUCTS_PER_SECOND

    @property
    def suits_threads(self) -> bool:
        """Whether the operations are long enough for torch's own threads."""
        return self.work > _WORTH_THREADS * self.operations

    @property
    def shortest_task(self) -> float:
        """The least work that is worth a worker."""
        return max(_WORTH_A_WORKER, _WORK_PER_OVERHEAD * self.operations * _SECONDS_PER_CALL)

    def pieces(self, rows: int, weight_bytes: int, idle_cores: float) -> int:
        """How many pieces of a batch pay: they fit the cache, and can go to different cores."""
        wanted = max(math.ceil(self.largest_image / _CACHE_BYTES), math.ceil(idle_cores))
        most = min(
            rows // _FEWEST_ROWS,
            int(self.work / _SHORTEST_PIECE),
            self.bytes // (_BYTES_PER_WEIGHT_BYTE * weight_bytes),
        )
        return max(1, min(wanted, most))
