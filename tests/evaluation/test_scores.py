"""Which checkpoint counts as best, which one is shipped, and how episodes are counted."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from rollouts import CPU, make_job
from support import read_json_lines

from headrace.core.objects import Objects, using
from headrace.core.stopping import Stop
from headrace.evaluation.episodes import Evaluation, evaluate
from headrace.launch.display import describe_evaluation
from headrace.learner.model import Models, Snapshot
from headrace.learner.placement import Placement
from headrace.learner.ranks import Ranks
from headrace.learner.startup import restore
from headrace.runs.checkpoints import (
    Checkpoint,
    CheckpointState,
    find_checkpoint,
    path_for,
    prune,
    write_checkpoint,
)
from headrace.runs.folder import EVALUATIONS, append_score, checkpoints_by_steps
from headrace.runs.progress import EpisodeMeans

EVALUATED = "eval.every_steps=1"


class Tolls(gymnasium.Env):
    """Episodes last 1 or 9 steps. Each pays its number in this copy, and every fourth succeeds."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)
    open_copies = SimpleNamespace(now=0, most=0)

    def __init__(self, hard=False):
        self.episode = 0
        self.open_copies.now += 1
        self.open_copies.most = max(self.open_copies.most, self.open_copies.now)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode += 1
        self.left = self.np_random.choice([1, 9])
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.left -= 1
        info = {"always": 1} | ({"success": True} if self.episode % 4 == 0 else {})
        return np.zeros(1, np.float32), self.episode * (not self.left), not self.left, False, info

    def close(self):
        self.open_copies.now -= 1


@pytest.fixture(autouse=True)
def tolls(monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry, "Tolls-v0", gymnasium.envs.registration.EnvSpec("Tolls-v0", Tolls)
    )


def session(folder, scores, *settings, env="Tolls-v0", ratings=()):
    """Starts or resumes a run as a learner does, and saves a checkpoint for each evaluation."""
    job = make_job(env, *settings, folder=folder, resume=bool(checkpoints_by_steps(folder)))
    ranks = Ranks(Placement(), CPU, Stop(), 60)
    models = Models(job, ranks, CPU, Stop())
    restored = restore(job, models, ranks).counters
    tensors = {name: Snapshot(part).to_bytes() for name, part in models.state().items()}
    for index, score in enumerate(scores):
        updates = restored.updates + index + 1
        counters = replace(restored, steps=updates, updates=updates, recent_returns=[5.0])
        about = {"algorithm": job.algorithm.model_dump(mode="json"), "scoring": job.scoring}
        about["rating"] = ratings[index] if ratings else None
        state = CheckpointState(spec=job.spec, counters=counters, seconds=0, **about)
        write_checkpoint(Checkpoint(path_for(folder, updates), state, tensors))
        if score is not None:
            append_score(folder / EVALUATIONS, counters, {"mean_return": score})
    return restored


def chosen(folder, which):
    return find_checkpoint(folder, which).state.counters.steps


@pytest.mark.parametrize(
    ("change", "is_new_task", "keeps_returns"),
    [
        ("env.timeout_seconds=9", False, True),
        ("eval.episodes=3", False, True),
        ("env.args.hard=true", True, False),
        ("env.wrappers=[{type: 'gymnasium.wrappers:FlattenObservation'}]", True, False),
        ("eval.env_args.hard=true", True, True),
        ("eval.sample=true", True, True),
    ],
)
def test_a_resume_on_another_task_has_its_own_best(tmp_path, change, is_new_task, keeps_returns):
    session(tmp_path, [10, 3], EVALUATED)
    restored = session(tmp_path, [1, 2, 0, 0], EVALUATED, change)
    assert bool(restored.recent_returns) == keeps_returns
    assert chosen(tmp_path, "best") == (4 if is_new_task else 1)
    prune(tmp_path, keep=1)
    assert list(checkpoints_by_steps(tmp_path)) == ([1, 4, 6] if is_new_task else [1, 6])


def test_another_function_from_python_is_another_task(tmp_path):
    def given(code):
        objects = Objects({"python:lambda": code})
        objects._loaded["python:lambda"] = Tolls
        return using(objects)

    for code, score, best in ((b"easy", 10, 1), (b"easy", 5, 1), (b"hard", 0, 3)):
        with given(code):
            session(tmp_path, [score], EVALUATED, env="python:lambda")
        assert chosen(tmp_path, "best") == best


def test_the_default_checkpoint_is_the_one_that_evaluation_judged_best(tmp_path, caplog):
    session(tmp_path, [None, None])
    assert (chosen(tmp_path, "auto"), caplog.messages[-1:]) == (2, [])
    session(tmp_path, [9, 1, None], EVALUATED)
    assert chosen(tmp_path, "auto") == 3
    assert "000000000003, which evaluated best" in caplog.messages[-1]
    heir = make_job("Tolls-v0", f"start_from={tmp_path}")
    with caplog.at_level("INFO"):
        restore(
            heir, Models(heir, ranks := Ranks(Placement(), CPU, Stop(), 60), CPU, Stop()), ranks
        )
    assert caplog.messages[-1].endswith("000000000003.")
    session(tmp_path, [None])  # with no more evaluations, the old best would only grow stale
    assert chosen(tmp_path, "auto") == 6
    shutil.rmtree(path_for(tmp_path, 6))
    (path_for(tmp_path, 3) / "policy.safetensors").write_bytes(b"damaged")
    assert chosen(tmp_path, "auto") == 5


@pytest.mark.parametrize(("more", "expected"), [([], (3, 2)), (["eval.target_return=1"], (1, 1))])
def test_in_self_play_evaluation_decides_only_if_it_can_end_the_run(tmp_path, more, expected):
    nim = "pettingzoo:toy_games:Nim"
    session(tmp_path, [1, 0.9, 0.8], EVALUATED, *more, env=nim, ratings=[0, 200, 100])
    assert (chosen(tmp_path, "auto"), chosen(tmp_path, "best")) == expected


def evaluated(folder, episodes, max_steps=100):
    wanted = Evaluation(folder, "auto", episodes, max_steps, True, False, 0, None, {}, threads=1)
    return evaluate(wanted, Stop())


def test_each_copy_plays_its_share_in_sequence_and_short_episodes_are_not_favoured(tmp_path):
    session(tmp_path, [None], "actor.envs=3")
    Tolls.open_copies.most = Tolls.open_copies.now = 0
    result = evaluated(tmp_path, 25)
    assert Tolls.open_copies.most == 3
    assert Counter(result["returns"]) == dict.fromkeys(range(1, 9), 3) | {9: 1}
    assert (result["info"], result["info_share"]) == (
        {"always": 1, "success": 1},
        {"success": 0.24},
    )
    assert "success: 1, in 6 of 25 episodes" in describe_evaluation(result)
    cut = evaluated(tmp_path, 25, max_steps=4)
    assert (cut["episodes"], Tolls.open_copies.most) == (25, 3)
    assert cut["cut_short"] == cut["returns"].count(0) > 5


def test_a_key_that_no_recent_episode_has_shows_a_share_of_zero():
    means = EpisodeMeans(window=2)
    means.add([{"won": 1}, {"won": 1}])
    assert means.shares() == {}
    means.add([{}, {}])
    assert (means.means(), means.shares()) == ({}, {"won": 0})


@pytest.mark.slow
def test_a_run_whose_last_evaluation_fails_is_saved_and_fails(headrace, tmp_path):
    (tmp_path / "brittle.py").write_text(
        "import os, toy_envs\n"
        "class Brittle(toy_envs.Cue):\n"
        "    def __init__(self, judged=False):\n"
        "        super().__init__()\n"
        "        self.judged = judged\n"
        "    def step(self, action):\n"
        "        assert not (self.judged and os.path.exists('broken')), 'it fell over'\n"
        "        return *super().step(action)[:4], {'odd': 1} if action % 2 else {}\n"
    )
    (tmp_path / "broken").touch()
    settings = "--set=eval={every_steps: 1e6, env_args: {judged: true}}"
    run = headrace("train", "--env=brittle:Brittle", "--steps=1024", "--out=run", settings)
    assert run.wait(60) == 1
    assert "the last evaluation failed" in run.output
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["outcome"], summary["checkpoint"]) == ("failed", "checkpoints/000000001024")
    assert "evaluation_failed" in (tmp_path / "run/warnings.jsonl").read_text()
    assert 0.2 < read_json_lines(tmp_path / "run/metrics.jsonl")[-1]["info_share/odd"] < 0.8
    (tmp_path / "broken").unlink()
    again = headrace("train", "--resume", "--out=run")
    assert again.wait(60) == 0, again.output
    assert [row["steps"] for row in read_json_lines(tmp_path / "run" / EVALUATIONS)] == [1024]
