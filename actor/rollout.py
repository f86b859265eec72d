"""Steps environments with any policy, and records what happens as unrolls."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..agents.runner import PolicyRunner
from ..core.protocol import MAX_PRIORITY
from ..core.vitals import TimeSplit
from ..envs.vector import Array, Arrays, Step, VectorEnv
from .unroll import Recorder, Unroll

Rollout = Generator[tuple[Step, Unroll | None]]
"""Each step, and the unroll that it completes. Weights may change between two."""


def roll_out(env: VectorEnv, runner: PolicyRunner, recorder: Recorder, clock: TimeSplit) -> Rollout:
    first = env.reset()
    runner.observe(first, np.ones(len(next(iter(first.values()))), np.bool_))
    while True:
        clock.begin("inference")
        recorder.prepare(runner.observations, runner.state)
        actions, records = runner.act()
        clock.begin("environment")
        step = env.step(actions)
        clock.begin("other")
        if "value" in records:
            records["next_value"] = _bootstrap(runner, step, recorder.is_at_last_step)
        with np.errstate(all="ignore"):  # whatever the environment set. The learner checks values
            unroll = recorder.record(actions | records, runner.version, step)
        if unroll:
            _prioritize(unroll, runner)
        runner.observe(step.observations, step.terminated | step.truncated)
        yield step, unroll


def overlapped(rollouts: Sequence[Rollout]) -> Rollout:
    """Gives each a thread, so that one group's environments step while another's policy runs.

    A group stands still from when its step is yielded until the next is asked for, so its arrays
    are valid for as long as a single rollout's.
    """
    with ThreadPoolExecutor(len(rollouts), "rollout") as threads:
        stepping = deque((rollout, threads.submit(rollout.__next__)) for rollout in rollouts)
        while True:
            rollout, step = stepping.popleft()
            yield step.result()
            stepping.append((rollout, threads.submit(rollout.__next__)))


def _bootstrap(runner: PolicyRunner, step: Step, is_last: bool) -> Array:
    """Records the next value at truncations and at the unroll's end."""
    if not (is_last or step.final_observations):
        return np.zeros(len(step.rewards), np.float32)
    frames: Arrays = {name: array.copy() for name, array in step.observations.items()}
    for env, final in step.final_observations.items():
        for name, frame in final.items():
            frames[name][env] = frame
    return runner.look_ahead(frames)


def _prioritize(unroll: Unroll, runner: PolicyRunner) -> None:
    columns = unroll.fields | unroll.unsent
    records = {name: values for name, values in columns.items() if name not in runner.observations}
    if (priorities := runner.inference.priorities(records)) is not None:
        # The learner is the one to name non-finite data, so it must get to draw it.
        unroll.priorities = np.nan_to_num(priorities, nan=1, posinf=1).clip(max=MAX_PRIORITY)
