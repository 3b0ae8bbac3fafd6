import math
import warnings

import pytest
import torch
from torch import nn

import bnnkit as bk

with warnings.catch_warnings(action="ignore"):  # Its dependencies still use torch.jit.
    from botorch import acquisition
    from botorch.acquisition.multi_objective import qNoisyExpectedHypervolumeImprovement
    from botorch.acquisition.objective import ScalarizedPosteriorTransform
    from botorch.optim import optimize_acqf
    from botorch.sampling import SobolQMCNormalSampler

X = torch.linspace(-1, 1, 7, dtype=torch.float64)[:, None]
NOISE = 0.5


def lines(slopes):
    """The draws are the lines through zero with these slopes, [draws, outputs]."""
    bnn = bk.lift(nn.Linear(1, slopes.shape[1], False), likelihood=bk.likelihoods.Gaussian(NOISE))
    return bk.Samples(bnn, {"weight": slopes[None, :, :, None]}, data=(X, X * slopes[0]))


@pytest.fixture
def slopes():
    return torch.randn(64, 1, dtype=torch.float64).float().double() + 1


def test_expected_improvement_is_its_sum_over_the_draws(slopes):
    model = bk.botorch_model(lines(slopes))
    pairs = torch.cat([X, X.flip(0) / 2], 1)[:, :, None]
    # 512 Sobol points take each of 64 draws eight times.
    found = acquisition.qLogExpectedImprovement(model, best_f=0.1)(pairs).exp()
    expected = ((slopes[:, :, None] * pairs[..., 0]).amax(-1) - 0.1).clamp(min=0).mean(0)
    # qLogEI smooths its maximum over about 0.01.
    torch.testing.assert_close(found, expected, atol=0.015, rtol=0)
    assert expected.max() > 0.5


def test_a_candidates_score_does_not_depend_on_the_others(slopes):
    model = bk.botorch_model(lines(slopes))
    score = acquisition.qLogNoisyExpectedImprovement(model, X[2:5], cache_root=False)
    torch.testing.assert_close(score(X[:, None]), torch.cat([score(x[None, None]) for x in X]))


def test_the_optimiser_finds_the_best_input(slopes):
    score = acquisition.qUpperConfidenceBound(bk.botorch_model(lines(slopes)), beta=1.0)
    bounds = torch.tensor([[-1.0], [2.0]], dtype=torch.float64)
    best, _ = optimize_acqf(score, bounds, q=1, num_restarts=2, raw_samples=8)
    assert best.item() == pytest.approx(2.0)


def test_observation_noise_is_added_on_request(slopes):
    model, sampler = bk.botorch_model(lines(slopes)), SobolQMCNormalSampler(torch.Size([4096]), 0)
    spread = slopes.var(correction=0) * X.square()
    for noise, variance in ((False, 0), (True, NOISE**2), (torch.full_like(X, 2.0), 2)):
        posterior = model.posterior(X, observation_noise=noise)
        torch.testing.assert_close(posterior.variance, spread + variance)
        for samples in (sampler(posterior), posterior.rsample(torch.Size([4096]))):
            tolerance = 4 * math.sqrt(2 / 4096)
            torch.testing.assert_close(samples.var(0), spread + variance, rtol=tolerance, atol=1e-9)


@pytest.mark.filterwarnings("ignore:qNoisyExp")  # Its log form would compile C++ for a minute.
def test_several_outputs_can_be_picked_weighed_and_traded_off():
    slopes = torch.tensor([[1.0, -2.0], [2.0, -1.0]])
    model, weights = bk.botorch_model(lines(slopes)), torch.tensor([3.0, 1.0]).double()
    assert model.num_outputs == 2
    torch.testing.assert_close(model.posterior(X, output_indices=[1]).mean, -1.5 * X)
    weighed = model.posterior(X, posterior_transform=ScalarizedPosteriorTransform(weights))
    torch.testing.assert_close(weighed.mean, 3 * X)
    score = qNoisyExpectedHypervolumeImprovement(model, [-3.0, -3.0], X[3:4], cache_root=False)
    # Past the point (0, 0), x = 1 adds the areas 1 × 1 and 2 × 2.
    assert score(X[-1:, None]).item() == pytest.approx(2.5)


def test_a_mistake_is_named(slopes):
    with pytest.raises(ValueError, match="a column for each input"):
        bk.botorch_model(lines(slopes)).posterior(torch.zeros(3, 2))
    with pytest.raises(TypeError, match="fitted posterior"):
        bk.botorch_model(lines(slopes).bnn)
