"""Behaviour cloning: its loss, and whole runs on datasets, what they train on, and how they end."""

import dataclasses
import json
import time
from collections import Counter

import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st
from minari_files import damage, write_dataset
from oracles import actor_critic, assert_follows, gradient_of
from rollouts import as_batch, make_job, make_model, play, scramble
from support import read_json_lines, wait_until

from headrace.agents.bc.config import BcConfig
from headrace.agents.fields import Piece
from headrace.agents.spec import DatasetSpec
from headrace.api import load_policy
from headrace.core.errors import ConfigError
from headrace.experiment.checks import check_startable
from headrace.experiment.resolution import resolve
from headrace.experiment.sources import gather
from headrace.offline.coverage import Coverage, split
from headrace.offline.plateau import Plateau
from headrace.runs.checkpoints import find_checkpoint
from headrace.runs.progress import Counters

SMALL = ("--set=algorithm={batch_steps: 256, epochs: 1}", "--set=actor.unroll=8")
TALLY = (
    "--out=run",
    "--set=dataset={path: data, epochs: 1}",
    "--set=algorithm=toy_parts:Tally",
    *SMALL,
)


def numbered_dataset(folder, count, env_id=None, scale=1.0):
    """Each step's reward is its number, and the action is the sign of the first observation."""
    random, episodes, first = np.random.default_rng(0), [], 1
    for length in random.integers(1, 60, count):
        observations = random.normal(scale=scale, size=(length + 1, 4)).astype(np.float32)
        is_last = np.arange(length) == length - 1
        episodes.append(
            {
                "observations": observations,
                "actions": (observations[:-1, 0] > 0).astype(np.int64),
                "rewards": first + np.arange(length, dtype=float),
                "terminations": is_last & bool(length % 2),
                "truncations": is_last & (not length % 2),
            }
        )
        first += length
    write_dataset(folder, Box(-np.inf, np.inf, (4,)), Discrete(2), episodes, env_id)
    return [episode["rewards"].astype(int).tolist() for episode in episodes]


def training_episodes(episodes):
    size = DatasetSpec(episodes=len(episodes), steps=1, held_out=round(len(episodes) / 20))
    return split(size)[0].tolist()


def tally(folder):
    return Counter(int(n) for path in folder.glob("tally-*") for n in path.read_text().split())


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def test_an_epoch_trains_on_each_step_once_and_skips_a_damaged_episode(headrace, tmp_path):
    episodes = numbered_dataset(tmp_path / "data", 101, scale=0.01)  # small units must do
    damaged, *whole = training_episodes(episodes)
    damage(tmp_path / "data", damaged)
    run = headrace("train", *TALLY, "--actors=2", "--learners=2", "--set=replay.max_steps=1024")
    assert run.wait(100) == 0, run.output
    expected = Counter(step for number in whole for step in episodes[number])
    assert tally(tmp_path) == expected
    assert all((tmp_path / f"tally-{rank}").read_text().strip() for rank in (0, 1))
    first_batch = list(map(int, (tmp_path / "tally-0").read_text().partition("\n")[0].split()))
    assert sum(bool(set(first_batch) & set(episode)) for episode in episodes) > 6
    assert f"Skipping the damaged episode {damaged}:" in run.output
    assert "Run ended: reached the end of the data." in run.output
    assert "Traceback" not in run.output
    summary = summary_of(tmp_path / "run")
    assert summary["steps"] == len(expected)
    assert summary["held_out_loss"] < 0.65  # chance is 0.69
    policy = load_policy(tmp_path / "run")
    observations = np.random.default_rng(1).normal(scale=0.01, size=(100, 4)).astype(np.float32)
    assert np.mean([policy.act(seen) == (seen[0] > 0) for seen in observations]) > 0.8


@pytest.mark.slow
def test_a_run_that_would_lose_much_of_its_data_fails_and_says_why(headrace, tmp_path):
    episodes = numbered_dataset(tmp_path / "data", 40)
    for number in training_episodes(episodes)[:6]:
        damage(tmp_path / "data", number)
    run = headrace("train", "--out=run", "--set=dataset=data")
    assert run.wait(60) == 1, run.output
    assert "Over 5% of the steps of data are in damaged episodes, such as episode" in run.output
    assert summary_of(tmp_path / "run")["outcome"] == "failed"


@pytest.mark.slow
def test_epochs_stay_exact_through_a_killed_feeder_and_a_resume(headrace, tmp_path):
    episodes = numbered_dataset(tmp_path / "data", 60)
    flags = ("--set=dataset.epochs=3", "--set=replay.max_steps=512")
    first = headrace("train", *TALLY, *flags, "--set=updates=16", "--actors=2")
    wait_until(lambda: read_json_lines(tmp_path / "run/metrics.jsonl") or first.process.poll(), 60)
    first.children()["feed"][0].kill()
    assert first.wait(60) == 0, first.output
    assert "Run ended: reached the limit of 16 updates." in first.output
    second = headrace("train", "--resume", "--out=run", "--set=updates=1e6")
    assert second.wait(60) == 0, second.output
    assert "Run ended: finished 3 epochs." in second.output
    assert tally(tmp_path) == {s: 3 for n in training_episodes(episodes) for s in episodes[n]}


@pytest.mark.slow
def test_a_run_at_its_limit_ends_its_blocked_feeders_and_can_start_ppo(headrace, tmp_path):
    numbered_dataset(tmp_path / "data", 60, "CartPole-v1")
    flags = ("--set=replay.max_steps=512", "--set=updates=10", "--set=network.hidden=24", *SMALL)
    flags += ("--set=network.normalize_observations=false",)  # so that PPO changes no tensor
    run = headrace(
        "train", "--out=run", "--set=dataset={path: data, epochs: 1000}", *flags, "--actors=2"
    )
    metrics = tmp_path / "run/metrics.jsonl"
    wait_until(lambda: read_json_lines(metrics) or run.process.poll(), 60)
    run.children()
    assert run.wait(60) == 0, run.output
    assert time.time() - metrics.stat().st_mtime < 10
    assert run.output.count("Run ended: reached the limit of 10 updates.") == 1
    assert "Traceback" not in run.output
    assert not run.leftovers()
    clone = find_checkpoint(tmp_path / "run", "last")
    assert clone.state.counters.updates == 10

    start = ("--set=start_from=run", "--set=algorithm.learning_rate=0", "--steps=1")
    ppo = headrace("train", "cartpole", "--out=ppo", *start)
    assert ppo.wait(60) == 0, ppo.output
    before, after = (
        safetensors.torch.load(checkpoint.tensors["policy"])
        for checkpoint in (clone, find_checkpoint(tmp_path / "ppo", "last"))
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    for changes, said in (
        (["network.hidden=64"], r"network\.hidden = 24"),
        (["env=Acrobot-v1"], "other spaces"),
        (["algorithm=dqn"], "cannot stand in"),
    ):
        experiment, spaces = resolve(gather("cartpole", {}, changes))
        with pytest.raises(ConfigError, match=said):
            check_startable(tmp_path / "run", experiment.spec(spaces))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("env=Acrobot-v1", "does not fit this run: 'observation'"),
        ("algorithm=ppo", "set algorithm.type to bc"),
        ("replay.on_full=drop-oldest", "must lose nothing"),
        ("replay.max_age_seconds=5", "does not apply with a dataset"),
        ("target_return=5", "gives no returns"),
        ("dataset.held_out=3", "leaves none to train on"),
        ("algorithm.learning_rate={start: 1, end: 0}", "with no dataset.epochs"),
        ("dataset.reward=r", "is for a table"),
        ("dataset.epoch=3", "Did you mean 'epochs'"),
        ("dataset=elsewhere", "dataset.path 'elsewhere'"),
    ],
)
def test_a_run_that_does_not_suit_its_dataset_is_refused(change, said, tmp_path):
    numbered_dataset(tmp_path / "data", 3)

    def start():
        experiment, spaces = resolve(gather(None, {"dataset": str(tmp_path / "data")}, [change]))
        experiment.spec(spaces)

    with pytest.raises(ConfigError, match=said):
        start()


def test_the_rate_is_cut_each_time_the_loss_stops_falling_and_then_training_ends():
    plateau = Plateau()
    losses = [2, 1, 0.995, 1.2, 0.9, 0.9, 0.899, 1] + [0.9] * 9
    stops = [number for number, loss in enumerate(losses[:-1]) if plateau.note(loss)]
    assert (stops, plateau.rate_factor, plateau.is_final) == ([7, 10, 13], 1 / 64, False)
    assert (plateau.note(losses[-1]), plateau.is_final, plateau.lowest) == (True, True, 0.899)


@pytest.mark.slow
def test_a_clone_from_a_table_has_its_controllers_actions_and_spread(headrace, tmp_path):
    random = np.random.default_rng(0)
    levels = random.uniform(100, 300, 4000)
    valves = levels / 4 + random.normal(0, 2, len(levels))
    rows = (
        f"{level};{valve}".replace(".", ",") for level, valve in zip(levels, valves, strict=True)
    )
    (tmp_path / "log.csv").write_text("\n".join(["Level;Valve", *rows]))
    run = headrace(
        "train", "--out=run", "--set=dataset={path: log.csv, observations: level, actions: valve}"
    )
    assert run.wait(100) == 0, run.output
    assert "Run ended: the held-out loss stopped falling." in run.output
    losses = [row["held_out_loss"] for row in read_json_lines(tmp_path / "run/metrics.jsonl")]
    assert summary_of(tmp_path / "run")["held_out_loss"] == min(filter(None, losses))
    policy = load_policy(tmp_path / "run")
    assert policy.act_batch([[120], [280]]).ravel() == pytest.approx([30, 70], abs=1)
    assert policy.act_batch([[200]] * 1000, greedy=False).std() == pytest.approx(2, rel=0.2)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=6), st.randoms())
def test_coverage_admits_each_piece_once_however_often_it_comes(sizes, random):
    pieces = [Piece(o, place, size, 1) for o, size in enumerate(sizes) for place in range(size)]
    arrivals = pieces + random.choices(pieces, k=5)
    random.shuffle(arrivals)
    coverage, admitted = Coverage(), []
    for start in range(0, len(arrivals), 3):
        batch = arrivals[start : start + 3]
        new = [p for p, is_new in zip(batch, coverage.are_new(batch), strict=True) if is_new]
        coverage.add(new)
        admitted += new
        lacking = {piece.order for piece in pieces if piece not in admitted}
        assert set(coverage.missing(len(sizes))) == lacking
    assert sorted(admitted) == pieces
    assert not coverage.partial


def test_the_loss_is_the_negative_log_likelihood_of_the_steps_that_are_not_padding():
    job = make_job(
        "CartPole-v1", "actor={envs: 4, unroll: 8}", "network.normalize_observations=false"
    )
    sizes = {"batch_steps": 32, "minibatch_steps": 32, "max_gradient_norm": 1e9}
    model = make_model(dataclasses.replace(job, algorithm=BcConfig(type="bc", **sizes)))
    scramble(model.policy, 1)
    trajectories = play(job.spec, model.policy, 1).trajectories
    lengths = [8, 3, 0, 5]
    pi, _ = actor_critic(model.policy)
    log_likelihoods = [
        pi(torch.tensor(each["observation"][time])).log_prob(torch.tensor(each["action"][time]))
        for each, length in zip(trajectories, lengths, strict=True)
        for time in range(length)
    ]
    loss = -torch.stack(log_likelihoods).mean()
    expected = gradient_of(loss, model.optimizations["main"].weights)
    batch = as_batch(job.spec, trajectories)
    batch.real = torch.arange(8) < torch.tensor(lengths)[:, None]
    assert model.update(batch, [4], Counters())["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_follows(model.optimizations["main"], expected)
