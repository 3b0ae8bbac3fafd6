import pickle
import subprocess
import sys

import numpy as np
import pytest

from bnnkit.posterior.arviz_bridge import import_arviz, to_arviz


def test_groups_keep_names_shapes_and_values():
    # More chains than draws, and a statistic named log_likelihood: ArviZ's own converter warns.
    weight = np.random.default_rng(0).standard_normal((6, 5, 3, 2))
    data = to_arviz(
        {"0.weight": weight, "noise": weight[..., 0, 0]}, {"log_likelihood": weight.sum((2, 3))}
    )
    assert data.posterior["0.weight"].dims == ("chain", "draw", "0.weight_dim_0", "0.weight_dim_1")
    np.testing.assert_array_equal(data.posterior["0.weight"], weight)
    assert data.sample_stats["log_likelihood"].shape == (6, 5)
    assert len(import_arviz().summary(data)) == 7


def test_leave_one_out_never_takes_the_total_log_likelihood_for_a_row():
    values = np.random.default_rng(0).standard_normal((2, 50))
    data = to_arviz({"w": values}, {"log_likelihood": values})
    for each in (data, data.isel(draw=slice(10, None)), pickle.loads(pickle.dumps(data))):
        with pytest.raises(TypeError, match=r"call bk\.loo"):
            import_arviz().loo(each)


def test_statistics_may_be_absent():
    assert not hasattr(to_arviz({"w": np.zeros((2, 5))}, {}), "sample_stats")


def test_the_import_is_silent_and_leaves_logging_on(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # ArviZ 0.23 warns once a day.
    script = (
        "import logging; from bnnkit.posterior.arviz_bridge import import_arviz;"
        "logging.basicConfig(level=logging.INFO); import_arviz(); logging.info('mine')"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stderr == "INFO:root:mine\n"
