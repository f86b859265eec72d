import json
import shutil

import nbformat
import pytest
from jupyter_core.utils import run_sync
from nbclient import NotebookClient
from support import ROOT, read_json_lines, wait_until

from headrace.api import load_run


@pytest.fixture
def kernel_for(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path / "runtime"))
    return lambda notebook: NotebookClient(
        notebook, timeout=200, resources={"metadata": {"path": str(tmp_path)}}
    )


def shown(cell, kind):
    return [output.data[kind] for output in cell.outputs if kind in output.get("data", ())]


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.timeout(400)
def test_the_example_notebook_runs_on_a_real_kernel_and_learns(kernel_for, tmp_path):
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    figures = "[second.mean_return, power.tolist(), exported.tolist()]"
    notebook.cells.append(nbformat.v4.new_code_cell(f"print({figures})"))
    kernel_for(notebook).execute()

    def cell(text):
        return next(c for c in notebook.cells if c.cell_type == "code" and text in c.source)

    score, power, exported = json.loads(notebook.cells[-1].outputs[0].text)
    assert score > 35  # random actions score 14
    assert power[0][0] > 0.8 > 0.2 > power[3][0]
    assert [row[0] for row in exported] == pytest.approx([row[0] for row in power], abs=1e-4)
    (picture,) = shown(cell("train(env"), "text/html")
    assert "<polyline" in picture
    assert "reached the limit of 20,000 steps" in picture
    assert shown(cell("metrics.plot"), "image/png")
    assert "<polyline" in shown(cell("load_run("), "text/html")[0]
    (folder,) = (tmp_path / "runs").iterdir()
    assert "id: python:make_env" in (folder / "config.yaml").read_text()
    rows = read_json_lines(folder / "metrics.jsonl")
    end = next(index for index, row in enumerate(rows) if row["steps"] >= 20_000)
    assert rows[end + 1]["learning_rate"] == rows[0]["learning_rate"]
    assert rows[-1]["mean_return"] > rows[end]["mean_return"]


@pytest.mark.slow
@pytest.mark.processes
def test_a_kernel_shows_live_progress_and_an_interrupt_saves_the_run(kernel_for, tmp_path):
    client = kernel_for(nbformat.v4.new_notebook())
    with client.setup_kernel():
        kernel = client.km.blocking_client()
        kernel.start_channels()
        kernel.wait_for_ready(30)
        kernel.execute("from headrace.api import *\ntrain(env='CartPole-v1', steps=1e9, out='run')")
        messages = []

        def has_come(kind, text):
            while kernel.iopub_channel.msg_ready():
                messages.append(kernel.get_iopub_msg())
            return any(m["msg_type"] == kind and text in str(m["content"]) for m in messages)

        wait_until(lambda: has_come("update_display_data", "<polyline"), 90)
        assert has_come("update_display_data", "<progress")
        run_sync(client.km.interrupt_kernel)()
        wait_until(lambda: has_come("error", "load_run('run')"))
        assert has_come("update_display_data", "Ended: ")
        kernel.stop_channels()
    run = load_run(tmp_path / "run")
    assert run.steps == run.metrics[-1]["steps"] > 0


def test_a_run_displays_its_users_text_as_text(tmp_path):
    folder = shutil.copytree(ROOT / "tests/formats/run-2-sac", tmp_path / "<img src=x>")
    html = load_run(folder)._repr_html_()
    assert "&lt;img src=x&gt;" in html
    assert "<img" not in html
