"""Defaults that follow the number of copies, actors and agents."""

import json
import os
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from support import read_json_lines, wait_until

from headrace.agents.ppo.config import PpoConfig
from headrace.core.spaces import EnvConfig, Group, Spaces
from headrace.envs.describe import describe
from headrace.experiment.defaults import with_defaults
from headrace.experiment.resolution import resolve
from headrace.experiment.sources import gather


def load(*assignments, env="CartPole-v1", resumed=None):
    return resolve(gather(None, {"env.id": env}, assignments), resumed)[0]


def sizes(experiment):
    algorithm = experiment.algorithm
    return experiment.actor.unroll, algorithm.batch_steps, algorithm.minibatch_steps


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([], (32, 1024, 256)),
        (["algorithm=impala"], (32, 512, 256)),
        (["actor.count=2"], (32, 1024, 256)),
        (["actor.count=8"], (16, 2048, 256)),
        (["actor.envs=1024"], (16, 16384, 512)),
        (["actor={count: 64, envs: 16}"], (16, 16384, 512)),
        (["actor.envs=1024", "algorithm=impala"], (16, 16384, 512)),
        (["actor.envs=1024", "actor.unroll=24"], (24, 24576, 768)),
        (["actor.envs=1024", "network.memory=gru"], (32, 32768, 1024)),
        (["actor.envs=1024", "algorithm.minibatch_steps=4096"], (16, 16384, 4096)),
        (["actor.envs=1024", "algorithm.batch_steps=2048"], (32, 2048, 256)),
        (["actor.envs=1024", "learner.fixed_lag=1"], (16, 16384, 512)),
        (["actor.envs=1024", "algorithm=dqn"], (8, 1024, 256)),
    ],
)
def test_a_batch_takes_one_trajectory_from_each_of_many_copies(settings, expected):
    assert sizes(load(*settings)) == expected


def test_each_agent_of_a_crowded_game_counts_as_a_copy():
    own = describe(gymnasium.spaces.Box(0, 1, (4,)), gymnasium.spaces.Discrete(2), False)
    crowd = Group(agents=tuple(map(str, range(512))), spaces=own)
    spaces = Spaces(observations={}, actions={}, policies={"all": crowd})
    raw = {"env": EnvConfig(id="pettingzoo:crowd"), "algorithm": {"type": "ppo"}}
    settings = with_defaults(raw, PpoConfig, spaces, {})
    assert settings["actor"] == {"envs": 1, "unroll": 16}
    assert settings["algorithm"]["batch_steps"] == 512 * 16


def test_the_batch_grows_no_further_than_the_table_can_hold(caplog):
    settings = ("env.args.kind=pixels", "actor.envs=2048")
    roomy = load(*settings, env="toy_envs:Spaced-v0")
    assert roomy.algorithm.batch_steps == 2048 * roomy.actor.unroll
    assert not caplog.text
    tight = load(*settings, "replay.max_bytes=32MB", env="toy_envs:Spaced-v0")
    assert 16e6 < tight.algorithm.batch_steps * 3 * 40 * 44 < 28e6
    assert "replay.max_bytes has no room" in caplog.text


def test_a_resumed_run_keeps_the_sizes_that_it_began_with(tmp_path):
    began = load("actor={envs: 1024, unroll: 32}", "algorithm.batch_steps=1024")
    (tmp_path / "config.yaml").write_text(began.to_yaml())
    assert sizes(load("actor.envs=1024", resumed=tmp_path)) == (32, 1024, 256)


@pytest.mark.slow
def test_with_many_copies_the_data_is_about_one_update_old(headrace, tmp_path):
    flags = ("--set=actor.envs=256", "--set=algorithm.epochs=1", "--set=updates=8", "--out=run")
    assert headrace("train", "--env=CartPole-v1", *flags).wait() == 0
    rows = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert np.mean([row["policy_lag"] for row in rows]) < 1.5


@pytest.mark.slow
def test_a_quick_simulator_waits_for_the_learner_and_yields_its_core(headrace, tmp_path):
    shutil.copy(Path(__file__).parents[2] / "benchmarks/pendulums.py", tmp_path)
    sizes = ("--set=actor.envs=1024", "--set=algorithm.minibatch_steps=2048", "--steps=4e5")
    run = headrace("train", "--env=pendulums:Pendulums", *sizes, "--out=run")
    # The process that inspected the simulator goes on as the actor.
    wait_until(lambda: any(a.nice() > os.nice(0) for a in run.children().get("inspect", ())), 60)
    assert run.wait(120) == 0
    rows = read_json_lines(tmp_path / "run/metrics.jsonl")
    assert np.median([row["policy_lag"] for row in rows]) < 1.5


@pytest.mark.slow
def test_blocks_repeat_exactly_under_a_fixed_lag_with_two_ranks(headrace, tmp_path):
    flags = ("--set=actor.envs=256", "--set=learner.fixed_lag=1", "--set=updates=3", "--learners=2")
    policies = []
    for name in ("first", "second"):
        assert headrace("train", "--env=CartPole-v1", *flags, f"--out={name}").wait(120) == 0
        policies.append(max((tmp_path / name).glob("checkpoints/0*/policy*")).read_bytes())
    assert policies[0] == policies[1]


@pytest.mark.slow
def test_a_buffers_steps_are_counted_while_a_large_lot_goes_in(headrace, tmp_path):
    flags = ("--set=actor.envs=1024", "--set=algorithm=dqn", "--set=network.hidden=8", "--out=run")
    assert headrace("train", "--env=CartPole-v1", "--set=updates=40", *flags).wait() == 0
    rows = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert len({row["steps"] for row in rows}) > 4
