"""Steps environments with any policy, and records what happens as unrolls."""

from collections.abc import Iterator

import numpy as np
import torch

from ..agents.runner import PolicyRunner
from ..core.limits import MAX_PRIORITY
from ..core.time_split import TimeSplit
from ..envs.vector import Array, Arrays, Step, VectorEnv
from .unroll import Recorder, Unroll


def roll_out(
    env: VectorEnv, runner: PolicyRunner, recorder: Recorder, clock: TimeSplit
) -> Iterator[tuple[Step, Unroll | None]]:
    """Yields each step, and the unroll that it completes. Weights may change between two."""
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
        clock.steps += len(step.rewards)
        yield step, unroll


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
    columns = {k: torch.from_numpy(v) for k, v in (unroll.fields | unroll.unsent).items()}
    if (priorities := runner.policy.priorities(columns)) is not None:
        # The learner is the one to name non-finite data, so it must get to draw it.
        unroll.priorities = priorities.nan_to_num(1, 1).double().clamp(max=MAX_PRIORITY).numpy()
