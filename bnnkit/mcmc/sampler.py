"""The public face of SG-MCMC."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from torch import Tensor

from bnnkit.checks import check_choice, check_count, check_fraction, check_positive, listed
from bnnkit.data.batches import Augment
from bnnkit.files import PathLike
from bnnkit.gradients.joint import JointGradient
from bnnkit.gradients.native.backend import outruns_gpu
from bnnkit.mcmc import choice, defaults
from bnnkit.mcmc.chains import Chains
from bnnkit.mcmc.linear.defaults import applicable, linear_schedule, on_any_scale
from bnnkit.mcmc.linear.target import LinearTarget
from bnnkit.mcmc.rounds import TUNED, Goal, Rounds, follow_up
from bnnkit.mcmc.samplers.base import Plan, Sampler
from bnnkit.mcmc.samplers.isokinetic import Isokinetic
from bnnkit.mcmc.samplers.langevin import Langevin
from bnnkit.mcmc.samplers.linear import LinearLangevin
from bnnkit.mcmc.start import descend, disperse
from bnnkit.mcmc.target import Target
from bnnkit.model.bnn import BNN, check_bnn
from bnnkit.posterior.samples import Origin, Samples
from bnnkit.posterior.starts import Init, describe_init, starting_points, with_names_of
from bnnkit.run.context import BatchSize, Compile, Options, Precision, Run
from bnnkit.run.driver import drive
from bnnkit.run.residuals import fit_noise, warn_of_unscaled_targets
from bnnkit.runtime import Device
from bnnkit.schedules import Schedule, check_schedule

_SHARE_OF_TIME = 0.08  # that the optimised start may take


def sgmcmc(
    bnn: BNN,
    data: Any,
    *,
    chains: int = 4,
    sampler: str | type[Sampler] = "auto",
    temperature: float = 1.0,
    schedule: Schedule | None = None,
    cycles: int | None = None,
    until: Literal["converged"] | None = None,
    max_time: float | None = None,
    lr: float | None = None,
    momentum: float | None = None,
    mass: Mapping[str, float] | float | None = None,
    refresh: int | None = None,
    metropolis: bool = False,
    init: Init = "fresh",
    batch_size: BatchSize = "auto",
    augment: Augment | None = None,
    seed: int | None = None,
    device: Device | None = None,
    compile: Compile = "auto",
    precision: Precision = "fp32",
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> Samples:
    """Draw from p(w | data)^(1 / temperature) by stochastic-gradient or isokinetic MCMC.

    Options left at None are chosen for you, and `samples.settings` has what was chosen. Ctrl-C
    returns the draws so far, with `interrupted` True.

    Args:
        data: (x, y) as tensors, arrays or pandas objects; a Dataset; or a DataLoader.
        chains: Independent chains, each with its own start and order of rows.
        sampler: "langevin", "isokinetic" (on full batches), or a `Sampler` class of your own.
            "auto" is isokinetic for a small net whose prior infers a scale per input or per
            weight, and with `until` on full batches, unless you give an option of Langevin
            dynamics, from `lr` to `metropolis`.
        schedule: `bk.schedules.Cyclical` or `Constant`.
        cycles: Replaces the schedule's number of cycles, and keeps its burn-in.
        until: "converged" runs longer or tunes again, as its diagnostics suggest, until they pass
            or show that they will not. `samples.settings["stopped"]` says which.
        max_time: Seconds. The schedule is fitted to them or, if you gave one, cut short. With a
            checkpoint, the time of earlier calls counts.
        lr: The largest step, in the units of SGD on the mean loss per row.
        momentum: The share of the momentum that is kept at each step. 0 is SGLD.
        mass: The preconditioner, as {site name: mass}, one number, or an earlier run's
            `settings["mass"]`. It divides lr. Left out along with `lr`, it is the Gauss-Newton
            matrix if the net is linear, and the chains then start near the mode.
        refresh: Steps between two injections of noise, on average.
        metropolis: Correct each trajectory by Metropolis-Hastings, which removes the step's bias.
        init: "fresh" for dispersed starts, which are optimised briefly unless `lr` is given;
            "net" for the net's own weights, or a Posterior.
        batch_size: The most rows in a batch. None: all. "auto": a DataLoader's own; all, for a
            small problem or with `metropolis`; else 128.
        augment: A function of (x, generator) that runs on each batch.
        device: None is a GPU if there is one, unless the CPU is faster, as for a small dense net.
        compile: "auto" compiles if the run will repay it. False runs the plain loop over chains.
        precision: "bf16" runs the net in bfloat16. Weights, noise and likelihood stay in float32.
            "fp32" follows torch's settings, by which a recent GPU takes convolutions in TF32.
        checkpoint: A file that is kept up to date. The same call goes on from it, and one with
            more cycles extends the run.

    Raises:
        DivergenceError: A chain blew up. Its `samples` are the draws until then.

    Examples:
        >>> samples = bk.sgmcmc(bnn, (x, y), chains=4, seed=0)
        >>> bk.diagnose(samples, (x_test, y_test)).verdict
    """
    chains = check_count("chains", chains)
    temperature = check_positive("temperature", temperature)
    check_schedule(schedule)
    lr = None if lr is None else check_positive("lr", lr)
    momentum = None if momentum is None else check_fraction("momentum", momentum)
    refresh = None if refresh is None else check_count("refresh", refresh)
    check_choice("metropolis", metropolis, (True, False))
    check_bnn(bnn)
    goal = Goal.checked(until, max_time, chains)
    tuning = {"lr": lr, "momentum": momentum, "mass": mass, "refresh": refresh}
    is_given = {"schedule": schedule, "cycles": cycles, "metropolis": metropolis}
    is_given |= {"chains": chains != 4, "temperature": temperature != 1}
    is_given |= {"sampler": isinstance(sampler, str) and sampler != "auto"}
    is_given |= {"batch_size": batch_size != "auto", "precision": precision != "fp32"}
    checkpoint, lineage = follow_up(checkpoint, init)
    others = {"metropolis": metropolis, "augment": augment, "precision": precision}
    sampler = choice.narrowed(sampler, bnn, tuning | others | {"schedule": schedule})
    if batch_size == "auto" and (metropolis or sampler == "isokinetic"):
        batch_size = None
    batching = {"all_rows_up_to": defaults.ALL_ROWS_UP_TO}
    if sampler == "auto" and choice.has_fine_scales(bnn):
        batching["all_rows_if_dense"] = defaults.most_isokinetic_rows(bnn)
    shared = Options(batch_size, augment, seed, device, compile, precision, checkpoint, progress)
    bnn = on_any_scale(with_names_of(bnn, init), lr, mass)
    suits_cpu = partial(outruns_gpu, chains)
    with drive("sgmcmc", bnn, data, shared, "sample", suits_cpu, **batching) as driver:
        kind = choice.chosen(sampler, driver.run, until, driver.checkpoint.sampler)
        is_given["sampler"] = is_given["sampler"] or (until and kind is Isokinetic)
        linear = applicable(driver, data, shared, lr, mass) if kind is Langevin else None
        run, kind = driver.run, kind if linear is None else LinearLangevin
        usual = defaults.isokinetic_schedule if kind is Isokinetic else defaults.default_schedule
        default = usual(run) if linear is None else linear_schedule(linear)
        per_epoch, first = run.batches.per_epoch, driver.schedule(schedule, default, cycles)

        def plan_of(schedule: Schedule, tuning: dict[str, Any]) -> Plan:
            lr, momentum, mass, refresh = (tuning[name] for name in TUNED)
            if momentum is None:
                momentum = defaults.default_momentum(schedule, per_epoch, linear is not None)
            refresh = refresh or defaults.default_refresh(run.layout.size, momentum)
            return Plan(
                schedule, temperature, momentum, refresh, lr, _masses(run, mass), metropolis
            )

        plan = plan_of(first, tuning)
        left_out = [name for name in ("momentum", "refresh") if tuning[name] is None]
        plan = replace(plan, **{n: driver.checkpoint.default(n, vars(plan)[n]) for n in left_out})
        position = starting_points(run, init, chains)
        if isinstance(init, str):
            fit_noise(run, position)
        position = run.position_of(position)
        name = kind.__name__.lower()
        options = {"chains": chains, **vars(plan), "init": describe_init(init)}
        named = {} if kind in (Langevin, LinearLangevin) else {"sampler": name}
        driver.begin(options | named, position, sampler=name)
        steps = first.total_epochs * per_epoch
        if linear is None:
            target = Target(run, position, JointGradient(run, position, steps=steps), temperature)
        else:
            target = LinearTarget.of(linear, position, temperature, steps, mass)

        def find_data() -> None:
            disperse(target)
            descend(target, first, _SHARE_OF_TIME * (goal.max_time or math.inf))

        def build(schedule: Schedule, tuning: dict[str, Any], number: int) -> Chains:
            own = plan_of(schedule, tuning) if number else replace(plan, schedule=schedule)
            is_fresh = not number and lr is None and isinstance(init, str) and init == "fresh"
            chains = Chains(kind(target, own), find_data if is_fresh and linear is None else None)
            driver.track(chains.store, target.joint.likelihood.describe)
            return chains

        given = [name for name, value in is_given.items() if value]
        origin = Origin(given, default.epochs, default.draws, 0.0, *lineage)
        rounds = Rounds(driver, build, first, tuning, goal, origin)
        title = f"Sampling {chains} chains"
        samples = driver.complete(title, rounds.chains.total_steps, rounds.work, rounds.result)
        if not samples.interrupted:
            warn_of_unscaled_targets(run, run.weights_at(target.position)[0].to(position))
        return samples


def _masses(run: Run, mass: Mapping[str, float] | float | None) -> Tensor | None:
    if mass is None:
        return None
    given = mass if isinstance(mass, Mapping) else dict.fromkeys(run.bnn.sites, mass)
    if given.keys() != run.bnn.sites.keys():
        raise ValueError(
            f"mass has the names {listed(given)}, but needs those of the sites: "
            f"{listed(run.bnn.sites)}."
        )
    masses = [check_positive("mass", given[name]) for name in run.bnn.sites]
    return next(iter(run.bnn.sites.values())).loc.new_tensor(masses)
