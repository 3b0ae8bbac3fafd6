"""Who races whom on which problem. A section gives {contender: result}."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from timing import quality
from timing.problems import Problem
from timing.turns import Contender, Effort, Result, race

OURS = "bnnkit"
FRESH = "bnnkit, fresh noise each step"
NO_COMPILER = "bnnkit, no compiler"
BF16 = "bnnkit, bf16"
ONE_RESTART = "bnnkit, one restart"
POSTERIORS = "posteriors"
BLACKJAX_VMAP, BLACKJAX_LOOP = "BlackJAX, vmap", "BlackJAX, loop"
PYRO = "Pyro"
SGD = "plain SGD"
PRODUCTS = "matrix products alone"
ONE_CORE, TWO_CORES, BUSY = "one core", "two free cores", "two cores, one busy"
BASE = "base"
TENFOLD = {what: f"10 × {what}" for what in ("rows", "draws", "chains")}

# These calls are too short for compile="auto" to take the path of a long run.
_COMPILED = {"compile": True}

Results = dict[str, Result]


class Section(NamedTuple):
    title: str
    run: Callable[[Effort], Results]
    device: str = "cpu"


def dense(problem: Problem, effort: Effort, only: tuple[str, ...] = ()) -> Results:
    contenders = {
        OURS: Contender("ours.time_sgmcmc", problem, _COMPILED),
        FRESH: Contender("ours.time_sgmcmc", problem, _COMPILED | {"refresh": 1}),
        NO_COMPILER: Contender("ours.time_sgmcmc", problem, has_compiler=False),
        BLACKJAX_VMAP: Contender("blackjax_peer.time_sghmc", problem, {"vmap": True}),
        BLACKJAX_LOOP: Contender("blackjax_peer.time_sghmc", problem, {"vmap": False}),
    }
    contenders |= _torch_peers(problem)
    return race({label: contenders[label] for label in only or contenders}, effort)


def convolutional(problem: Problem, effort: Effort) -> Results:
    if effort.quick:
        problem = replace(problem, chains=1)
    # A few steps cannot average over sparse noise, so each of them draws its own. Nor would they
    # repay the tracing that "auto" chooses in a run of a few hundred.
    options = _COMPILED | {"refresh": 1}
    contenders = {OURS: Contender("ours.time_slow_sgmcmc", problem, options)}
    if problem.name == "cnn" and _has_bf16():
        options = options | {"precision": "bf16"}
        contenders[BF16] = Contender("ours.time_slow_sgmcmc", problem, options)
    return race(contenders | _torch_peers(problem), effort)


def svi(problem: Problem, effort: Effort) -> Results:
    contenders = {
        OURS: Contender("ours.time_svi", problem, has_compiler=False),  # SVI needs none.
        ONE_RESTART: Contender("ours.time_svi", replace(problem, chains=1), has_compiler=False),
        PYRO: Contender("yardsticks.time_pyro", problem),
    }
    return race(contenders, effort)


def sampling_quality(effort: Effort) -> Results:
    problem, draws = quality.PROBLEM, 12 if effort.quick else quality.DRAWS
    plan = {"draws": draws, "epochs_apart": 1 if effort.quick else quality.EPOCHS_APART}
    contenders = {
        OURS: Contender("ours.sample", problem, plan),
        "bnnkit, sparse noise": Contender("ours.sample", problem, plan | {"refresh": 50}),
        BLACKJAX_LOOP: Contender("blackjax_peer.sample", problem, plan | {"vmap": False}),
        POSTERIORS: Contender(
            "posteriors_peer.sample", problem, plan | {"draws": max(6, draws // 8)}
        ),
    }
    runs = race(contenders, effort)
    return {label: quality.score(run, plan["epochs_apart"], draws) for label, run in runs.items()}


def cores(effort: Effort) -> Results:
    if len(os.sched_getaffinity(0)) < 2:
        raise ChildProcessError("This section needs two cores.")
    problem = Problem("fcnn")
    contenders = {
        ONE_CORE: Contender("ours.time_sgmcmc", problem, _COMPILED),
        TWO_CORES: Contender("ours.time_sgmcmc", problem, _COMPILED, cores=2),
        BUSY: Contender("ours.time_sgmcmc_beside_busy_core", problem, _COMPILED, cores=2),
    }
    return race(contenders, effort)


def scaling(effort: Effort) -> Results:
    base, draws = Problem("fcnn", per_epoch=10), 1 if effort.quick else 4
    runs = {
        BASE: (base, draws),
        TENFOLD["rows"]: (replace(base, per_epoch=10 * base.per_epoch), draws),
        TENFOLD["draws"]: (base, 10 * draws),
        TENFOLD["chains"]: (replace(base, chains=10 * base.chains), draws),
    }
    contenders = {
        label: Contender("ours.time_whole_call", problem, {"draws": count})
        for label, (problem, count) in runs.items()
    }
    return race(contenders, replace(effort, rounds=min(3, effort.rounds)))


def gpu(problem: Problem, effort: Effort) -> Results:
    contenders = {
        OURS: Contender("ours.time_sgmcmc", problem, _COMPILED),
        POSTERIORS: Contender("posteriors_peer.time_sghmc", problem),
        SGD: Contender("yardsticks.time_sgd", problem),
    }
    return race(contenders, effort)


def _torch_peers(problem: Problem) -> dict[str, Contender]:
    return {
        POSTERIORS: Contender("posteriors_peer.time_sghmc", problem),
        SGD: Contender("yardsticks.time_sgd", problem),
        PRODUCTS: Contender("yardsticks.time_products", problem),
    }


def _has_bf16() -> bool:
    return bool(
        {"avx512_bf16", "amx_bf16", "bf16"} & set(Path("/proc/cpuinfo").read_text().split())
    )


SECTIONS = {
    "small": Section("12-20-20-3", partial(dense, Problem("small"))),
    "small-32": Section(
        "12-20-20-3, 32 chains",
        partial(
            dense, Problem("small", chains=32), only=(OURS, BLACKJAX_VMAP, BLACKJAX_LOOP, PRODUCTS)
        ),
    ),
    "fcnn": Section("784-100-100-10", partial(dense, Problem("fcnn"))),
    "cnn": Section("two-layer CNN", partial(convolutional, Problem("cnn", per_epoch=2))),
    "resnet20": Section("ResNet20", partial(convolutional, Problem("resnet20", per_epoch=1))),
    "svi-small": Section("SVI, 12-20-20-3", partial(svi, Problem("small"))),
    "svi-fcnn": Section("SVI, 784-100-100-10", partial(svi, Problem("fcnn"))),
    "quality": Section("digits, 64-100-10", sampling_quality),
    "cores": Section("cores, 784-100-100-10", cores),
    "scaling": Section("scaling, 784-100-100-10", scaling),
    "gpu-fcnn": Section(
        "GPU, 784-100-100-10, 16 chains",
        partial(gpu, Problem("fcnn", chains=16, device="cuda")),
        "cuda",
    ),
    "gpu-resnet20": Section(
        "GPU, ResNet20", partial(gpu, Problem("resnet20", per_epoch=10, device="cuda")), "cuda"
    ),
}
