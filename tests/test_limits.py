"""An absurd size is refused before anything is allocated or looped over."""

import json
import subprocess
import sys

import pytest

import bnnkit as bk
from bnnkit.checks import LIMITS, check_count

CALLS = [
    "bk.sgmcmc(bnn, data, chains=10**6)",
    "bk.sgmcmc(bnn, data, schedule=Cyclical(30, 10**9))",
    "bk.sgmcmc(bnn, data, schedule=Cyclical(10**9, 30))",
    "bk.sgmcmc(bnn, data, schedule=Cyclical(10**6, 10**6))",
    "bk.sgmcmc(bnn, data, schedule=Constant(10**9, draws=10**9))",
    "bk.sgmcmc(bnn, data, cycles=10**9)",
    "bk.sgmcmc(wide, data, chains=5000)",
    "bk.sgmcmc(wide, data, schedule=Constant(10**7, draws=10**6))",
    "bk.svi(bk.guides.mean_field(bnn), data, chains=10**6)",
    "bk.svi(bk.guides.mean_field(wide), data, chains=5000)",
    "bk.svi(bk.guides.mean_field(bnn), data, cycles=10**9)",
    "bk.guides.rank1(bnn, components=10**9)",
    "bk.guides.low_rank(wide, rank=10**5)",
    "bk.guides.laplace(wide, data, structure='full', subset='all')",
    "bk.train(bnn, data, members=10**6)",
    "bk.train(wide, data, members=500)",
    "bk.train(bnn, data, epochs=10**12)",
    "bk.swag(bnn, data, epochs=10**12)",
    "bk.swag(bnn, data, draws=10**9)",
    "bk.swag(bnn, data, snapshots=10**9)",
    "samples.predict(x, draws=10**9)",
    "samples.predict(x.repeat(10**4, 1), draws=10**6)",
    "samples.sample(10**9)",
    "laplace.predict(x, draws=10**9)",
    "laplace.predict(x.repeat(10**4, 1), draws=10**6)",
    "bk.prior_predictive(bnn, x, draws=10**9)",
    "bk.prior_predictive(bnn, x.repeat(10**4, 1), draws=10**6)",
    "bk.metrics.ece([[0.5, 0.5]], [0], bins=10**12)",
    "bk.nets.fcnn(depth=10**9)",
    "bk.nets.fcnn(width=10**9)",
    "bk.sweep(net, data, data, priors={'a': bk.priors.Gaussian()}, repeats=10**12)",
]
SCRIPT = """
import json, resource, sys, time, warnings
import psutil, torch
import bnnkit as bk
from bnnkit.schedules import Constant, Cyclical

warnings.simplefilter("ignore")
x = torch.randn(20, 3)
data, net = (x, (x[:, 0] > 0).long()), torch.nn.Linear(3, 2)
bnn, wide = bk.lift(net), bk.lift(bk.nets.fcnn(3, 2, width=1000))
samples, laplace = bk.train(bnn, data, epochs=1), bk.guides.laplace(bnn, data)
bk.sweep
cap = psutil.Process().memory_info().vms + 2 * 10**9
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 60,) * 2)
for call in sys.argv[1:]:
    began, outcome = time.process_time(), "accepted"
    try:
        eval(call)
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
    print(json.dumps([call, outcome, time.process_time() - began]), flush=True)
"""


def outcomes():
    """Each call with its error and its CPU seconds, from a process with 2 GB to spare."""
    done = subprocess.run([sys.executable, "-c", SCRIPT, *CALLS], capture_output=True, text=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_each_absurd_size_is_refused_with_its_limit():
    found = outcomes()
    assert [call for call, *_ in found] == CALLS
    for call, outcome, _ in found:
        assert outcome.startswith("ValueError"), (call, outcome)
        assert "the limit is" in outcome or " GB" in outcome, (call, outcome)


def test_a_limit_itself_is_allowed():
    for name, most in LIMITS.items():
        assert check_count(name, most) == most
    assert bk.schedules.Cyclical(10**6, 1000).total_epochs == LIMITS["cycles * epochs"]


if __name__ == "__main__":
    for call, outcome, seconds in outcomes():
        print(f"{seconds:5.2f} s  {call}  {outcome[:70]}")
