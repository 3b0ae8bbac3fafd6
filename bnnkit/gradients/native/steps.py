"""Whole steps of the samplers in the kernel. The structs mirror the C++ ones."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from ctypes import POINTER, byref, c_float, c_int64, c_uint64, c_void_p, pointer
from typing import Any, NamedTuple

from torch import Tensor

from bnnkit import priors
from bnnkit.data.batches import ArrayRows
from bnnkit.gradients.native.kernel import Data, Kernel, Net, row_address, struct
from bnnkit.model.site import Site
from bnnkit.priors.independent import Secant
from bnnkit.run.context import Run

FAMILIES = (priors.Gaussian, priors.Laplace, priors.StudentT, Secant)

_Floats = POINTER(c_float)
_Scale = struct(offset=c_int64, size=c_int64, row=c_int64, column=c_int64)
_Site = struct(
    **dict.fromkeys(("offset", "size", "columns", "family"), c_int64),
    a=c_float,
    b=c_float,
    centre=c_void_p,
    num_scales=c_int64,
    scales=POINTER(_Scale),
)
_Model = struct(
    net=POINTER(Net), data=POINTER(Data), size=c_int64, num_sites=c_int64, sites=POINTER(_Site)
)
_LangevinPlan = struct(steps=c_int64, per_epoch=c_int64, moves=_Floats, mass=_Floats)
_IsokineticPlan = struct(
    steps=c_int64,
    factors=_Floats,
    **dict.fromkeys(("decay", "temperature", "largest_error"), c_float),
    num_rotations=c_int64,
    rotations=POINTER(c_int64),
)


class Rotation(NamedTuple):
    """A layer that has an eigenbasis. `weight` and `bias` are offsets, and -1 for none."""

    rows: int
    columns: int
    weight: int
    bias: int

    @property
    def sides(self) -> tuple[int, int]:
        return self.rows, self.columns + (self.bias >= 0)


def knows_steps(run: Run) -> bool:
    """Whether the batches and the priors are such that the kernel could take whole steps."""
    is_plain = run.batches.augment is None and isinstance(run.batches.rows, ArrayRows)
    return is_plain and all(
        type(site.density) in FAMILIES
        and (len(site.shape) <= 2 or not site.scales)
        and site.lengthscale is None
        for site in run.bnn.sites.values()
    )


class Steps:
    """Moves `position`, with batches and noise that depend on the seed, the chain and the step."""

    def __init__(self, kernel: Kernel, run: Run, position: Tensor) -> None:
        self._kernel, self._run, self._position = kernel, run, position
        self._library = kernel.for_whole_steps()
        rows, sites = run.batches.rows, list(run.bnn.sites.values())
        assert isinstance(rows, ArrayRows)
        self._x, self._y = kernel.checked(rows.x, rows.y, len(rows))
        self._centres = [s.loc.expand(s.shape).contiguous() if s.loc.any() else None for s in sites]
        self._model = _Model(
            pointer(kernel.net),
            pointer(Data(len(rows), self._x.data_ptr(), self._y.data_ptr())),
            run.layout.size,
            len(sites),
            _array(_Site, list(map(self._site, sites, self._centres))),
        )

    def langevin(
        self, momentum: Tensor, mass: Sequence[float], moves: Sequence[Sequence[float]], first: int
    ) -> Tensor:
        """As `Integrator.apply`, from step `first` of the run."""
        table = _array(c_float, list(itertools.chain.from_iterable(moves)))
        plan = _LangevinPlan(len(moves), self._run.batches.per_epoch, table, _array(c_float, mass))
        values = momentum.new_empty(len(momentum), len(moves))
        self._call("langevin", plan, first, momentum, values)
        return values.T

    def isokinetic(
        self,
        factors: Sequence[float],
        constants: Sequence[float],
        rotations: Sequence[Rotation],
        first: int,
        *state: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """As `Isokinetic._steps`, with the constants and the buffers that kernel.cpp lists."""
        layers = len(rotations), _array(c_int64, list(itertools.chain.from_iterable(rotations)))
        plan = _IsokineticPlan(len(factors), _array(c_float, factors), *constants, *layers)
        values, errors = self._position.new_empty(2, len(self._position), len(factors))
        self._call("isokinetic", plan, first, *state, values, errors)
        return values.T, errors.T

    def _call(self, name: str, plan: Any, first: int, *buffers: Tensor) -> None:
        function, seed = self._library[name], self._run.generator.initial_seed()
        shared = byref(self._model), byref(plan), c_int64(first), c_uint64(seed)

        def advance(chain: int) -> None:
            rows = (row_address(buffer, chain) for buffer in (self._position, *buffers))
            function(*shared, c_int64(chain), *rows)

        self._kernel.for_each_chain(advance, plan.steps * self._run.batches.batch_size)

    def _site(self, site: Site, centre: Tensor | None) -> Any:
        offsets, scales = self._kernel.offsets, []
        for u in site.scales:
            rows, columns = (1, 1, *u.shape)[-2:]
            scales.append(_Scale(offsets[u.name], u.size, columns * (rows > 1), columns > 1))
        is_flat = all(u.size == 1 for u in site.scales)
        return _Site(
            offsets[site.name],
            site.size,
            site.size if is_flat else site.shape[-1],
            FAMILIES.index(type(site.density)),
            *constants(site),
            None if centre is None else centre.data_ptr(),
            len(scales),
            _array(_Scale, scales),
        )


def _array(kind: Any, values: Sequence[Any]) -> ctypes.Array:
    return (kind * len(values))(*values)


def constants(site: Site) -> tuple[float, float]:
    """The a and b of a site's gradient."""
    if isinstance(prior := site.density, priors.StudentT):
        return prior.df + 1, prior.width * site.std**2
    rates = {priors.Laplace: math.sqrt(2), Secant: math.pi / 2}
    return rates.get(type(prior), 1 / site.std) / site.std, 0.0
