import itertools
import math

import pytest
import torch
from torch import nn

import bnnkit as bk
from bnnkit import active_learning


def linear(weights, likelihood):
    bnn = bk.lift(nn.Linear(weights.shape[2], weights.shape[1], False), likelihood=likelihood)
    return bk.Samples(bnn, {"weight": weights[None]})


def information(probs):
    """By brute force, for the probabilities [draws, rows, classes] of a few rows."""
    rows = range(probs.shape[1])
    labellings = itertools.product(range(probs.shape[2]), repeat=len(rows))
    joint = torch.stack([probs[:, rows, list(labels)].prod(1) for labels in labellings], 1)
    return float(torch.special.entr(joint.mean(0)).sum() - torch.special.entr(joint).sum(1).mean())


def greedy(score, rows, size):
    chosen = []
    for _ in range(size):
        chosen.append(max(set(range(rows)) - set(chosen), key=lambda row: score([*chosen, row])))
    return chosen, [score(chosen[: count + 1]) for count in range(size)]


def test_classes_give_the_greedy_choice_by_brute_force(monkeypatch):
    samples, x = linear(torch.randn(30, 3, 2), bk.likelihoods.Categorical()), torch.randn(7, 2)
    probs = samples.predict(x).draws.double().softmax(-1)
    rows, expected = greedy(lambda rows: information(probs[:, rows]), 7, 5)
    found = bk.decisions.batch_bald(samples, x, 5)
    assert found[0].tolist() == rows
    assert found[1].tolist() == pytest.approx(expected, abs=1e-5)
    assert bk.decisions.bald(samples.predict(x)).max() == pytest.approx(expected[0], abs=1e-5)
    # With 50 sampled labellings, two gains err by at most 0.3 / √50 each.
    monkeypatch.setattr(active_learning, "_LABELLINGS", 50)
    chosen, sampled = bk.decisions.batch_bald(samples, x, 6, seed=0)
    assert sampled[-1] == pytest.approx(information(probs[:, chosen]), abs=0.1)


def test_real_values_give_the_closed_form_of_a_linear_model():
    weights, x = torch.randn(50, 1, 3), torch.randn(8, 3)
    samples = linear(weights, bk.likelihoods.Gaussian(0.5))
    kernel = x @ weights[:, 0].T.cov(correction=0) @ x.T / 0.25

    def score(rows):
        return float((torch.eye(len(rows)) + kernel[rows][:, rows]).logdet() / 2)

    rows, expected = greedy(score, 8, 5)
    found = bk.decisions.batch_bald(samples, x, 5)
    assert found[0].tolist() == rows
    assert found[1].tolist() == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(
        bk.decisions.bald(samples.predict(x))[:, 0], kernel.diag().log1p() / 2
    )


def test_a_batch_skips_the_copy_that_bald_would_take():
    signs = torch.tensor([[1, 1], [1, -1], [-1, 1], [-1, -1.0]])[:, None]
    samples = linear(signs, bk.likelihoods.Bernoulli())
    x = torch.tensor([[30, 0], [30, 0], [0, 3.0]])
    assert set(bk.decisions.bald(samples.predict(x)).topk(2).indices.tolist()) == {0, 1}
    rows, found = bk.decisions.batch_bald(samples, x, 2)
    assert rows.tolist() == [0, 2]
    assert found[0] == pytest.approx(math.log(2))
    with pytest.raises(ValueError, match="only 3 rows"):
        bk.decisions.batch_bald(samples, x, 4)
