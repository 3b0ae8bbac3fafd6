"""Random architectures through lift, every method, predict, save and load."""

import copy
import itertools
import math

import pytest
import torch
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

import bnnkit as bk
from bnnkit.gradients.joint import likelihood_gradient
from bnnkit.model.instances import copy_of
from bnnkit.run.context import Options
from bnnkit.run.driver import drive
from tests.cases.methods import METHODS, assert_same, predicted
from tests.cases.random_nets import images, odd_problems, problems, sequences, tokens, vectors


def with_other_weights(net):
    other = copy.deepcopy(net)
    for weight in other.parameters():
        weight.data.normal_()
    return other


@pytest.mark.parametrize("trunk", [vectors, images, sequences, tokens])
@settings(max_examples=3, phases=[Phase.generate])  # Shrinking would take many minutes.
@given(data=st.data())
def test_any_net_goes_through_every_method_and_a_file(trunk, data, tmp_path_factory):
    net, prior, likelihood, x, y = data.draw(problems(trunk))
    before, path = copy.deepcopy(net.state_dict()), tmp_path_factory.mktemp("fits") / "fit"
    bnn = bk.lift(net, prior, likelihood)
    for name, fit in METHODS.items():
        note(name)
        posterior = fit(bnn, (x, y), batch_size=4)
        prediction = predicted(posterior, x)
        assert prediction.draws.dtype == bnn.dtype
        assert all(map(math.isfinite, bk.evaluate(prediction, y).values()))
        if "dropout" not in name:  # whose masks follow the shape of the batch
            alone = predicted(posterior, x[3:4]).draws
            torch.testing.assert_close(alone, prediction.draws[:, 3:4], rtol=1e-3, atol=1e-3)
        posterior.save(path)
        assert_same(posterior, bk.load(path, with_other_weights(net)), x)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def plain_gradient(net, bnn, weights, x, y, mode):
    """By ordinary autograd on an ordinary module, which keeps its state from step to step."""
    for layer in net.modules():
        layer.training = mode == "train" or isinstance(layer, torch.nn.modules.batchnorm._NormBase)
    own = {name: net.get_parameter(name) for name in bnn.net_sites}
    for name, parameter in own.items():
        parameter.data = bnn.network.pinned(name, weights[name]).clone()
    for layer in net.modules():
        if isinstance(layer, torch.nn.utils.parametrize.ParametrizationList):
            for step in filter(lambda step: hasattr(step, "_power_method"), layer):
                step._power_method(layer.original, 300)
    with torch.enable_grad():
        value = bnn.pointwise(net(x), y, weights).sum()
        return dict(zip(own, torch.autograd.grad(value, list(own.values())), strict=True))


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated", "ignore:The net updates")
@settings(max_examples=25, phases=[Phase.generate])
@given(problem=odd_problems(), mode=st.sampled_from(["sample", "train"]))
def test_the_default_path_equals_the_loop_and_the_loop_plain_pytorch(problem, mode):
    net, prior, likelihood, x, y = problem
    bnn, found = bk.lift(net, prior, likelihood), []
    for compile in (True, False):
        with drive("train", bnn, (x, y), Options(seed=0, compile=compile), mode) as driver:
            run, nets = driver.whole, [copy_of(net), copy_of(net)]
            position = run.fresh_weights(2)
            gradient = likelihood_gradient(run, position, mode, 0)
            for batch in itertools.islice(run.batches.endless(2), 5):
                position.copy_(run.fresh_weights(2))
                found.append(torch.zeros_like(position))
                gradient.add_to(found[-1], batch, 1.0)
                for chain, plain in enumerate(nets * (not compile)):
                    weights, own = (run.layout.views(t[chain]) for t in (position, found[-1]))
                    rows = batch.x[chain], batch.y[chain]
                    expected = plain_gradient(plain, run.bnn, weights, *rows, mode)
                    assert_near([own[name] for name in expected], expected.values(), 1e-3)
    # bfloat16 keeps 8 bits, and a product under vmap may round the other way.
    assert_near(found[:5], found[5:], 0.03 if bnn.network.has_half_precision else 1e-3)


def assert_near(found, expected, tolerance):
    found, expected = (torch.cat([t.flatten() for t in each]) for each in (found, expected))
    assert (found - expected).norm() <= tolerance * expected.norm()
