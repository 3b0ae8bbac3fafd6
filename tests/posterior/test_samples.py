import pytest
import torch

import bnnkit as bk
from tests.architectures import dense, example


def prior_draws(bnn, *leading):
    return {name: site.sample(leading) for name, site in bnn.sites.items()}


@pytest.fixture
def samples():
    bnn = bk.lift(dense())
    return bk.Samples(bnn, prior_draws(bnn, 2, 3))


def test_probabilities_are_averaged_over_the_draws(samples):
    x = torch.randn(5000, 4)  # more than one piece of rows
    each = [samples.net(chain, draw)(x).softmax(-1) for chain in range(2) for draw in range(3)]
    torch.testing.assert_close(samples.predict(x).probs, torch.stack(each).mean(0))
    torch.testing.assert_close(samples.predict(x[:1]).probs, samples.predict(x).probs[:1])


def test_no_draw_repeats_before_it_must(samples):
    for n, expected in [(4, [1] * 4), (12, [2] * 6)]:
        drawn = samples.sample(n, seed=0)["2.bias"]
        assert drawn.unique(dim=0, return_counts=True)[1].tolist() == expected


def test_arviz_gets_chains_and_draws(samples):
    assert samples.to_arviz().posterior["0.weight"].shape == (2, 3, 5, 4)


def test_weights_without_chains_or_sites_are_refused(samples):
    with pytest.raises(ValueError, match="group_by_chain=True"):
        bk.Samples(samples.bnn, samples.to_pyro())
    with pytest.raises(ValueError, match=r"Missing: .0\.bias"):
        bk.Samples(samples.bnn, {n: w for n, w in samples.weights.items() if n != "0.bias"})


def test_outside_draws_get_batch_statistics_from_data_or_a_warning():
    net, x, y = example("normalised")
    bnn = bk.lift(net)
    weights = prior_draws(bnn, 1, 2)
    hidden = x @ weights["0.weight"].mT + weights["0.bias"].unsqueeze(-2)
    found = bk.Samples(bnn, weights, data=(x, y)).statistics["1.running_mean"]
    torch.testing.assert_close(found, hidden.mean(-2))
    with pytest.warns(UserWarning, match="Pass data="):
        bk.Samples(bnn, weights)
