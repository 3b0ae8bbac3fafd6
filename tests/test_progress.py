"""A large or long run says so."""

import pytest
import torch
from torch import nn

import bnnkit as bk

DATA = torch.randn(4, 3), torch.arange(4) % 2


@pytest.mark.parametrize(("width", "shows"), [(50_000, True), (50_000, False), (5, True)])
def test_a_large_net_gets_a_line_before_it_first_runs(width, shows, capsys):
    class Stopping(nn.Sequential):
        def forward(self, x):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bk.sgmcmc(bk.lift(Stopping(nn.Linear(3, width), nn.Linear(width, 2))), DATA, progress=shows)
    line = "bnnkit: setting up sgmcmc on a net of 300,002 weights.\n"
    assert capsys.readouterr().err == (line if shows and width > 5 else "")


@pytest.mark.parametrize(("seconds", "notes"), [(5, 0), (360, 1)])
def test_a_long_run_gives_its_estimate_once(seconds, notes, monkeypatch, caplog):
    """The clock moves by `seconds` with each of 53 steps, and the estimate comes after three."""
    now = [0.0]

    def taking_time(x, generator):
        now[0] += seconds
        return x

    for module in ("progress", "driver"):
        monkeypatch.setattr(
            f"bnnkit.run.{module}.time", type("Clock", (), {"monotonic": lambda: now[0]})
        )
    bk.train(
        bk.lift(nn.Linear(3, 2)),
        DATA,
        epochs=53,
        augment=taking_time,
        compile=False,
        progress=False,
    )
    assert ["50 steps that are left will take about 5 hours" in m for m in caplog.messages] == [
        True
    ] * notes
