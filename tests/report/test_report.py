"""What a report states and writes, from runs whose records are planted."""

import json
from collections import OrderedDict
from html.parser import HTMLParser

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

import bnnkit as bk

MARKUP = r"<script>$\bad{$</script>"
DATA = torch.linspace(-1, 1, 18).view(6, 3), torch.arange(6) % 2


def planted(chains=4, cycles=20, draws_per_cycle=1, **stats):
    """Independent draws, recorded as a healthy run at T = 0.5 unless `stats` says otherwise."""
    torch.manual_seed(0)
    bnn = bk.lift(nn.Sequential(OrderedDict({MARKUP: nn.Linear(3, 2)})))
    shape = (chains, cycles * draws_per_cycle)
    weights = {name: site.sample(shape) for name, site in bnn.sites.items()}
    healthy = {name: torch.randn(shape) for name in ("log_likelihood", "log_prior", "potential")}
    for kind in ("kinetic", "configurational"):
        healthy[f"{kind}_temperature"] = 0.5 + 0.01 * torch.randn(*shape, 2)
    settings = {"temperature": 0.5, "note": MARKUP}
    return bk.Samples.of_run(
        bnn, weights, "planted", settings, stats=healthy | stats, draws_per_cycle=draws_per_cycle
    )


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def pictures(self):
        return [attributes["alt"] for tag, attributes in self.tags if tag == "img"]


def saved(report, path):
    report.save(path)
    text = path.read_text(encoding="utf-8")
    return Page(text) if path.suffix == ".html" else json.loads(text, parse_constant=pytest.fail)


@pytest.fixture(scope="module")
def report():
    return bk.diagnose(planted(), DATA)


def test_the_page_is_complete_self_contained_and_leaves_matplotlib_alone(report, tmp_path):
    before = dict(matplotlib.rcParams), plt.get_fignums()
    page = saved(report, tmp_path / "new" / "report.html")
    assert (dict(matplotlib.rcParams), plt.get_fignums()) == before
    order = [
        "Converged",
        "Predictions",
        "R-hat and",
        "Traces and ranks",
        "Temperatures",
        "Model and priors",
        "Settings",
    ]
    places = [page.text.index(heading) for heading in order]
    assert places == sorted(places)
    assert len(page.pictures()) == 13
    links = [a[key] for _, a in page.tags for key in ("src", "href") if key in a]
    assert all(link.startswith("data:") for link in links)


def test_names_and_settings_stay_text(report, tmp_path):
    page = saved(report, tmp_path / "report.html")
    assert "script" not in [tag for tag, _ in page.tags]
    assert f"{MARKUP}.weight" in page.text


def test_json_has_the_numbers_of_the_report_and_the_page(report, tmp_path):
    numbers, page = saved(report, tmp_path / "report.json"), saved(report, tmp_path / "report.html")
    assert (numbers["verdict"], numbers["reasons"]) == ("converged", report.reasons)
    assert numbers["metrics"] == report.metrics
    assert numbers["summary"] == report.summary.to_dict("index")
    assert numbers["convergence"]["r_hat_max"] == report.summary["r_hat"].max()
    overall = numbers["temperatures"]["readings"]["kinetic"]["all weights"]
    assert overall["ratio"] == pytest.approx(1, abs=4 * 0.02 / 80**0.5)
    assert f"{numbers['convergence']['r_hat_max']:.3f}" in page.text
    assert f"{numbers['metrics']['nll']:#.4g}" in page.text


def test_a_notebook_gets_the_page_in_a_frame(report, tmp_path):
    ((tag, attributes),) = Page(report._repr_html_()).tags
    report.save(tmp_path / "report.html")
    assert tag == "iframe"
    assert attributes["srcdoc"] == (tmp_path / "report.html").read_text(encoding="utf-8")


def test_text_gives_the_verdict_first(report):
    assert str(report).startswith("Verdict: converged\n- The 4 chains agree")
    assert "accuracy" in repr(report)


def test_another_suffix_is_refused(report, tmp_path):
    with pytest.raises(ValueError, match=r"\.html or \.json"):
        report.save(tmp_path / "report.pdf")
    assert not list(tmp_path.iterdir())


def test_plots_take_the_report(report):
    ax = bk.plots.traces(report, quantity="potential", ax=Figure().subplots())
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), planted().stats["potential"][1])


def test_an_infinite_rhat_is_null_in_json(tmp_path):
    frozen = bk.diagnose(planted(log_prior=torch.arange(4.0)[:, None].expand(4, 20)), DATA)
    numbers = saved(frozen, tmp_path / "report.json")
    assert (numbers["verdict"], numbers["summary"]["log_prior"]["r_hat"]) == ("not converged", None)
    assert "∞" in saved(frozen, tmp_path / "report.html").text


def test_a_cyclical_run_gives_the_last_draw_of_each_cycle():
    samples = planted(cycles=10, draws_per_cycle=3)
    short = bk.diagnose(samples, DATA)
    assert short.verdict == "not assessed"
    traces = short.diagnostics.mixing.traces
    np.testing.assert_array_equal(traces["potential"], samples.stats["potential"][:, 2::3])


@pytest.mark.parametrize(
    ("reading", "words"), [(0.125, "too cold"), (1.0, "too hot"), (torch.nan, "not finite")]
)
def test_recorded_temperatures_decide(reading, words):
    result = bk.diagnose(planted(configurational_temperature=torch.full((4, 20, 2), reading)), DATA)
    assert result.verdict == "not converged"
    assert words in result.reasons[0]


def test_a_single_fit_is_not_assessed_but_scored(tmp_path):
    samples = planted()
    samples.single_fit = "It is one fit."
    result = bk.diagnose(samples, DATA)
    assert (result.verdict, result.reasons) == ("not assessed", ["It is one fit."])
    assert saved(result, tmp_path / "report.html").pictures() == ["Reliability diagram"]
    assert saved(result, tmp_path / "report.json")["metrics"] == result.metrics != {}


@pytest.mark.parametrize(("chains", "cycles", "pictures"), [(1, 1, 3), (1, 4, 8)])
def test_the_smallest_runs_have_a_page(chains, cycles, pictures, tmp_path):
    result = bk.diagnose(planted(chains, cycles), DATA)
    assert len(saved(result, tmp_path / "report.html").pictures()) == pictures
    assert saved(result, tmp_path / "report.json")["verdict"] == "not assessed"
