"""Data as users hold it gives the result of the clean form, or a message that names the cause."""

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


FORMS = {
    "float64 arrays": (X.double().numpy(), Y.numpy().astype("int32")),
    "integer features": (X.to(torch.uint8), Y.float()),
    "lists": (X.tolist(), Y.tolist()),
    "reversed views": (X.flip(0).numpy()[::-1], Y.flip(0).numpy()[::-1]),
    "a column of labels": (X, Y.unsqueeze(1)),
    "one-hot labels": (X, nn.functional.one_hot(Y)),
    "text labels": (X, NAMES[Y]),
    "pandas": (FRAME.astype({"a": "Int64", "b": int}), pd.Series(NAMES[Y], FRAME.index)),
    "categories 1 to 3": (FRAME, pd.Series(Y.numpy() + 1, dtype="category")),
    "a tensor dataset": torch_data.TensorDataset(X, Y),
    "a subset": torch_data.Subset(list(zip(X, NAMES[Y].tolist(), strict=True)), range(12)),
    "a shuffling loader": torch_data.DataLoader(PAIRS, 5, shuffle=True, drop_last=True),
    "a loader of some rows": torch_data.DataLoader(
        PAIRS * 2, 5, sampler=torch_data.SubsetRandomSampler(range(12))
    ),
    "dicts": torch_data.DataLoader([{"input": x, "labels": y} for x, y in PAIRS], 3),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_draws(form):
    torch.testing.assert_close(sample(FORMS[form]).weights, sample((X, Y)).weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("likelihood", "outputs"), [(Gaussian(), 1), (Heteroscedastic(), 2), (Bernoulli(), 1)]
)
def test_targets_as_a_vector_or_a_column_give_the_same_draws(likelihood, outputs):
    y = Y.remainder(2).float()
    x = X / 4  # or a fresh net predicts so small a noise that the given lr diverges
    vector, column = (sample((x, t), nn.Linear(4, outputs), likelihood) for t in (y, y[:, None]))
    torch.testing.assert_close(vector.weights, column.weights, rtol=0, atol=0)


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
        ((X, Y + 1), "row 2 has label 3. If they start at 1, subtract 1"),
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
