"""What a model predicts before it has seen any targets."""

from collections.abc import Iterator
from typing import Any

import torch

from bnnkit.checks import check_count
from bnnkit.data.inputs import Inputs, as_inputs, count_rows, in_pieces, map_inputs
from bnnkit.memory import require_memory
from bnnkit.model.bnn import BNN, check_bnn
from bnnkit.model.scales import apply_scales
from bnnkit.posterior.base import check_room_for_outputs
from bnnkit.posterior.over_draws import Draw, stacked
from bnnkit.posterior.prediction import Prediction
from bnnkit.posterior.samples import Samples
from bnnkit.runtime import choose_seed, seeded


def prior_predictive(bnn: BNN, x: Any, *, draws: int = 100, seed: int | None = None) -> Prediction:
    """Predictions for the rows of `x` by nets that are drawn from the prior.

    Random BatchNorm layers take their statistics from `x`.

    Examples:
        >>> bk.prior_predictive(bnn, x, seed=0).aleatoric.mean()  # how unsure single nets are
    """
    check_bnn(bnn)
    count = check_count("draws", draws)
    size = sum(site.size for site in bnn.sites.values())
    what = f"{count:,} draws of {size:,} weights"
    require_memory(3 * count * size * bnn.dtype.itemsize, bnn.device, what, "Take fewer draws.")
    inputs = as_inputs(x, bnn.schema.columns)
    convert = bnn.conversion(inputs)

    def pieces() -> Iterator[Inputs]:  # Copies, since a net may overwrite its inputs.
        return (map_inputs(torch.clone, convert(piece)) for _, piece in in_pieces(inputs))

    with seeded(choose_seed(seed), bnn.device), torch.no_grad():
        outputs = bnn.network(bnn.net_weights(), next(pieces()))
        check_room_for_outputs(count, count_rows(inputs), outputs[0])
        bnn = bnn.adapted(noise_columns=bnn.columns(outputs.shape))
        each = []
        for _ in range(count):
            weights = apply_scales(bnn.sites, {name: s.sample() for name, s in bnn.sites.items()})
            each.append(Draw(weights, bnn.network.statistics(weights, pieces())))
    chain = stacked([stacked(each)])
    samples = Samples.of_run(bnn, chain.weights, "the prior", {}, statistics=chain.statistics)
    return samples.predict(x, seed=seed)
