import contextlib
import importlib.util
import re
import struct

import numpy as np
import pytest
from support import act

from headrace.core.errors import ConfigError
from headrace.core.spaces import EnvConfig
from headrace.envs.factory import find_spaces
from headrace.envs.names import PROCGEN_GAMES
from headrace.envs.procgen import held_out, time_limit


def procgen(game="maze", **args):
    return EnvConfig(id=f"procgen:{game}", args=args)


def first_frame(env):
    return env.first["observation"].copy()


@pytest.mark.slow
def test_every_game_runs_in_every_mode_that_is_let_through(make):
    played = []
    for game in PROCGEN_GAMES:
        for mode in ("easy", "hard", "extreme", "memory", "exploration"):
            config = procgen(game, distribution_mode=mode)
            try:
                spaces = find_spaces(config)
            except ConfigError:
                continue
            env = make(config)
            assert env.spaces == spaces
            assert first_frame(env).any()
            assert act(env, 4).observations["observation"].shape == (1, 64, 64, 3)
            env.close()
            played.append(mode)
    assert len(played) == 16 + 16 + 4 + 6 + 8


@pytest.mark.parametrize(
    "option",
    [
        {"use_backgrounds": False},
        {"restrict_themes": True},
        {"use_monochrome_assets": True},
        {"use_generated_assets": True},
        {"center_agent": False},
        {"paint_vel_info": True},
        {"start_level": 7},
    ],
    ids=str,
)
def test_an_option_changes_what_is_seen(make, option):
    level = {"distribution_mode": "hard", "num_levels": 1}
    plain, changed = (make(procgen("coinrun", **level, **args)) for args in ({}, option))
    assert not np.array_equal(first_frame(plain), first_frame(changed))


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (procgen(distribution_mode="extreme"), "maze has easy, hard, memory, exploration."),
        (procgen(distribution_mode="exploration", num_levels=3), "one fixed level"),
        (procgen(start_level=2**31 - 1, num_levels=1), "may be at most"),
        (procgen(use_background=False), "Did you mean 'use_backgrounds'?"),
    ],
)
def test_options_that_would_abort_the_library_are_refused(config, said):
    with pytest.raises(ConfigError, match=re.escape(said)):
        find_spaces(config)


def test_another_seed_plays_other_levels(make):
    first, again, other = (first_frame(make(procgen(), 2, seed)) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_the_next_episode_starts_in_the_step_that_ends_one(make):
    env = make(procgen("starpilot", num_levels=1), count=2)
    start, lengths, age = first_frame(env)[0], [], 0
    while len(lengths) < 3:
        step, age = act(env, 4, 5), age + 1
        if step.terminated[0]:
            assert np.array_equal(step.observations["observation"][0], start)
            lengths, age = [*lengths, age], 0
    # The same level and actions: a reset that took a step of its own would lengthen later ones.
    assert lengths[0] == lengths[1] == lengths[2]


def test_held_out_levels_are_those_of_no_stage(make):
    stages = [procgen(num_levels=50, start_level=400), procgen(num_levels=200, center_agent=False)]
    config = held_out(stages)
    assert (config.args["start_level"], config.args["center_agent"]) == (450, False)
    assert config.args["num_levels"] > 10**9
    env = make(config, rendering=True)
    assert env.render().shape[2] == 3

    explored = held_out([procgen("coinrun", distribution_mode="exploration")]).args
    assert explored == {"distribution_mode": "hard", "start_level": 0, "num_levels": 1949448038}
    assert held_out([procgen(num_levels=1, use_sequential_levels=True)]).args["start_level"] > 10**7


@pytest.mark.parametrize(
    ("stage", "said"), [(procgen(), "trains on all"), (EnvConfig(id="A-v0"), "Only Procgen")]
)
def test_some_runs_hold_no_levels_out(stage, said):
    with pytest.raises(ConfigError, match=said):
        held_out([stage, procgen(num_levels=5)])


@pytest.mark.skipif(not importlib.util.find_spec("procgen"), reason="needs the procgen module")
def test_a_missing_system_library_is_named_with_its_install_command(make, monkeypatch):
    import cffi

    load = cffi.FFI.dlopen
    monkeypatch.setattr(cffi.FFI, "dlopen", lambda ffi, **_: load(ffi, "/absent/libGL.so.1"))
    monkeypatch.setattr("ctypes.util.find_library", lambda name: None if name == "GL" else name)
    with pytest.raises(ConfigError, match=r"libGL.*apt-get install libgl1"):
        make(procgen())


STAND_STILL = 4


@pytest.mark.parametrize(("game", "limit"), [("maze", 500), ("heist", 1000)])
def test_a_time_out_is_a_truncation(make, game, limit):
    env = make(procgen(game))
    for _ in range(2 if limit < 1000 else 1):
        steps = [act(env, STAND_STILL) for _ in range(limit)]
        assert [step.truncated[0] for step in steps] == [False] * (limit - 1) + [True]
        assert not any(step.terminated[0] for step in steps)
        assert not steps[-1].last_observations  # Procgen has already drawn the next level


@pytest.mark.skipif(not importlib.util.find_spec("procgen"), reason="EnvPool ends a won level")
def test_each_of_sequential_levels_has_its_own_time_limit(make):
    env = make(procgen(use_sequential_levels=True, num_levels=1, start_level=3))
    random = np.random.default_rng(0)
    while not (step := act(env, random.integers(9))).rewards[0]:
        pass
    assert not step.terminated[0]
    ends = [act(env, STAND_STILL).truncated[0] for _ in range(500)]
    assert ends == [False] * 499 + [True]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("procgen"), reason="needs the procgen module")
@pytest.mark.parametrize("game", PROCGEN_GAMES)
def test_the_time_limits_are_those_in_the_games_own_saved_states(make, game):
    for mode in ("easy", "hard", "extreme", "memory"):
        with contextlib.suppress(ConfigError):
            state = make(procgen(game, distribution_mode=mode))._env.get_state()[0]
            place = 0
            for numbers_before in (1, 18, 1):  # skip the game's name and two random generators
                place += 4 * numbers_before
                place += 4 + struct.unpack_from("i", state, place)[0]
            assert struct.unpack_from("5i", state, place)[-1] == time_limit(game, mode)
