"""How often `diagnose` passes a healthy run: tuned samplers on small problems that mix well."""

import torch
from torch import nn

import bnnkit as bk

SEEDS = 20
ROWS, FEATURES = 200, 5


def problem(kind: str) -> tuple[bk.BNN, tuple[torch.Tensor, torch.Tensor]]:
    x = torch.randn(ROWS, FEATURES)
    y = x.sum(1) / FEATURES**0.5 + 0.5 * torch.randn(ROWS)
    if kind == "linear regression":
        return bk.lift(nn.Linear(FEATURES, 1), likelihood=bk.likelihoods.Gaussian()), (x, y)
    net = nn.Sequential(nn.Linear(FEATURES, 8), nn.ReLU(), nn.Linear(8, 2))
    return bk.lift(net), (x, (y > 0).long())


def main() -> None:
    for kind in ("linear regression", "ReLU classifier"):
        for batch_size, epochs in [(None, 200), (25, 40)]:
            passed = 0
            for seed in range(SEEDS):
                torch.manual_seed(seed)
                bnn, (x, y) = problem(kind)
                schedule = bk.schedules.Cyclical(30, epochs)
                options = {"batch_size": batch_size, "compile": True, "progress": False}
                samples = bk.sgmcmc(bnn, (x, y), schedule=schedule, seed=seed, **options)
                report = bk.diagnose(samples, (x[:20], y[:20]))
                passed += report.verdict == "converged"
                if report.verdict != "converged":
                    print(f"  seed {seed}: {report.reasons[0]}")
            print(f"{kind}, batch_size={batch_size}: {passed} of {SEEDS} converged", flush=True)


if __name__ == "__main__":
    main()
