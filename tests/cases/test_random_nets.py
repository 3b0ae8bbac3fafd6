"""Random architectures through lift, every method, predict, save and load."""

import copy
import math

import pytest
import torch
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

import bnnkit as bk
from tests.cases.methods import METHODS, assert_same, predicted
from tests.cases.random_nets import images, problems, sequences, tokens, vectors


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
