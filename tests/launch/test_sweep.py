import asyncio
import html
import json
import shutil
import signal
from types import SimpleNamespace

import pytest
from support import ROOT, read_json_lines, wait_until

from headrace.core.errors import ConfigError
from headrace.core.stopping import Stop
from headrace.launch import search
from headrace.launch.sweep import claim_sweep_folder, make_plan
from headrace.launch.sweep_runner import Runner, name_for
from headrace.runs.sweeps import Score, SweepRun, note_run, read_sweep_runs


@pytest.mark.slow
def test_a_killed_sweep_goes_on_and_outlives_a_failed_run(headrace, tmp_path):
    command = ("sweep", "--env=toy_envs:Shop-v0", "--steps=20000", "--seeds=1", "--out=all")
    grid = "--grid=env.args={price: 1}, {prize: 1}, {price: 10}"
    flags = ("--set=algorithm.epochs=1", grid, "--jobs=1")
    first, last = (name_for({"env.args": {"price": price}}, 1) for price in (1, 10))
    killed = headrace(*command, *flags)
    wait_until(lambda: read_json_lines(tmp_path / "all" / last / "metrics.jsonl"), 90)
    killed.children()
    killed.stop(signal.SIGKILL)
    finished = (tmp_path / "all" / first / "summary.json").read_text()
    resumed = headrace("sweep", "--out=all", "--resume", "--jobs=2")
    assert resumed.wait(90) == 1, resumed.output
    assert f"Resuming {last}" in resumed.output
    assert "1 of the runs failed" in resumed.output
    assert not killed.leftovers()
    assert (tmp_path / "all" / first / "summary.json").read_text() == finished
    runs = read_sweep_runs(tmp_path / "all").values()
    assert [run.state for run in runs] == ["finished", "failed", "finished"]
    rows = read_json_lines(tmp_path / "all" / last / "metrics.jsonl")
    assert [row["updates"] for row in rows] == [*range(1, 21)]
    page = html.unescape((tmp_path / "all/report.html").read_text())
    assert 'env.args={"price": 10} against env.args={"price": 1}' in page
    assert "unexpected keyword argument 'prize'" in page


def test_a_search_prunes_the_poor_and_goes_through_its_earlier_trials(tmp_path, monkeypatch):
    runs = {}

    async def run(changes, seed, watch):
        is_pruned = any(watch(steps, changes["x"]) for steps in range(100))
        state = "pruned" if is_pruned else "finished"
        made = SweepRun(name=name_for(changes, seed), changes=changes, seed=seed, state=state)
        return runs.setdefault(made.name, made)

    def do(trials):
        runner = SimpleNamespace(run=run, runs=runs, folder=tmp_path)
        study = search.Search({"x": "1e-3..1.0", "kind": "a, [1, 2]"}, range(1, 3), steps=100)
        for _ in range(trials + study.enqueue_earlier(runner)):
            asyncio.run(study.run_trial(runner))

    monkeypatch.setattr(
        search, "read_score", lambda folder: Score(runs[folder.name].changes["x"], 0, "", {})
    )
    for x in (0.5, 0.6, 0.7, 0.1, 0.9):
        changes = {"x": x, "kind": [1, 2]}
        runs[f"queued {x}"] = SweepRun(name="", changes=changes, seed=1)
    do(0)
    runs = {name: each for name, each in runs.items() if each.name}
    states = [(each.changes["x"], each.state) for each in runs.values()]
    assert states[6:] == [(0.1, "pruned"), (0.9, "finished"), (0.9, "finished")]
    do(1)
    assert len({json.dumps(each.changes) for each in runs.values()}) == 6


def test_a_sweep_may_grow_but_not_change(tmp_path):
    with claim_sweep_folder(tmp_path, make_plan(tmp_path, {"env": "A"}, 2, ["x=1"], [], None)):
        pass
    grown = make_plan(tmp_path, {}, 5, ["x=1,my:Net"], [], None)
    assert (grown.settings, grown.seeds, grown.grid) == ({"env": "A"}, 5, {"x": [1, "my:Net"]})
    for settings, grid in (({"env": "B"}, []), ({}, ["y=1"])):
        with pytest.raises(ConfigError, match="holds a sweep with other settings"):
            make_plan(tmp_path, settings, None, grid, [], None)


def test_names_stay_apart_and_inside_the_folder():
    names = {name_for({"x": text}, 1) for text in ("../a", ".._a", "a" * 99, "a" * 98)}
    assert len(names) == 4
    assert not any("/" in name for name in names)


def test_a_mistake_in_every_run_is_refused_before_anything_is_written(headrace, tmp_path):
    sweep = headrace("sweep", "cartpole", "--grid=algorithm.epoch=1,2", "--out=all")
    assert sweep.wait() == 2
    assert "Did you mean 'epochs'" in sweep.output
    assert not (tmp_path / "all").exists()


def test_a_sweep_that_an_earlier_release_began_keeps_that_releases_defaults(tmp_path):
    shutil.copytree(ROOT / "tests/formats/run-1-ppo", tmp_path / "first")
    note_run(tmp_path, SweepRun(name="first", changes={"algorithm.gamma": 0.99}, seed=1))
    runner = Runner(tmp_path, {"env": {"id": "CartPole-v1"}}, 1, Stop())
    kept = runner._stored_defaults({"algorithm.gamma": 0.5})
    assert (kept["algorithm.optimizer"], kept["network.hidden"]) == ("adam", 8)
    assert "algorithm.gamma" not in kept
    assert runner._stored_defaults({"algorithm": "dqn"}) == {}
