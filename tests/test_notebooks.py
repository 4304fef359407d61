"""The lessons run whole, through papermill. Each asserts what it teaches."""

import json
import os
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
QUICK_START = ROOT / "notebooks" / "01_quickstart.ipynb"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.environ["PATH"])  # the script puts its interpreter first
    script = runpy.run_path(str(ROOT / "scripts" / "run_notebook.py"))
    return lambda notebook, **parameters: script["run"](notebook, tmp_path, parameters)


@pytest.mark.slow
def test_the_quick_start_answers_and_draws(run):
    outputs = json.dumps([cell.get("outputs") for cell in run(QUICK_START, max_new_tokens=8).cells])
    assert "Paris" in outputs
    assert "8 cpu device(s)" in outputs
    assert "<svg" in outputs


@pytest.mark.full
@pytest.mark.parametrize("notebook", [path for path in NOTEBOOKS if path != QUICK_START], ids=lambda path: path.stem)
def test_a_lesson_runs(run, notebook):
    assert all(cell.execution_count for cell in run(notebook).cells if cell.cell_type == "code")


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_lesson_is_stored_as_github_can_show_it(notebook):
    text = notebook.read_text(encoding="utf-8")
    cells = json.loads(text)["cells"]
    assert any("parameters" in cell["metadata"].get("tags", ()) for cell in cells)
    assert any(cell.get("outputs") for cell in cells), f"Run scripts/run_notebook.py {notebook.name} --refresh"
    assert "application/vnd.jupyter.widget" not in text
    assert len(text) < 1e6
