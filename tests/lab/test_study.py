import base64
import csv
import itertools
import math
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from scipy import stats

import bnnkit as bk
from bnnkit.lab.findings import compare
from bnnkit.lab.tables import Design
from tests.lab.problems import BASELINE, stored, sweep

TEMPERATURES = [0.01, 0.1, 1.0]


def table_of(nll):
    """From an array of [priors, temperatures, repeats]. The last temperature is 1."""
    priors, temperatures = list("ABCD"[: len(nll)]), TEMPERATURES[-nll.shape[1] :]
    places = np.indices(nll.shape).reshape(3, -1)
    columns = {
        "prior": np.array(priors)[places[0]],
        "temperature": np.array(temperatures)[places[1]],
        "repeat": places[2],
        "nll": nll.ravel(),
        "verdict": np.where(np.isnan(nll.ravel()), "diverged", "converged"),
    }
    design = Design(priors, {"temperature": temperatures}, ["nll"], nll.shape[2], False)
    return pd.DataFrame(columns), design


def findings(nll):
    return bk.Study(*table_of(nll), {}, []).findings


def noise(*shape):
    return 1 + 0.001 * np.random.default_rng(0).normal(size=shape)


@pytest.mark.parametrize(
    ("shape", "is_tight"), [((2, 1, 2), True), ((2, 2, 3), True), ((4, 3, 3), False)]
)
def test_null_tables_rarely_get_a_claim(shape, is_tight):
    """With two priors Bonferroni's bound is all but reached, so a weak test would show too."""
    random, trials, claims = np.random.default_rng(0), 600, np.zeros(2)
    table, design = table_of(np.ones(shape))
    for _ in range(trials):
        unequal = random.lognormal(size=(*shape[:2], 1)) * random.normal(size=shape)
        table["nll"] = (100 + unequal + random.normal(size=shape[2])).ravel()
        found = compare(table, design)
        about_priors = [found.overall, *found.by_point]
        claims += [any(test.is_clear for test in tests) for tests in (about_priors, found.cold)]
    margin = 3 * math.sqrt(0.05 * 0.95 / trials)
    assert (claims / trials < 0.05 + margin).all()
    assert not is_tight or claims[0] / trials > 0.05 - margin


def test_the_needed_gap_is_where_a_paired_t_test_meets_its_level():
    nll = noise(2, 3, 4)
    test = compare(*table_of(nll)).by_point[0]
    at_limit = test.worse.nll + test.needed - test.gap
    p_value = stats.ttest_rel(at_limit, test.better.nll, alternative="greater").pvalue
    assert p_value == pytest.approx(0.05 / 6)


def test_planted_effects_are_named_and_only_they():
    nll = noise(3, 3, 3)
    nll[1] -= 0.2
    nll[0, 1] -= 0.1
    nll[2, 2] -= 0.1  # a warm effect
    best, cold, converged = findings(nll)
    assert best.startswith("Best prior: B.")
    assert cold.startswith("Cold-posterior effect: A. For A, temperature = 0.1 lowers")
    assert converged == "27 of 27 cells converged."


def test_a_prior_that_wins_at_one_setting_only_does_not_win_overall():
    nll = noise(2, 2, 3)
    nll[0, 0] -= 0.1
    nll[1, 1] -= 0.1
    assert re.match(r"No prior wins overall.*A at temperature = 0.1; B at", findings(nll)[0])


def test_no_claim_rests_on_unknown_noise():
    gap = np.array([[0.0, 0.5], [0.5, 0.5]])[..., None]
    lost = noise(2, 2, 5) + gap
    lost[0, 0, 0] = np.nan
    assert findings(noise(2, 2, 5) + gap)[0].startswith("Best prior: A")
    for nll in (noise(2, 2, 1) + gap, np.ones((2, 2, 3)) + gap, lost):
        assert [text[:3] for text in findings(nll)[:2]] == ["No ", "No "]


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
    assert len(page.sources) == 3
    for source in page.sources:
        svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))
        assert {*labels, "<b>$a$"} <= set(ElementTree.fromstring(svg).itertext())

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
