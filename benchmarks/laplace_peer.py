"""Laplace beside laplace-torch: agreement, time and peak memory.

    python benchmarks/laplace_peer.py [--quick]

Times are CPU seconds on one thread. Each timed case runs in its own process, so that its peak
memory is its own. Values do not affect time, so the inputs are random and the labels are the net's
own. The compared convolution has no bias, because bnnkit gives such a bias its exact block.

The peer requires torchvision but never imports it. To install it and leave torch as it is:

    pip install --no-deps laplace-torch curvlinops-for-pytorch==3.0.1 backpack-for-pytorch
    pip install --no-deps linear_operator einconv einops unfoldNd opt_einsum torchmetrics
    pip install --no-deps lightning-utilities
"""

import argparse
import itertools
import multiprocessing
import resource
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import bnnkit as bk

PEER_PREDICT_BATCH = 100  # Its Jacobians take 3.6 MB a row, several times over.
LAYOUTS = {"784-100-100-10": (784, 100, 100, 10), "512-1000": (512, 1000), "64-2000": (64, 2000)}


def mlp(*widths: int) -> nn.Module:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*[part for pair in pairs for part in (nn.Linear(*pair), nn.ReLU())][:-1])


def labelled(net: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        return x, torch.cat([net(rows).argmax(1) for rows in x.split(500)])


def ours(net: nn.Module, data: tuple[Tensor, Tensor], **options: Any) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The net looks untrained")
        bnn = bk.lift(net, bk.priors.Gaussian(1.0))
        return bk.guides.laplace(bnn, data, device="cpu", progress=False, **options)


def peer(net: nn.Module, data: tuple[Tensor, Tensor], structure: str, subset: str) -> Any:
    from laplace import Laplace

    fitted = Laplace(net, "classification", subset_of_weights=subset, hessian_structure=structure)
    fitted.fit(DataLoader(TensorDataset(*data), batch_size=512))
    return fitted


def agreement() -> None:
    print("Largest differences from laplace-torch in float64, with prior N(0, 1)")
    print(f"{'':24}{'logit variance':>16}{'probit':>10}{'log evidence':>14}")
    torch.manual_seed(0)
    conv = nn.Sequential(nn.Conv2d(2, 3, 3, bias=False), nn.Tanh(), nn.Flatten(), nn.Linear(27, 3))
    for name, net, shape in (("dense", mlp(6, 8, 8, 3), (6,)), ("conv", conv, (2, 5, 5))):
        data = labelled(net.double(), torch.randn(200, *shape).double())
        x = torch.randn(20, *shape).double()
        for subset in ("all", "last_layer"):
            for structure in ("diag", "kron", "full"):
                own = ours(net, data, structure=structure, subset=subset, tune=None, link="probit")
                other = peer(net, data, structure, subset)
                variances = other._glm_predictive_distribution(x)[1].diagonal(dim1=1, dim2=2)
                ratio = own.output_moments(x)[1].diagonal(dim1=1, dim2=2) / variances
                probs = own.predict(x).probs - other(x, link_approx="probit")
                evidence = own.log_evidence - other.log_marginal_likelihood().item()
                print(
                    f"{f'{name}, {subset}, {structure}':24}{(ratio - 1).abs().max():16.1e}"
                    f"{probs.abs().max():10.1e}{abs(evidence):14.1e}"
                )


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return function(), time.process_time() - start


def measure(library: str, layout: str, train_rows: int, test_rows: int) -> tuple[float, ...]:
    """Seconds to fit and tune, seconds to predict, peak GB, and GB held in data and result."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    widths = LAYOUTS[layout]
    net = mlp(*widths)
    net[-1].weight.data *= 10  # As confident as a trained net.
    data, x = labelled(net, torch.randn(train_rows, widths[0])), torch.randn(test_rows, widths[0])
    warm_up = labelled(small := mlp(2, 2, 2), torch.randn(9, 2))  # Imports are not timed.
    if library == "bnnkit":
        ours(small, warm_up)
        posterior, fit = timed(lambda: ours(net, data, subset="all"))
        prediction, predict = timed(lambda: posterior.predict(x))
        result = [prediction.draws, prediction.probs]
    else:
        warnings.filterwarnings("ignore", "By default `link_approx`")
        peer(small, warm_up, "kron", "all").optimize_prior_precision(n_steps=1)
        posterior, fit = timed(lambda: peer(net, data, "kron", "all"))
        fit += timed(posterior.optimize_prior_precision)[1]
        result, predict = timed(lambda: [posterior(rows) for rows in x.split(PEER_PREDICT_BATCH)])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    held = sum(tensor.nbytes for tensor in (*data, x, *result))
    return fit, predict, peak * (1 if sys.platform == "darwin" else 1024) / 1e9, held / 1e9


def report(*case: Any) -> tuple[float, ...]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        fit, predict, peak, held = pool.submit(measure, *case).result()
    print(
        "{:14}{:>15}{:>11,}{:>11,}".format(*case),
        f"{fit:7.2f}{predict:11.3f}{peak:9.2f}{held:9.2f}",
        flush=True,
    )
    return fit, predict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="fewer rows, for a first look")
    quick = parser.parse_args().quick
    torch.set_num_threads(1)
    agreement()
    train_rows, test_rows = (10_000, 100) if quick else (60_000, 1000)
    print(
        f"\n{'':14}{'net':>15}{'fit rows':>11}{'predicted':>11}",
        "  fit s  predict s  peak GB  held GB",
    )
    own = report("bnnkit", "784-100-100-10", train_rows, test_rows)
    other = report("laplace-torch", "784-100-100-10", train_rows, test_rows)
    report("bnnkit", "512-1000", train_rows // 10, 5 * test_rows)
    if not quick:
        report("bnnkit", "784-100-100-10", train_rows // 10, test_rows)
        report("bnnkit", "784-100-100-10", train_rows // 10, 30 * test_rows)
        report("bnnkit", "64-2000", train_rows // 10, 5 * test_rows)
    fit, predict = (theirs / mine for theirs, mine in zip(other, own, strict=True))
    print(
        f"\nbnnkit fits {fit:.1f} times and predicts {predict:.0f} times as fast as laplace-torch."
    )


if __name__ == "__main__":
    main()
