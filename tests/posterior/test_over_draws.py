"""Blocks of draws give what plain copies of the net give, in bounded memory."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Categorical, Normal

import bnnkit as bk
from bnnkit.data import inputs
from bnnkit.posterior import over_draws
from tests.architectures import ARCHITECTURES, call, dense, example
from tests.devices.spies import Allocations

CHAINS, DRAWS = 2, 10


def prior_samples(bnn, data=None, draws=DRAWS):
    weights = {name: site.sample((CHAINS, draws)) for name, site in bnn.sites.items()}
    return bk.Samples(bnn, weights, data=data)


@torch.no_grad()
def by_plain_nets(samples, x):
    places = [(chain, draw) for chain in range(CHAINS) for draw in range(samples.draws)]
    return torch.stack([call(samples.net(*place), x) for place in places])


def count_calls(bnn):
    calls = []
    bnn.net.register_forward_pre_hook(lambda *_: calls.append(None))
    return calls


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_net_agrees_with_its_plain_copies(name, monkeypatch):
    monkeypatch.setattr(inputs, "_PIECE_ROWS", 5)
    net, x, y = example(name)
    samples = prior_samples(bk.lift(net.double()), (x, y))
    x = inputs.map_inputs(lambda t: t.double() if t.is_floating_point() else t, x)
    expected = by_plain_nets(samples, x)
    torch.testing.assert_close(samples.predict(x).draws, expected)
    log_likelihood = Categorical(logits=expected).log_prob(y).sum(1).view(CHAINS, DRAWS)
    torch.testing.assert_close(samples.log_likelihood((x, y)), log_likelihood)
    torch.testing.assert_close(samples.log_prior(), samples.bnn.log_prior(samples.weights))


@pytest.mark.parametrize("name", ["dense", "normalised", "tied", "in place", "several inputs"])
def test_a_small_net_is_called_for_whole_blocks(name):
    net, x, y = example(name)
    samples = prior_samples(bk.lift(net), (x, y), draws=50)
    calls = count_calls(samples.bnn)
    samples.predict(x)
    assert len(calls) < 10


@given(count=st.integers(1, 70), rows=st.integers(1, 20), room=st.integers(100, 4000))
def test_any_count_of_draws_and_any_block_size_keep_the_order(count, rows, room):
    samples = prior_samples(bk.lift(dense().double()))
    x = torch.randn(rows, 4, dtype=torch.float64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(over_draws, "_CPU_BLOCK", room)
        found = samples.predict(x, draws=count, seed=1).draws
    w = samples.sample(count, seed=1)
    hidden = (x @ w["0.weight"].mT + w["0.bias"][:, None]).tanh()
    torch.testing.assert_close(found, hidden @ w["2.weight"].mT + w["2.bias"][:, None])


def test_inferred_noise_stays_with_its_draw_in_the_units_of_y(monkeypatch):
    monkeypatch.setattr("bnnkit.likelihoods.regression.PIECE", 100)
    x, y = torch.randn(12, 4), 50 + 9 * torch.randn(12, 3)
    samples = prior_samples(bk.lift(dense(), likelihood=bk.likelihoods.Gaussian(standardize=y)))
    mean = by_plain_nets(samples, x) * y.std(0, correction=0) + y.mean(0)
    law = Normal(mean, samples.weights["log_noise"].flatten(0, 1).exp()[:, None])
    prediction = samples.predict(x)
    torch.testing.assert_close((prediction.draws, prediction.noise), (law.loc, law.scale))
    found = samples.log_likelihood((x, y)).flatten().float()
    torch.testing.assert_close(found, law.log_prob(y).sum((1, 2)), rtol=1e-4, atol=0)


def test_predicted_noise_is_split_from_the_means(monkeypatch):
    monkeypatch.setattr("bnnkit.likelihoods.regression.PIECE", 100)
    x, y = torch.randn(12, 4), 50 + 9 * torch.randn(12, 2)
    samples = prior_samples(bk.lift(nn.Linear(4, 4), likelihood=bk.likelihoods.Heteroscedastic(y)))
    z, raw = by_plain_nets(samples, x).chunk(2, dim=-1)
    prediction, scale = samples.predict(x), y.std(0, correction=0)
    torch.testing.assert_close(prediction.draws, z * scale + y.mean(0))
    torch.testing.assert_close(prediction.noise, (raw.exp().log1p() + 1e-6) * scale)


@pytest.mark.parametrize("noise", [random.random, lambda: torch.rand(())])
def test_a_random_net_gets_new_randomness_for_each_draw(noise):
    class Noisy(nn.Linear):
        def forward(self, x):
            return 0 * super().forward(x) + noise()

    samples = prior_samples(bk.lift(Noisy(4, 3)))
    assert len(samples.predict(torch.randn(2, 4), seed=0).draws.unique()) == CHAINS * DRAWS


def test_a_net_that_notes_tensors_down_can_still_be_copied():
    class Noting(nn.Linear):
        def forward(self, x):
            self.latest = super().forward(x)
            return self.latest

    samples, x = prior_samples(bk.lift(Noting(4, 3))), torch.randn(5000, 4)  # two pieces
    torch.testing.assert_close(samples.predict(x).draws, by_plain_nets(samples, x))


@pytest.mark.parametrize(
    "likelihood",
    [
        bk.likelihoods.Categorical(),
        bk.likelihoods.Gaussian(standardize=[1.0, 4.0]),
        bk.likelihoods.Heteroscedastic(standardize=[1.0, 4.0]),
    ],
)
def test_only_the_result_grows_with_draws_times_rows(likelihood):
    net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 4))
    samples = prior_samples(bk.lift(net, likelihood=likelihood), draws=32)
    x = torch.randn(8192, 1)
    with Allocations() as allocations:
        samples.predict(x)
    result = CHAINS * 32 * len(x) * 4 * x.element_size()
    assert [size for size in allocations.sizes if size >= result / 2] == [result]


def test_results_that_cannot_fit_are_refused():
    samples = prior_samples(bk.lift(dense()))
    with pytest.raises(ValueError, match=r"1,000,000 draws for 1,000,000 rows would take 12,000"):
        samples.predict(torch.zeros(10**6, 4), draws=10**6)
    with pytest.raises(ValueError, match=r"would take .* GB"):
        prior_samples(bk.lift(nn.Linear(1000, 1000))).sample(10**6)


def test_one_chain_and_one_draw_are_singular():
    bnn = bk.lift(dense())
    samples = bk.Samples(bnn, {name: site.sample((1, 1)) for name, site in bnn.sites.items()})
    assert samples.describe() == ["1 chain of 1 draw"]
