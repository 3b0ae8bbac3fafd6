import copy
import logging
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import bnnkit as bk
from bnnkit.posterior import batched_nets
from tests.architectures import ARCHITECTURES, dense, example, with_dropout
from tests.cases.methods import LAPLACES, METHODS, STEPPERS, each

# Runs this short earn warnings of our own.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:tests")

X = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
Y = 100 + 10 * X[:, :3]
GAUSSIAN = bk.likelihoods.Gaussian(standardize=Y)


def drawn(net, likelihood, x, y):
    """Five draws that need no fit."""
    bnn = bk.lift(net, likelihood=likelihood)
    weights = {name: 0.5 * torch.randn(1, 5, *site.shape) for name, site in bnn.sites.items()}
    return bk.Samples(bnn, weights, data=(x, y))


@each(METHODS)
def test_each_method_gives_fixed_functions_in_the_units_of_y(fit):
    posterior = fit(bk.lift(with_dropout(), likelihood=GAUSSIAN), (X, Y))
    predictor, prediction = posterior.predictor(seed=1), posterior.predict(X, seed=1)
    draws = predictor(X)
    assert draws.shape == prediction.draws.shape
    if posterior.method != "MC dropout":  # whose predict gives each row its own mask
        torch.testing.assert_close(draws, prediction.draws)
    torch.testing.assert_close(predictor(X[[7, 2, 7]]), draws[:, [7, 2, 7]])
    assert (draws.std(0) > 0).any()
    rows = X[:2].double().requires_grad_()
    assert torch.autograd.gradcheck(predictor.double().moments, rows, fast_mode=True)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_any_net_gives_what_predict_does(name):
    net, x, y = example(name)
    samples = drawn(net, bk.likelihoods.Categorical(), x, y)
    prediction, predictor = samples.predict(x), samples.predictor()
    torch.testing.assert_close(predictor(x), prediction.draws.softmax(-1))
    torch.testing.assert_close(predictor.moments(x), (prediction.probs, prediction.entropy))


def gamma(outputs):
    return torch.distributions.Gamma(outputs[:, 0].exp(), outputs[:, 1].exp())


@pytest.mark.parametrize(
    ("likelihood", "outputs", "y"),
    [
        (GAUSSIAN, 3, Y),
        (bk.likelihoods.Gaussian(0.3), 1, X[:, 0]),
        (bk.likelihoods.Heteroscedastic(standardize=Y), 6, Y),
        (bk.likelihoods.StudentT(standardize=Y), 3, Y),
        (bk.likelihoods.Poisson(), 3, Y.round()),
        (bk.likelihoods.NegativeBinomial(), 3, Y.round()),
        (bk.likelihoods.Custom(gamma), 2, Y[:, 0]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_moments_are_those_of_predict_for_each_likelihood(likelihood, outputs, y):
    samples = drawn(nn.Linear(4, outputs), likelihood, X, y)
    prediction = samples.predict(X)
    torch.testing.assert_close(samples.predictor().moments(X), (prediction.mean, prediction.std))


def test_a_stack_keeps_fixed_layers_hooks_and_sequences():
    net, x = dense(), torch.randn(12, 2, 4)
    net[0].requires_grad_(False)
    for _ in range(2):
        samples = drawn(net, bk.likelihoods.Gaussian(1.0), x, x[..., :3])
        torch.testing.assert_close(samples.predictor()(x), samples.predict(x).draws)
        net[1].register_forward_hook(lambda layer, inputs, outputs: 2 * outputs)


@pytest.mark.parametrize("name", ["dense", "normalised"])
def test_it_is_a_plain_module(name, monkeypatch):
    net, x, y = example(name)
    frame = pd.DataFrame(x.numpy(), columns=list("abcd"))
    samples = drawn(net, bk.likelihoods.Categorical(), frame, y)
    predictor, other = samples.predictor(3, seed=0), samples.predictor(3, seed=1)
    expected, moments = predictor(x), predictor.moments(x)
    assert not torch.equal(other(x), expected)
    other.load_state_dict(predictor.state_dict())
    for twin in (other, copy.deepcopy(predictor), pickle.loads(pickle.dumps(predictor))):
        assert torch.equal(twin(x), expected)
        torch.testing.assert_close(twin.moments(x), moments, rtol=0, atol=0)
    assert torch.equal(predictor(frame[list("dcba")]), expected)
    monkeypatch.setattr(batched_nets, "_PIECE_ACTIVATIONS", 50)
    monkeypatch.setattr(batched_nets, "_BLOCK_INPUTS", 100)
    torch.testing.assert_close(predictor(x), expected)
    assert predictor.double()(x).dtype == torch.float64
    assert samples.predict(x).draws.dtype == torch.float32


def test_rows_of_another_width_are_named():
    with pytest.raises(ValueError, match="x has 3 features, and the net takes 4"):
        drawn(dense(), GAUSSIAN, X, Y).predictor()(X[:, :3])


@pytest.mark.parametrize("name", ["sgmcmc", "full Laplace", "dropout"])
def test_threads_may_share_it(name):
    predictor = METHODS[name](bk.lift(with_dropout(), likelihood=GAUSSIAN), (X, Y)).predictor(4)
    rows = [X[: 1 + place % 12] for place in range(48)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(predictor, rows))
    torch.testing.assert_close(found, [predictor(x) for x in rows], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["convolutional", "lstm", "attention"])
@pytest.mark.parametrize("subset", ["all", "last_layer"])
def test_the_draws_of_laplace_have_its_linearised_moments(name, subset):
    net, x, y = example(name)
    posterior = LAPLACES["diagonal Laplace"](bk.lift(net), (x, y), subset=subset)
    logits, covariance = posterior.output_moments(x[:3])
    log_probs = posterior.predictor(200, seed=0).log_probs(x[:3]) / posterior.logit_scale
    gaps, contrast = log_probs[..., 0] - log_probs[..., 1], torch.tensor([1.0, -1.0, 0.0])
    # The draws come in mirrored pairs. The sd of 100 pairs errs by 7%.
    torch.testing.assert_close(gaps.mean(0), logits @ contrast, atol=1e-4, rtol=1e-4)
    expected = (covariance @ contrast @ contrast).sqrt()
    torch.testing.assert_close(gaps.std(0), expected, atol=0, rtol=0.25)


@pytest.mark.parametrize("layer", [nn.Dropout, nn.Dropout1d, nn.AlphaDropout])
def test_fixed_masks_have_the_law_of_torchs_own(layer):
    net = nn.Sequential(
        layer(0.3), nn.Flatten(), layer(0.3) if layer is nn.Dropout else nn.Identity()
    )
    net.append(nn.Linear(12, 1))
    x = torch.randn(2, 3, 4)
    posterior = bk.mc_dropout(
        bk.lift(net, likelihood=bk.likelihoods.Gaussian(1.0)), (x, x[:, 0, 0])
    )
    found = posterior.predictor(4000, seed=0)(x[:1]).flatten().double().numpy()
    expected = net(x[:1].expand(4000, 3, 4)).detach().flatten().double().numpy()
    # Four standard errors of each difference.
    assert found.mean() == pytest.approx(expected.mean(), abs=4 * expected.std() / 2000**0.5)
    assert found.std() == pytest.approx(expected.std(), rel=4 / 4000**0.5)


def test_dropout_that_cannot_be_fixed_is_named():
    with pytest.raises(ValueError, match="dropout inside 'rnn'"):
        bk.mc_dropout(bk.lift(example("lstm")[0])).predictor()
    net, x, _ = example("attention")
    with pytest.warns(UserWarning, match=r"self_attn.*stays off"):
        predictor = bk.mc_dropout(bk.lift(net)).predictor(3)
    assert torch.equal(predictor(x), predictor(x))
    assert predictor(x).std(0).min() > 0


WITHOUT_BNNKIT = """
import sys, numpy as np, onnxruntime, torch
sys.modules["bnnkit"] = sys.modules["pyro"] = None  # so that importing them fails
for name in sys.argv[1:]:
    x, *expected = np.load(f"{name}.npz").values()
    program = torch.export.load(f"{name}.pt2").module()
    session = onnxruntime.InferenceSession(f"{name}.onnx")
    for rows in (1, len(x)):
        for found in (program(torch.tensor(x[:rows])), session.run(None, {"x": x[:rows]})):
            for a, b in zip(found, expected, strict=True):
                np.testing.assert_allclose(a.tolist(), b[:rows], rtol=2e-5, atol=1e-6)
"""


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")  # torch's own
def test_its_exports_run_without_bnnkit(tmp_path, caplog):
    caplog.set_level(logging.ERROR, "torch.onnx")
    net, images, labels = example("convolutional")
    smooth = nn.Sequential(nn.Linear(4, 5), nn.SiLU(), nn.Linear(5, 3))
    cases = {
        "counts": (drawn(dense(), bk.likelihoods.NegativeBinomial(), X, Y.round()), X),
        "images": (STEPPERS["train"](bk.lift(net), (images, labels)), images),
        "laplace": (METHODS["full Laplace"](bk.lift(smooth, likelihood=GAUSSIAN), (X, Y)), X),
        "dropout": (bk.mc_dropout(bk.lift(with_dropout())), X),
    }
    for name, (posterior, x) in cases.items():
        moments, rows = posterior.predictor(2, seed=0).moments, {0: torch.export.Dim("rows")}
        program = torch.export.export(moments, (x[:3],), dynamic_shapes=[rows])
        torch.export.save(program, tmp_path / f"{name}.pt2")
        torch.onnx.export(program, f=tmp_path / f"{name}.onnx", verbose=False)
        np.savez(tmp_path / name, x, *moments(x))
    subprocess.run([sys.executable, "-c", WITHOUT_BNNKIT, *cases], cwd=tmp_path, check=True)
