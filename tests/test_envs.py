import importlib.util

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from toy_envs import Counting

from headrace.core.errors import ConfigError
from headrace.envs.gymnasium_env import adapt
from headrace.envs.registry import find_spaces, make_env

needs_envpool = pytest.mark.skipif(
    not importlib.util.find_spec("envpool"), reason="EnvPool is installed from Python 3.12"
)


def transitions(mode):
    def one(first_episode):
        env = Counting()
        env.episode = first_episode - 1
        return env

    env = adapt(SyncVectorEnv([lambda: one(0), lambda: one(1)], autoreset_mode=mode), seed=0)
    found, observations = [[], []], env.reset().copy()
    for time in range(8):
        step = env.step(np.array([time % 4, 3]))
        for i in range(2):
            final = step.final_observations.get(i)
            ending = "end" if step.terminated[i] else final.tolist() if step.truncated[i] else None
            found[i].append((observations[i].tolist(), step.rewards[i], ending))
        observations = step.observations.copy()
    return found


def test_a_counting_environment_gives_the_same_transitions_in_every_reset_mode():
    same_step = transitions(AutoresetMode.SAME_STEP)
    assert same_step[0] == [
        ([0, 0, 0], 1, None),
        ([0, 1, 0], 2, None),
        ([0, 2, 1], 3, "end"),
        ([1, 0, 0], 11, None),
        ([1, 1, 3], 12, None),
        ([1, 2, 0], 13, None),
        ([1, 3, 1], 14, None),
        ([1, 4, 2], 15, [1, 5, 3]),
    ]
    assert transitions(AutoresetMode.NEXT_STEP) == same_step
    assert transitions(AutoresetMode.DISABLED) == same_step


def test_channel_first_images_come_out_channels_last():
    env = make_env("toy_envs:Noise-v0", {}, count=2, seed=0)
    assert env.reset().shape == (2, 40, 40, 3) == (2, *env.spaces.observation_shape)


@pytest.mark.parametrize(
    ("env_id", "named"), [("Pendulum-v1", "actions are Box"), ("FrozenLake-v1", "are Discrete")]
)
def test_spaces_that_cannot_be_trained_are_refused_by_name(env_id, named):
    with pytest.raises(ConfigError, match=named):
        find_spaces(env_id, {})


def test_procgen_plays_other_levels_with_another_seed():
    first, again, other = (
        make_env("procgen:starpilot", {}, count=2, seed=seed).reset().copy() for seed in (1, 1, 99)
    )
    assert first.shape == (2, *find_spaces("procgen:starpilot", {}).observation_shape)
    assert first.dtype == np.uint8
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_procgen_starts_the_next_episode_in_the_step_that_ends_one():
    env = make_env("procgen:starpilot", {"num_levels": 1}, count=2, seed=0)
    start, lengths, age = env.reset()[0].copy(), [], 0
    while len(lengths) < 3:
        step, age = env.step(np.array([4, 5])), age + 1
        if step.terminated[0]:
            assert np.array_equal(step.observations[0], start)
            lengths, age = [*lengths, age], 0
    # The same level and actions: a reset that took a step of its own would lengthen later ones.
    assert lengths[0] == lengths[1] == lengths[2]


@pytest.mark.skipif(not importlib.util.find_spec("procgen"), reason="needs the procgen module")
def test_a_missing_system_library_is_named_with_its_install_command(monkeypatch):
    import cffi

    load = cffi.FFI.dlopen
    monkeypatch.setattr(cffi.FFI, "dlopen", lambda ffi, **_: load(ffi, "/absent/libGL.so.1"))
    with pytest.raises(ConfigError, match=r"libGL\.so\.1.*apt-get install libgl1"):
        make_env("procgen:starpilot", {}, count=1, seed=0)


@needs_envpool
def test_envpool_keeps_the_final_observation_of_a_truncated_episode():
    env = make_env("envpool:CartPole-v1", {"max_episode_steps": 3}, count=2, seed=0)
    env.reset()
    steps = [env.step(np.array([1, 1])) for _ in range(6)]
    assert [bool(step.truncated.all()) for step in steps] == [False, False, True] * 2
    assert all(step.rewards.tolist() == [1, 1] for step in steps)
    velocity = 1
    assert steps[2].final_observations[0][velocity] > 0.4 > steps[2].observations[0][velocity]
