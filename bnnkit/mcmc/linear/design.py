"""The design matrix of a net that is linear in its weights, however its `forward` is written.

Examples are `x @ beta + alpha`, fixed polynomial features, and a sum of embeddings.
"""

import torch
from torch import Tensor

from bnnkit.data.batches import ArrayRows
from bnnkit.run.context import Run

_MOST_VALUES = 10_000  # in the net, fixed ones included, since it is run on all rows at once
_PROBE_SIZES = (1.0, -1.0, 1e4, -1e4, 1e-4)  # in prior sds, to reach any clamp or dead zone
_ROUNDING_STEPS = 100
_WORTH_A_MATRIX = 1e3  # the condition number of X'X + P


def probed_design(run: Run) -> Tensor | None:
    """X as [rows, weights] in float64, if the net's one output is X w and X is ill-conditioned."""
    bnn, rows = run.bnn, run.batches.rows
    if not (isinstance(rows, ArrayRows) and isinstance(x := rows.x, Tensor) and x.ndim <= 2):
        return None
    if sum(t.numel() for t in (*bnn.net.parameters(), *bnn.net.buffers())) > _MOST_VALUES:
        return None
    sites = bnn.net_sites
    sizes = [site.size for site in sites.values()]
    std = torch.cat([site.loc.new_full((site.size,), site.std) for site in sites.values()])

    @torch.no_grad()
    def outputs(w: Tensor) -> Tensor:
        parts = zip(sites.items(), w.clone().split(sizes), strict=True)
        weights = {name: part.view(site.shape) for (name, site), part in parts}
        return bnn.network(weights, x.clone(), "sample").double().flatten()

    # Irregular, and with no draw from the run's generator.
    probe = std * torch.arange(1, len(std) + 1).to(std).square().sin()
    once, twice = outputs(probe), outputs(-2 * probe)
    if len(once) != len(x) or not torch.allclose(twice, -2 * once):
        return None
    design = torch.stack([outputs(unit) for unit in torch.ones_like(std).diag()], dim=1)
    for w in (size * probe.roll(place) for place, size in enumerate(_PROBE_SIZES)):
        rounding = _ROUNDING_STEPS * torch.finfo(bnn.dtype).eps * design.abs() @ w.double().abs()
        if not ((outputs(w) - design @ w.double()).abs() <= rounding).all():
            return None
    least, *_, most = [*torch.linalg.eigvalsh(design.T @ design + (std**-2).diag())] * 2
    return design if most > _WORTH_A_MATRIX * least else None
