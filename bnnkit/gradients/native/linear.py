"""Langevin steps under a dense mass, in the kernel. The structs mirror the C++ ones."""

import itertools
from collections.abc import Sequence
from ctypes import POINTER, byref, c_double, c_int64, c_uint64, c_void_p, pointer

import torch
from torch import Tensor

from bnnkit import likelihoods
from bnnkit.data.batches import ArrayRows
from bnnkit.gradients.declining import DeclinedError
from bnnkit.gradients.native.backend import built_kernel, check_repays
from bnnkit.gradients.native.kernel import Data, Net, knows_likelihood, row_address, struct
from bnnkit.gradients.native.recognition import Dense
from bnnkit.gradients.native.steps import FAMILIES, constants, knows_steps
from bnnkit.run.context import Run

_WIDEST_VECTOR = 8  # doubles

_Entry = struct(place=c_int64, family=c_int64, a=c_double, b=c_double, centre=c_double)
_Model = struct(
    net=POINTER(Net),
    data=POINTER(Data),
    features=c_int64,
    stride=c_int64,
    x=c_void_p,
    z_scores=c_void_p,
    size=c_int64,
    count=c_int64,
    entries=POINTER(_Entry),
    priors=POINTER(_Entry),
    depth=c_int64,
    scales=c_void_p,
)
_Plan = struct(steps=c_int64, per_epoch=c_int64, moves=POINTER(c_double))
_ScalePlan = struct(
    moves=c_int64, temperature=c_double, information=c_void_p, pull=c_void_p, precision=c_void_p
)


class LinearSteps:
    """As `Steps`, for a float64 `position` and a `run` whose inputs are the design matrix.

    Args:
        entries: Where the layer's weights lie in the position, row by row, and then the noise.
    """

    def __init__(self, run: Run, entries: Tensor, position: Tensor, steps: int) -> None:
        bnn, rows = run.bnn, run.batches.rows
        check_repays(run, position, steps)
        if not (bnn.device.type == "cpu" and knows_likelihood(bnn) and knows_steps(run)):
            raise DeclinedError("the kernel lacks this device, likelihood or prior")
        assert isinstance(rows, ArrayRows)
        assert isinstance(rows.x, Tensor)
        features = rows.x.shape[1]
        shape = sum(site.size for site in bnn.net_sites.values()) // features, features
        layer = Dense(next(iter(bnn.net_sites)), None, shape=shape)
        self._kernel = built_kernel(run, [layer], position)
        self._library, self._run, self._position = self._kernel.for_whole_steps(), run, position
        self._x = torch.nn.functional.pad(rows.x, (0, -features % _WIDEST_VECTOR)).contiguous()
        self._y = (rows.y.float() if rows.y.is_floating_point() else rows.y).contiguous()
        self._z_scores = rows.x.new_empty(0)
        if isinstance(bnn.likelihood, likelihoods.Gaussian):
            y = (rows.y[..., 0] if rows.weighted else rows.y).reshape(len(rows), -1)
            mean, std = map(y.new_tensor, vars(bnn.likelihood.scaling).values())
            self._z_scores = ((y - mean) / std).contiguous()
        priors = [
            (FAMILIES.index(type(site.density)), *constants(site), centre)
            for site in bnn.sites.values()
            for centre in site.loc.expand(site.shape).flatten().tolist()
        ]
        each = [_Entry(place, *prior) for place, prior in enumerate(priors)]
        self._scales = _scale_places(run)[entries].contiguous()
        self._ones = position.new_ones(len(entries))
        self._model = _Model(
            pointer(self._kernel.net),
            pointer(Data(len(rows), None, self._y.data_ptr())),
            features,
            self._x.shape[1],
            self._x.data_ptr(),
            self._z_scores.data_ptr(),
            run.layout.size,
            len(entries),
            (_Entry * len(entries))(*(each[place] for place in entries.tolist())),
            (_Entry * len(each))(*each),
            self._scales.shape[1],
            self._scales.data_ptr(),
        )

    def langevin(
        self,
        momentum: Tensor,
        root: Tensor,
        factors: Tensor | None,
        moves: Sequence[Sequence[float]],
        first: int,
    ) -> Tensor:
        """As `WhitenedIntegrator.apply`, from step `first` of the run."""
        chains, run = len(momentum), self._run
        table = list(itertools.chain.from_iterable(moves))
        plan = _Plan(len(moves), run.batches.per_epoch, (c_double * len(table))(*table))
        values = momentum.new_empty(chains, len(moves))
        roots = root.contiguous().expand(chains, -1, -1)
        factors = (self._ones if factors is None else factors).contiguous().expand(chains, -1)
        seed = c_uint64(run.generator.initial_seed())

        def advance(chain: int) -> None:
            buffers = (self._position, momentum, roots, factors, values)
            self._library.linear_langevin(
                byref(self._model),
                byref(plan),
                c_int64(first),
                seed,
                c_int64(chain),
                *(row_address(buffer, chain) for buffer in buffers),
            )

        self._kernel.for_each_chain(advance, len(moves) * run.batches.batch_size)
        return values.T

    def move_scales(
        self, quadratic: Sequence[Tensor], temperature: float, *proposals: Tensor
    ) -> None:
        """As `CollapsedScaleUpdate._move`, for each column of places, steps and log thresholds."""
        quadratic = [tensor.contiguous() for tensor in quadratic]
        plan = _ScalePlan(proposals[0].shape[1], temperature, *(t.data_ptr() for t in quadratic))

        def advance(chain: int) -> None:
            rows = (row_address(buffer, chain) for buffer in (self._position, *proposals))
            self._library.move_scales(byref(self._model), byref(plan), *rows)

        self._kernel.for_each_chain(advance, plan.moves * self._run.num_rows)


def _scale_places(run: Run) -> Tensor:
    """For each place of the position, those of the log scales that cover it, padded with -1."""
    sites, layout = run.bnn.sites, run.layout
    found = torch.full((max(len(site.scales) for site in sites.values()), layout.size), -1)
    places = layout.views(torch.arange(layout.size))
    for name, site in sites.items():
        for row, u in zip(found, site.log_scales(places), strict=False):
            layout.views(row)[name].copy_(u)
    return found.T
