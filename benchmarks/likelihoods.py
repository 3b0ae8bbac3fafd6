"""Regressions under the likelihoods of counts and outliers against Pyro's NUTS, and the memory of
a U-Net's last-layer Laplace.

    python benchmarks/likelihoods.py nuts
    python benchmarks/likelihoods.py unet
"""

import argparse
import resource
import time

import pyro
import pyro.distributions as dist
import torch
from torch import nn
from torch.nn import functional

import bnnkit as bk

# Each with Pyro's own law of outputs f and a log scale s.
LAWS = [
    (bk.likelihoods.Poisson(), lambda f, s: dist.Poisson(f.exp())),
    (
        bk.likelihoods.NegativeBinomial(),
        lambda f, s: dist.NegativeBinomial((-s).exp(), logits=f + s),
    ),
    (bk.likelihoods.StudentT(), lambda f, s: dist.StudentT(4.0, f, s.exp() / 2**0.5)),
]


def moments(draws):
    """The means and sds of [chains, draws, n], and their Monte-Carlo errors."""
    mean, sd = draws.mean((0, 1)), draws.std((0, 1))
    squares = (draws - mean).square()
    first, second = (
        v.std((0, 1)) / pyro.ops.stats.effective_sample_size(v).sqrt() for v in (draws, squares)
    )
    return torch.cat([mean, sd]), torch.cat([first, second / (2 * sd)])


def against_nuts(likelihood, law):
    pyro.set_rng_seed(0)
    x = torch.randn(200, 3)
    y = law(x @ torch.tensor([0.6, -0.3, 0.0]) + 1, torch.tensor(-0.7)).sample()

    def model():
        w = pyro.sample("weight", dist.Normal(torch.zeros(3), 1.0).to_event(1))
        b, s = pyro.sample("bias", dist.Normal(0.0, 1.0)), None
        for name, prior in likelihood.sites().items():
            s = pyro.sample(name, dist.Normal(torch.tensor(prior.median).log(), prior.log_std))
        pyro.sample("y", law(x @ w + b, s).to_event(1), obs=y)

    nuts = pyro.infer.MCMC(pyro.infer.NUTS(model), 1500, 300, disable_progbar=True)
    nuts.run()
    bnn = bk.lift(nn.Linear(3, 1), bk.priors.Gaussian(1.0), likelihood)
    ours = bk.sgmcmc(bnn, (x, y), seed=0, progress=False).weights
    (found, error), (expected, other) = (
        moments(torch.cat([w[name].reshape(*w[name].shape[:2], -1) for name in ours], 2))
        for w in (ours, nuts.get_samples(group_by_chain=True))
    )
    gaps = (found - expected).abs() / error.hypot(other)
    print(
        f"{likelihood}: {len(gaps)} means and sds, at most {gaps.max():.1f} standard errors apart"
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 32, 3, padding=1)
        self.up, self.head = nn.ConvTranspose2d(32, 16, 2, 2), nn.Conv2d(32, 3, 1)

    def forward(self, x):
        near = self.down(x).relu()
        far = self.up(self.middle(functional.max_pool2d(near, 2)).relu()).relu()
        return self.head(torch.cat([near, far], 1))


def unet():
    torch.manual_seed(0)
    y = functional.interpolate(torch.randint(3, (456, 1, 8, 8)).float(), 64)
    x, y = y + 0.7 * torch.randn_like(y), y[:, 0].long()
    bnn = bk.lift(UNet(), likelihood=bk.likelihoods.Categorical(class_dim=1))
    train = x[:256], y[:256]
    trained = bk.train(bnn, train, epochs=4, batch_size=8, seed=0, progress=False)
    start = time.process_time()
    posterior = bk.guides.laplace(bnn, train, at=trained, subset="last_layer", progress=False)
    print(f"fit on 256 images: {time.process_time() - start:.1f} CPU seconds")
    print(bk.evaluate(posterior.predict(x[256:], seed=0), y[256:]))
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["nuts", "unet"])
    if parser.parse_args().part == "unet":
        unet()
    else:
        for pair in LAWS:
            against_nuts(*pair)
