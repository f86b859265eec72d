"""Lives and scores in Atari games."""

import importlib.util

import numpy as np
import pytest
from rollouts import CPU, make_job, play
from support import act

from headrace.agents.factory import make_policy
from headrace.core.errors import ConfigError

needs_envpool = pytest.mark.skipif(not importlib.util.find_spec("envpool"), reason="needs EnvPool")
BRICKS = np.s_[22:38, 5:79]


@pytest.mark.parametrize(
    ("env_id", "args"),
    [
        ("atari:breakout", {}),
        pytest.param("envpool:Breakout-v5", {"stack_num": 1}, marks=needs_envpool),
    ],
)
def test_breakouts_bricks_stay_across_a_lost_life(make, env_id, args):
    env = make(env_id, args={"episodic_life": True, **args})
    whole_wall = before = env.first["observation"][0][BRICKS].copy()
    random, lives_lost, losses_with_holes = np.random.default_rng(0), 0, 0
    while not losses_with_holes:
        lives_lost = 0
        while not (step := act(env, random.integers(4))).is_game_over[0]:
            wall = step.observations["observation"][0][BRICKS].copy()
            if step.terminated[0]:
                assert np.array_equal(wall, before)
                lives_lost += 1
                losses_with_holes += not np.array_equal(wall, whole_wall)
            before = wall
        assert lives_lost == 4
        assert np.array_equal(step.observations["observation"][0][BRICKS], whole_wall)


def test_reported_returns_are_raw_scores_of_whole_games():
    def played(rules):
        job = make_job(
            "atari:space_invaders",
            f"env.args={{episodic_life: {rules}, reward_clipping: {rules}, img_height: 16}}",
            *("network=mlp", "actor={envs: 1, unroll: 768}", "algorithm.batch_steps=768"),
            "env.frame_stack=1",
        )
        return play(job.spec, make_policy(job.spec, CPU), 1).trajectories[0]

    plain, with_rules = played(False), played(True)
    assert with_rules["episode_return"].tolist() == plain["episode_return"].tolist() != []
    assert with_rules["terminated"].sum() >= 3 * plain["terminated"].sum()
    assert np.array_equal(with_rules["reward"], np.sign(plain["reward"]))
    assert plain["reward"].max() > 1


@pytest.mark.parametrize("game", ["combat", "joust", "maze_craze", "warlords"])
def test_a_game_that_would_end_the_process_is_refused(make, game):
    with pytest.raises(ConfigError, match="a game for two players"):
        make(f"atari:{game}")
