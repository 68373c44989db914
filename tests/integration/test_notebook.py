"""The example notebook, in a real kernel."""

import json
import os
import re
import sys

import pytest

from tests.support.launching import ROOT

NOTEBOOK = ROOT / "examples/dense_grpo.ipynb"


def test_the_notebook_is_kept_without_outputs():
    assert not any(cell.get("outputs") for cell in json.loads(NOTEBOOK.read_text())["cells"])


@pytest.mark.slow
def test_the_notebook_checks_trains_reports_and_saves_a_better_model(tmp_path, monkeypatch):
    nbformat = pytest.importorskip("nbformat")
    nbclient = pytest.importorskip("nbclient")
    # The kernel is this Python, with this checkout in place of the cell that would install it.
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbclient.NotebookClient(notebook, skip_cells_with_tag="install").execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pages = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert re.search(r"<th>Reward</th>\s+<th>Length</th>\s+<th>KL</th>", pages) and "Training Loss" not in pages
    assert "<iframe" in pages
    card = (tmp_path / "runs/food/README.md").read_text()
    before, after = map(float, re.search(r"\| `reward` \| (\S+) \| (\S+) \|", card).groups())
    assert after > before + 0.3
    assert "Tomorrow they will have" in outputs[-1]["data"]["text/plain"]
