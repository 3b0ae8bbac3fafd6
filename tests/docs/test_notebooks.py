"""Each notebook runs at a small size, and is stored with the outputs of a whole, quiet run."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[2]
each_notebook = pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem
)
SHRINK = f"""
import sys, pytest
sys.path.insert(0, {str(ROOT)!r})
from tests.docs.small import shrink
shrink(pytest.MonkeyPatch())
"""
SMALL_PARAMETERS = "draws, steps, evaluations = 5, 20, 9"


@each_notebook
def test_it_runs(path, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)  # so that figures are shown inline
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source = SMALL_PARAMETERS
    notebook.cells.insert(0, nbformat.v4.new_code_cell(SHRINK))
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", {}) for output in outputs)


@each_notebook
def test_it_is_stored_with_its_outputs(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [out for cell in cells for out in cell.outputs]
    assert [out for out in outputs if out.get("name") == "stderr"] == []
    texts = [out.get("text") or out.get("data", {}).get("text/plain", "") for out in outputs]
    assert [text for text in texts if re.search(r"/(home|root|tmp|Users|work)/", text)] == []


def test_importing_prints_nothing_in_a_notebook_without_widgets():
    cell = nbformat.v4.new_code_cell("import sys; sys.modules['ipywidgets'] = None; import bnnkit")
    nbclient.execute(nbformat.v4.new_notebook(cells=[cell]), timeout=300)
    assert cell.outputs == []
