"""Whole runs: that they learn, what they leave behind, and every way in which they end."""

import contextlib
import json
import os
import re
import signal
import time

import pytest
import safetensors.torch
from support import free_port, is_balanced, read_json_lines, wait_until
from tensorboardX.record_writer import RecordWriter

from headrace.runs.checkpoints import read_checkpoint
from headrace.runs.folder import checkpoints_in

NOISE = (
    *("--env", "toy_envs:Noise-v0", "--out", "run", "--set", "network.type=mlp"),
    *("--set", "actor.envs=4", "--set", "actor.unroll=32", "--set", "algorithm.batch_steps=256"),
)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def training(headrace, folder):
    """A run that has made its first update."""

    def start(*flags):
        run = headrace("train", *NOISE, *flags)
        wait_until(lambda: read_json_lines(folder / "metrics.jsonl") or run.process.poll(), 60)
        run.roles = run.children()
        return run

    return start


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def assert_saved(folder):
    checkpoint = read_checkpoint(folder / summary_of(folder)["checkpoint"])
    weights = safetensors.torch.load(checkpoint.tensors["policy"])
    assert all(tensor.isfinite().all() for tensor in weights.values())
    assert checkpoint.state.counters.steps == summary_of(folder)["steps"]


def test_cartpole_is_solved_and_leaves_a_whole_run_folder(headrace, folder):
    run = headrace("train", "cartpole", "--out", "run", "--seed", "1")
    assert run.wait(110) == 0, run.output
    assert "Run ended: reached the target return of 475." in run.output
    assert "steps/s  queue" in run.output
    assert "\x1b" not in run.output
    summary, rows = summary_of(folder), read_json_lines(folder / "metrics.jsonl")
    assert summary["mean_return"] >= 475
    assert summary["steps"] == 1024 * summary["updates"] == rows[-1]["steps"] == 1024 * len(rows)
    assert max(row["policy_lag"] for row in rows) < 5
    assert "CartPole-v1" in (folder / "config.yaml").read_text()
    (events,) = folder.glob("events.out.tfevents.*")
    with contextlib.closing(RecordWriter(str(folder / "first-record"))) as reference:
        reference.write(events.read_bytes()[12:][: events.read_bytes()[0]])
    assert events.read_bytes().startswith((folder / "first-record").read_bytes())
    assert events.read_bytes().count(b"\x0bmean_return") == len(rows)
    assert_saved(folder)


@pytest.mark.parametrize(
    ("how", "status", "reason", "trouble"),
    [(signal.SIGINT, 130, "Ctrl-C", "null"), (signal.SIGTERM, 0, "SIGTERM", "hang")],
)
def test_a_signal_saves_and_ends_a_run_whose_queues_are_full_or_whose_environment_hangs(
    training, folder, how, status, reason, trouble
):
    run = training(f"--set=env.args.trouble={trouble}")
    if trouble == "hang":
        run.expect("hanging now")
    else:
        run.roles["learner"][0].suspend()
        time.sleep(1)
    os.killpg(run.process.pid, how)  # as a terminal sends it
    assert run.wait(10) == status
    assert f"Run ended: {reason}." in run.output
    assert "Traceback" not in run.output
    assert not run.leftovers()
    assert summary_of(folder)["reason"] == reason
    assert_saved(folder)


@pytest.mark.slow
def test_a_deep_prefetch_and_rounded_weights_still_learn(headrace, folder):
    settings = ("learner={prefetch: 2, publish_bf16: true}", "target_return=100")
    run = headrace("train", "cartpole", "--out=run", *(f"--set={text}" for text in settings))
    assert run.wait(100) == 0, run.output
    assert summary_of(folder)["mean_return"] >= 100
    assert max(row["policy_lag"] for row in read_json_lines(folder / "metrics.jsonl")) < 5
    assert_saved(folder)


def test_ctrl_c_during_start_up_is_quiet(headrace):
    run = headrace("train", *NOISE)
    wait_until(lambda: len(run.process.children()) == 3)
    children = run.process.children()
    assert run.stop(signal.SIGINT) == 130
    assert "Run ended: Ctrl-C" in run.output
    assert "Traceback" not in run.output
    assert not any(child.is_running() for child in children)


@pytest.mark.slow
def test_paused_children_wake_save_and_leave_when_the_launcher_is_killed(training, folder):
    run = training()
    run.process.send_signal(signal.SIGTSTP)
    wait_until(lambda: run.process.status() == "stopped")
    run.stop(signal.SIGKILL)
    wait_until(lambda: not run.leftovers(), 10)
    assert summary_of(folder)["reason"] == "the launcher was killed"
    assert_saved(folder)


def wait_for_updates(folder, count):
    goal = len(read_json_lines(folder / "metrics.jsonl")) + count
    wait_until(lambda: len(read_json_lines(folder / "metrics.jsonl")) >= goal, 60)


@pytest.mark.slow
def test_environments_that_raise_are_rebuilt_with_one_traceback_and_dead_actors_replaced(
    training, folder
):
    run = training("--actors", "2", "--set", "env.args.trouble=raise")
    wait_for_updates(folder, 12)  # each environment fails after 200 steps
    run.roles["actor"][0].kill()
    run.roles["actor"][1].terminate()
    wait_for_updates(folder, 3)
    wait_until(lambda: run.output.count("Starting another.") == 2)
    wait_until(lambda: len(run.children()["actor"]) == 2)
    assert run.stop() == 0
    assert run.output.count("RuntimeError: the simulator caught fire") == 1
    assert run.output.count("Traceback") == 1
    assert not run.leftovers()


@pytest.mark.slow
def test_an_environment_that_always_fails_ends_the_run(headrace):
    run = headrace("train", "--env", "toy_envs:Broken-v0")
    assert run.wait() == 1
    assert "Error: the actor failed: toy_envs:Broken-v0 always fails" in run.output
    assert run.output.count("Traceback") == 1


@pytest.mark.slow
def test_actors_that_keep_crashing_end_the_run(headrace):
    run = headrace("train", "cartpole", "--set", "network=toy_parts:FailsInActors")
    assert run.wait() == 1
    assert "Error: the actors keep dying: the last of 3 exited with status 1" in run.output
    assert run.output.count("MemoryError: out of memory") == 1


@pytest.mark.slow
def test_a_run_that_finishes_waits_for_a_slow_disk(headrace, folder):
    run = headrace(
        "train", "cartpole", "--out=run", "--steps=1", "--set=algorithm=toy_parts:SlowToSave"
    )
    assert run.wait() == 0, run.output
    assert_saved(folder)


@pytest.mark.slow
def test_a_kill_during_a_save_loses_only_that_checkpoint_and_more_ranks_resume(
    training, headrace, folder
):
    run = training("--set=checkpoint={every_updates: 1, keep: 99}", "--set=network.hidden=128")
    (learner,), partial = run.roles["learner"], folder / "checkpoints/partial"
    wait_until(lambda: checkpoints_in(folder))
    while True:
        learner.suspend()
        wait_until(lambda: learner.status() == "stopped")
        if partial.exists():
            break
        learner.resume()
        time.sleep(0.003)
    whole = [read_checkpoint(path) for path in checkpoints_in(folder)]
    learner.kill()
    assert run.wait(10) == 1
    assert "Error: the learner was killed by SIGKILL" in run.output
    assert not run.leftovers()
    assert [saved.state.counters.updates - 1 for saved in whole] == [*range(len(whole))]

    steps = 256 * (len(whole) + 3)
    again = headrace("train", "--resume", "--out", "run", "--learners", "2", "--steps", steps)
    assert again.wait() == 0, again.output
    assert "half-written checkpoint run/checkpoints/partial" in again.output
    assert f"Resuming from run/checkpoints/{whole[-1].path.name}" in again.output
    rows = read_json_lines(folder / "metrics.jsonl")
    assert [row["steps"] for row in rows] == [*range(256, steps + 1, 256)]
    assert_saved(folder)


def test_a_replay_server_that_is_killed_fails_the_run(training, folder):
    run = training()
    run.roles["replay"][0].kill()
    assert run.wait(10) == 1
    assert run.output.count("Error:") == 1
    assert "Error: the replay" in run.output
    assert summary_of(folder)["reason"].startswith("failed: the replay server was killed")
    assert "Traceback" not in run.output
    assert not run.leftovers()


@pytest.mark.slow
def test_data_that_stays_non_finite_ends_the_run_with_the_field_and_the_actor(headrace, folder):
    run = headrace("train", *NOISE, "--set", "env.args.trouble=nan")
    assert run.wait() == 1
    assert re.search(
        r"Dropped a trajectory with a non-finite 'reward' from actor '.+:\d+'", run.output
    )
    assert "80 trajectories in a row were non-finite" in run.output
    assert_saved(folder)


@pytest.mark.slow
def test_a_batch_that_can_never_fit_ends_the_run_with_the_setting_to_change(headrace):
    run = headrace("train", *NOISE, "--set", "replay.max_bytes=1MB")
    assert run.wait() == 1
    assert "A batch of 8 can never be drawn" in run.output
    assert "max_bytes = 1 MB" in run.output


@pytest.mark.slow
def test_the_others_go_on_after_a_restart_of_the_server_and_then_of_the_learner(
    headrace, serve, folder
):
    server = serve()
    actor = headrace("actor", "--replay", server.address)
    flags = ("--replay", server.address, "--out", "run", "--set", "checkpoint.every_updates=5")
    first = headrace("learner", "cartpole", *flags, "--set", "target_return=null")
    wait_for_updates(folder, 3)
    server.stop(signal.SIGKILL)
    serve(listen=server.address)
    wait_for_updates(folder, 10)
    first.stop(signal.SIGKILL)
    steps = int(checkpoints_in(folder)[-1].name) + 5000
    second = headrace("learner", "--resume", *flags, "--steps", steps)
    assert (second.wait(), actor.wait(10)) == (0, 0)
    rows = read_json_lines(folder / "metrics.jsonl")
    assert rows[-1]["foreign_trajectories"] > 0
    assert all(0 <= row["policy_lag"] < row["updates"] for row in rows)
    assert_saved(folder)


@pytest.mark.parametrize("policy", [pytest.param("block", marks=pytest.mark.slow), "drop-oldest"])
def test_with_the_learner_stopped_memory_levels_off_and_the_ledger_balances(
    headrace, serve, connect, folder, policy
):
    """The parts run on their own here, and the server comes last."""
    address = f"127.0.0.1:{free_port()}"
    actor = headrace("actor", "--replay", address, "--allow-import", "toy_envs")
    learner = headrace("learner", *NOISE, HEADRACE_REPLAY=address)
    learner.expect("Training")
    server = serve("--on-full", policy, listen=address)
    wait_until(lambda: len(read_json_lines(folder / "metrics.jsonl")) >= 3, 60)
    learner.process.suspend()
    client = connect(server)

    def sizes_after(seconds):
        time.sleep(seconds)
        table = client.stats()["default"]
        assert is_balanced(table)
        assert table.used_steps <= table.max_steps == 256
        return table, [program.process.memory_info().rss for program in (actor, server)]

    early, before = sizes_after(2)
    if policy == "drop-oldest":  # until a leak of what was dropped would show
        wait_until(lambda: (sizes_after(0.2)[0].accepted - early.accepted) * 33 * 4800 > 16e6, 60)
    late, after = sizes_after(3 if policy == "block" else 0)
    assert all(then - now < 8e6 for now, then in zip(before, after, strict=True))
    if policy == "block":
        assert (late.accepted, late.dropped) == (early.accepted, {})

    learner.process.resume()
    assert learner.stop() == actor.stop() == server.stop() == 0
    assert_saved(folder)
