"""Stochastic variational inference: the call, and the optimiser that it uses by default."""

import dataclasses
from dataclasses import InitVar, dataclass, field
from typing import Any

import torch
from torch import Tensor

from bnnkit.checks import check_count, check_fraction, check_positive
from bnnkit.data.batches import Augment
from bnnkit.files import PathLike
from bnnkit.gradients.ascent import Adam, Ascent, Optimiser, zero_negligible
from bnnkit.gradients.coefficients import Coefficient
from bnnkit.guides.family import Family
from bnnkit.guides.guide import Guide
from bnnkit.memory import require_memory
from bnnkit.posterior.starts import Init, describe_init, starting_points
from bnnkit.run.context import BatchSize, Compile, Options, Precision, Run
from bnnkit.run.divergence import Watch
from bnnkit.run.driver import drive
from bnnkit.run.progress import Progress
from bnnkit.runtime import Device
from bnnkit.schedules import Constant, Cyclical, Schedule, check_schedule
from bnnkit.variational.elbo import Annealing, Elbo, KeptGuides, TraceRecorder
from bnnkit.variational.posterior import VariationalFit

_STEPS_PER_CYCLE = 2000
_MOST_AVERAGED_STEPS = 300
_WORKING_COPIES = 10  # of the parameters: gradient, Adam's moments, step sizes and temporaries
BETAS = (0.9, 0.99)  # Gradients fall by orders of magnitude early on, so the memory is short.

_SPREAD_LR = 0.02  # of log σ and V, where the means have the family's own
_STEPS_PER_MEASURE = 50
_EARLY_STEPS = 600


def svi(
    guide: Guide,
    data: Any,
    *,
    chains: int = 1,
    schedule: Schedule | None = None,
    cycles: int | None = None,
    kl_weight: float = 1.0,
    anneal: float | None = None,
    lr: float | None = None,
    init: Init | None = None,
    batch_size: BatchSize = "auto",
    augment: Augment | None = None,
    seed: int | None = None,
    device: Device | None = None,
    compile: Compile = "auto",
    precision: Precision = "fp32",
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> VariationalFit:
    """Maximise E_q log p(data | w) - kl_weight × KL(q ‖ prior), starting from `guide`.

    The guide itself stays as it is: the fitted one is `fit.guide()`. Batches are scaled to the
    whole data for you. The options from `batch_size` on are those of `sgmcmc`.

    Args:
        guide: From `bk.guides.mean_field`, `low_rank` or `rank1`, fresh or already trained.
        data: (x, y) as tensors, arrays or pandas objects; a Dataset; or a DataLoader.
        chains: Independent restarts. The report needs at least 2 for a verdict.
        schedule: `Cyclical` keeps the guide at the end of each cycle after the burn-in, and
            `Constant` the last one. Each kept guide gives the schedule's `draws`.
        cycles: Replaces the schedule's number of cycles, and keeps its burn-in.
        kl_weight: Below 1, the data counts for more against the prior.
        anneal: The share of each cycle, or of a constant run, over which the KL's weight rises
            from 0. None is 0.7. Rank-1 guides anneal only their first cycle, by default 0.5.
        lr: Adam's largest step. None is 0.05 of the size of each tensor's values (rank-1: 0.02).
        init: None starts the first restart at `guide` and the others at fresh weights. "fresh",
            "net" or a Posterior starts each as a new, narrow guide around such weights.

    Raises:
        DivergenceError: The ELBO of a restart is not finite.

    Examples:
        >>> fit = bk.svi(bk.guides.mean_field(bnn), (x, y), chains=4, seed=0)
        >>> bk.diagnose(fit, (x_test, y_test)).verdict
    """
    _check_guide(guide)
    chains = check_count("chains", chains)
    check_schedule(schedule)
    kl_weight = check_positive("kl_weight", kl_weight)
    anneal = None if anneal is None else check_fraction("anneal", anneal)
    lr = None if lr is None else check_positive("lr", lr)
    shared = Options(batch_size, augment, seed, device, compile, precision, checkpoint, progress)
    with drive("svi", guide.bnn, data, shared) as driver:
        run, (given, parameters) = driver.whole, guide._hand_over()
        family, per_epoch = given.for_run(run), run.batches.per_epoch
        training = family.training
        default = _default_schedule(per_epoch, training.fewest_epochs)
        schedule = driver.schedule(schedule, default, cycles)
        anneal = training.anneal if anneal is None else anneal
        cycle_steps = schedule.epochs * per_epoch
        one_draw_a_guide = dataclasses.replace(schedule, draws=1)
        _require_room(family, chains, one_draw_a_guide.total_draws, schedule.total_draws)
        position = _starts(run, family, init, chains)
        if init is None:
            _carry_over(given.by_latent(parameters), family.by_latent(position[0]))
        options: dict[str, Any] = {"chains": chains, "schedule": schedule, "kl_weight": kl_weight}
        options |= {"anneal": anneal, "lr": lr}
        options["init"] = "guide" if init is None else describe_init(init)
        driver.begin(options, position, guide=[family.name, family.options()])
        head, total = driver.run, schedule.total_epochs * per_epoch
        period = cycle_steps if training.anneals_every_cycle else total
        annealing = Annealing(int(anneal * cycle_steps), period)
        elbo = Elbo(head, family.around(head.bnn), position, kl_weight, annealing, total)
        optimiser: Optimiser = Adam(position, BETAS) if lr else RelativeAdam(position, family)
        largest = lr or training.mean_lr
        recorder = TraceRecorder(cycle_steps)
        kept = KeptGuides(position, _averaged_steps(schedule, cycle_steps))

        def work(progress: Progress) -> None:
            ascent = Ascent(head, elbo, optimiser, largest, Watch("ELBO", _fix(lr)))
            steps = one_draw_a_guide.steps(per_epoch)
            parts = {"elbo": elbo, "recorder": recorder, "kept": kept}
            for step, value in ascent.follow(steps, progress, **parts):
                recorder.add(value, elbo, ascent.watch)
                kept.follow(ascent.watch.step - 1, step.keep)

        def result(settings: dict[str, Any]) -> VariationalFit | None:
            if not (kept.count and recorder.steps):
                return None
            settings["cycle_steps"] = cycle_steps
            settings["lr"] = lr or f"{largest:.2g} of each tensor's size"
            draws = schedule.total_draws * kept.count // one_draw_a_guide.total_draws
            noise = run.randn(chains, draws, family.size + family.rank)
            trace = recorder.trace(run.num_rows, kl_weight, (schedule.burn_in or 0) + kept.count)
            fit = VariationalFit(family, settings, kept.since(0)["parameters"], noise, trace)
            fit._measure_statistics(run)
            return fit

        driver.track(kept, elbo.likelihood.describe)
        return driver.complete(f"Fitting a {family.name} guide", total, work, result)


def _check_guide(guide: object) -> None:
    if not isinstance(guide, Guide):
        raise TypeError(
            "svi needs a guide from bk.guides.mean_field(bnn), low_rank(bnn) or rank1(bnn), got "
            f"{type(guide).__name__}. Pyro's own guides train under pyro.infer.SVI."
        )


def _default_schedule(per_epoch: int, fewest_epochs: int) -> Cyclical:
    """Four kept cycles, so that each half of a split chain has two."""
    epochs = max(fewest_epochs, -(-_STEPS_PER_CYCLE // per_epoch))
    return Cyclical(5, epochs, draws=25, burn_in=1)


def _require_room(family: Family, chains: int, guides: int, draws: int) -> None:
    numbers = family.layout.size * (_WORKING_COPIES + 2 * guides) + draws * family.size
    require_memory(
        chains * numbers * family.bnn.dtype.itemsize,
        family.bnn.device,
        f"{chains} restarts that each keep {guides} guides and {draws:,} draws",
        "Keep fewer restarts, cycles or draws, or use a smaller guide.",
    )


def _starts(run: Run, family: Family, init: Init | None, chains: int) -> Tensor:
    centres = starting_points(run, "fresh" if init is None else init, chains)
    return torch.stack([family.start(run.layout.views(centre), run.randn) for centre in centres])


def _carry_over(given: dict[Any, Tensor], start: dict[Any, Tensor]) -> None:
    """All but what the data has reshaped, such as the noise of more targets than were guessed."""
    for key, view in start.items():
        if given[key].shape == view.shape:
            view.copy_(given[key])


def _fix(lr: float | None) -> str:
    if lr is None:
        return "Scale the inputs and the targets to about 1, or pass a small lr."
    return "Lower lr, or leave it out."


def _averaged_steps(schedule: Schedule, steps: int) -> range:
    """A constant step never settles, so its guide is the average over the last steps."""
    count = min(_MOST_AVERAGED_STEPS, steps // 10) if isinstance(schedule, Constant) else 0
    return range(steps - count, steps)


@dataclass
class RelativeAdam:
    """The step of a mean or of V is lr times the size of its tensor, so that lr has no units.

    The size is the spread of a fresh start or, once that is more, the tensor's root mean square
    about its prior's centre. So weights that must grow a thousandfold get there.
    """

    position: Tensor
    family: InitVar[Family]
    count: int = 0
    sizes: Tensor = field(init=False)
    adam: Adam = field(init=False)

    def __post_init__(self, family: Family) -> None:
        position, slower = self.position, _SPREAD_LR / family.training.mean_lr
        self.sizes = torch.full_like(position, slower)
        self.adam = Adam(torch.zeros_like(position), BETAS)
        values, sizes = family.by_latent(position), family.by_latent(self.sizes)
        self._tensors: list[tuple[Tensor, Tensor, Tensor | float, float, float]] = [
            (values["loc", site.name], sizes["loc", site.name], site.loc, site.start_std, 1.0)
            for site in family.points + family.gaussians
        ]
        self._tensors += [
            (values[key], sizes[key], 0.0, _least_size_of_cov_factor(family), slower)
            for key in values
            if key[0] == "cov_factor"
        ]

    def prepare(self) -> None:
        if self.count % _STEPS_PER_MEASURE == 0:
            self._measure()
            if 0 < self.count <= _EARLY_STEPS:
                # On unscaled targets, the memory of the first gradients would freeze the weights.
                self.adam.forget()
        self.count += 1

    def step(self, gradient: Tensor, lr: Coefficient) -> None:
        self.adam.position.zero_()
        self.adam.step(gradient, lr)
        self.position.addcmul_(self.adam.position, self.sizes)

    def drop_negligible(self) -> None:
        self.adam.drop_negligible()
        zero_negligible(self.position)

    def _measure(self) -> None:
        for value, size, centre, least, pace in self._tensors:
            squares = (value - centre).square_().reshape(len(value), -1)
            spread = squares.mean(1).sqrt_().clamp_(min=least).mul_(pace)
            size.copy_(spread.view(-1, *[1] * (value.ndim - 1)))


def _least_size_of_cov_factor(family: Family) -> float:
    """The jitter of each entry of V adds variance, so many entries must move slowly."""
    return min(1.0, max(0.1, 20 / (family.size * family.rank) ** 0.5))
