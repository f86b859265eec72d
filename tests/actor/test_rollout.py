"""Rows that act at their own pace, and the last observation of every episode."""

import contextlib
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
from rollouts import CPU, as_batch, make_job, play

from headrace.actor.rollout import TrainingRollout
from headrace.agents.factory import make_policy
from headrace.agents.inference import ActingSettings, Answer
from headrace.core.vitals import ACTOR_ACTIVITIES, TimeSplit
from headrace.envs.factory import make_envs

SMALL = ("actor={envs: 4, unroll: 4}", "algorithm={batch_steps: 16, minibatch_steps: 16}")


def echo(observations, state, greedy):
    """A policy whose action and value follow from all that it sees, stacked frames included."""
    total = observations["observation"].reshape(len(observations["observation"]), -1).sum(1)
    records = {"log_prob": np.zeros(len(total), "f"), "value": total.astype("f")}
    return Answer({"action": (total % 2).astype(int)}, records, None, 1)


def trajectories_by_row(spec, processes, waiting, count):
    """The first `count` of each row, and how many rows each step had."""
    inference = SimpleNamespace(
        act=echo, acting_settings=lambda copies, _: ActingSettings({}, range(copies), {})
    )
    config = spec.env.model_copy(update={"processes": processes})
    found, sizes = defaultdict(list), []
    rows = sum(map(spec.rows_of, spec.policies))
    with contextlib.closing(make_envs(config, spec.spaces, 4, 0, waiting=waiting)) as envs:
        policies = dict.fromkeys(spec.policies, inference)
        rollout = TrainingRollout(spec, envs, policies, 0, 0, "", TimeSplit(ACTOR_ACTIVITIES))
        while len(found) < rows or min(map(len, found.values())) < count:
            sizes.append(sum(len(each.ids) for each in rollout.step().rows.values()))
            for each in rollout.take().trajectories:
                found[each.policy, each.row].append(each.fields)
    return found, sizes


def assert_same(found, expected, count):
    assert found.keys() == expected.keys()
    for row in expected:
        np.testing.assert_equal(found[row][:count], expected[row][:count])


@pytest.mark.processes
def test_a_slow_subprocess_holds_no_other_back_and_changes_no_trajectory(tmp_path):
    settings = (*SMALL, "env.frame_stack=2", "algorithm.correction=adaptive")
    expected, _ = trajectories_by_row(make_job("toy_envs:Counting-v0", *settings).spec, 0, "all", 3)
    spec = make_job("toy_envs:Lagging-v0", f"env.args.marker={tmp_path}/slow", *settings).spec
    (tmp_path / "slow").unlink(missing_ok=True)
    found, _ = trajectories_by_row(spec, 2, "first", 3)
    assert_same(found, expected, 3)
    fewest, *_, most = sorted(map(len, found.values()))
    assert most > fewest == 3
    assert any(each["next_value"].any() and each["truncated"].any() for each in found["", 0])


@pytest.mark.processes
@pytest.mark.parametrize("env_id", ["toy_envs:Counting-v0", "pettingzoo:toy_games:Cues"])
def test_with_overlap_the_halves_take_turns_and_record_the_same(env_id):
    spec = make_job(env_id, *SMALL).spec
    expected, (whole, *_) = trajectories_by_row(spec, 0, "all", 5)
    found, sizes = trajectories_by_row(spec, 2, "half", 5)
    assert_same(found, expected, 5)
    assert set(sizes) == {whole // 2}


@pytest.mark.processes
def test_a_batched_environment_steps_in_subprocesses():
    spec = make_job("procgen:starpilot", *SMALL).spec
    found, sizes = trajectories_by_row(spec, 2, "half", 1)
    assert set(sizes) == {2}
    assert len({each[0]["observation"].tobytes() for each in found.values()}) == 4


@pytest.mark.parametrize("junk", [None, [np.nan, 0, 0], [1, 2]])
def test_a_terminal_observation_that_is_junk_gives_way_to_the_one_before(junk):
    sizes = ("actor={envs: 1, unroll: 8}", "algorithm={batch_steps: 8, minibatch_steps: 8}")
    spec = make_job("toy_envs:Careless-v0", "env.args.junk=0", *sizes).spec
    spec.env.args["junk"] = junk
    batch = as_batch(spec, play(spec, make_policy(spec, CPU), 1).trajectories)
    steps = batch.all_steps()
    now, after = (f(steps)["observation"] for f in (batch.observations, batch.next_observations))
    assert after[batch.terminated].tolist() == now[batch.terminated].tolist() != []
    assert after[batch.truncated][0, :2].tolist() == [1, 5]
