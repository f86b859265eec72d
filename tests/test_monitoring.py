"""Metrics, probes, heartbeats, JSON logs and `headrace status`, on real processes."""

import contextlib
import http.client
import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import ROOT, free_port, read_json_lines, wait_until

from headrace.client import RefusedError
from headrace.client.fleet import send_heartbeat, survey
from headrace.core import machine
from headrace.core.errors import ConfigError
from headrace.experiment.config import replay_config
from headrace.proto import replay_pb2 as pb
from headrace.replay.heartbeats import Heartbeats
from headrace.replay.load import check_budget_fits


def get(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as link:
        link.request("GET", path)
        response = link.getresponse()
        return response.status, response.read().decode()


def scrape(port):
    families = list(text_string_to_metric_families(get(port, "/metrics")[1]))
    samples = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    return samples, {f.name + "_total" * (f.type == "counter") for f in families}


def test_a_run_explains_itself_and_once_finished_stays_so(headrace, tmp_path):
    address, ports = f"127.0.0.1:{free_port()}", [free_port() for _ in range(3)]
    common = {"HEADRACE_LOG_FORMAT": "json", "HEADRACE_EXIT_WHEN_FINISHED": "true"}
    run = (
        *("learner", "--env=CartPole-v1", "--replay", address, "--out=run", "--resume-or-start"),
        "--set=algorithm=toy_parts:Dawdler",
    )
    commands = (("replay", "--listen", address), ("actor", "--replay", address), run)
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
    listed = re.findall(r"`(headrace_\w+)", (ROOT / "docs/monitoring.md").read_text())
    assert set(listed) == {name for name in set().union(*names) if name.startswith("headrace_")}

    once, plain = (headrace("status", "--replay", address, *flags) for flags in (["--json"], []))
    assert (once.wait(), plain.wait()) == (0, 0)
    status = json.loads(once.output)
    assert (status["limit"], status["tables"]["default"]["max_steps"]) == ("learner", 1024)
    assert status["actors"][0]["name"].endswith(f":{actor.process.pid}")
    assert status["actors"][0]["time/table_full"] > 0.3 > status["ranks"][0]["time/waiting"]
    assert "The learner is the limit" in plain.output

    assert learner.stop() == 0
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["limit"] == "learner"
    assert read_json_lines(tmp_path / "run/warnings.jsonl")[0]["kind"] == "value_loss"
    again = headrace(*run, "--steps=1", **common)
    assert (again.wait(), actor.wait(10), server.wait(20)) == (0, 0, 0)
    after = json.loads((tmp_path / "run/summary.json").read_text())
    assert after | {"reason": "SIGTERM", "seconds": summary["seconds"]} == summary
    for role, program in (("replay", server), ("actor", actor), ("learner", learner)):
        assert {line["role"] for line in read_json_lines(program.log)} == {role}


def test_heartbeats_need_their_roles_token_and_stay_text(serve, connect, headrace):
    server = serve("--token", "learner-token", "--actor-token", "actor-token")
    actor, learner = (connect(server, token=f"{role}-token") for role in ("actor", "learner"))
    with pytest.raises(RefusedError, match="actor's token"):
        send_heartbeat(actor, "r", True, {}, {}, 5)
    with pytest.raises(RefusedError, match="2,048 bytes at most"):
        send_heartbeat(actor, "a", False, {}, {"kind": "x" * 3000}, 5)
    send_heartbeat(actor, "[bold]a", False, {"steps_per_second": 1234}, {}, 5)
    send_heartbeat(learner, "r", True, {"rank": 0}, {"lag": "\x1b[2J[/red]"}, 5)
    watch = headrace("status", "--replay", server.address, "--watch", "--token", "actor-token")
    wait_until(lambda: watch.output.count("[bold]a    1,234") >= 2)
    assert watch.stop() == 0
    assert "\nWarning: ?[2J[/red]\n" in watch.output
    send_heartbeat(actor, "[bold]a", False, None, {}, 5)
    assert survey(actor, 5).actors == []


def test_heartbeats_are_bounded_go_silent_and_are_forgotten():
    now = [0]
    beats = Heartbeats(3, lambda: now[0])
    beats.hear(pb.Heartbeat(name="rank", is_rank=True))
    for name in "abcdb":
        now[0] += 10
        beats.hear(pb.Heartbeat(name=name))
    ages = {beat.name: beat.age_seconds for beat in beats.recent()}
    assert (ages, beats.count_actors()) == ({"rank": 50, "c": 20, "d": 10, "b": 0}, (2, 1))
    now[0] += 115
    assert [beat.name for beat in beats.recent()] == ["b"]


@pytest.mark.parametrize("file", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_budget_that_cannot_fit_the_container_is_refused(file, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    (tmp_path / "memory").mkdir()
    (tmp_path / file).write_text("330000000\n")
    check_budget_fits(replay_config({"replay": {"max_bytes": "199MB"}}))
    tables = {name: {"max_bytes": "101MB"} for name in "ab"}
    with pytest.raises(ConfigError, match=r"has 330 MB\. .* replay\.max_bytes below 200 MB"):
        check_budget_fits(replay_config({"replay": {"tables": tables}}))


@pytest.mark.parametrize(
    ("files", "is_limited"),
    [
        ({"cpu.max": "50000 100000"}, True),
        ({"cpu.max": "max 100000"}, False),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, False),
    ],
)
def test_threads_follow_the_containers_quota(files, is_limited, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(64))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert machine.usable_cores() == (1 if is_limited else 64)


def test_holes_in_the_heap_are_given_back_once_they_add_up():
    trimmer = machine.HeapTrimmer()
    trimmer.after_work()
    blocks = [b"x" * 100_000 + bytes([number % 256]) for number in range(3000)]
    blocks = blocks[::-20]  # those that stay keep the heap from shrinking by itself
    with_holes = machine.resident_bytes()
    trimmer.after_work()
    assert machine.resident_bytes() < with_holes - 200e6
