"""The way to BoTorch, for Bayesian optimisation."""

import importlib.util
from typing import Any

from torch import Tensor

from bnnkit.posterior.base import Posterior, check_posterior


def botorch_model(posterior: Posterior, draws: int | None = None, seed: int | None = None) -> Any:
    """A BoTorch `Model`, for its Monte-Carlo acquisition functions, such as qLogEI and qLogNEHVI.

    It takes x as the net does, and computes in float64. Its outputs are the columns of y in their
    own units, or the probabilities of the classes. `draws` and `seed` are those of `predictor`.

    BoTorch maximises. Give qLogNEI and qLogNEHVI `cache_root=False`. Acquisition functions that
    condition on imagined results, such as the knowledge gradient, need a Gaussian process.

    Examples:
        >>> from botorch.acquisition import qLogExpectedImprovement
        >>> model = bk.botorch_model(samples)
        >>> qLogExpectedImprovement(model, best_f=y.max())(x_test[:, None])
    """
    check_posterior(posterior)
    if importlib.util.find_spec("botorch") is None:
        raise ImportError('This needs BoTorch. Install it with pip install "bnnkit[botorch]".')
    from bnnkit.posterior.botorch_bridge import DrawsModel

    example = posterior.bnn.schema.example
    if example is None:
        raise ValueError(
            "This posterior has met no data, so the shape of x is unknown. Give it some, as in "
            "bk.Samples(bnn, weights, data=(x, y))."
        )
    example = posterior.bnn.conversion(example)(example)
    if not isinstance(example, Tensor) or not example.is_floating_point():
        raise ValueError("BoTorch needs a net whose input is one tensor of real values.")
    return DrawsModel(posterior.predictor(draws, seed).double(), example)
