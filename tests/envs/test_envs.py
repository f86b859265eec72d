import importlib.util
import re
import sys

import gymnasium
import numpy as np
import pytest
import support
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support import act
from toy_envs import Counting

from headrace.core.errors import ConfigError
from headrace.core.spaces import EnvConfig
from headrace.envs.factory import find_spaces
from headrace.envs.names import user_modules

needs_envpool = pytest.mark.skipif(
    not importlib.util.find_spec("envpool"), reason="EnvPool is installed from Python 3.12"
)


def transitions(env):
    found, observations = [], env.first["observation"].copy()
    for time in range(8):
        step = act(env, 3, 3, time % 4)
        last = (
            step.last_observations[2]["observation"].tolist()
            if 2 in step.last_observations
            else None
        )
        ending = last and ("terminated" if step.terminated[2] else "truncated", last)
        found.append((observations[2].tolist(), step.rewards[2], ending))
        observations = step.observations["observation"].copy()
    return found


COUNTED = [
    ([0, 0, 0], 1, None),
    ([0, 1, 0], 2, None),
    ([0, 2, 1], 3, ("terminated", [0, 3, 2])),
    ([1, 0, 0], 11, None),
    ([1, 1, 3], 12, None),
    ([1, 2, 0], 13, None),
    ([1, 3, 1], 14, None),
    ([1, 4, 2], 15, ("truncated", [1, 5, 3])),
]


@pytest.mark.parametrize("processes", [0, 2])
def test_the_step_that_ends_an_episode_starts_the_next(make, processes):
    assert transitions(make("toy_envs:Counting-v0", 3, processes=processes)) == COUNTED


def test_gymnasiums_own_vector_environment_steps_alike(make, cleanup):
    def counting(num_envs, mode):
        return SyncVectorEnv([Counting] * num_envs, autoreset_mode=mode)

    gymnasium.register("CountingMany-v0", vector_entry_point=counting)
    cleanup.callback(gymnasium.registry.pop, "CountingMany-v0")
    for mode in AutoresetMode:
        assert transitions(make("CountingMany-v0", 3, args={"mode": mode})) == COUNTED


@pytest.mark.processes
def test_neighbouring_seeds_share_no_episodes_and_processes_change_none(make):
    def starts(seed, processes=0):
        return make("CartPole-v1", 3, seed, processes=processes).first["observation"][:, 0]

    assert len({*starts(1), *starts(2)}) == 6
    assert starts(1).tolist() == starts(1, processes=2).tolist()


def test_wrappers_are_applied_innermost_first(make):
    wrappers = [{"type": "toy_envs:Scale", "args": args} for args in ({"plus": 2}, {"times": 10})]
    assert act(make("CartPole-v1", wrappers=wrappers), 0).rewards.tolist() == [30]


def test_the_modules_that_the_settings_name_are_listed():
    wrappers = [{"type": "gymnasium.wrappers:ClipReward"}]
    assert user_modules(EnvConfig(id="a.b:C-v0", wrappers=wrappers)) == {
        "a.b",
        "gymnasium.wrappers",
    }
    for env_id in ("ALE/Pong-v5", "atari:pong", "procgen:maze", "envpool:Pong-v5"):
        assert user_modules(EnvConfig(id=env_id)) == set()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"id": "cartpole-v1"}, "Unknown environment 'cartpole-v1'. Did you mean 'CartPole-v1'?"),
        ({"id": "procgn:maze"}, "Did you mean 'procgen'?"),
        ({"id": "atari:Pong"}, "Did you mean 'pong'?"),
        ({"id": "atari:pong", "args": {"frameskip": 0}}, "'env.args.frameskip'"),
        ({"args": {"gravity": 1}}, "unexpected keyword argument 'gravity'"),
        ({"args": {"gravity": 1}, "processes": 1}, "env.args"),
        ({"wrappers": [{"type": "toy_envs:Scal"}]}, "env.wrappers.0: toy_envs has no Wrapper"),
        ({"wrappers": [{"type": "toy_envs:Scale", "args": {"by": 1}}]}, "from env.wrappers.0"),
        ({"id": "procgen:maze", "wrappers": [{"type": "a:B"}]}, "no Gymnasium wrapper fits"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(settings, said):
    with pytest.raises(ConfigError, match=re.escape(said)) as error:
        find_spaces(EnvConfig(**{"id": "CartPole-v1"} | settings))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("env_id", "module", "extra"),
    [("atari:pong", "ale_py", "atari"), ("HalfCheetah-v5", "mujoco", "mujoco")],
)
def test_a_missing_extra_is_named_with_its_install_command(env_id, module, extra, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == module else find(n))
    with pytest.raises(ConfigError, match=rf"pip install .*\[{extra}\]"):
        find_spaces(EnvConfig(id=env_id))


def test_taxi_masks_the_moves_that_its_info_forbids(make):
    taxi = max(name for name in gymnasium.registry if name.startswith("Taxi-"))
    env, rules = make(taxi, args={"max_episode_steps": 3}), gymnasium.make(taxi).unwrapped
    for time in range(10):
        seen = act(env, time % 4).observations
        assert seen["mask"][0].tolist() == rules.action_mask(seen["observation"].item()).tolist()


def test_atari_gives_single_grey_frames_and_keeps_the_last_of_a_truncated_episode(make):
    env = make("atari:pong", args={"max_num_frames_per_episode": 120, "noop_max": 0})
    start = env.first["observation"].copy()
    assert (start.shape, start.dtype) == ((1, 84, 84, 1), np.uint8)
    steps = [act(env, 2) for _ in range(30)]
    [last] = [step for step in steps if step.truncated[0]]
    assert np.array_equal(last.observations["observation"], start)
    assert not np.array_equal(last.last_observations[0]["observation"], start[0])


def test_ale_ids_work_as_they_are(make):
    assert act(make("ALE/Pong-v5"), 0).observations["observation"].shape == (1, 210, 160, 3)


def test_mujoco_steps_and_leaves_no_file_behind(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = make("HalfCheetah-v5", 2)
    step = support.step(env, {"action": np.float32([[0] * 6, [9] * 6])})
    assert step.observations["observation"].shape == (2, 17)
    assert step.rewards.tolist() == pytest.approx([0, -0.6], abs=1.5)  # unclipped, it costs 48
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("env_id", "settings", "shape"),
    [
        ("CartPole-v1", {}, (400, 600, 3)),
        ("toy_envs:Noise-v0", {"processes": 1}, (40, 40, 3)),
        ("atari:pong", {}, (84, 84, 3)),
        pytest.param("envpool:CartPole-v1", {}, (400, 600, 3), marks=needs_envpool),
    ],
)
def test_every_back_end_gives_a_picture(make, env_id, settings, shape):
    env = make(env_id, rendering=True, **settings)
    picture = env.render()
    assert (picture.shape, picture.dtype) == (shape, np.uint8)
    assert picture.min() < picture.max()


def test_an_environment_with_nothing_to_show_is_refused_for_rendering(make):
    with pytest.raises(ConfigError, match="cannot be rendered"):
        make("toy_envs:Counting-v0", rendering=True)


def test_a_missing_pygame_is_named_with_its_install_command(make, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygame", None)
    with pytest.raises(ConfigError, match=r"needs pygame.*\[video\]"):
        make("CartPole-v1", rendering=True)


@needs_envpool
def test_envpool_keeps_the_final_observation_of_a_truncated_episode(make):
    env = make("envpool:CartPole-v1", 2, args={"max_episode_steps": 3})
    steps = [act(env, 1, 1) for _ in range(6)]
    assert [bool(step.truncated.all()) for step in steps] == [False, False, True] * 2
    assert all(step.rewards.tolist() == [1, 1] for step in steps)
    last, first = steps[2].last_observations[0], steps[2].observations
    velocity = 1
    assert last["observation"][velocity] > 0.4 > first["observation"][0, velocity]


@needs_envpool
def test_envpool_gives_masks_dicts_and_continuous_actions(make):
    assert make("envpool:Taxi-v3", 2).first["mask"].sum(axis=1).max() < 6
    env = make("envpool:CheetahRun-v1", 2)
    seen = support.step(env, {"action": np.ones((2, 6), np.float32)}).observations
    assert seen["observation.velocity"].shape == (2, 9)
