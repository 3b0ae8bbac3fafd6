"""The figures that bnnkit sets out to reach, each a ratio of two results of one section."""

from collections.abc import Callable
from typing import NamedTuple

from timing import sections as s
from timing.sections import Results

SLACK_MB = 10  # what the allocator may keep for itself


class Target(NamedTuple):
    section: str
    what: str
    figure: Callable[[Results], float]  # KeyError where a contender did not run
    needed: float | None
    aim: float | None = None
    at_most: bool = False

    def is_met(self, value: float, limit: float) -> bool:
        return value <= limit if self.at_most else value >= limit


def _ratio(over: str, under: str = s.OURS, key: str = "us") -> Callable[[Results], float]:
    return lambda results: results[over][key] / results[under][key]


def _against_blackjax(results: Results) -> float:
    return min(_ratio(peer)(results) for peer in (s.BLACKJAX_VMAP, s.BLACKJAX_LOOP))


def _extra_memory(label: str) -> Callable[[Results], float]:
    def beyond(result: dict[str, float]) -> float:
        return result["peak_mb"] - result["held_mb"]

    return lambda results: beyond(results[label]) - beyond(results[s.BASE])


_POSTERIORS = "speed-up on posteriors", _ratio(s.POSTERIORS)
_UNCOMPILED = "the same with no compiler", _ratio(s.POSTERIORS, s.NO_COMPILER)
_BLACKJAX = "speed-up on BlackJAX", _against_blackjax
_PYRO = "speed-up on Pyro", _ratio(s.PYRO)
_ONE_RESTART = "the same with one restart", _ratio(s.PYRO, s.ONE_RESTART)

TARGETS = [
    Target("small", *_POSTERIORS, 30),
    Target("small", *_UNCOMPILED, 10),
    Target("small", *_BLACKJAX, None, 2),
    Target("small-32", *_BLACKJAX, 1, 2),
    Target("fcnn", *_POSTERIORS, 4),
    Target("fcnn", *_UNCOMPILED, 2.5),
    Target("fcnn", *_BLACKJAX, 1, 2),
    Target("fcnn", "time ÷ matrix products", _ratio(s.OURS, s.PRODUCTS), None, 1.3, at_most=True),
    Target("cnn", *_POSTERIORS, 2.4, 3),
    Target("cnn", "the same in bf16", _ratio(s.POSTERIORS, s.BF16), 3.5),
    Target("resnet20", *_POSTERIORS, 1.5),
    Target("resnet20", "time ÷ plain SGD", _ratio(s.OURS, s.SGD), None, 1, at_most=True),
    Target("svi-small", *_PYRO, 25, 100),
    Target("svi-small", *_ONE_RESTART, 10),
    Target("svi-fcnn", *_PYRO, 5, 10),
    Target("svi-fcnn", *_ONE_RESTART, 4),
    Target("quality", "ESS/s ÷ BlackJAX's", _ratio(s.OURS, s.BLACKJAX_LOOP, "ess_per_second"), 1),
    Target("cores", "speed-up on two free cores", _ratio(s.ONE_CORE, s.TWO_CORES), 1.7),
    Target("cores", "slow-down with one busy", _ratio(s.BUSY, s.ONE_CORE), 1.5, at_most=True),
    *(
        Target("scaling", f"{label}: time ÷ base", _ratio(label, s.BASE, "seconds"), 11, None, True)
        for label in s.TENFOLD.values()
    ),
    *(
        Target("scaling", f"{label}: more working MB", _extra_memory(label), SLACK_MB, None, True)
        for label in s.TENFOLD.values()
    ),
    Target("gpu-fcnn", *_POSTERIORS, None, 50),
    Target("gpu-resnet20", *_POSTERIORS, None, 5),
]
