import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import act, is_gone, wait_until

from headrace.core.errors import HeadraceError
from headrace.core.stopping import Stopped

STEP, DRAWN, PID, TORCH = range(4)
FINE, TROUBLE, END = range(3)

ONE_TROUBLED_STEP = """
import sys, numpy
from headrace.core.spaces import EnvConfig
from headrace.envs.factory import make_envs
trouble, processes, seconds = sys.argv[1:]
settings = {"args": {"trouble": trouble}, "processes": processes, "timeout_seconds": seconds}
envs = make_envs(EnvConfig(id="toy_envs:Fragile-v0", **settings), None, count=1, seed=0)
envs.send("", envs.receive().rows[""].ids, {"action": numpy.array([1])})
print("failed:", tuple(envs.receive().failed))
"""


@pytest.fixture
def fragile(make):
    def fragile(trouble, count=1, blocker=None, **settings):
        args = {"trouble": trouble, "blocker": blocker}
        return make("toy_envs:Fragile-v0", count, args=args, **settings)

    return fragile


@pytest.fixture
def troubled_program(launch):
    return lambda *arguments: launch(sys.executable, "-c", ONE_TROUBLED_STEP, *arguments)


@pytest.mark.parametrize(
    ("trouble", "processes", "said"),
    [
        ("raise", 0, 'raise RuntimeError("the simulator caught fire")'),
        ("raise", 1, 'raise RuntimeError("the simulator caught fire")'),
        (SystemExit, 0, "SystemExit"),
        ("sleep", 0, "time.sleep(600)"),
        ("sleep", 1, "time.sleep(600)"),
        ("sleep in C", 0, "no answer in 0.4 s (env.timeout_seconds)"),
    ],
)
def test_a_failure_rebuilds_one_environment_and_is_shown_once(
    fragile, caplog, trouble, processes, said
):
    env = fragile(trouble, count=2, processes=processes, timeout_seconds=0.4)
    before = act(env, FINE, FINE).observations["observation"].copy()
    step = act(env, FINE, TROUBLE)
    assert step.failed == (1,)
    assert step.rewards.tolist() == [1, 0]
    assert (step.truncated.tolist(), step.terminated.any()) == ([False, True], False)
    assert not step.last_observations
    after = step.observations["observation"]
    assert after[:, STEP].tolist() == [2, 0]
    assert (after[:, DRAWN] == before[:, DRAWN]).tolist() == [True, False]

    assert act(env, TROUBLE, FINE).failed == (0,)
    [record] = caplog.records
    assert said in record.getMessage()


@pytest.mark.processes
def test_a_failure_has_the_same_key_in_every_process(fragile, caplog):
    for processes in (0, 1):
        act(fragile("raise", processes=processes), TROUBLE)
    here, there = caplog.records
    assert here.once == there.once


def test_a_failed_reset_keeps_the_end_of_the_episode_before_it(fragile):
    step = act(fragile("reset"), END)
    assert (step.failed, step.terminated[0], step.truncated[0]) == ((0,), True, False)
    assert (step.rewards[0], step.observations["observation"][0, STEP]) == (1, 0)


@pytest.mark.parametrize(
    ("trouble", "count", "said"),
    [("raise", 1, "RuntimeError: the simulator caught fire"), ("sleep", 64, "no answer in")],
)
def test_an_environment_that_always_fails_ends_the_run(fragile, trouble, count, said):
    env = fragile(trouble, count, timeout_seconds=0.2)
    with pytest.raises(HeadraceError, match=f"always fails.*{said}"):
        [act(env, *[TROUBLE] * count) for _ in range(5)]


@pytest.mark.parametrize("between", [[END], [FINE] * 100], ids=["an episode", "many steps"])
def test_an_environment_that_gets_somewhere_may_fail_for_ever(fragile, between):
    env = fragile("raise")
    assert sum(len(act(env, action).failed) for action in [*between, TROUBLE] * 12) == 12


@pytest.mark.parametrize(("trouble", "processes"), [("raise", 0), ("crash", 1)])
def test_an_environment_that_cannot_be_rebuilt_ends_the_run(fragile, tmp_path, trouble, processes):
    env = fragile(trouble, blocker=tmp_path / "blocker", processes=processes)
    (tmp_path / "blocker").touch()
    with pytest.raises(HeadraceError, match=r"always fails.*OSError: no licence is free"):
        act(env, TROUBLE)


@pytest.mark.parametrize("request_to_stop", [Stopped, KeyboardInterrupt])
def test_a_request_to_stop_is_not_a_failure(fragile, request_to_stop):
    with pytest.raises(request_to_stop):
        act(fragile(request_to_stop), TROUBLE)


def test_time_between_steps_is_not_a_hang_on_any_thread(fragile):
    def play():
        env = fragile("raise", timeout_seconds=0.4)
        act(env, FINE)
        time.sleep(0.8)
        return act(env, FINE).failed, act(env, TROUBLE).failed

    with ThreadPoolExecutor() as threads:
        elsewhere = threads.submit(play)
        assert play() == elsewhere.result() == ((), (0,))


def test_time_spent_suspended_within_a_step_is_not_a_hang(troubled_program):
    program = troubled_program("dawdle", 0, 0.6)
    program.expect("dawdling")
    program.process.suspend()
    time.sleep(1.2)
    program.process.resume()
    assert program.wait() == 0
    assert program.output == "dawdling\nfailed: ()\n"


def test_a_hang_that_cannot_be_interrupted_ends_the_process_with_its_stack(troubled_program):
    program = troubled_program("spin in C", 0, 0.1)
    assert program.wait(20) > 0
    assert "cannot be interrupted" in program.output
    assert 'toy_envs.py", line' in program.output


@pytest.mark.processes
def test_a_worker_that_cannot_be_interrupted_is_replaced(fragile, caplog):
    step = act(fragile("spin in C", count=2, processes=1, timeout_seconds=0.3), FINE, TROUBLE)
    assert step.failed == (0, 1)
    assert "hung for over 0.3 s" in caplog.text


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.processes
def test_a_lost_worker_is_replaced_with_all_its_environments(fragile, caplog, how):
    env = fragile("raise", count=3, processes=2, timeout_seconds=0.3)
    before = act(env, FINE, FINE, FINE).observations["observation"].copy()
    os.kill(int(before[0, PID]), how)
    os.kill(int(before[2, PID]), signal.SIGINT)
    step = act(env, FINE, FINE, FINE)
    assert (step.failed, step.truncated.tolist()) == ((0, 1), [True, True, False])
    assert len(step.observations["observation"]) == 1
    env.send("", np.array([2]), {"action": np.array([FINE])})
    after = env.receive().rows[""].observations["observation"]
    assert after[:, STEP].tolist() == [0, 0, 3]
    assert (after[:, DRAWN] == before[:, DRAWN]).tolist() == [False, False, True]
    assert not after[:, TORCH].any()
    assert (
        "was killed by SIGKILL" if how == signal.SIGKILL else "hung for over 0.3 s"
    ) in caplog.text


@pytest.mark.processes
def test_closing_does_not_wait_for_a_worker_that_is_stuck(fragile):
    env = fragile("raise", processes=1)
    worker = psutil.Process(int(env.first["observation"][0, PID]))
    family = [worker, *worker.children()]
    worker.suspend()
    started = time.monotonic()
    env.close()
    assert time.monotonic() - started < 5
    wait_until(lambda: all(map(is_gone, family)), 5)


def test_even_a_hung_worker_dies_with_its_actor(troubled_program, cleanup):
    program = troubled_program("spin in C", 1, 60)
    program.expect("spinning")
    family = program.process.children(recursive=True)
    cleanup.callback(lambda: [process.kill() for process in family if not is_gone(process)])
    program.process.kill()
    assert family
    wait_until(lambda: all(map(is_gone, family)), 5)
