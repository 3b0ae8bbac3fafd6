"""A model in the kernel's terms, and the calls into it. The structs mirror the C++ ones."""

import ctypes
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from ctypes import byref, c_double, c_float, c_int64, c_uint64, c_void_p

import torch
from torch import Tensor

from bnnkit import likelihoods, priors
from bnnkit.data.batches import ArrayRows, Batch
from bnnkit.gradients.native.build import library
from bnnkit.gradients.native.recognition import Dense
from bnnkit.model.bnn import BNN
from bnnkit.model.site import Site
from bnnkit.run.context import Run

_ACTIVATIONS = ("identity", "leaky_relu", "tanh", "sigmoid")
_FAMILIES = (priors.Gaussian, priors.Laplace, priors.StudentT)
_LIKELIHOODS = (likelihoods.Categorical, likelihoods.Bernoulli, likelihoods.Gaussian)
_WORK_FOR_THREADS = 5e6  # multiplications in a call, below which waking a thread does not pay


def _struct(**fields: type) -> type[ctypes.Structure]:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


_Layer = _struct(
    inputs=c_int64, outputs=c_int64, weight=c_int64, bias=c_int64, activation=c_int64, slope=c_float
)
_Net = _struct(
    depth=c_int64,
    layers=c_void_p,
    likelihood=c_int64,
    log_noise=c_int64,
    y_mean=c_void_p,
    y_std=c_void_p,
    noise=c_void_p,
)
_Data = _struct(rows=c_int64, x=c_void_p, y=c_void_p)
_Site = _struct(
    offset=c_int64,
    size=c_int64,
    family=c_int64,
    a=c_float,
    b=c_float,
    mass=c_float,
    centre=c_void_p,
)


def knows_likelihood(bnn: BNN) -> bool:
    is_raw = getattr(bnn.likelihood, "outputs", "logits") == "logits"
    return type(bnn.likelihood) in _LIKELIHOODS and is_raw


def knows_steps(run: Run) -> bool:
    """Whether the batches and the priors are such that it could take whole steps."""
    bnn, is_plain = run.bnn, run.batches.augment is None and isinstance(run.batches.rows, ArrayRows)
    return is_plain and all(type(site.prior) in _FAMILIES for site in bnn.sites.values())


class Kernel:
    """Works on `position`, a contiguous float32 [chains, weights] buffer on the CPU."""

    def __init__(
        self, bnn: BNN, stack: list[Dense], position: Tensor, workers: Executor | None
    ) -> None:
        self._library = library()
        self._library.add_gradient.restype = c_double
        self._position, self._sites = position, list(bnn.sites.values())
        starts = itertools.accumulate((site.size for site in self._sites), initial=0)
        self._offsets = offsets = dict(zip(bnn.sites, starts, strict=False))
        self._layers = (_Layer * len(stack))()
        for place, layer in enumerate(stack):
            outputs, inputs = bnn.sites[layer.weight].shape
            at = offsets[layer.weight], offsets[layer.bias] if layer.bias else -1
            activation = _ACTIVATIONS.index(layer.activation)
            self._layers[place] = _Layer(inputs, outputs, *at, activation, layer.slope)
        self._inputs = self._layers[0].inputs
        self._columns = _per_column(bnn, outputs)
        self._net = _Net(
            len(stack),
            ctypes.addressof(self._layers),
            _LIKELIHOODS.index(type(bnn.likelihood)),
            next((offsets[name] for name in bnn.likelihood_sites), -1),
            *(row.data_ptr() for row in self._columns),
        )
        self._centres = [
            s.loc.expand(s.shape).contiguous() if s.loc.any() else None for s in self._sites
        ]
        self._workers, self._takes_steps = workers, False

    def add_to(self, out: Tensor, batch: Batch, alpha: float) -> Tensor:
        """As `Gradient.add_to`, for the log-likelihood."""
        x, y = self._checked(*batch, batch.y.shape[:2].numel())
        assert out.stride() == self._position.stride()
        rows, values = y.shape[1], [0.0] * len(out)

        def add(chain: int) -> None:
            data = _Data(rows, _row(x, chain), _row(y, chain))
            values[chain] = self._library.add_gradient(
                byref(self._net),
                byref(data),
                _row(self._position, chain),
                c_float(alpha),
                _row(out, chain),
            )

        self._for_each_chain(add, rows)
        return torch.tensor(values, dtype=out.dtype, device=out.device)

    def describe(self) -> str:
        return "C++ kernel" if self._takes_steps else "C++ kernel (gradient only)"

    def advance(
        self,
        momentum: Tensor,
        mass: Sequence[float],
        moves: Sequence[tuple[float, float, float, float]],
        rows: ArrayRows,
        *,
        per_epoch: int,
        first: int,
        seed: int,
    ) -> Tensor:
        """Langevin steps from step `first`. Returns the log-likelihoods as [steps, chains]."""
        self._takes_steps = True
        x, y = self._checked(rows.x, rows.y, len(rows))
        sites = (_Site * len(self._sites))()
        for place, (site, centre) in enumerate(zip(self._sites, self._centres, strict=True)):
            at = None if centre is None else centre.data_ptr()
            sites[place] = _Site(
                self._offsets[site.name], site.size, *_score(site), mass[place], at
            )
        table = (c_float * (4 * len(moves)))(*itertools.chain.from_iterable(moves))
        values = momentum.new_empty(len(momentum), len(moves))
        shared = (
            *(
                byref(self._net),
                byref(_Data(len(y), x.data_ptr(), y.data_ptr())),
                c_int64(per_epoch),
            ),
            *(
                sites,
                c_int64(len(sites)),
                table,
                c_int64(first),
                c_int64(len(moves)),
                c_uint64(seed),
            ),
        )

        def advance(chain: int) -> None:
            state = (_row(buffer, chain) for buffer in (self._position, momentum, values))
            self._library.advance(*shared, c_int64(chain), *state)

        self._for_each_chain(advance, len(moves) * len(y) // per_epoch)
        return values.T

    def _checked(self, x: object, y: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        """The kernel reads raw memory, and an augmentation or a Dataset may change its form."""
        assert isinstance(x, Tensor)
        if x.dtype != torch.float32 or x.numel() != rows * self._inputs:
            raise ValueError(
                f"The net takes {self._inputs} float32 features a row, but a batch has "
                f"{x.numel() // rows} of {x.dtype}. Every batch must have the same form."
            )
        return x.contiguous(), y.contiguous()

    def _for_each_chain(self, work: Callable[[int], None], rows: int) -> None:
        chains = range(len(self._position))
        if self._workers is None or rows * self._position.numel() < _WORK_FOR_THREADS:
            for chain in chains:
                work(chain)
            return
        # Each free thread takes the next chain, so a busy core holds up only its own.
        list(self._workers.map(work, chains))


def _row(buffer: Tensor, chain: int) -> c_void_p:
    return c_void_p(buffer.data_ptr() + chain * buffer.stride(0) * buffer.itemsize)


def _per_column(bnn: BNN, columns: int) -> list[Tensor]:
    """The mean and the std of y, and the given noise."""
    likelihood = bnn.likelihood
    if not isinstance(likelihood, likelihoods.Gaussian):
        return []
    values = likelihood.scaling.mean, likelihood.scaling.std, likelihood.std or 1.0
    return [
        torch.tensor(v, dtype=bnn.dtype, device="cpu").expand(columns).contiguous() for v in values
    ]


def _score(site: Site) -> tuple[int, float, float]:
    """The family of a site's prior, and the two constants of its gradient."""
    prior, family = site.prior, _FAMILIES.index(type(site.prior))
    if isinstance(prior, priors.StudentT):
        return family, prior.df + 1, prior.width * site.std**2
    return (
        family,
        math.sqrt(2) / site.std if isinstance(prior, priors.Laplace) else site.std**-2,
        0.0,
    )
