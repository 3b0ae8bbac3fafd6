"""The released interface: names, signatures, defaults and flags. It may only be added to.

After a release, `python -m tests.test_public_names` writes the snapshot anew.
"""

import argparse
import inspect
import json
from pathlib import Path

import pytest

import bnnkit as bk
from bnnkit.cli import _COMMANDS

SNAPSHOT = Path(__file__).with_name("fixtures") / "public_names.json"
# Users get these from a call, and never build them.
RESULTS = {
    "BNN": "forward log_prior log_joint net_weights net",
    "Posterior": "predict sample to_module save interrupted",
    "Prediction": "",
    "Report": "save",
    "Study": "table summary findings plot save",
    "VariationalFit": "guide collapsed predict",
    "Laplace": "mean prior_precision output_moments model",
    "SWAG": "mean variance deviations",
    "Ensemble": "predict net",
    "MCDropout": "predict",
    "ClassPrediction": "labels confidence entropy aleatoric epistemic to_frame",
    "RegressionPrediction": "mean std interval to_frame",
}
MEMBERS = {
    "Samples": "to_pyro to_arviz net log_prior log_likelihood predict",
    "SWAGCollector": "add posterior",
    "priors.Prior": "log_prob sample scorer",
    "calibration.Calibrator": "__call__ save",
}


def signature(value):
    if not callable(value) or (isinstance(value, type) and issubclass(value, tuple)):
        return [[name, "FIELD", None] for name in getattr(value, "_fields", ())]
    parameters = inspect.signature(value).parameters.values()
    return [[p.name, p.kind.name, _default(p.default)] for p in parameters]


def _default(value):
    if value is inspect.Parameter.empty:
        return None
    if isinstance(value, bk.priors.Prior) or type(value).__module__.startswith("bnnkit.lik"):
        return f"{type(value).__name__}()" if value == type(value)() else repr(value)
    return getattr(value, "__name__", None) or repr(value)


def _subclasses(kind):
    for sub in kind.__subclasses__():
        yield sub
        yield from _subclasses(sub)


def functions():
    values = {}
    for name in bk.__all__:
        value = getattr(bk, name)
        is_module = inspect.ismodule(value)
        parts = {f"{name}.{p}": getattr(value, p) for p in value.__all__} if is_module else {}
        values |= parts or {name: value}
    for kind in (*_subclasses(bk.Posterior), *_subclasses(bk.Prediction)):
        if kind.__name__ in RESULTS and kind.__module__.startswith("bnnkit"):
            values[kind.__name__] = kind
    found = {
        name: [] if name in (*RESULTS, "guides.Guide") else signature(value)
        for name, value in values.items()
    }
    for name, members in (RESULTS | MEMBERS).items():
        for member in members.split():
            if name in values and hasattr(values[name], member):
                found[f"{name}.{member}"] = signature(getattr(values[name], member))
    return found


def flags():
    found = {}
    for name, command in _COMMANDS.items():
        command.add_arguments(parser := argparse.ArgumentParser())
        for action in parser._actions:
            for flag in action.option_strings:
                default, choices = repr(action.default).replace("Posix", ""), action.choices
                found[f"{name} {flag}"] = [default, action.nargs, choices and list(choices)]
    return found


def breaks(old, new):
    """Why a call that suited the signature `old` may fail with `new`, or mean something else."""
    by_name = {parameter[0]: parameter for parameter in new}
    places = {(name, kind): place for place, (name, kind, _) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in by_name:
            yield f"{name} is gone"
        elif default is not None and by_name[name][2] != default:
            yield f"the default of {name} is {by_name[name][2]}, not {default}"
        elif kind.startswith(("POS", "FIELD")) and places.get((name, kind)) != place:
            yield f"{name} has moved"
    for name, kind, default in new:
        if default is None and not kind.startswith("VAR") and all(name != p[0] for p in old):
            yield f"{name} is new and required"


def test_every_released_name_takes_the_same_calls():
    released, now = json.loads(SNAPSHOT.read_text())["functions"], functions()
    assert [name for name in released if name not in now] == []
    assert [f"{n}: {why}" for n, old in released.items() for why in breaks(old, now[n])] == []


def test_every_released_flag_keeps_its_default_and_its_choices():
    now = flags()
    for flag, (default, count, choices) in json.loads(SNAPSHOT.read_text())["flags"].items():
        # Without --prior, the command takes the prior that is recommended for its method.
        assert now[flag][:2] == ["None" if flag == "run --prior" else default, count], flag
        assert now[flag][2] is None or set(choices) <= set(now[flag][2]), flag


@pytest.mark.parametrize(
    ("changed", "is_break"),
    [
        (lambda x, y=1, z=0, *, seed=None, more=2: 0, False),
        (lambda x, y=1, seed=None: 0, False),
        (lambda x, y=2, *, seed=None: 0, True),
        (lambda x, z=0, y=1, *, seed=None: 0, True),
        (lambda x, *, y=1, seed=None: 0, True),
        (lambda x, y=1: 0, True),
        (lambda x, y=1, *, seed=None, more: 0, True),
    ],
)
def test_additions_pass_and_changes_do_not(changed, is_break):
    old = signature(lambda x, y=1, *, seed=None: 0)
    assert any(breaks(old, signature(changed))) == is_break


if __name__ == "__main__":
    groups = [
        f'"{title}": {{\n' + ",\n".join(f' "{k}": {json.dumps(v)}' for k, v in group.items())
        for title, group in {"functions": functions(), "flags": flags()}.items()
    ]
    SNAPSHOT.write_text("{" + "\n},\n".join(groups) + "\n}}\n")
