"""Evaluation during training, the user's figures, loggers and hooks, on real runs."""

import json
import stat
from types import SimpleNamespace

import pytest
from rollouts import make_job
from support import free_port, get, read_json_lines, scrape, wait_until

from headrace.api import train
from headrace.core.errors import ConfigError
from headrace.runs.checkpoints import find_checkpoint

SHOP = ("--env=toy_envs:Shop-v0", "--out=run", "--set=algorithm.epochs=1")
OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}


def settings(*texts):
    return [f"--set={text}" for text in texts]


def test_each_period_and_the_end_are_evaluated_in_their_own_environment(headrace, tmp_path):
    wanted = "eval={every_steps: 4000, episodes: 3, env_args: {days: 7, price: 10}}"
    run = headrace("train", *SHOP, "--steps=9000", *settings(wanted, "checkpoint.keep=1"))
    assert run.wait(100) == 0, run.output
    scores = read_json_lines(tmp_path / "run/evaluations.jsonl")
    assert [score["steps"] for score in scores] == [4096, 8192, 9216]
    assert all(s["mean_return"] == 10 * s["info"]["sold"] for s in scores)
    rows = read_json_lines(tmp_path / "run/metrics.jsonl")
    told = [row for row in rows if "eval/mean_return" in row]
    assert [(r["eval/steps"], r["eval/mean_return"], r["eval/episode_length"]) for r in told] == [
        (score["steps"], score["mean_return"], 7) for score in scores
    ]
    last = rows[-1]
    assert (last["episode_length"], last["info/cost/day"], last["info/open"]) == (4, 4, 1)
    assert last["info/sold"] == last["mean_return"]
    best = max(scores, key=lambda score: (score["mean_return"], score["steps"]))["steps"]
    kept = {int(path.name) for path in (tmp_path / "run/checkpoints").iterdir()}
    assert kept == {best, 9216}
    assert find_checkpoint(tmp_path / "run", "best").state.counters.steps == best


@pytest.mark.slow
def test_evaluation_outlives_its_process_films_and_runs_out_of_patience(headrace, tmp_path):
    wanted = "eval={every_steps: 8000, episodes: 1, max_steps: 3, video: true, patience: 2}"
    run = headrace("train", "cartpole", "--out=run", *settings(wanted, "target_return=null"))
    run.expect("Evaluated step")
    (learner,) = run.children()["learner"]
    (evaluator,) = (c for c in learner.children() if "evaluator" in " ".join(c.cmdline()))
    evaluator.kill()
    assert run.wait(110) == 0, run.output
    assert "Run ended: reached 2 evaluations with no new best." in run.output
    scores = read_json_lines(tmp_path / "run/evaluations.jsonl")
    assert [score["mean_return"] for score in scores[:3]] == [3, 3, 3]
    for score in scores:
        assert (tmp_path / f"run/videos/{score['steps']:012}.mp4").stat().st_size


@pytest.mark.slow
def test_an_evaluator_that_hangs_does_not_keep_a_finished_run_waiting(headrace, tmp_path):
    (tmp_path / "licensed.py").write_text(
        "import sys, time, toy_envs\n"
        "if 'evaluator' in ' '.join(sys.orig_argv):\n    time.sleep(1000)\n"
    )
    wanted = ("env={id: 'licensed:Cue-v0', timeout_seconds: 1}", "eval.every_steps=1e6")
    run = headrace("train", "--out=run", "--steps=1000", *settings(*wanted))
    assert run.wait(90) == 1, run.output
    (warning,) = read_json_lines(tmp_path / "run/warnings.jsonl")
    assert warning["message"] == "An evaluation failed, and the run goes on: its process hung."


@pytest.mark.slow
def test_an_evaluation_ends_a_run_of_two_ranks_from_a_buffer(headrace, tmp_path):
    wanted = ("algorithm=dqn", "eval={every_steps: 2000, target_return: 4}")
    run = headrace("train", *SHOP, "--learners=2", *settings(*wanted))
    assert run.wait(110) == 0, run.output
    assert "Run ended: reached the target of 4 in an evaluation." in run.output
    last = read_json_lines(tmp_path / "run/metrics.jsonl")[-1]
    assert (last["episode_length"], last["info/sold"]) == (4, last["mean_return"])


@pytest.mark.slow
def test_a_watched_run_outlives_its_bad_loggers(headrace, tmp_path):
    names = ("Copying", "Hanging", "Raising", "Crashing")
    loggers = f"loggers={[f'toy_loggers:{name}' for name in names]}"
    port = free_port()
    run = headrace("train", *SHOP, f"--metrics=127.0.0.1:{port}", "--steps=1e9", *settings(loggers))
    run.expect("no route to the tracker")
    run.expect("toy_loggers:Crashing died")
    wait_until(lambda: scrape(port)[0].get(("headrace_learner_steps_total", "0")))
    samples = scrape(port)[0]
    assert samples["headrace_actor_steps_total", "0"] > 0
    assert samples["headrace_table_accepted_total", "0", "default"] > 0
    assert get(port, "/readyz")[0] == 200
    assert stat.S_IMODE((tmp_path / "run/live.json").stat().st_mode) == 0o600

    def status():
        asked = headrace("status", "run", "--json")
        assert asked.wait() == 0, asked.output
        return json.loads(asked.output)

    assert len(status()["actors"]) == 1
    run.children()
    assert run.stop() == 0
    assert "toy_loggers:Hanging did not finish" in run.output
    assert not run.leftovers()
    warnings = read_json_lines(tmp_path / "run/warnings.jsonl")
    failed = {row["message"].split()[2] for row in warnings if row["kind"] == "logger"}
    assert failed == {f"toy_loggers:{name}" for name in names[1:]}
    assert status()["diagnosis"] == "The run has ended: SIGTERM."
    rows = read_json_lines(tmp_path / "run/metrics.jsonl")
    assert read_json_lines(tmp_path / "run/copy.jsonl") == rows
    assert (tmp_path / "run/copy.reason").read_text() == "SIGTERM"


@pytest.mark.slow
def test_mlflow_and_wandb_get_every_metric_through_a_resume(headrace, tmp_path, monkeypatch):
    store = (tmp_path / "store").as_uri()
    homes = {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CONFIG", "CACHE", "DATA")}
    variables = OFFLINE | homes | {"MLFLOW_TRACKING_URI": store}
    for flags in ((*SHOP, "--steps=3000", "--set=loggers=[mlflow, wandb]"), ("--resume",)):
        more = ("--out=run", "--steps=5000", "--set=loggers=mlflow") * (flags == ("--resume",))
        run = headrace("train", *flags, *more, **variables)
        assert run.wait(100) == 0, run.output
        assert "The logger" not in run.output
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    import mlflow

    client = mlflow.MlflowClient(store)
    (stored,) = client.search_runs([client.get_experiment_by_name("headrace").experiment_id])
    assert (stored.info.status, stored.data.params["env.id"]) == ("FINISHED", "toy_envs:Shop-v0")
    rows = read_json_lines(tmp_path / "run/metrics.jsonl")
    names = {name for row in rows for name, value in row.items() if value is not None} - {"steps"}
    assert set(stored.data.metrics) == names
    for name in names:
        history = sorted(
            (m.step, m.value) for m in client.get_metric_history(stored.info.run_id, name)
        )
        assert history == [(row["steps"], row[name]) for row in rows if row.get(name) is not None]
    (record,) = (tmp_path / "run/wandb").glob("offline-run-*/run-*.wandb")
    assert record.read_bytes().count(b"info/cost/day") >= 3


@pytest.mark.processes
@pytest.mark.slow
def test_a_hook_object_sees_each_row_and_can_stop_the_run(tmp_path, capsys):
    rows, reasons = [], []
    watcher = SimpleNamespace(after_update=rows.append, close=reasons.append)
    stopper = SimpleNamespace(after_update=lambda metrics: metrics["updates"] >= 3)
    broken = SimpleNamespace(after_update=lambda metrics: 1 / 0)
    wanted = {"env": "toy_envs:Shop-v0", "steps": 1e9, "eval.every_steps": 1e9}
    run = train(None, wanted, out=tmp_path / "run", hooks=[watcher, stopper, broken])
    assert reasons == [run.reason] == ["a hook asked to stop"]
    assert json.loads((run.folder / "summary.json").read_text())["reason"] == run.reason
    assert rows == read_json_lines(run.folder / "metrics.jsonl")
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert "ZeroDivisionError" in (run.folder / "warnings.jsonl").read_text()

    # A run that was stopped before its last evaluation makes up for it.
    scores = run.folder / "evaluations.jsonl"
    assert [row["steps"] for row in read_json_lines(scores)] == [run.steps]
    scores.unlink()
    train(None, {"steps": run.steps}, out=run.folder, resume=True)
    assert [row["steps"] for row in read_json_lines(scores)] == [run.steps]


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("loggers=[mlfow]", "should be mlflow, wandb or an import path"),
        ("loggers=['toy_loggers:Idle']", "needs a method after_update"),
        ("loggers=[{type: mlflow, args: {uri: x}}]", "do not suit MlflowLogger"),
        ("eval.patience=3", "set every_steps too"),
        ("eval={every_steps: 5, env_args: {colour: red}}", "With eval.env_args"),
        ("eval={every_steps: 5, held_out: true}", "Only Procgen has held-out levels"),
    ],
)
def test_what_would_fail_later_is_refused_at_once(setting, complaint):
    with pytest.raises(ConfigError, match=complaint):
        make_job("CartPole-v1", setting)
