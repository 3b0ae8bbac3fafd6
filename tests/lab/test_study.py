import base64
import csv
import itertools
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from scipy import stats

import bnnkit as bk
from tests.lab.problems import BASELINE, stored, sweep


def test_the_curves_are_means_with_standard_errors():
    study = sweep(grid={"temperature": [1, 0.1]}, repeats=3, baseline=BASELINE)
    ax = study.plot("brier", Figure().subplots())
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [
        "Gaussian",
        "Laplace",
        "SGD",
    ]
    assert ax.get_xscale() == "log"
    values = study.table.query("prior == 'Laplace'")["brier"].to_numpy().reshape(2, 3)[::-1]
    line, _, (bars,) = ax.containers[1]
    assert line.get_xdata().tolist() == [0.1, 1]
    mean, error = values.mean(1), stats.sem(values, axis=1)
    ends = np.array(bars.get_segments())[..., 1]
    np.testing.assert_allclose(ends, np.stack([mean - error, mean + error], axis=1))
    assert ax.lines[-1].get_ydata()[0] == pytest.approx(study.table["brier"][-3:].mean())
    with pytest.raises(ValueError, match="metric must be one of"):
        study.plot("ood_auroc")
    with pytest.raises(ValueError, match=r"\.html or \.csv"):
        study.save("study.png")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_labels_stay_text_everywhere(tmp_path):
    labels = ["<script>x()</script>", "../a/b", r"$\oops$ & 2$", '=1+2,"x"', "_事前"]
    priors = {label: bk.priors.Gaussian(1 + k) for k, label in enumerate(labels)}
    grid = {"temperature": {"<b>$a$": 0.1, "@b": 1.0}}
    study = sweep(priors=priors, grid=grid, repeats=2, out=tmp_path / "out")
    assert len(stored(tmp_path / "out")) == len(list(tmp_path.rglob("*.*"))) == 20
    assert all(re.fullmatch(r"[0-9a-f]{32}\.json", name) for name in stored(tmp_path / "out"))
    assert study.table["prior"].unique().tolist() == labels

    study.save(tmp_path / "study.html")
    page = Page((tmp_path / "study.html").read_text(encoding="utf-8"))
    assert not page.tags & {"script", "b", "link"}
    assert {*labels, "<b>$a$"} <= set(page.texts)
    assert len(page.sources) == 4
    for source in page.sources:
        svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))
        text = " ".join(ElementTree.fromstring(svg).itertext())
        assert all(label in text for label in (*labels, "<b>$a$"))

    study.save(tmp_path / "study.csv")
    with (tmp_path / "study.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["prior"] for row in rows[::4]] == [*labels[:3], f"'{labels[3]}", labels[4]]
    assert rows[-1]["temperature"] == "'@b"
    assert [float(row["nll"]) for row in rows] == study.table["nll"].tolist()


def test_cells_that_were_not_assessed_count_neither_as_failed_nor_as_passed(tmp_path):
    study = sweep(repeats=2)
    assert study.summary["not_assessed"].tolist() == [2, 2]
    assert study.findings[-1] == f"Convergence was not assessed. {study.table['reason'][0]}"
    study.save(tmp_path / "study.html")
    assert "0 of 2" not in (tmp_path / "study.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("nll", "is_said"), [(1e-3, True), (1e3, False), (np.nan, False)])
def test_a_baseline_that_beats_every_prior_is_named(nll, is_said):
    study = sweep(baseline=BASELINE)
    study._table.loc[study._table["prior"] == "SGD", "nll"] = nll
    assert ("SGD baseline scored lower than every prior, at" in study.findings[0]) == is_said


def test_labelled_temperatures_say_why_there_is_no_claim():
    study = sweep(grid={"temperature": {"cold": 0.1, "Bayes": 1.0}}, repeats=2)
    assert re.match("No claim about a cold-posterior effect.*plain numbers", study.findings[1])


def test_long_labels_on_the_axis_do_not_overlap():
    schedules = {repr(bk.schedules.Cyclical(k, 3)): 1 / k for k in (2, 3)}
    figure = Figure(figsize=(4.6, 3), layout="constrained")
    ax = sweep(grid={"temperature": schedules}).plot(ax=figure.subplots())
    FigureCanvasAgg(figure).draw()
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert all(left.x1 < right.x0 for left, right in itertools.pairwise(boxes))
