"""When `sgmcmc` takes the Gauss-Newton mass, and for how long it then runs."""

from dataclasses import replace

from torch.utils.data import DataLoader

from bnnkit.gradients.native.kernel import knows_likelihood
from bnnkit.gradients.native.steps import knows_steps
from bnnkit.mcmc.linear.model import LinearModel
from bnnkit.mcmc.linear.recognition import linear_model
from bnnkit.mcmc.samplers.linear import STEPS_PER_SWEEP
from bnnkit.model.bnn import BNN
from bnnkit.posterior.mass import matrix_of
from bnnkit.run.context import Options
from bnnkit.run.driver import Driver
from bnnkit.schedules import Cyclical

_BURN_IN, _FEWEST_KEPT, _MOST_KEPT, _KEPT_WITH_SCALES = 5, 25, 100, 40  # cycles
_FEWEST_STEPS, _MOST_STEPS, _SWEEPS = 40, 200, 10  # in a cycle
_WORK = 1e9  # multiplications in one chain's run, unless the least schedule needs more
_STEPS_IN_TORCH = 2000
_WORK_PER_OUTPUT = 20  # in its likelihood


def on_any_scale(bnn: BNN, lr: float | None, mass: object) -> BNN:
    """A single layer whose prior's scale was chosen gets no warning of unscaled inputs."""
    matrices = [site for site in bnn.net_sites.values() if len(site.shape) > 1]
    if len(matrices) != 1 or bnn.fixed or bnn.schema.magnitudes or not _is_free(lr, mass):
        return bnn
    prior = matrices[0].prior
    is_chosen = len(matrices[0].shape) == 2 and (prior.std or getattr(prior, "scale", None))
    return bnn.adapted(schema=replace(bnn.schema, magnitudes={})) if is_chosen else bnn


def applicable(
    driver: Driver, data: object, options: Options, lr: float | None, mass: object
) -> LinearModel | None:
    """The run as a linear model, to whose batch size the driver is then set. Or else None.

    A given `lr` or `mass` keeps its meaning, and so does a checkpoint with a mass per tensor.
    """
    if not _is_free(lr, mass) or driver.checkpoint.sampler == "langevin":
        return None
    run = driver.run
    # A loader's batch size stays, unless all that it served was a trunk that has now run.
    is_loaders = isinstance(data, DataLoader) and run is driver.whole
    model = linear_model(run, may_take_all=options.batch_size == "auto" and not is_loaders)
    if model is None or (mass is not None and model.given_matrix(mass) is None):
        return None
    driver.whole.settings["batch_size"] = size = model.run.batches.batch_size
    driver.run = replace(run, batches=replace(run.batches, batch_size=size))
    return model


def linear_schedule(model: LinearModel) -> Cyclical:
    """A few dozen steps give an independent draw, so the rest of a short wait buys more draws."""
    run = model.run
    if run.batches.per_epoch > 1:
        return Cyclical(30, -(-1000 // run.batches.per_epoch), burn_in=_BURN_IN)
    if model.has_scales:
        return Cyclical(_BURN_IN + _KEPT_WITH_SCALES, _SWEEPS * STEPS_PER_SWEEP, burn_in=_BURN_IN)
    work = len(model.x) * (model.size + _WORK_PER_OUTPUT * model.width)
    affordable = _WORK / work
    if not (model.is_dense and knows_likelihood(run.bnn) and knows_steps(run)):
        affordable = min(affordable, _STEPS_IN_TORCH)
    kept = int(min(max(affordable / _FEWEST_STEPS, _FEWEST_KEPT), _MOST_KEPT))
    steps = int(min(max(affordable / kept, _FEWEST_STEPS), _MOST_STEPS))
    return Cyclical(_BURN_IN + kept, steps, burn_in=_BURN_IN)


def _is_free(lr: float | None, mass: object) -> bool:
    return (lr is None and mass is None) or bool(matrix_of(mass))
