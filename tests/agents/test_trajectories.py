"""Observations, as a batch rebuilds them from the frames that were sent."""

import gymnasium
import numpy as np
import pytest
from rollouts import (
    CPU,
    as_batch,
    make_job,
    play,
)

from headrace.agents.factory import make_policy


@pytest.mark.parametrize("unroll", [1, 2, 4, 16])
def test_stacks_are_rebuilt_as_gymnasium_makes_them_from_frames_sent_once(unroll):
    settings = ("env.frame_stack=4", "actor.envs=1", f"actor.unroll={unroll}")
    job = make_job("toy_envs:Counting-v0", *settings)
    played = play(job.spec, make_policy(job.spec, CPU), 32 // unroll)
    trajectories, seen = played.trajectories, played.seen
    assert {len(trajectory["observation"]) for trajectory in trajectories} == {unroll + 4}
    env = gymnasium.wrappers.FrameStackObservation(gymnasium.make("Counting-v0"), 4)
    batch, expected, finals = as_batch(job.spec, trajectories), [env.reset()[0].flatten()], []
    for action in batch.actions["action"].flatten().tolist():
        stack, _, terminated, truncated, _ = env.step(action)
        finals += [stack.flatten()] * (terminated or truncated)
        expected.append((env.reset()[0] if terminated or truncated else stack).flatten())
    rebuilt = batch.observations(batch.all_steps())["observation"].flatten(0, 1)
    np.testing.assert_array_equal(rebuilt, expected[:-1])
    np.testing.assert_array_equal([step["observation"][0] for step in seen], expected[:-1])
    following = batch.next_observations(batch.all_steps())["observation"]
    np.testing.assert_array_equal(following[batch.terminated | batch.truncated], finals)
    goes_on = ~(batch.terminated | batch.truncated).flatten()
    np.testing.assert_array_equal(following.flatten(0, 1)[goes_on], np.array(expected[1:])[goes_on])
