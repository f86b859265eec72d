"""Metrics, probes, heartbeats, JSON logs and `headrace status`, on real processes."""

import json
import os
import sys

import pytest
from support import (
    HEADRACE,
    free_port,
    get,
    listed_metrics,
    read_json_lines,
    scrape,
    wait_until,
)


@pytest.mark.slow
def test_a_run_explains_itself_and_once_finished_stays_so(headrace, tmp_path):
    address, ports = f"127.0.0.1:{free_port()}", [free_port() for _ in range(3)]
    common = {"HEADRACE_LOG_FORMAT": "json", "HEADRACE_EXIT_WHEN_FINISHED": "true"}
    run = (
        *("learner", "--env=CartPole-v1", "--replay", address, "--out=run", "--resume-or-start"),
        "--set=algorithm=toy_parts:Dawdler",
    )
    commands = (
        ("replay", "--listen", address),
        ("actor", "--replay", address, "--allow-import=toy_parts"),
        run,
    )
    server, actor, learner = (
        headrace(*command, "--metrics", f"127.0.0.1:{port}", **common)
        for command, port in zip(commands, ports, strict=True)
    )
    learner.expect("The learner is the limit")
    learner.expect("The value loss spiked")
    assert {get(port, path)[0] for port in ports for path in ("/healthz", "/readyz")} == {200}
    assert get(ports[0], "/other")[0] == 404

    samples, names = zip(*map(scrape, ports), strict=True)
    assert samples[0]["headrace_actors", "active"] == 1
    assert samples[0]["headrace_table_delivered_total", "default"] >= 32
    assert (
        samples[1]["headrace_actor_steps_total",] >= samples[2]["headrace_learner_updates_total",]
    )
    assert samples[2]["headrace_learner_limit", "learner"] == 1
    assert samples[2]["headrace_learner_actors_wanted",] == 1
    listed = listed_metrics() - listed_metrics("headrace_(?:inference|simulator|served)")
    assert listed == {name for name in set().union(*names) if name.startswith("headrace_")}

    once, plain = (headrace("status", "--replay", address, *flags) for flags in (["--json"], []))
    assert (once.wait(), plain.wait()) == (0, 0)
    status = json.loads(once.output)
    assert (status["limit"], status["tables"]["default"]["max_steps"]) == ("learner", 1024)
    assert status["actors"][0]["name"].endswith(f":{actor.process.pid}")
    held = [status["actors"][0][f"time/{activity}"] for activity in ("table_full", "sending")]
    assert held[0] > 0
    assert sum(held) >= status["ranks"][0]["time/waiting"]
    assert "The learner is the limit" in plain.output

    second = headrace("learner", "cartpole", "--replay", address, "--out=other")
    assert second.wait() == 2
    assert f":{learner.process.pid} is training on this replay server" in second.output
    assert not (tmp_path / "other").exists()

    assert learner.stop() == 0
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["limit"] == "learner"
    assert "value_loss" in {row["kind"] for row in read_json_lines(tmp_path / "run/warnings.jsonl")}
    again = headrace(*run, "--steps=1", **common)
    assert (again.wait(), actor.wait(10), server.wait(20)) == (0, 0, 0)
    after = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["outcome"], after["outcome"]) == ("interrupted", "finished")
    assert after | {key: summary[key] for key in ("reason", "outcome", "seconds")} == summary
    for role, program in (("replay", server), ("actor", actor), ("learner", learner)):
        assert {line["role"] for line in read_json_lines(program.log)} == {role}


@pytest.mark.slow
def test_a_run_says_when_another_program_takes_its_core(launch, tmp_path):
    pinned = ("taskset", "--cpu-list", min(os.sched_getaffinity(0)))
    run = launch(*pinned, *HEADRACE, "train", "--env=CartPole-v1", "--out=run")
    wait_until(lambda: read_json_lines(tmp_path / "run/metrics.jsonl"), 60)
    for _ in range(2):
        launch(*pinned, sys.executable, "-c", "while True: pass")
    run.expect("Warning: The run's cores are taken: other programs use")
    assert run.stop() == 0
    assert "cores" in {row["kind"] for row in read_json_lines(tmp_path / "run/warnings.jsonl")}


def test_a_learner_says_that_its_server_lacks_a_table_rather_than_wait(headrace):
    address = f"127.0.0.1:{free_port()}"
    headrace("replay", "--listen", address)
    learner = headrace(
        "learner", "--env=CartPole-v1", "--set=algorithm=dqn", "--replay", address, "--out=run"
    )
    assert learner.wait()
    assert "no table 'reports'" in learner.output
    assert "start it with the run's own settings" in learner.output
    assert "Traceback" not in learner.output
