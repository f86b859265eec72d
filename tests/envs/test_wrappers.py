"""Wrappers: the run takes over normalisers, refuses other state, and knows the unwrapped return."""

import copy

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from minari_files import write_dataset
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper
from rollouts import make_job
from toy_games import Cues, Nim
from toy_simulators import Clock, Clocks
from unruly import Jitter, RunningMaximum

from headrace.core.errors import ConfigError
from headrace.core.objects import Objects, using
from headrace.core.spaces import EnvConfig
from headrace.envs.factory import find_spaces, make_envs
from headrace.envs.rows import random_actions

GIVEN = "python:make"


@pytest.fixture
def given(cleanup):
    """Makes a function the environment `GIVEN`, with no pickling."""

    def given(make):
        objects = Objects({GIVEN: b""})
        objects._loaded[GIVEN] = make
        cleanup.enter_context(using(objects))
        return EnvConfig(id=GIVEN)

    return given


def played(config, steps=12):
    """Returns the first row's observations and rewards, and the episodes, of random play."""
    envs = make_envs(config, None, 1, 0)
    seen, rewards, episodes = [], [], []
    for _ in range(steps):
        step = envs.receive()
        episodes += step.episodes
        for policy, (ids, observations, outcomes) in step.rows.items():
            spaces = envs.spaces.policies[policy].spaces if policy else envs.spaces
            rewards += outcomes.rewards[:1].tolist()
            if len(ids):
                seen.append(observations["observation"][0].tolist())
                envs.send(
                    policy, ids, random_actions(spaces, observations, np.random.default_rng(1))
                )
    envs.close()
    return seen, rewards, episodes


def clip(values):
    return np.clip(values, -10, 10)


def as_in_cleanrl():
    env = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(Clock(20)))
    env = wrappers.TransformObservation(env, clip, env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), clip)


def vector_normalizers(num_envs):
    env = SyncVectorEnv([lambda: Clock(20)] * num_envs)
    env = wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(env))
    return wrappers.vector.DictInfoToList(wrappers.vector.ClipReward(env, -10, 10))


def inside_a_vector_env(num_envs):
    return SyncVectorEnv([as_in_cleanrl] * num_envs)


@pytest.mark.parametrize("make", [as_in_cleanrl, vector_normalizers, inside_a_vector_env])
@pytest.mark.parametrize("algorithm", ["impala", "dqn"])
def test_the_run_normalises_in_place_of_gymnasiums_wrappers(given, make, algorithm):
    raw = played(given(lambda: Clock(20)), 30)
    seen, rewards, episodes = played(given(make), 30)
    assert (seen, rewards) == raw[:2]
    assert (episodes[0].total, episodes[0].unwrapped_total) == (raw[2][0].total,) * 2
    job = make_job(GIVEN, f"algorithm={algorithm}")
    assert job.spec.network.normalize_observations
    assert job.algorithm.normalize_rewards
    with pytest.raises(ConfigError, match="cannot be false"):
        make_job(GIVEN, "network.normalize_observations=false")


def test_a_clone_needs_no_normalised_rewards(given, tmp_path):
    episode = {
        "observations": np.zeros((2, 3), "f4"),
        "actions": np.zeros(1, int),
        "rewards": [0.0],
    }
    episode |= {"terminations": [True], "truncations": [False]}
    write_dataset(tmp_path, Box(-np.inf, np.inf, (3,)), Clock.action_space, [episode] * 20, None)
    given(as_in_cleanrl)
    job = make_job(GIVEN, f"dataset={tmp_path}", "algorithm.normalize_rewards=false")
    assert job.spec.network.normalize_observations


def pendulum():
    return gymnasium.make("Pendulum-v1")


@pytest.mark.parametrize(
    "make",
    [
        lambda: wrappers.NormalizeObservation(wrappers.ClipAction(pendulum())),
        lambda num_envs: wrappers.vector.ClipAction(SyncVectorEnv([pendulum])),
        lambda num_envs: SyncVectorEnv([lambda: wrappers.ClipAction(pendulum())]),
    ],
)
def test_clip_action_does_not_hide_the_bounds(given, make):
    layout = find_spaces(given(make)).action_layout
    assert (layout.low, layout.high) == ((-2,), (2,))


def test_frozen_and_unmanaged_normalisers_run_as_they_are_written(given):
    def frozen():
        env = wrappers.NormalizeObservation(Clock(20))
        env.obs_rms.mean[:], env.update_running_mean = 20, False
        return env

    assert find_spaces(given(frozen)).normalized == ()
    assert played(given(frozen))[0][0] == [0, -20, -20]
    unmanaged = given(as_in_cleanrl).model_copy(update={"manage_wrappers": False})
    assert find_spaces(unmanaged).normalized == ()
    assert np.abs(played(unmanaged)[0]).max() < 5


class Novelty(gymnasium.RewardWrapper):
    visits = 0

    def reward(self, reward):
        self.visits += 1
        return reward + 1 / self.visits


class OwnNoise(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.random = np.random.default_rng()

    def observation(self, observation):
        return observation + self.random.random()


class Drifting(gymnasium.vector.VectorRewardWrapper):
    mean = 0

    def rewards(self, rewards):
        self.mean += 0.1 * (rewards.mean() - self.mean)
        return rewards - self.mean


class Fading(BaseParallelWrapper):
    gain = 1.0

    def step(self, actions):
        self.gain *= 0.99
        seen, *rest = super().step(actions)
        return {agent: own * self.gain for agent, own in seen.items()}, *rest


class Forgetful(BaseWrapper):
    looks = 0

    def observe(self, agent):
        self.looks += 1
        return min(super().observe(agent), 10 - self.looks // 9 % 10)


def cartpole():
    return gymnasium.make("CartPole-v1")


def normalized():
    return wrappers.NormalizeObservation(cartpole())


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: wrappers.FlattenObservation(RunningMaximum(cartpole())), "RunningMaximum gives"),
        (lambda: Novelty(cartpole()), "Novelty gives"),
        (lambda num_envs: Drifting(Clocks(num_envs)), "Drifting gives"),
        (lambda num_envs: SyncVectorEnv([lambda: Novelty(Clock())] * num_envs), "Novelty gives"),
        (lambda num_envs: AsyncVectorEnv([lambda: Novelty(Clock())]), "Novelty gives"),
        (lambda num_envs: AsyncVectorEnv([normalized]), "inside an AsyncVectorEnv"),
        (lambda: Fading(Cues()), "Fading gives"),
        (lambda: Forgetful(Nim()), "Forgetful gives"),
        (lambda: Jitter(normalized()), "Jitter changes the observations after NormalizeObs"),
        (
            lambda: wrappers.TransformReward(wrappers.NormalizeReward(cartpole()), np.tanh),
            "TransformReward changes the rewards after NormalizeReward",
        ),
    ],
)
def test_other_state_is_refused_by_name_with_the_way_out(given, make, said):
    with pytest.raises(ConfigError, match=rf"{said}.*env\.manage_wrappers"):
        find_spaces(given(make))
    assert find_spaces(given(make).model_copy(update={"manage_wrappers": False})).each


@pytest.mark.parametrize(
    "wrap",
    [
        Jitter,
        OwnNoise,
        wrappers.TimeAwareObservation,
        lambda env: wrappers.StickyAction(env, 0.5),
        lambda env: wrappers.MaxAndSkipObservation(env, 2),
        lambda env: wrappers.FrameStackObservation(wrappers.NormalizeObservation(env), 2),
        lambda env: wrappers.RecordEpisodeStatistics(wrappers.NormalizeReward(env)),
    ],
)
def test_noise_and_state_within_an_episode_are_not_refused(given, wrap):
    assert find_spaces(given(lambda: wrap(cartpole()))).observations


def test_copies_cannot_share_one_environment(given):
    only = Clock()
    with pytest.raises(ConfigError, match="the same object each time"):
        make_envs(given(lambda: wrappers.TimeLimit(only, 5)), None, 2, 0)


class Doubled(BaseParallelWrapper):
    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, {agent: 2 * reward for agent, reward in rewards.items()}, *rest


@pytest.mark.parametrize(
    "make",
    [
        lambda: wrappers.TransformReward(Clock(), lambda reward: 2 * reward),
        lambda num_envs: wrappers.vector.TransformReward(Clocks(num_envs), lambda r: 2 * r),
        lambda num_envs: SyncVectorEnv(
            [lambda: wrappers.TransformReward(Clock(), lambda r: 2 * r)]
        ),
        lambda: Doubled(Cues(agents=3)),
    ],
)
def test_each_episode_also_has_the_environments_own_return(given, make):
    episodes = played(given(make), 40)[2]
    assert len(episodes) > 2
    assert any(each.total for each in episodes)
    assert [each.total for each in episodes] == pytest.approx(
        [2 * each.unwrapped_total for each in episodes]
    )


def test_a_last_observation_that_no_wrapper_has_seen_is_not_used(given):
    class Shifted(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            seen, *rest = super().step(actions)
            return seen + 1, *rest

    def last_of(wrap):
        envs = make_envs(given(lambda num_envs: wrap(Clocks(num_envs))), None, 1, 0)
        envs.receive()
        for _ in range(2):
            envs.send("", np.arange(1), {"action": np.zeros(1, int)})
            last = copy.deepcopy(envs.receive().rows[""].outcomes.last_observations)
        envs.close()
        return last

    assert last_of(wrappers.vector.RecordEpisodeStatistics)[0]["observation"].tolist() == [0, 0, 2]
    assert last_of(Shifted) == {}
