"""The README's examples and its plain command, at full size."""

import json
import re
from functools import partial
from pathlib import Path

from sklearn.metrics import accuracy_score, log_loss

import bnnkit as bk
from bnnkit.cli import main

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()
NET, TABLE = re.findall(r"```python\n(.*?)```", README, re.DOTALL)


def test_the_net_and_the_plain_command_converge_on_the_digits(tmp_path, monkeypatch, capsys):
    # They are one fit. The checkpoint spares the second its steps, and refuses any other run.
    monkeypatch.setattr(bk, "sgmcmc", partial(bk.sgmcmc, checkpoint=tmp_path / "run.safetensors"))
    names = {}
    exec(NET, names)
    report = names["report"]
    assert report.verdict == "converged"
    assert report.metrics["accuracy"] >= 0.965
    assert report.metrics["nll"] <= 0.16

    assert main(["run", "--out", str(tmp_path)]) == 0
    assert json.loads((tmp_path / "report.json").read_text())["metrics"] == report.metrics
    assert "Verdict: converged" in capsys.readouterr().out
    assert "<h1>Converged</h1>" in (tmp_path / "report.html").read_text()


def test_the_table_converges_and_predicts_the_wines(capsys):
    names = {"bk": bk}
    exec(TABLE, names)
    assert capsys.readouterr().out.startswith("Verdict: converged")
    labels, probabilities = names["new_labels"], names["probabilities"]
    assert accuracy_score(labels, probabilities.argmax(1)) >= 0.9
    assert log_loss(labels, probabilities) <= 0.2


def test_the_results_are_those_of_the_manual():
    def table(text, header):
        lines = text[text.index(header) :].partition("\n\n")[0].replace("*", "").splitlines()
        return {cells[1].strip(): cells[2:-1] for cells in (line.split("|") for line in lines[2:])}

    def numbers(cells):
        return [cell.split()[0] for cell in cells if re.search(r"\d", cell)]

    manual = table((ROOT / "docs/quality.md").read_text(), "| set | bnnkit |")
    shown = table(README, "| table | `BNNRegressor` |")
    assert shown
    for name, cells in shown.items():
        ours, gp, boosting, _ensemble, bde = manual[name]
        assert numbers(cells) == numbers([ours, gp, boosting, bde])
