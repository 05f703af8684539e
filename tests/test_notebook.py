"""The notebooks, as they are committed and as they run today."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import autofit

pytestmark = pytest.mark.slow

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "explore.ipynb"
PLAN_NOTEBOOK = NOTEBOOK.with_name("plan.ipynb")


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@pytest.mark.parametrize("file", [NOTEBOOK, PLAN_NOTEBOOK], ids=lambda file: file.stem)
def test_a_committed_notebook_shows_its_pictures_without_being_run(file):
    notebook = nbformat.read(file, as_version=4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert not [output for output in outputs(notebook) if output.output_type == "error"]
    assert pictures(notebook) >= 2


@pytest.mark.notebook
def test_the_notebook_searches_explores_and_trains(tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    losses = "losses = [entry['loss'] for entry in trainer.state.log_history if 'loss' in entry]"
    notebook.cells.append(nbformat.v4.new_code_cell(f"{losses}\nassert losses[-1] < losses[0], losses"))

    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": str(tmp_path)}}).execute()

    result = autofit.load(tmp_path / "autofit-runs" / "small-llama-256")
    assert result.best.confirmed
    assert result.frontier()
    assert pictures(notebook) >= 2


@pytest.mark.notebook
def test_the_plan_notebook_compares_cards(tmp_path):
    notebook = nbformat.read(PLAN_NOTEBOOK, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell("assert plan.best_for(gpu='rtx-3060', method='lora') is None"))

    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": str(tmp_path)}}).execute()

    assert autofit.load(tmp_path / "autofit-runs" / "mistral-7b-8192-plan").evidence == "predicted"
    assert pictures(notebook) >= 2
