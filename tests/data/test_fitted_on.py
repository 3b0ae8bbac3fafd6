"""A result remembers its labels, its columns and the scale of its inputs."""

import importlib

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import bnnkit as bk
from bnnkit.data.labels import class_indices, find_classes
from tests.architectures import with_dropout
from tests.cases.methods import METHODS, each, only, predicted

X = torch.rand(12, 4, generator=torch.Generator().manual_seed(0))
Y = torch.arange(12) % 3
RESCALED, UNSCALED = "another scale than in training", "inputs are not scaled"
FAMILIES = only("train", "Kronecker Laplace")


def trained(net, data, **options):
    return bk.train(bk.lift(net), data, **{"epochs": 1, "progress": False} | options)


def test_numbers_are_matched_to_labels_that_were_text(tmp_path):
    x, y = torch.eye(12), torch.arange(12)
    fit = trained(nn.Linear(12, 12), (x, [str(k) for k in range(12)]), epochs=200, lr=0.1)
    fit.save(tmp_path / "fit")
    for posterior in (fit, bk.load(tmp_path / "fit", nn.Linear(12, 12))):
        prediction = posterior.predict(x)
        for labels in (y, y.numpy(), y.tolist(), y.double(), pd.Series(y.numpy())):
            assert bk.evaluate(prediction, labels)["accuracy"] == 1
            assert bk.metrics.accuracy(prediction, labels) == 1
        assert posterior.log_likelihood((x, y)) == fit.log_likelihood((x, prediction.labels))


@given(st.lists(st.integers(-20, 120), min_size=2, max_size=12, unique=True))
def test_a_number_and_its_text_are_one_class(numbers):
    texts, shape = [str(number) for number in numbers], (len(numbers),)
    classes = find_classes(texts, shape, len(texts))
    by_number, by_text = (class_indices(y, shape, len(texts), classes) for y in (numbers, texts))
    assert torch.equal(by_number, by_text)


def test_a_number_that_is_no_class_is_refused():
    prediction = trained(nn.Linear(4, 3), (X, [str(k + 1) for k in Y.tolist()])).predict(X)
    with pytest.raises(ValueError, match="Row 0 of y has the label 0, which is not among"):
        bk.evaluate(prediction, Y)


@pytest.mark.parametrize("missing", [float("nan"), None, pd.NA])
@pytest.mark.parametrize("form", [list, tuple, pd.Series, lambda y: np.array(y, dtype=object)])
def test_a_missing_label_is_refused_with_its_row(missing, form):
    labels = ["a", "b"] * 6
    prediction = trained(nn.Linear(4, 2), (X, labels)).predict(X)
    labels[7] = missing
    for outputs in (2, 3):
        with pytest.raises(ValueError, match=r"Row 7 of y .* missing"):
            trained(nn.Linear(4, outputs), (X, form(labels)))
    with pytest.raises(ValueError, match=r"Row 7 of y .* missing"):
        bk.evaluate(prediction, form(labels))


def test_a_missing_label_in_a_loader_or_already_text_is_named():
    labels = ["a", "b"] * 5 + [float("nan"), "a"]
    with pytest.raises(ValueError, match="Row 10 of y"):
        trained(nn.Linear(4, 3), DataLoader(list(zip(X, labels, strict=True)), 4))
    with pytest.warns(UserWarning, match="Row 10 of y has the label 'nan'"):
        trained(nn.Linear(4, 3), (X, np.array(labels)))


@each(FAMILIES)
def test_repeated_column_names_must_come_back_as_they_were(fit):
    def frame(columns):
        return pd.DataFrame(X.numpy(), columns=list(columns))

    posterior = fit(bk.lift(nn.Linear(4, 3)), (frame("aabb"), Y))
    assert torch.equal(predicted(posterior, frame("aabb")).probs, predicted(posterior, X).probs)
    for other in ("acbd", "abab"):
        with pytest.raises(ValueError, match="repeat"):
            posterior.predict(frame(other))


@each(METHODS)
def test_each_method_warns_of_unscaled_and_rescaled_inputs(fit, tmp_path):
    fit(bk.lift(with_dropout()), (X, Y)).save(tmp_path / "fit")
    posterior = bk.load(tmp_path / "fit", with_dropout())
    with pytest.warns(UserWarning, match=RESCALED):
        predicted(posterior, (255 * X).to(torch.uint8))
    for ordinary in (X + 5, -10 * X, torch.randn(12, 4), X[:1] / 1000, 0 * X):
        predicted(posterior, ordinary)
    with pytest.warns(UserWarning, match=UNSCALED):
        fit(bk.lift(with_dropout()), (255 * X, Y))


def test_the_column_in_other_units_is_named():
    frame = pd.DataFrame(X.numpy(), columns=list("abcd"))
    grams = frame.assign(c=1000 * frame["c"])
    with pytest.warns(UserWarning, match=f"{UNSCALED}: column 'c'"):
        raw = trained(nn.Linear(4, 3), (grams, Y))
    for posterior, rows in ((raw, frame), (trained(nn.Linear(4, 3), (frame, Y)), grams)):
        with pytest.warns(UserWarning, match=f"{RESCALED}: column 'c'"):
            posterior.predict(rows[list("dcba")])
    raw.predict(pd.concat([grams, 1e4 * grams[:2]]))  # A few outliers are no change of units.


@pytest.mark.parametrize("in_loader", [False, True])
def test_images_in_bytes_and_in_fractions_are_told_apart(in_loader):
    (x, y), _ = bk.datasets.digits()
    net, pixels = bk.nets.fcnn(64, 10, depth=1), (255 * x[:300]).to(torch.uint8)

    def rows(images):
        return (
            DataLoader(list(zip(images, y, strict=False)), 64) if in_loader else (images, y[:300])
        )

    with pytest.warns(UserWarning, match=UNSCALED):
        raw = trained(net, rows(pixels))
    scaled = trained(net, rows(x[:300]))
    for posterior, images in ((raw, x[:1]), (scaled, pixels[:1])):
        with pytest.warns(UserWarning, match=RESCALED):
            posterior.predict(images)
    scaled.predict(torch.randn(5, 1, 8, 8))


def test_a_net_that_scales_its_own_inputs_gets_no_warning(recwarn):
    class Dividing(nn.Sequential):
        def forward(self, x):
            return super().forward(x / 255)

    for net in (Dividing(nn.Linear(4, 3)), nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))):
        trained(net, (255 * X, Y))
    assert not recwarn.list
    with pytest.warns(UserWarning, match=UNSCALED):
        trained(nn.Linear(4, 3), (255 * X, Y))


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_other_frames_are_read_as_those_of_pandas(library):
    module = importlib.import_module(library)
    build = module.DataFrame if library == "polars" else module.table
    columns = dict(zip("abcd", X.T.tolist(), strict=True))
    labels = [["ant", "bee", "cat"][k] for k in Y]
    y = build({"y": labels})["y"]
    expected = trained(nn.Linear(4, 3), (pd.DataFrame(columns), labels), seed=0).predict(X)
    found = trained(nn.Linear(4, 3), (build(columns), y), seed=0)
    prediction = found.predict(build(dict(reversed(columns.items()))))
    assert bk.evaluate(prediction, y) == bk.evaluate(expected, labels)
    with pytest.raises(TypeError, match="Column 'd'"):
        found.predict(build(columns | {"d": labels}))


@pytest.mark.parametrize(
    ("kind", "convert"), [("sparse", torch.Tensor.to_sparse), ("complex", torch.Tensor.cfloat)]
)
def test_other_tensors_are_refused(kind, convert):
    posterior = trained(nn.Linear(4, 3), (X, Y))
    for call in (
        lambda: trained(nn.Linear(4, 3), (convert(X), Y)),
        lambda: trained(nn.Linear(4, 3), (X, convert(Y))),
        lambda: posterior.predict(convert(X)),
        lambda: bk.evaluate(posterior.predict(X), convert(Y)),
    ):
        with pytest.raises(TypeError, match=f"is a {kind} tensor"):
            call()


class Mixing(nn.Linear):
    def __init__(self, matrix):
        super().__init__(4, 3)
        self.register_buffer("matrix", matrix)

    def forward(self, x):
        return super().forward((self.matrix @ x.T).T)


def test_a_sparse_buffer_is_saved_and_checkpointed(tmp_path):
    net = Mixing(torch.randn(4, 4).tril().to_sparse())
    saved = trained(net, (X, Y), checkpoint=tmp_path / "run")
    saved.save(tmp_path / "fit")
    loaded = bk.load(tmp_path / "fit", Mixing(torch.eye(4).to_sparse()))
    assert loaded.bnn.net.matrix.is_sparse
    assert torch.equal(loaded.predict(X).probs, saved.predict(X).probs)


def test_a_file_refuses_a_change_that_a_fresh_net_hides(tmp_path):
    class Clamped(nn.Module):
        def __init__(self, most):
            super().__init__()
            self.most, self.head = most, nn.Linear(4, 3)
            nn.init.zeros_(self.head.weight)

        def forward(self, x):
            return self.head(x.clamp(max=self.most))

    trained(Clamped(3.0), (X, Y)).save(tmp_path / "fit")
    bk.load(tmp_path / "fit", Clamped(3.0))
    with pytest.raises(ValueError, match="computes other outputs"):
        bk.load(tmp_path / "fit", Clamped(6.0))


def test_one_faint_value_in_a_sparse_column_is_not_another_scale():
    fit, x = trained(nn.Linear(4, 3), (X, Y)), X.clone()
    x[:, 0] = 0
    x[0, 0] = 1e-3
    assert len(fit.predict(x)) == len(x)
    x[:, 0] = X[:, 0] / 255
    with pytest.warns(UserWarning, match=f"{RESCALED}: column 0"):
        fit.predict(x)
