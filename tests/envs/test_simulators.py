"""Batched simulators: every autoreset mode and kind of array gives the same trajectories."""

import json

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from rollouts import make_job, make_model, play, scramble

from headrace.core.errors import ConfigError
from headrace.core.spaces import EnvConfig
from headrace.envs.conversion import Conversion
from headrace.envs.describe import describe
from headrace.envs.factory import make_envs

CLOCKS = "toy_simulators:Clocks-v0"
STYLES = {
    "same step": {},
    "ManiSkill's key": {"final": "final_observation"},
    "next step": {"mode": "NextStep"},
    "disabled": {"mode": "Disabled"},
    "undeclared, with last observations": {"declares": False},
}


def trajectories(args, *settings):
    """Returns each copy's first two trajectories, from a policy with a state and a frame stack."""
    job = make_job(
        CLOCKS,
        f"env.args={json.dumps(args)}",
        *("env.frame_stack=2", "network.memory=gru", "actor={envs: 3, unroll: 8}"),
        *("algorithm.correction=adaptive", *settings),
    )
    policy = make_model(job).policy
    scramble(policy, 0)
    by_copy = {copy: [] for copy in range(3)}
    for each in play(job.spec, policy, 4, keeps_tensors=True).trajectories:
        by_copy[int(each["observation"][0, 0])].append(each)
    return {copy: own[:2] for copy, own in by_copy.items()}


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("style", STYLES)
def test_each_style_records_whole_episodes_with_their_true_ends(style, device):
    reference = trajectories({})
    for copy, own in trajectories(STYLES[style] | {"device": device}).items():
        length = copy + 2
        steps = np.arange(16)
        joined = {k: np.concatenate([each[k] for each in own]) for k in own[0]}
        seen = np.concatenate([each["observation"][1:-1] for each in own])
        assert seen.tolist() == [[copy, step // length, step % length] for step in steps]
        assert joined["reward"].tolist() == (steps % length + 1 + joined["action"] / 2).tolist()
        is_last = steps % length == length - 1
        assert joined["terminated" if copy % 2 else "truncated"].tolist() == is_last.tolist()
        assert joined["final_observation"].tolist() == [
            [copy, episode, length] for episode in range(16 // length)
        ]
        for ours, theirs in zip(own, reference[copy], strict=True):
            for name in ("memory", "value", "next_value"):
                np.testing.assert_allclose(ours[name], theirs[name], atol=1e-5)


@pytest.mark.parametrize(
    "args",
    [
        {"final": None, "device": "cpu"},
        {"final": None, "declares": False},
        {"mode": "NextStep", "declares": False},
    ],
)
def test_without_a_last_observation_nothing_bootstraps_from_the_next_episode(args):
    for copy, own in trajectories(args).items():
        finals = np.concatenate([each["final_observation"] for each in own]).tolist()
        assert finals == [[copy, episode, copy + 1] for episode in range(len(finals))]
        assert all((each["reward"] >= 1).all() for each in own)  # no step was ignored


@pytest.mark.parametrize(("final", "time"), [(True, 2), (False, None)])
def test_a_single_environment_that_resets_itself_gives_its_own_last_observation(make, final, time):
    envs = make("toy_simulators:Restarting", args={"final": final})
    for _ in range(2):
        envs.send("", np.arange(1), {"action": np.zeros(1, int)})
        last = envs.receive().rows[""].outcomes.last_observations
    assert (last[0]["observation"][2] if last else None) == time


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("copies", [1, 2])
def test_episodes_have_their_own_length_return_and_tensors_from_info(style, copies, cleanup):
    config = EnvConfig(id=CLOCKS, args=STYLES[style] | {"device": "cpu"})
    envs = make_envs(config, None, copies, 0, keeps_tensors=True)
    cleanup.callback(envs.close)
    episodes = []
    for _ in range(12):
        step = envs.receive()
        episodes += step.episodes
        ids, observations, _ = step.rows[""]
        assert isinstance(observations["observation"], torch.Tensor)
        envs.send("", ids, {"action": np.zeros(len(ids), int)})
    expected = [(0, 3.0, 2, 0.0, 7.0), (1, 6.0, 3, 1.0, 7.0)][:copies]
    found = [(*each[:3], each.info["success"], each.info["log/speed"]) for each in episodes]
    assert set(found) == set(expected)
    assert len(found) >= 3 * copies


def test_unbounded_and_integer_boxes_get_actions_in_their_own_units():
    def convert(space, *values):
        conversion = Conversion(describe(Box(0, 1), space, False))
        return conversion.batched_actions({"action": np.float32([values])})[0]

    mixed = Box(np.float32([-np.inf, 2, -np.inf, 0]), np.float32([np.inf, np.inf, 1, 10]))
    assert convert(mixed, -30, -1, 7, 0.5).tolist() == [-30, 2, 1, 7.5]
    spread = np.linspace(-0.999, 0.999, 400)
    integers = convert(Box(-1, 2, (402,), np.int32), -9, 9, *spread)
    assert integers.dtype == np.int32
    assert np.bincount(integers + 1).tolist() == [101, 100, 100, 101]


def test_a_simulator_decides_its_copies_and_off_policy_agents_get_bounds():
    spec = make_job("toy_simulators:Lab-v0").spec
    assert (spec.actor.envs, spec.spaces.action_layout.high) == (24, (None,))
    spec = make_job("toy_simulators:Lab-v0", "algorithm=sac", "env.processes=2").spec
    assert (spec.actor.envs, spec.spaces.action_layout.high) == (48, (5,))
    with pytest.raises(ConfigError, match=r"builds 24 copies.*Set actor\.envs to 24"):
        make_job("toy_simulators:Lab-v0", "actor.envs=8")


@pytest.mark.slow
def test_a_simulator_is_built_once_for_training_and_learns_beyond_unit_actions(headrace, tmp_path):
    builds = tmp_path / "builds"
    flags = ("--env=toy_simulators:Lab-v0", f"--set=env.args.builds={builds}", "--steps=25000")
    run = headrace("train", *flags, "--out=run")
    assert run.wait(100) == 0, run.output
    assert len(builds.read_text().split()) == 1
    played = headrace("eval", "run", "--json", "--episodes=50")
    assert played.wait(60) == 0, played.output
    result = json.loads(played.output.splitlines()[-1])
    assert (result["episodes"], len(builds.read_text().split())) == (50, 2)
    assert result["mean_return"] > -1  # actions within -1 and 1 could not beat -1.25
