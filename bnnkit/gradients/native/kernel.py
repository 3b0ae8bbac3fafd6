"""A model in the kernel's terms, and the calls into it. The structs mirror the C++ ones."""

import ctypes
import itertools
from collections.abc import Callable
from concurrent.futures import Executor
from ctypes import byref, c_double, c_float, c_int64, c_void_p

import torch
from torch import Tensor

from bnnkit import likelihoods
from bnnkit.data.batches import Batch
from bnnkit.gradients.native.build import library
from bnnkit.gradients.native.recognition import Dense
from bnnkit.model.bnn import BNN

_ACTIVATIONS = ("identity", "leaky_relu", "tanh", "sigmoid", "silu", "gelu")
_LIKELIHOODS = (
    likelihoods.Categorical,
    likelihoods.Bernoulli,
    likelihoods.Gaussian,
    likelihoods.Heteroscedastic,
    likelihoods.Poisson,
)
_WORK_FOR_THREADS = 5e6  # multiplications in a call, below which waking a thread does not pay


def struct(**fields: type) -> type[ctypes.Structure]:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


_Layer = struct(
    inputs=c_int64, outputs=c_int64, weight=c_int64, bias=c_int64, activation=c_int64, slope=c_float
)
Net = struct(
    depth=c_int64,
    layers=c_void_p,
    likelihood=c_int64,
    is_weighted=c_int64,
    log_noise=c_int64,
    y_mean=c_void_p,
    y_std=c_void_p,
    noise=c_void_p,
)
Data = struct(rows=c_int64, x=c_void_p, y=c_void_p)


def knows_likelihood(bnn: BNN) -> bool:
    return type(bnn.likelihood) in _LIKELIHOODS and bnn.likelihood.final_activation == "identity"


class Kernel:
    """Works on `position`, a contiguous float32 [chains, weights] buffer on the CPU."""

    def __init__(
        self,
        bnn: BNN,
        stack: list[Dense],
        position: Tensor,
        is_weighted: bool,
        workers: Executor | None,
    ) -> None:
        self._library = library()
        self._library.add_gradient.restype = c_double
        self._position = position
        starts = itertools.accumulate((site.size for site in bnn.sites.values()), initial=0)
        self.offsets = offsets = dict(zip(bnn.sites, starts, strict=False))
        self._layers = (_Layer * len(stack))()
        for place, layer in enumerate(stack):
            outputs, inputs = layer.shape or bnn.sites[layer.weight].shape
            at = offsets[layer.weight], offsets[layer.bias] if layer.bias else -1
            activation = _ACTIVATIONS.index(layer.activation)
            self._layers[place] = _Layer(inputs, outputs, *at, activation, layer.slope)
        self._inputs = self._layers[0].inputs
        self._columns = _per_column(bnn, outputs)
        self.net = Net(
            len(stack),
            ctypes.addressof(self._layers),
            _LIKELIHOODS.index(type(bnn.likelihood)),
            is_weighted,
            next((offsets[name] for name in bnn.likelihood_sites), -1),
            *(row.data_ptr() for row in self._columns),
        )
        self._workers, self._takes_steps = workers, False

    def add_to(self, out: Tensor, batch: Batch, alpha: float) -> Tensor:
        """As `Gradient.add_to`, for the log-likelihood."""
        x, y = self.checked(*batch, batch.y.shape[:2].numel())
        assert out.stride() == self._position.stride()
        rows, values = y.shape[1], [0.0] * len(out)

        def add(chain: int) -> None:
            data = Data(rows, row_address(x, chain), row_address(y, chain))
            values[chain] = self._library.add_gradient(
                byref(self.net),
                byref(data),
                row_address(self._position, chain),
                c_float(alpha),
                row_address(out, chain),
            )

        self.for_each_chain(add, rows)
        return torch.tensor(values, dtype=out.dtype, device=out.device)

    def describe(self) -> str:
        return "C++ kernel" if self._takes_steps else "C++ kernel (gradient only)"

    def for_whole_steps(self) -> ctypes.CDLL:
        self._takes_steps = True
        return self._library

    def checked(self, x: object, y: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        """The kernel reads raw memory, and an augmentation or a Dataset may change its form."""
        assert isinstance(x, Tensor)
        if x.dtype != torch.float32 or x.numel() != rows * self._inputs:
            raise ValueError(
                f"The net takes {self._inputs} float32 features a row, but a batch has "
                f"{x.numel() // rows} of {x.dtype}. Every batch must have the same form."
            )
        return x.contiguous(), y.contiguous()

    def for_each_chain(self, work: Callable[[int], None], rows: int) -> None:
        chains = range(len(self._position))
        if self._workers is None or rows * self._position.numel() < _WORK_FOR_THREADS:
            for chain in chains:
                work(chain)
            return
        # Each free thread takes the next chain, so a busy core holds up only its own.
        list(self._workers.map(work, chains))


def row_address(buffer: Tensor, chain: int) -> c_void_p:
    return c_void_p(buffer.data_ptr() + chain * buffer.stride(0) * buffer.itemsize)


def _per_column(bnn: BNN, columns: int) -> list[Tensor]:
    """The mean and the std of y, and the given noise."""
    likelihood = bnn.likelihood
    if not isinstance(likelihood, likelihoods.Gaussian | likelihoods.Heteroscedastic):
        return []
    values = likelihood.scaling.mean, likelihood.scaling.std, getattr(likelihood, "std", 1) or 1
    rows = (torch.tensor(v, dtype=torch.float32, device="cpu").flatten() for v in values)
    return [row.repeat(columns // len(row)) for row in rows]
