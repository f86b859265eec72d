"""A stop keeps the work, on a slow disk too, and says so if it cannot."""

import sys
import time

import pytest
from support import read_json_lines, wait_until

from headrace.runs.checkpoints import find_checkpoint
from headrace.runs.folder import checkpoints_in

SLOW_DISK = """
import os, pathlib, time
sync = os.fsync

def slow_sync(descriptor):
    while pathlib.Path("slow").exists():
        time.sleep(0.05)
    sync(descriptor)

os.fsync = slow_sync
"""
SAVER = """
import sys, time
from headrace.core import stopping
stopping.STALLED_SECONDS = 1.0
stop = stopping.Stop()
stop.enforce(0.3)
with stopping.saving("the thing"):
    stop.request("a test")
    for _ in range(20):
        time.sleep(0.1)
        if sys.argv[1] == "moves":
            stopping.note_progress()
"""
DQN = ("--env=CartPole-v1", "--set=algorithm=dqn", "--set=network.hidden=8", "--out=run")


@pytest.fixture
def on_a_slow_disk(headrace, tmp_path):
    """A run that has trained a little. Its syncs last until the file `slow` is removed."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(SLOW_DISK)
    run = headrace("train", "--env=CartPole-v1", "--out=run", PYTHONPATH=str(tmp_path / "site"))
    wait_until(lambda: read_json_lines(tmp_path / "run/metrics.jsonl"), 60)
    run.children()
    (tmp_path / "slow").touch()
    return run


@pytest.mark.slow
def test_a_stop_waits_for_a_slow_checkpoint_through_duplicate_signals(on_a_slow_disk, tmp_path):
    run = on_a_slow_disk
    (learner,) = run.children()["learner"]
    for _ in range(2):  # as `timeout` does
        run.process.terminate()
        time.sleep(0.05)
    run.expect("Waiting for the checkpoint")
    learner.terminate()  # as a job scheduler does
    time.sleep(8)  # longer than a process has that is not saving
    (tmp_path / "slow").unlink()
    assert run.wait() == 0, run.output
    last = read_json_lines(tmp_path / "run/metrics.jsonl")[-1]
    assert find_checkpoint(tmp_path / "run", "last").state.counters.updates == last["updates"]


def test_a_second_signal_gives_a_slow_checkpoint_up_and_says_so(on_a_slow_disk):
    run = on_a_slow_disk
    run.process.terminate()
    run.expect("A second Ctrl-C or SIGTERM gives it up.")
    assert run.stop() == 1
    assert "was killed on a second signal, without the checkpoint run/checkpoints/" in run.output
    assert not run.leftovers()


@pytest.mark.parametrize(("save", "status"), [("moves", 0), ("stalls", 1)])
def test_a_save_is_waited_for_only_while_it_makes_progress(save, status, launch):
    saver = launch(sys.executable, "-c", SAVER, save)
    assert saver.wait() == status
    assert ("without the thing, which made no progress" in saver.output) == bool(status)


@pytest.mark.slow
def test_a_checkpoint_comes_with_its_buffer_and_a_lost_one_is_told_of(headrace, tmp_path):
    folder = tmp_path / "run"
    run = headrace("train", *DQN, "--set=checkpoint.every_updates=20")
    wait_until(lambda: checkpoints_in(folder), 60)
    run.destroy()
    snapshots = list(folder.glob("snapshots/*.snapshot"))
    assert snapshots

    for path in snapshots:
        path.unlink()
    again = headrace("train", "--resume", "--out=run", "--set=checkpoint.every_updates=null")
    again.expect("The replay buffer that goes with this checkpoint is gone")
    assert "buffer" in [row["kind"] for row in read_json_lines(folder / "warnings.jsonl")]

    count = len(read_json_lines(folder / "metrics.jsonl"))
    wait_until(lambda: len(read_json_lines(folder / "metrics.jsonl")) > count + 200, 60)
    (folder / "snapshots/snapshot.partial").symlink_to("/dev/full")
    assert again.stop() == 1
    assert "Cannot write a snapshot in run/snapshots: No space left" in again.output
