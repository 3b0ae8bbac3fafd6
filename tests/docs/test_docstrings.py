import doctest
import importlib
import inspect
import pkgutil

import pytest
import torch

import bnnkit as bk

REGRESSIONS = (
    "bands",
    "plots.regression.coverage",
    "botorch_model",
    "residuals",
    "predicted_vs_observed",
    "regression.Gaussian",
)
NEED_ARGUMENTS = {"Custom", "Hierarchical", "Likelihood", "Prior"}


def public():
    for name in bk.__all__:
        value = getattr(bk, name)
        if inspect.ismodule(value):
            yield from ((f"{name}.{part}", getattr(value, part)) for part in value.__all__)
        else:
            yield name, value


def examples():
    for found in pkgutil.walk_packages(bk.__path__, "bnnkit."):
        if found.name == "bnnkit.posterior.inference_data":  # It needs ArviZ 0.x.
            continue
        module = importlib.import_module(found.name)
        yield from (test for test in doctest.DocTestFinder().find(module) if test.examples)


class WhereStated(doctest.OutputChecker):
    """An example that shows no output only has to run."""

    def check_output(self, want, got, optionflags):
        return not want or super().check_output(want, got, optionflags)


def test_every_public_function_has_an_example():
    lacking = [n for n, value in public() if callable(value) and "Examples:" not in value.__doc__]
    assert lacking == []


# Runs this short earn warnings of our own, and ArviZ 0.23 announces its successor.
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("example", list(examples()), ids=lambda example: example.name)
def test_the_example_runs(example, scene):
    example.globs = scene("regression" if example.name.endswith(REGRESSIONS) else "classification")
    if ".Laplace." in example.name:
        example.globs["posterior"] = bk.guides.laplace(example.globs["bnn"], example.globs["data"])
    log = []
    result = doctest.DocTestRunner(WhereStated(), verbose=False).run(example, out=log.append)
    assert result.failed == 0, "".join(log)


def test_every_result_says_what_it_is(scene):
    names = scene()
    bnn, train = bk.lift(names["net"]), names["train"]
    values = [
        *(names[name] for name in ("samples", "trained", "fit", "guide", "collector", "cal")),
        *(names[name] for name in ("bnn", "prediction", "after", "report", "study")),
        scene("regression")["samples"].predict([[0.0]]),
        bk.guides.low_rank(bnn),
        bk.guides.rank1(bnn),
        bk.guides.laplace(bnn, train),
        bk.swag(bnn, train, progress=False),
        bk.mc_dropout(bnn),
        bk.datasets.digits(),
        bk.augment.flip,
        bk.augment.crop(),
        bk.schedules.Constant(10),
        bk.schedules.Cyclical(2, 10),
        bk.priors.Hierarchical(bk.priors.Gaussian()),
        *(getattr(bk.priors, name)() for name in set(bk.priors.__all__) - NEED_ARGUMENTS),
        bk.calibration.conformal(names["prediction"], names["y_test"]),
        bk.likelihoods.Custom(lambda outputs: torch.distributions.Normal(outputs, 1.0)),
        *(getattr(bk.likelihoods, n)() for n in set(bk.likelihoods.__all__) - NEED_ARGUMENTS),
        bk.BNNRegressor(),
        bk.BNNClassifier(),
    ]
    kinds = [
        kind for _, kind in public() if inspect.isclass(kind) and kind is not bk.DivergenceError
    ]
    assert [kind for kind in kinds if not any(isinstance(v, kind) for v in values)] == []
    for text in map(repr, values):
        assert " at 0x" not in text
        assert "tensor(" not in text
        assert 0 < len(text) < 3000
