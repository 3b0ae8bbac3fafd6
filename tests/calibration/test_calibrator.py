import numpy as np
import pandas as pd
import pytest
import torch

from bnnkit import calibration
from bnnkit.evaluation import evaluate
from bnnkit.files import Stored, write_stored
from bnnkit.posterior.prediction import ClassPrediction

CLASSES = ("cat", "dog", "eel")


@pytest.fixture
def case():
    z = 2 * torch.randn(200, 3)
    y = np.array(CLASSES)[torch.multinomial(z.softmax(1), 1)[:, 0].numpy()]
    draws = 4 * z + 0.1 * torch.randn(3, 200, 3)
    index = pd.RangeIndex(100, 300)
    return ClassPrediction(draws, lambda d: d.log_softmax(-1), classes=CLASSES, index=index), y


@pytest.mark.parametrize(
    "method", [calibration.temperature, calibration.vector, calibration.dirichlet]
)
def test_a_prediction_stays_a_prediction_also_after_loading(method, case, tmp_path):
    before, y = case
    cal = method(before, y)
    after = cal(before)
    by_formula = (before.log_probs.double() @ cal.weight.T + cal.bias).softmax(1)
    torch.testing.assert_close(after.probs, by_formula.float())
    assert evaluate(after, y)["nll"] < evaluate(before, y)["nll"]
    assert after.classes == CLASSES
    assert after.to_frame().index.equals(before.index)

    cal.save(tmp_path / "cal.safetensors")
    loaded = calibration.load(tmp_path / "cal.safetensors")
    assert repr(loaded) == repr(cal)
    assert torch.equal(loaded(before).probs, after.probs)
    assert torch.equal(loaded(torch.eye(3)), cal(torch.eye(3)))


def test_probabilities_come_back_in_their_own_form():
    cal = calibration.temperature([0.9] * 4, [1, 1, 1, 0])
    table = [[0.1, 0.9]]
    np.testing.assert_allclose(cal(np.array(table)), np.array([[0.25, 0.75]]))
    np.testing.assert_allclose(cal(np.array([0.9, 0.1])), np.array([0.75, 0.25]))
    torch.testing.assert_close(cal(torch.tensor([[0.9]])), torch.tensor([[0.75]]))
    frame = pd.DataFrame(table, index=["r"], columns=["no", "yes"])
    assert cal(frame).loc["r", "yes"] == pytest.approx(0.75)
    assert cal(frame["yes"])["r"] == pytest.approx(0.75)


def test_a_zero_stays_below_any_positive_probability(case):
    after = calibration.temperature(*case)(np.array([[1.0, 1e-200, 0.0]]))[0]
    assert after[0] > after[1] > after[2] > 0


def test_other_classes_and_other_files_are_refused(case, tmp_path):
    cal = calibration.temperature(*case)
    with pytest.raises(ValueError, match="fitted to 3 classes"):
        cal(torch.eye(4))
    with pytest.raises(ValueError, match="same order"):
        cal(pd.DataFrame(np.eye(3), columns=CLASSES[::-1]))
    write_stored(tmp_path / "other", Stored("samples", {}, {}))
    with pytest.raises(ValueError, match="holds 'samples'"):
        calibration.load(tmp_path / "other")
