"""The notebooks run in a real kernel, and show what their text says."""

import itertools
import re
from importlib.util import find_spec
from types import SimpleNamespace

import IPython
import nbformat
import pytest
from IPython.display import DisplayHandle
from nbclient import NotebookClient

from nnjax.train.loop import progress
from tests.support import ROOT, unavailable

# Each runs after the notebook's last cell, with its variables.
CLAIMS = {
    "1_first_model.ipynb": [
        "run.history[-1]['val_accuracy'] > 0.96 and run.history[-1]['skipped_steps'] > 0",
        "min(accuracy['float32'], accuracy['float16, scaled']) > 0.96",
        "accuracy['float16, not scaled'] < 0.85",
    ],
    "2_labels_for_each_step.ipynb": ["before > 0.93 and after > before - 0.01", "is_identical"],
    "3_personalising.ipynb": [
        "accuracy(shipped) < 0.5 and scores['auto'] > max(0.88, scores['the head'])",
        "max(sizes[:-1]) <= 384 < sizes[-1] and 'The smallest budget that works' in refusal",
        "runs['auto'].plan.trainable['hidden'].startswith('units')",
    ],
    "4_imbalanced_classes.ipynb": [
        "scores['balanced']['recall'] > scores['plain']['recall'] + 0.03",
        "scores['balanced']['accuracy'] < scores['plain']['accuracy']",
        "balanced.model.task.classes == tuple(CLASSES)",
    ],
}


def test_each_notebook_is_tested_and_has_no_outputs():
    paths = list((ROOT / "examples").glob("*.ipynb"))
    assert {path.name for path in paths} == set(CLAIMS)
    for path in paths:
        notebook = nbformat.read(path, 4)
        nbformat.validate(notebook)
        assert not any(
            cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", CLAIMS)
def test_a_notebook_runs_and_its_claims_hold(name, tmp_path, request):
    if "tflite_micro" in (ROOT / "examples" / name).read_text("utf-8") and not find_spec(
        "tflite_micro"
    ):
        unavailable("tflite-micro is not installed")
    (tmp_path / "examples").mkdir()
    if "hapt.npz" in (ROOT / "examples" / name).read_text("utf-8"):
        (tmp_path / "configs").mkdir()
        (tmp_path / "configs/data").symlink_to(request.getfixturevalue("reference") / "data")
    else:
        (tmp_path / "configs").symlink_to(ROOT / "configs")
    notebook = nbformat.read(ROOT / "examples" / name, 4)
    notebook.cells += [nbformat.v4.new_code_cell(f"assert {claim}") for claim in CLAIMS[name]]
    NotebookClient(notebook, timeout=900).execute(cwd=tmp_path / "examples")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [output.get("data", {}) for output in outputs]
    assert any("image/png" in data for data in shown)
    page = "".join(data.get("text/html", "") for data in shown)
    assert "<table" in page
    ((steps, total),) = re.findall(r'<progress value="(\d+)" max="(\d+)"', page)
    assert steps == total
    assert [o.text for o in outputs if o.get("name") == "stderr" and "Warning" in o.text] == []


def test_progress_is_redrawn_at_most_four_times_a_second(monkeypatch):
    drawn, ticks = [], itertools.count()
    monkeypatch.setattr(IPython, "get_ipython", lambda: SimpleNamespace(kernel=None))
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(ticks) / 8))
    for method in ("display", "update"):
        monkeypatch.setattr(DisplayHandle, method, lambda _, data, raw: drawn.append(data))
    with progress.progress_display() as show:
        for step in range(80):
            show(progress.Progress(step, 800, 1, 0.5 if step else None, None, 0, ()))
    assert len(drawn) == 42
    assert [drawn[i]["text/plain"] for i in (0, -2, -1)] == [
        "epoch 1/1  compiling",
        "epoch 1/1  loss 0.5  01:30 left",
        "epoch 1/1  loss 0.5  00:10",
    ]
    assert '<progress value="79" max="800"' in drawn[-1]["text/html"]
