"""Reading data, and refusing it with the cause. tests/cases takes each form through each method."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils import data as torch_data

import bnnkit as bk
from bnnkit.data.batches import ArrayRows, Minibatches
from bnnkit.likelihoods import Bernoulli, Categorical, Gaussian, Heteroscedastic
from tests.architectures import dense, example

X = torch.arange(48.0).view(12, 4).remainder(5)
Y = torch.arange(12) % 3
NAMES = np.array(["ant", "bee", "cat"])
FRAME = pd.DataFrame(X.numpy(), columns=list("abcd"), index=range(100, 112))
PAIRS = list(zip(X, Y, strict=True))


def sample(data, net=None, likelihood=None):
    bnn = bk.lift(net or dense(), likelihood=likelihood or Categorical())
    schedule = bk.schedules.Cyclical(2, 2)
    options = {"lr": 1e-4, "batch_size": 5, "seed": 0, "compile": False, "progress": False}
    return bk.sgmcmc(bnn, data, chains=2, schedule=schedule, **options)


def test_predictions_speak_in_the_users_columns_labels_and_index():
    samples = sample((FRAME, NAMES[Y]))
    prediction = samples.predict(FRAME[list("dcba")].assign(note="extra"))
    torch.testing.assert_close(prediction.probs, samples.predict(X).probs)
    assert bk.evaluate(prediction, NAMES[Y]) == bk.evaluate(prediction, Y)
    assert list(prediction.to_frame().index) == list(FRAME.index)
    assert set(prediction.to_frame()["label"]) <= set(NAMES)
    with pytest.raises(ValueError, match="lacks the columns 'c'"):
        samples.predict(FRAME.drop(columns="c"))


def test_integer_features_beside_indices_are_told_apart():
    net, x, y = example("several inputs")
    counted = x | {"counts": x["counts"].long(), "ids": x["ids"].short()}
    torch.testing.assert_close(sample((counted, y), net).weights, sample((x, y), net).weights)


@pytest.mark.parametrize("item", [lambda x, y: (x, y), lambda x, y: {"x": x, "y": y}])
def test_a_list_of_two_items_is_two_rows(item):
    listed = sample([item(*pair) for pair in PAIRS[:2]])
    torch.testing.assert_close(listed.weights, sample([X[:2], Y[:2]]).weights, rtol=0, atol=0)


def test_minus_one_and_one_are_no_and_yes():
    net, y = nn.Linear(4, 1), Y % 2
    signs, plain = (sample((X, t), net, Bernoulli()).predict(X) for t in (2 * y - 1, y))
    assert torch.equal(signs.probs, plain.probs)
    assert signs.labels.tolist() == (2 * plain.labels - 1).tolist()
    with pytest.raises(ValueError, match="label 0, which is not among the classes -1, 1"):
        bk.evaluate(signs, y)


def test_dummies_are_read_by_name_even_if_some_are_missing():
    prediction = sample((X, NAMES[Y])).predict(X[1:3])
    dummies = pd.get_dummies(NAMES[Y[1:3]])
    assert bk.evaluate(prediction, dummies) == bk.evaluate(prediction, Y[1:3])
    with pytest.raises(ValueError, match="'is_bee', which is not among the classes"):
        bk.evaluate(prediction, dummies.add_prefix("is_"))


@pytest.mark.parametrize("length", [3, 12])
def test_a_square_layer_never_takes_a_vector_for_rows(length):
    with pytest.raises(ValueError, match="reshape"):
        sample((X[:, :3], Y), nn.Linear(3, 3)).predict(X[:length, 0])


@pytest.mark.parametrize("index", [3, -1])
@pytest.mark.parametrize("as_loader", [False, True])
def test_an_index_that_the_embedding_lacks_is_refused_wherever_it_is(index, as_loader):
    net, x, y = example("tied", rows=300)
    x[290, 2] = index
    with pytest.raises(ValueError, match="index out of range"):
        sample(torch_data.DataLoader(list(zip(x, y, strict=True))) if as_loader else (x, y), net)


def test_a_dataset_is_read_anew_each_epoch():
    reads = []

    class Counting(torch_data.Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, row):
            reads.append(row)
            return PAIRS[row]

    sample(Counting())
    assert reads.count(0) >= 2 * 4  # chains × epochs


def with_nan(values, row):
    values = values.float().clone()
    values[row] = torch.nan
    return values


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((with_nan(X, 7), Y), "x has NaN in row 7"),
        ((X, with_nan(Y, 3)), "y has NaN in row 3"),
        ((X.double() * 1e300, Y), "x has inf in row 0"),
        (torch_data.DataLoader(PAIRS * 25 + [(X[0] / 0, Y[0])]), "NaN in row 300"),
        ((X, Y.clamp(min=1) + 1), "row 2 has label 3. If they start at 1, subtract 1"),
        ((X, Y.masked_fill(Y == 2, -99)), "row 2 has label -99"),
        ((X, pd.get_dummies(NAMES[Y]) * 2), "not one-hot"),
        ([(X[0], 0), (X[1], 1), (X[2, :3], 2)], "cannot be stacked.*collate_fn"),
        ([{"x": x, "id": 1, "y": y} for x, y in PAIRS], "keywords 'x', 'id'.*leave out all else"),
        ((X, Y - 1), "row 0 has label -1"),
        ((X, Y / 2), "whole numbers"),
        ((X, torch.full((12, 3), 1 / 3)), "not one-hot"),
        ((X, NAMES[Y % 2]), "y has 2 classes"),
        ((X, [*NAMES[Y[:-1]].tolist(), None]), "Row 11 of y has the label None"),
        ((X, Y[:-1]), "y has 11 rows, but x has 12"),
        ((X[:0], Y[:0]), "no rows"),
        ((X[:, :3], Y), "cannot run on x of shape \\(12, 3\\)"),
        ((X[:, 0], Y), "reshape"),
        ((FRAME.assign(b="text"), Y), "Column 'b' of x"),
        ((FRAME, pd.Series(Y.numpy(), FRAME.index[::-1])), "different orders"),
        (X, "must be a pair"),
        (torch_data.DataLoader(PAIRS, sampler=[0, 0, 1]), "repeats rows"),
    ],
)
def test_bad_data_is_refused_with_its_cause(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sample(data)


@pytest.mark.parametrize(
    ("ending", "likelihood", "y", "message"),
    [
        ([nn.Linear(4, 3), nn.Softmax(-1)], Categorical(), Y, "ends in softmax"),
        ([nn.Linear(4, 1), nn.Sigmoid(), nn.Flatten(0)], Bernoulli(), Y > 0, "ends in sigmoid"),
        ([nn.Linear(4, 3)], Categorical("probs"), Y, "not normalised"),
        ([nn.Linear(4, 1)], Categorical(), Y * 0, "use likelihoods.Bernoulli"),
        ([nn.Linear(4, 2)], Gaussian(), Y, "outputs call for \\(12, 2\\)"),
        ([nn.Linear(4, 3)], Heteroscedastic(), Y, "two outputs per target"),
    ],
)
def test_outputs_that_do_not_suit_the_likelihood_are_refused(ending, likelihood, y, message):
    with pytest.raises(ValueError, match=message):
        sample((X, y), nn.Sequential(*ending), likelihood)


def test_a_net_that_mixes_rows_is_pointed_out():
    net = nn.Sequential(nn.Linear(4, 3), nn.Softmax(dim=0), nn.Linear(3, 3))
    with pytest.warns(UserWarning, match="depends on the other rows"):
        sample((X, Y), net)


@given(rows=st.integers(1, 60), batch_size=st.integers(1, 70), chains=st.integers(1, 3))
def test_an_epoch_shows_each_row_once_in_nearly_equal_batches(rows, batch_size, chains):
    source = ArrayRows(torch.arange(rows), torch.arange(rows))
    batches = list(Minibatches(source, batch_size, torch.Generator()).epoch(chains))
    sizes = [batch.y.shape[1] for batch in batches]
    assert max(sizes) <= min(batch_size, min(sizes) + 1)
    assert all(torch.equal(batch.x, batch.y) for batch in batches)
    seen = torch.cat([batch.y for batch in batches], dim=1)
    assert torch.equal(seen.sort().values, torch.arange(rows).expand(chains, -1))
