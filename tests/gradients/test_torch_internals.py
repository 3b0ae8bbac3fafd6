"""Torch's private names are used in one module, and any of them may be gone."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import bnnkit as bk
from bnnkit import torch_internals
from tests.gradients import without_internals

PACKAGE = Path(bk.__file__).parent
NOT_TORCHS = {"_asdict", "_replace", "_make", "_fields", "_field_defaults", "_exit", "_getframe"}
NOT_TORCHS |= {"_extended_shape"}  # which BoTorch asks a posterior to have
TORCHS = {*dir(nn.Conv1d(1, 1, 1)), *dir(torch.Tensor), *dir(torch)}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def private_uses(tree, own):
    for node in ast.walk(tree):
        names = []
        match node:
            case ast.Import(names=aliases):
                names = [
                    p for a in aliases if a.name.startswith("torch") for p in a.name.split(".")
                ]
            case ast.ImportFrom(module=str(module), names=aliases) if module.startswith("torch"):
                names = [*module.split("."), *(alias.name for alias in aliases)]
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name) if name in own:
                pass
            case (
                ast.Attribute(attr=name)
                | ast.Call(
                    func=ast.Name(id="getattr" | "hasattr" | "setattr"),
                    args=[_, ast.Constant(value=str(name)), *_],
                )
            ):
                names = [name] * (name not in NOT_TORCHS and (name in TORCHS or name not in own))
        yield from (f"{name}, line {node.lineno}" for name in names if is_private(name))


def test_no_other_module_uses_a_private_name():
    trees = {path: ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}
    del trees[Path(torch_internals.__file__)]
    own = {name for tree in trees.values() for name in defined_in(tree)}
    assert [f"{p.name}: {use}" for p, t in trees.items() for use in private_uses(t, own)] == []


@pytest.mark.parametrize(
    "source",
    [
        "torch._foreach_add_(a, b)",
        "from torch.utils import _pytree",
        "import torch._dynamo",
        "layer._apply(f)",
        "self._buffers",
        "getattr(operation, '_schema', None)",
    ],
)
def test_the_search_finds_each_form(source):
    assert list(private_uses(ast.parse(source), own={"_apply"}))


def test_without_any_of_them_the_results_are_the_same(tmp_path):
    path = tmp_path / "results.pt"
    command = [sys.executable, "-m", without_internals.__name__, str(path)]
    subprocess.run(command, check=True, cwd=PACKAGE.parent)
    found, paths = torch.load(path)
    expected, usual_paths = without_internals.results()
    torch.testing.assert_close(found, expected)
    assert all(path.startswith("traced") for path in usual_paths)
    assert all("does not show its operations" in path for path in paths)


def test_an_operation_that_hides_its_schema_only_stops_the_tracing(monkeypatch):
    monkeypatch.setattr("bnnkit.gradients.traced.recorder.written_arguments", lambda _: None)
    net, data = nn.Conv1d(2, 3, 2), (torch.randn(6, 2, 2), torch.arange(6) % 3)
    fit = bk.train(bk.lift(nn.Sequential(net, nn.Flatten())), data, epochs=2, compile=True)
    assert "does not say what an operation writes to" in fit.settings["gradient"]
