"""The warnings of a return that falls, and of updates that take no step."""

import dataclasses
import json
import logging
from types import SimpleNamespace

import numpy as np
import pytest
from rollouts import cartpole, make_job, update
from support import read_json_lines

from headrace.learner.callbacks.metrics import Warnings
from headrace.learner.health import ReturnWatch, StepWatch
from headrace.runs.progress import Counters, Pace

HEALTHY = {"optimizer_steps": 1, "skipped_steps": 0, "learning_rate": 1e-3, "policy_lag": 1}


def findings(means, deviation, seed=0, kl_at=None, starts_trained=False):
    """Each of `means` brings five episodes."""
    random, watch, returns, found = np.random.default_rng(seed), ReturnWatch(starts_trained), [], []
    for step, mean in enumerate(means):
        returns = (returns + random.normal(mean, deviation, 5).tolist())[-100:]
        found.append(watch.examine(returns, step, float(step == kl_at), ()))
    return found


def ramps(*corners):
    return np.interp(np.arange(0, len(corners) - 1, 0.005), range(len(corners)), corners)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (-5000, 1), (0, 1e-3)])
def test_a_fall_is_told_once_whatever_the_scale_and_ends_with_a_recovery(offset, scale):
    found = findings(offset + scale * ramps(-200, 158, -82, 200), 60 * scale)
    is_told = np.array([bool(text) for text in found])
    began, ended = np.flatnonzero(np.diff(is_told))
    assert 370 < began < 400 < 450 < ended
    assert "too high a learning rate" in found[400]


def test_the_cause_is_what_went_wrong_since_the_best():
    means = ramps(0, 500, 20)
    assert "an update moved the policy far" in findings(means, 10, kl_at=250)[-1]
    assert "an update moved the policy far" not in findings(means, 10, kl_at=50)[-1]


@pytest.mark.parametrize("means", [np.zeros(5000), ramps(0, 500, 260, 500)])
@pytest.mark.parametrize("seed", range(3))
def test_noise_and_dips_are_no_collapse(means, seed):
    assert not any(findings(means, 50, seed))


def test_only_a_trained_policy_collapses_by_falling_below_its_first_return():
    means = ramps(0.5, 0.05, 3)  # DQN on MinAtar's Breakout begins like this
    assert not any(findings(means, 0.2))
    assert any(findings(means, 0.2, starts_trained=True))


@pytest.mark.parametrize(
    ("start_from", "stage", "task"), [(None, 0, 0), ("earlier", 0, 0), (None, 1, 0), (None, 0, 1)]
)
def test_a_run_knows_whether_its_policy_starts_trained(tmp_path, start_from, stage, task):
    job = dataclasses.replace(make_job("CartPole-v1", folder=tmp_path), start_from=start_from)
    counters = Counters(episodes=200, stage=stage, task=task)
    callback = Warnings(SimpleNamespace(job=job, counters=counters, pace=Pace(0, 0)))
    for mean in (100, 10):
        counters.recent_returns = [mean - 1, mean + 1] * 50
        callback.after_update(HEALTHY)
    assert ("collapse" in callback.current) == bool(start_from or stage or task)


@pytest.mark.parametrize(("best", "is_warned"), [(101, False), (150, True)])
def test_a_resumed_run_tells_a_rise_in_its_past_from_noise(tmp_path, best, is_warned):
    counters = Counters(episodes=200)
    with (tmp_path / "metrics.jsonl").open("w") as file:
        for mean in (100, best):
            counters.recent_returns = [mean - 20, mean + 20] * 50
            print(json.dumps(counters.metrics() | {"mean_return": mean}), file=file)
    counters.recent_returns = [9, 11] * 50
    job = make_job("CartPole-v1", folder=tmp_path)
    callback = Warnings(SimpleNamespace(job=job, counters=counters, pace=Pace(0, 0)))
    callback.after_update(HEALTHY)
    assert ("collapse" in callback.current) == is_warned


def test_a_lucky_spell_of_rare_rewards_is_no_best_to_fall_from():
    watch = ReturnWatch(starts_trained=True)
    spells = ([0] * 70 + [1] * 30, [0] * 64 + [1] * 24 + [2] * 12, [0] * 90 + [1] * 10)
    assert not any(watch.examine(returns, 0, 0, ()) for returns in spells)
    watch.examine([0] * 10 + [1] * 90, 0, 0, ())
    assert "fell from 0.9" in watch.examine(spells[-1], 0, 0, ())


def test_a_resumed_run_remembers_its_best_and_a_new_stage_forgets_it(tmp_path, caplog):
    rows = [{"steps": n, "episodes": 100, "stage": 0, "mean_return": 50 * n} for n in range(11)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    counters = Counters(steps=11, episodes=200, recent_returns=[90, 110] * 50)
    job = make_job("CartPole-v1", folder=tmp_path)
    callback = Warnings(SimpleNamespace(job=job, counters=counters, pace=Pace(0, 0)))
    with caplog.at_level(logging.WARNING):
        callback.after_update(HEALTHY)
    assert "The mean return fell from 500 at step 10 to 100." in caplog.text
    assert [row["kind"] for row in read_json_lines(tmp_path / "warnings.jsonl")] == ["collapse"]
    counters.stage = 1
    callback.after_update(HEALTHY)
    assert not callback.current


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("algorithm={correction: adaptive, max_kl: 0.01}", "already past algorithm.max_kl"),
        ("algorithm.learning_rate=0", "algorithm.learning_rate is 0"),
        ("algorithm={type: 'toy_parts:Poisoned', normalize_rewards: false}", "were not finite"),
    ],
)
def test_updates_that_take_no_step_say_why(setting, cause):
    job, model, trajectories = cartpole(setting)
    for trajectory in trajectories:
        trajectory["log_prob"] -= 1
        trajectory["reward"][:] = 13
    watch = StepWatch()
    found = [watch.examine(update(model, job, trajectories)) for _ in range(5)]
    assert not any(found[:4])
    assert found[4].startswith("5 of the last 5 updates took no step")
    assert cause in found[4]
    assert not [watch.examine(HEALTHY) for _ in range(6)][-1]


@pytest.mark.parametrize(
    ("normalize", "warned", "remedy"),
    [(True, [60], "clip rewards"), (False, [1.5, 60], "set algorithm.normalize_rewards")],
)
def test_a_first_rare_reward_is_no_spike_once_normalised(tmp_path, normalize, warned, remedy):
    job = make_job("CartPole-v1", f"algorithm.normalize_rewards={normalize}", folder=tmp_path)
    callback = Warnings(SimpleNamespace(job=job, counters=Counters(), pace=Pace(0, 0)))
    found = {}
    for loss in [*[0.006] * 10, 1.5, 60]:
        callback.after_update(HEALTHY | {"value_loss": loss})
        found[loss] = callback.current.get("value_loss")
    assert [loss for loss, warning in found.items() if warning] == warned
    assert remedy in found[60]


def test_quick_wins_that_end_before_the_first_timeouts_are_no_best(tmp_path):
    counters = Counters(episodes=30, recent_returns=[0.9] * 30)
    job = make_job("CartPole-v1", "actor.envs=256", folder=tmp_path)
    callback = Warnings(SimpleNamespace(job=job, counters=counters, pace=Pace(0, 0)))
    callback.after_update(HEALTHY)
    counters.note_batch(0, [(0, 0.9)] * 5 + [(0, 0.0)] * 500 + [(0, 0.9)] * 5, 0, 0)
    callback.after_update(HEALTHY)
    assert not callback.current


@pytest.mark.parametrize(
    ("shares_won", "is_warned"),
    [([0.1, 0.5, 1, 1], False), ([0.1, 0.15, 0.1, 0.2], True), ([0.1, 1, 1, 0], True)],
    ids=["solved", "never learnt", "learnt and lost"],
)
def test_a_sure_policy_is_warned_of_unless_it_has_learnt(tmp_path, shares_won, is_warned):
    counters = Counters(episodes=1000)
    job = make_job("CartPole-v1", folder=tmp_path)
    callback = Warnings(SimpleNamespace(job=job, counters=counters, pace=Pace(0, 0)))
    for share, entropy in zip(shares_won, [1.9, 1, 0.5, 0.01], strict=True):
        counters.recent_returns = [float(episode < 100 * share) for episode in range(100)]
        for _ in range(2):
            callback.after_update(HEALTHY | {"entropy": entropy})
    assert ("entropy" in callback.current) == is_warned
