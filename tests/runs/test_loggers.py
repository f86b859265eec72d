"""Loggers log: beside each other, through a resume, and to their end."""

import importlib.metadata
import shutil
import sys
from types import SimpleNamespace

import pytest
from support import ROOT

from headrace.core.stopping import Ending
from headrace.launch.sweep import _sum_up
from headrace.runs import loggers
from headrace.runs.folder import append_warning
from headrace.runs.sweeps import read_sweep_runs
from headrace.runs.trackers import MlflowLogger

LOG_ONE_ROW = """
import pathlib, sys, time, mlflow
from headrace.runs.trackers import MlflowLogger
from headrace.core.stopping import Ending
folder = pathlib.Path(sys.argv[1])
folder.mkdir()
(folder / "config.yaml").write_text("seed: 1")
while len(list(pathlib.Path().glob("*/config.yaml"))) < 2:
    time.sleep(0.01)
logger = MlflowLogger(folder)
logger.after_update({"steps": 1, "loss": 0.5})
logger.close(Ending())
print(mlflow.MlflowClient().get_run((folder / "mlflow-run-id").read_text()).data.metrics)
"""


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    import mlflow

    def log(settings="seed: 1"):
        (tmp_path / "config.yaml").write_text(settings)
        logger = MlflowLogger(tmp_path, uri)
        logger.after_update({"steps": 1, "loss": 0.5})
        logger.close(Ending())
        return client.get_run((tmp_path / "mlflow-run-id").read_text())

    uri = (tmp_path / "store").as_uri()
    client = mlflow.MlflowClient(uri)
    return SimpleNamespace(log=log, client=client)


def test_the_mlflow_extra_brings_what_the_default_store_needs():
    wanted = [r for r in importlib.metadata.requires("headrace") if r.endswith('"mlflow"')]
    assert {"sqlalchemy", "alembic"} <= {each.partition(">")[0] for each in wanted}


@pytest.mark.slow
def test_two_runs_that_find_no_store_both_log_to_the_default_one(launch):
    runs = [
        launch(sys.executable, "-c", LOG_ONE_ROW, name, MLFLOW_DISABLE_TELEMETRY="true")
        for name in ("first", "second")
    ]
    for run in runs:
        assert run.wait(100) == 0, run.output
        assert run.output.endswith("{'loss': 0.5}\n")


def test_a_run_logs_although_another_creates_the_experiment_first(store, monkeypatch):
    create = type(store.client).create_experiment

    def lose_the_race(client, name):
        create(client, name)
        create(client, name)

    monkeypatch.setattr(type(store.client), "create_experiment", lose_the_race)
    assert store.log().data.metrics == {"loss": 0.5}


@pytest.mark.parametrize("fate", ["deleted", "unknown"])
def test_a_resume_whose_mlflow_run_is_gone_begins_another(fate, store, tmp_path):
    first = store.log().info.run_id
    if fate == "deleted":
        store.client.delete_run(first)
    else:
        (tmp_path / "mlflow-run-id").write_text("0" * 32)
    second = store.log()
    assert second.info.run_id != first
    assert (second.data.params, second.data.metrics) == ({"seed": "1"}, {"loss": 0.5})


def test_mlflow_shows_the_settings_that_a_resume_changed(store):
    for gamma in (0.9, 0.97, 0.97):
        data = store.log(f"gamma: {gamma}\nseed: 1").data
    assert data.params == {"gamma": "0.9", "gamma - value 2": "0.97", "seed": "1"}
    assert data.tags["gamma"] == "0.97"
    assert store.log("gamma: 0.9").data.tags["gamma"] == "0.9"


@pytest.mark.parametrize(
    ("activity", "is_stopping", "seconds"),
    [
        ("closing", False, 600),
        ("closing", True, 60),
        ("starting", False, 600),
        ("logging", False, 20),
        ("logging", True, 3),
    ],
)
def test_a_logger_that_uploads_as_it_closes_gets_minutes(
    activity, is_stopping, seconds, monkeypatch
):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(loggers, "time", clock)
    now = 0
    deadline = loggers.LoggerDeadline()
    deadline.note(activity)
    now = 1000
    while not deadline.has_run_out(is_stopping):
        now += 1
    assert now - 1000 == seconds + 1


def test_a_sweeps_summary_and_page_name_a_logger_that_failed(tmp_path, capsys):
    folder = shutil.copytree(ROOT / "tests/formats/sweep-1", tmp_path / "sweep")
    name = next(iter(read_sweep_runs(folder)))
    append_warning(folder / name, 1, 1, "logger", "The logger wandb failed:\n  trace\nOSError: no")
    _sum_up(folder)
    assert f"{name}: The logger wandb failed: OSError: no\n" in capsys.readouterr().err
    assert "The logger wandb failed: OSError: no" in (folder / "report.html").read_text()
