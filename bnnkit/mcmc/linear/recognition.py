"""Decide whether a run gets a mass that knows correlations, and put it in that form."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from bnnkit.data.batches import ArrayRows, Batch, Minibatches
from bnnkit.gradients.native.recognition import dense_layers
from bnnkit.mcmc.linear.design import probed_design
from bnnkit.mcmc.linear.model import LinearModel
from bnnkit.memory import require_memory
from bnnkit.model.bnn import BNN
from bnnkit.model.scales import scale_sites
from bnnkit.run.context import Run
from bnnkit.run.trunk import repeats_itself

_MOST_WORK = 3e8  # rows × weights, up to which all rows are taken unasked
_MOST_DENSE, _MOST_DENSE_OUTPUTS, _MOST_DENSE_WORK = 700, 32, 5e9  # the last: rows × weights²
_MOST_SCALED = 300  # weights under latent scales, each move of which needs a new Cholesky factor
_FUNNEL_ROWS = 1.2  # for each weight
_MOST_RANK = 4096  # of the inputs' Kronecker factor
_MOST_READ = 2**22  # values of a Dataset, which are then held in memory
_MOST_HELD = 2**31  # bytes. A fixed limit, so that free memory never changes the schedule.


class _AllRows(Minibatches):
    """One batch, which all chains share with no copy."""

    def read(self, orders: Tensor, first: int = 0) -> Iterator[Batch]:
        assert isinstance(self.rows, ArrayRows)
        assert isinstance(self.rows.x, Tensor)
        yield Batch(*(t.expand(len(orders), *t.shape) for t in (self.rows.x, self.rows.y)))


def linear_model(run: Run, may_take_all: bool) -> LinearModel | None:
    """None unless the net is linear in its weights, within the limits above.

    Args:
        may_take_all: Whether the batch size is ours to choose. The model's run has the choice.
    """
    bnn, batches, rows = run.bnn, run.batches, run.num_rows
    sites, likelihood = list(bnn.net_sites.values()), bnn.likelihood
    is_plain = batches.augment is None and run.chain_states is None and run.precision == "fp32"
    is_plain &= not bnn.network.template.generators and bnn.device.type in ("cpu", "cuda")
    is_plain &= run.uncut is None  # With less memory, this head would not have been cut off.
    size = sum(site.size for site in sites)
    is_plain &= len(sites) <= 2 or size <= _MOST_DENSE
    if not (is_plain and all(s.density.independent and not s.lengthscale for s in sites)):
        return None
    if (layers := dense_layers(run)) is not None:
        if len(layers) > 1 or layers[0].activation != likelihood.final_activation:
            return None
        names = [name for name in (layers[0].weight, layers[0].bias) if name]
        width = bnn.sites[names[0]].shape[0]
    else:
        names, width = list(bnn.net_sites), 1
    is_whole = batches.per_epoch == 1 or (may_take_all and rows * size <= _MOST_WORK)
    is_dense = size <= _MOST_DENSE and width <= _MOST_DENSE_OUTPUTS
    is_dense &= rows * size**2 <= _MOST_DENSE_WORK
    has_scales = bool(scale_sites(bnn.sites))
    if set(names) != set(bnn.net_sites) or (has_scales and not (is_dense and size <= _MOST_SCALED)):
        return None
    is_cheap = min(rows, size // width) <= _MOST_RANK and width * size <= _MOST_WORK
    if not (is_dense or (is_whole and is_cheap)):  # Each step multiplies by both Kronecker factors.
        return None
    if (held := 16 * rows * (size // width + 8 * width)) > _MOST_HELD:
        return None
    if layers is None:
        may_probe = is_whole and is_dense and likelihood.final_activation == "identity"
        table = _probed_table(run) if may_probe else None
    else:
        fix = "Pass mass=1.0, which takes minibatches."
        require_memory(held, bnn.device, "The Gauss-Newton mass of a linear model", fix)
        table = _table(run, size // width, has_bias=len(names) > 1)
    if table is None:
        return None
    x, y = table
    if likelihood.final_activation != "identity":
        likelihood = likelihood.on_logits()
    has_funnel = likelihood.is_quadratic and list(bnn.likelihood_sites) == ["log_noise"]
    has_funnel &= is_whole and not has_scales and width == 1 and rows <= _FUNNEL_ROWS * size
    places = run.layout.views(torch.arange(run.layout.size, device=bnn.device))
    matrix = torch.cat([places[name].view(width, -1) for name in names], dim=1)
    entries = torch.cat([matrix.flatten(), *(places[name] for name in bnn.likelihood_sites)])
    shape = bnn.network(bnn.net_weights(), next(batches.in_order()).x).shape[1:]
    doubled = {name: site.converted(Tensor.double) for name, site in bnn.sites.items()}
    kind, batch_size = (_AllRows, rows) if is_whole else (Minibatches, batches.batch_size)
    y = y.double() if y.is_floating_point() else y
    own = replace(
        run,
        bnn=BNN(bnn.network, doubled, likelihood, bnn.schema),
        batches=kind(ArrayRows(x, y, False, batches.rows.weighted), batch_size, run.generator),
    )
    is_dense &= not has_funnel  # Kronecker factors follow the noise with no new factorisation.
    return LinearModel(own, x, y, entries, shape, is_dense, has_funnel, bnn.dtype)


def _probed_table(run: Run) -> tuple[Tensor, Tensor] | None:
    if not isinstance(rows := run.batches.rows, ArrayRows) or (x := probed_design(run)) is None:
        return None
    return x, rows.y


def _table(run: Run, features: int, has_bias: bool) -> tuple[Tensor, Tensor] | None:
    """The design and the targets, unless they are a Dataset that is large or random."""
    if isinstance(run.batches.rows, ArrayRows):
        x, y = run.batches.rows.x, run.batches.rows.y
    elif run.num_rows * features <= _MOST_READ and repeats_itself(run.batches):
        x, y = map(torch.cat, zip(*run.batches.in_order(), strict=True))
    else:
        return None
    assert isinstance(x, Tensor)
    x = x.reshape(len(x), -1).double()
    return torch.cat([x, x.new_ones(len(x), 1)], dim=1) if has_bias else x, y
