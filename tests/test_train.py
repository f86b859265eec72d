"""Whole runs: that they learn, what they leave behind, and every way in which they end."""

import json
import os
import pty
import signal
import subprocess
import time

import pytest
import safetensors.torch
from support import HEADRACE, free_port, is_balanced, read_json_lines, wait_until

from headrace.policy.networks import make_policy
from headrace.policy.spec import RunSpec

NOISE = (
    *("--env", "toy_envs:Noise-v0", "--out", "run", "--set", "network.type=mlp"),
    *("--set", "actor.envs=4", "--set", "ppo.batch_steps=256"),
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
    checkpoint = folder / summary_of(folder)["checkpoint"]
    state = json.loads((checkpoint / "state.json").read_text())
    spec = RunSpec(**state["spec"])
    weights = safetensors.torch.load_file(checkpoint / "policy.safetensors")
    make_policy(spec.network, spec.spaces).load_state_dict(weights)
    assert all(tensor.isfinite().all() for tensor in weights.values())
    assert (state["format"], state["counters"]["steps"]) == (1, summary_of(folder)["steps"])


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
    assert b"mean_return" in events.read_bytes()
    assert_saved(folder)

    again = headrace("train", "cartpole", "--out", "run")
    assert again.wait() == 2
    assert "already holds a run" in again.output
    assert summary_of(folder) == summary


def test_procgen_trains_to_its_step_limit_with_a_live_display(tmp_path, folder):
    flags = ["--steps", "512", "--set", "ppo.batch_steps=256", "--set", "actor.envs=8"]
    screen, terminal = pty.openpty()
    status = subprocess.run(
        [*HEADRACE, "train", "starpilot-mini", "--out", folder, *flags],
        stdout=terminal,
        stderr=terminal,
        cwd=tmp_path,
        env=os.environ | {"TERM": "xterm"},
        timeout=100,
    ).returncode
    os.close(terminal)
    with os.fdopen(screen, "rb", buffering=0) as reading:
        shown = b""
        while b"Saved" not in shown:
            shown += reading.read(65536)
    assert status == 0
    assert "━" in shown.decode()
    assert b"reached the limit of 512 steps" in shown
    assert b"Gym has been unmaintained" not in shown
    assert summary_of(folder)["steps"] == 512


@pytest.mark.parametrize(
    ("how", "status", "reason"), [(signal.SIGINT, 130, "Ctrl-C"), (signal.SIGTERM, 0, "SIGTERM")]
)
def test_a_signal_saves_and_ends_the_run_with_every_queue_full(
    training, folder, how, status, reason
):
    run = training("--actors", "2")
    run.roles["learner"][0].suspend()
    time.sleep(1)
    os.killpg(run.process.pid, how)  # as a terminal sends it
    assert run.wait(10) == status
    assert f"Run ended: {reason}." in run.output
    assert "Traceback" not in run.output
    assert not run.leftovers()
    assert summary_of(folder)["reason"] == reason
    assert_saved(folder)


def test_ctrl_c_during_start_up_is_quiet(headrace):
    run = headrace("train", *NOISE)
    wait_until(lambda: len(run.process.children()) == 3)
    children = run.process.children()
    assert run.stop(signal.SIGINT) == 130
    assert "Run ended: Ctrl-C" in run.output
    assert "Traceback" not in run.output
    assert not any(child.is_running() for child in children)


def test_an_environment_that_hangs_does_not_hold_up_the_end(training, folder):
    run = training("--set", "env.args.trouble=hang")
    run.expect("hanging now")
    assert run.stop() == 0
    assert not run.leftovers()
    assert_saved(folder)


def test_children_save_and_leave_when_the_launcher_is_killed(training, folder):
    run = training()
    run.stop(signal.SIGKILL)
    wait_until(lambda: not run.leftovers(), 10)
    assert summary_of(folder)["reason"] == "the launcher was killed"
    assert_saved(folder)


def test_an_error_in_every_actor_is_shown_once(training, folder):
    run = training("--actors", "2", "--set", "env.args.trouble=raise")
    assert run.wait() == 1
    assert run.output.count("RuntimeError: the simulator caught fire") == 1
    assert run.output.count("Traceback") == 1
    assert not run.leftovers()
    assert_saved(folder)


@pytest.mark.parametrize("role", ["replay", "learner"])
def test_a_child_that_is_killed_fails_the_run(training, role):
    run = training()
    run.roles[role][0].kill()
    assert run.wait(10) == 1
    assert run.output.count("Error:") == 1
    assert f"Error: the {role}" in run.output
    assert "Traceback" not in run.output
    assert not run.leftovers()


def test_a_loss_that_is_not_finite_ends_the_run_with_the_last_good_weights(headrace, folder):
    run = headrace("train", *NOISE, "--set", "env.args.trouble=nan")
    assert run.wait() == 1
    assert "non-finite" in run.output
    assert_saved(folder)


def test_a_batch_that_can_never_fit_ends_the_run_with_the_setting_to_change(headrace):
    run = headrace("train", *NOISE, "--set", "replay.max_bytes=1MB")
    assert run.wait() == 1
    assert "A batch of 8 can never be drawn" in run.output
    assert "max_bytes = 1 MB" in run.output


def test_an_actor_outlives_its_server_and_learner_and_follows_the_next(headrace, serve, tmp_path):
    server = serve()
    actor = headrace("actor", "--replay", server.address)
    first = headrace("learner", "cartpole", "--replay", server.address, "--out", "first")
    wait_until(lambda: len(read_json_lines(tmp_path / "first/metrics.jsonl")) > 25, 60)
    assert first.stop() == server.stop() == 0
    serve(listen=server.address)
    flags = ("--replay", server.address, "--out", "second", "--steps", "3000")
    assert (headrace("learner", "cartpole", *flags).wait(), actor.wait(10)) == (0, 0)
    rows = read_json_lines(tmp_path / "second/metrics.jsonl")
    assert rows[0]["mean_return"] < 40 < summary_of(tmp_path / "first")["mean_return"]
    assert all(0 <= row["policy_lag"] < 3 for row in rows)


@pytest.mark.parametrize("policy", ["block", "drop-oldest"])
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
        assert table.used_steps <= table.max_steps == 512
        return table, [program.process.memory_info().rss for program in (actor, server)]

    (early, before), (late, after) = sizes_after(2), sizes_after(4)
    assert all(then - now < 8e6 for now, then in zip(before, after, strict=True))
    if policy == "block":
        assert (late.accepted, late.dropped) == (early.accepted, {})
    else:  # a leak of what was dropped would have shown
        assert (late.accepted - early.accepted) * 33 * 4800 > 16e6

    learner.process.resume()
    assert learner.stop() == actor.stop() == server.stop() == 0
    assert_saved(folder)
