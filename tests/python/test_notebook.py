"""The example notebook, run by a real kernel."""

import re

import nbformat
import pytest
from nbclient import NotebookClient

import recombo
from support import CHECKOUT, environment


@pytest.mark.slow
def test_the_notebook_runs_and_shows_each_stage_of_its_study(tmp_path):
    notebook = nbformat.read(CHECKOUT / "examples/holes.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    NotebookClient(notebook).execute(cwd=tmp_path, env=environment())
    outputs = [output for cell in cells for output in cell.outputs]
    printed, bars = (
        "".join(output.text for output in outputs if output.get("name") == stream)
        for stream in ("stdout", "stderr")
    )
    assert "Cross-validating: 100%" in bars
    assert any("16 of 20 combinations" in o.get("data", {}).get("text/html", "") for o in outputs)
    shuffled, by_combination, on_holes, adapted = map(float, re.findall(r": ([\d.]+)%", printed))
    assert by_combination < shuffled and by_combination < on_holes <= adapted
    assert "8/9 infer: 100%" in bars
    assert recombo.load(tmp_path / "model").factors["line"] == ["1", "2", "3", "4"]
