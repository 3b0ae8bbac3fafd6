"""Fits that reach each private name of torch. As a script, it hides those names from bnnkit."""

import ast
import pickle
import sys
import warnings
from pathlib import Path
from types import ModuleType

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Dropout(0.0))
        self.block, self.head = nn.Sequential(nn.Linear(8, 4), nn.Tanh()), nn.Linear(4, 3)

    def forward(self, x):
        x = self.trunk(x).view(len(x), -1)
        return self.head(checkpoint(self.block, x, use_reentrant=False))


def results():
    """Each method's predictions, and the paths that two of them took to the gradient."""
    import bnnkit as bk

    torch.manual_seed(0)
    x, y, quiet = torch.randn(12, 1, 3, 3), torch.arange(12) % 3, {"seed": 0, "progress": False}
    options = {"schedule": bk.schedules.Constant(4, draws=2, burn_in=0), **quiet}
    net = nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3))
    bnn = bk.lift(net, {"0.weight": bk.priors.Matern(), "*": bk.priors.Gaussian()}).double()
    head = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 3))
    frozen = bk.lift(nn.Sequential(*net[:3], head), {"3.*": bk.priors.Gaussian(), "*": None})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The net looks untrained")
        fits = [
            bk.sgmcmc(bnn, (x, y), lr=1e-3, compile=True, **options),
            bk.train(bnn, (x, y), epochs=4, compile=True, **quiet),
            bk.svi(bk.guides.rank1(bk.lift(net).double()), (x, y), compile=False, **options),
            bk.train(frozen.double(), (x, y), epochs=4, compile=False, **quiet),
            bk.guides.laplace(bk.lift(Net().double()), (x, y), subset="all", tune=None, **quiet),
        ]
    fits[0] = pickle.loads(pickle.dumps(fits[0]))
    draws = [fit.predict(x, draws=2, seed=0).draws for fit in fits]
    return draws, [fit.settings["gradient"] for fit in fits[:2]]


class Hiding(ast.NodeTransformer):
    """Torch needs its own names, so bnnkit is made to ask for others."""

    def visit_Constant(self, node):
        if isinstance(node.value, str) and any(p.startswith("_") for p in node.value.split(".")):
            node.value += "_gone" * (node.value != "_fields" and len(node.value) > 1)
        return node


if __name__ == "__main__":
    name = "bnnkit.torch_internals"
    source = Path(__file__).parents[2].joinpath("bnnkit/torch_internals.py").read_text("utf-8")
    sys.modules[name] = module = ModuleType(name)
    exec(compile(Hiding().visit(ast.parse(source)), name, "exec"), vars(module))
    torch.set_num_threads(1)
    torch.save(results(), sys.argv[1])
