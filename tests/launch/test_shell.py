"""Runs as a shell treats them: odd paths, closed or unread output, Ctrl-Z and other signals."""

import json
import os
import shlex
import signal

import pytest
from support import HEADRACE, free_port, is_gone, read_json_lines, wait_until

UNRULY = ("--env=unruly:Unruly-v0", "--set=actor.envs=2", "--set=algorithm.batch_steps=256")


def in_shell(launch, arguments, redirections, **variables):
    return launch(
        "sh", "-c", f"exec {shlex.join([*HEADRACE, *arguments])} {redirections}", **variables
    )


@pytest.mark.slow
def test_an_unruly_environment_with_unread_output_pauses_saves_and_ends(launch, tmp_path):
    folder = tmp_path / os.fsdecode(b"-a b?#%s:[1]\xff")
    (scratch := tmp_path / "what?#").mkdir()
    os.mkfifo(tmp_path / "pipe")
    habits = "--set=env.args.habits=[signals, wanders, forks, chatters]"
    arguments = ("train", *UNRULY, habits, f"--out={folder.name}", "--learners=2")
    run = in_shell(launch, arguments, "1<>pipe 2>&1 <&-", TMPDIR=str(scratch))

    def updates():
        assert run.process.poll() is None
        return len(read_json_lines(folder / "metrics.jsonl"))

    wait_until(lambda: updates() > 25, 90)  # by now it has printed 2 MB
    children = [child for role in run.children().values() for child in role]
    run.process.send_signal(signal.SIGTSTP)
    wait_until(lambda: {each.status() for each in (run.process, *children)} == {"stopped"})
    paused_at = updates()
    run.process.resume()
    wait_until(lambda: updates() > paused_at + 2)
    assert run.stop(signal.SIGUSR1) == 128 + signal.SIGUSR1
    wait_until(lambda: not run.leftovers(), 5)
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["reason"] == "SIGUSR1"
    assert "none is running" not in (summary["diagnosis"] or "")
    assert (folder / summary["checkpoint"]).exists()


def test_ctrl_c_ends_a_slow_build_and_leaves_nothing(headrace, tmp_path):
    run = headrace("train", *UNRULY, "--set=env.args.habits=[slow]", "--out=run")
    run.expect("building")
    builders = run.process.children(recursive=True)
    assert run.stop(signal.SIGINT) == 130
    wait_until(lambda: all(map(is_gone, builders)), 5)
    assert "Traceback" not in run.output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("closed", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_server_with_closed_streams_serves_and_exits_with_0(launch, connect, closed):
    address = f"127.0.0.1:{free_port()}"
    server = in_shell(launch, ("replay", "--listen", address), closed)
    assert connect(address).weights_version() == 0
    assert server.stop() == 0
