"""Each built-in agent reaches a return with its defaults, each beside other features.

Chance earns 0.5. PPO solves CartPole in launch/test_train.py.
"""

import pytest
from support import read_json_lines

from headrace.core.stopping import Stop
from headrace.evaluation.episodes import Evaluation, evaluate

ALONE = "env=toy_envs:Cue-v0"
GAME = "env=pettingzoo:toy_games:Cues"
SMALL_BATCHES = "algorithm={batch_steps: 256, minibatch_steps: 64}"


def train(headrace, *settings):
    run = headrace("train", "--out=run", *(f"--set={setting}" for setting in settings))
    assert run.wait(100) == 0, run.output
    assert "Traceback" not in run.output
    return run


def score(folder):
    return evaluate(Evaluation(folder, "last", 32, 9, True, False, 0, None, {}), Stop())


@pytest.mark.parametrize(
    "settings",
    [
        ("algorithm=impala", ALONE, "actor.overlap=true"),
        ("algorithm=dqn", GAME, "actor.inference=central"),
        (
            "algorithm=sac",
            GAME,
            "env.args.continuous=true",
            "network.hidden=32",
            "replay.min_size=16",
        ),
    ],
    ids=lambda settings: settings[0],
)
def test_an_agent_reaches_a_return(headrace, tmp_path, settings):
    run = train(headrace, *settings, "target_return=0.9", "steps=40000")
    assert "reached the target return" in run.output
    assert score(tmp_path / "run")["mean_return"] == 1


@pytest.mark.slow
def test_ppg_learns_and_each_of_two_policies_has_its_auxiliary_phases(headrace, tmp_path):
    settings = ("actor={envs: 16, unroll: 16}", "env.processes=2", "algorithm.phase_updates=4")
    train(headrace, "algorithm=ppg", GAME, SMALL_BATCHES, "updates=32", *settings)
    assert score(tmp_path / "run")["policies"] == {"a": 1, "b": 1}
    rows = read_json_lines(tmp_path / "run/metrics.jsonl")
    for policy in "ab":
        own = [f"auxiliary_kl/{policy}" in row for row in rows if f"entropy/{policy}" in row]
        assert len(own) >= 12
        assert own == [number % 4 == 3 for number in range(len(own))]


@pytest.mark.slow
def test_a_game_of_3000_agents_learns_from_fresh_data(headrace, tmp_path):
    train(headrace, GAME, "env.args={agents: 3000, kinds: 1}", "updates=4")
    rows = read_json_lines(tmp_path / "run/metrics.jsonl")
    assert max(row["policy_lag"] for row in rows) < 3
    assert rows[-1]["mean_return"] > rows[0]["mean_return"]
