"""The default size of a replay buffer, and the default stack of an Atari game."""

import asyncio
from types import SimpleNamespace

import pytest

from headrace.core import machine
from headrace.core.stopping import Stop
from headrace.envs.factory import find_spaces
from headrace.envs.procgen import PROCGEN_SPACES
from headrace.experiment.config import replay_config
from headrace.experiment.resolution import resolve
from headrace.experiment.sources import gather
from headrace.launch import sweep_runner

GB = 10**9
FRAME_BYTES = 64 * 64 * 3


def load(env, *assignments, resumed=None):
    """Every environment but CartPole has Procgen's spaces here, which spares building it."""
    inspect = find_spaces if env == "CartPole-v1" else lambda *_: PROCGEN_SPACES
    return resolve(gather(None, {"env.id": env}, assignments), resumed, inspect)[0]


def budget(*assignments, env="procgen:maze"):
    """It goes by way of the stored settings, from which the server reads it."""
    stored = load(env, "algorithm=dqn", *assignments).as_stored()
    return replay_config(stored).all_tables["default"].max_bytes


@pytest.fixture
def memory(monkeypatch):
    return lambda size: monkeypatch.setattr(machine, "usable_memory", lambda: size)


def test_a_buffer_holds_all_its_steps_if_a_quarter_of_the_memory_can(memory):
    memory(1000 * GB)
    assert 1.125 < budget() / (1_000_000 * FRAME_BYTES) < 1.2  # 8 steps have 9 frames
    assert budget("replay.max_steps=100000") == pytest.approx(budget() / 10, rel=0.01)
    assert budget("replay.tables.default.min_size=8") == budget()
    assert budget("network.memory=lstm") > 1.5 * 1_000_000 * FRAME_BYTES  # with the burn-in
    memory(16 * GB)
    assert budget() == budget("replay.max_steps=null") == 4 * GB
    assert budget("replay.max_bytes=80MB") == 80_000_000
    assert budget("algorithm=ppo") == 256_000_000
    assert budget(env="CartPole-v1") < 0.4 * GB


def test_the_runs_of_a_sweep_share_that_quarter(memory, monkeypatch, tmp_path):
    def start(arguments, assignments, variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        ended = SimpleNamespace(outcome="finished")
        return SimpleNamespace(exit_description="ended", failure=None, summary=ended)

    memory(16 * GB)
    monkeypatch.setattr(sweep_runner, "TrainCommand", start)
    asyncio.run(sweep_runner.Runner(tmp_path, {}, 8, Stop()).run({}, 1))
    assert budget() == GB / 2


def test_an_atari_game_has_four_frames_unless_it_was_given_or_stored_with_others(tmp_path):
    assert load("atari:pong").env.frame_stack == 4
    assert load("procgen:maze").env.frame_stack == 1
    single = load("atari:pong", "env.frame_stack=1")
    assert single.env.frame_stack == 1
    (tmp_path / "config.yaml").write_text(single.to_yaml())
    assert load("atari:pong", resumed=tmp_path).env.frame_stack == 1
