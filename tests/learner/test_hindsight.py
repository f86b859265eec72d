import contextlib
import copy
import json

import gymnasium
import numpy as np
import pytest
import toy_goals
from rollouts import CPU, make_job, make_model, play, through_codec

from headrace.api import train
from headrace.core.errors import ConfigError
from headrace.envs.goals import GoalFunctions
from headrace.experiment.checks import check_resumable
from headrace.experiment.resolution import resolve
from headrace.learner.batches import Validator, make_rank_batch
from headrace.learner.hindsight import Relabeller, open_goal_functions
from headrace.runs.progress import Counters

ACHIEVED, DESIRED = "observation.achieved_goal", "observation.desired_goal"
SMALL = ("algorithm=sac", "network.hidden=8", "actor={envs: 3, unroll: 8}")


def played(env, *settings):
    job = make_job(f"toy_goals:{env}", *SMALL, *settings)
    return job, play(job.spec, make_model(job).policy, 12).trajectories


def relabelled(job, trajectories):
    """Returns the batch as it was recorded, and as an agent gets it."""
    real = Validator(job.spec, 100).validate(through_codec(trajectories * 8))
    host = copy.deepcopy(real)
    with contextlib.ExitStack() as stack:
        Relabeller(job.spec, [open_goal_functions(job.spec, stack)], 0).relabel(host, 0)
    return (make_rank_batch(each, job.spec, CPU).trajectories for each in (real, host))


def transitions_of(batch):
    return batch.transitions(batch.all_steps())


@pytest.mark.parametrize("horizon", [5, 128])
def test_a_trajectory_carries_goals_that_its_own_episode_achieved_later(horizon):
    _, trajectories = played("Clock", f"hindsight.horizon={horizon}", "env.frame_stack=2")
    assert len(trajectories) >= 30
    for fields in trajectories:
        episode, time = fields[ACHIEVED][-1]
        later = 0 if fields["truncated"][-1] else min(horizon, 21 - time)
        assert fields["later_steps"][0] == later
        if later:
            episodes, times = fields["later_goals"].T
            assert (episodes == episode).all()
            assert time < times.min() <= time + np.ceil(later / 8)
            assert time + later - np.ceil(later / 8) < times.max() <= time + later


@pytest.mark.parametrize("settings", [[], ["env.frame_stack=3", "hindsight.share=0.5"]])
def test_relabelled_steps_are_those_that_the_environment_would_have_given(settings):
    job, trajectories = played("Clock", *settings)
    real, batch = relabelled(job, trajectories)
    before, after = transitions_of(real), transitions_of(batch)
    goals, achieved = after.observations[DESIRED], after.next_observations[ACHIEVED][:, -2:]
    assert goals.equal(after.next_observations[DESIRED])
    assert goals.equal(goals[:, :2].repeat(1, job.spec.env.frame_stack))
    assert after.rewards.equal((goals[:, :2] == achieved).all(1).float() - 1)
    assert after.next_observations[ACHIEVED].equal(before.next_observations[ACHIEVED])
    assert batch.truncated.equal(real.truncated)
    assert not batch.terminated.any()
    is_new = goals[:, 1] != 7
    assert is_new.float().mean() == pytest.approx(job.spec.hindsight.share, abs=0.1)
    assert goals[is_new, 0].equal(achieved[is_new, 0])
    ahead = (goals[:, 1] - achieved[:, 1])[is_new]
    assert (ahead >= 0).float().mean() > 0.6
    assert ahead.min() > -8
    assert ahead.max() > 8
    assert goals[:, 1].max() == 21  # which only the last observation has


@pytest.mark.parametrize("env", ["Clock", "TellingClock"])
def test_the_running_return_follows_the_new_rewards_and_ends(env):
    _, batch = relabelled(*played(env, "env.args.length=8", "algorithm.gamma=0.5"))
    assert (batch.rewards[:, :6] == 0).any()
    assert batch.terminated.any() == (env == "TellingClock")
    total = 0
    for time in range(8):
        total = batch.rewards[:, time] + 0.5 * total * ~batch.starts[:, time]
        assert batch.fields["discounted_return"][:, time].allclose(total)


@pytest.mark.parametrize("env", ["Clock", "TellingClock"])
def test_an_episode_ends_at_its_new_goal_and_at_a_crash_but_not_at_its_old_goal(env):
    job, trajectories = played(env, "env.args.ends=true")
    real, batch = relabelled(job, trajectories)
    after = transitions_of(batch)
    episodes, times = after.next_observations[ACHIEVED].T
    is_crash = (episodes % 3 == 0) & (times == 5)
    assert after.terminated.equal((after.rewards == 0) | is_crash)
    assert batch.truncated.equal(real.terminated & ~batch.terminated)
    assert batch.truncated.any()
    assert is_crash.any()
    assert (batch.terminated & ~real.terminated).any()


def test_before_any_real_success_a_goal_that_pays_nothing_ends_its_episode():
    _, batch = relabelled(*played("Clock", "env.args.length=4"))
    assert batch.terminated.any()
    assert batch.terminated.equal(batch.rewards == 0)


def test_a_recurrent_agents_burn_in_sees_the_new_goal_and_it_trains():
    settings = ("algorithm=dqn", "network.memory=gru", "actor.burn_in=4")
    job, trajectories = played(
        "Bits", *settings, "algorithm={batch_steps: 64, minibatch_steps: 64}"
    )
    real, batch = relabelled(job, trajectories)
    has_burn_in = batch.fields["burn_in_steps"][:, 0] > 0
    first_goals = batch.fields[DESIRED][has_burn_in, 0]
    assert batch.fields[f"burn_in_{DESIRED}"][has_burn_in, 0].equal(first_goals)
    assert not first_goals.equal(real.fields[DESIRED][has_burn_in, 0])
    assert make_model(job).update(batch, [len(batch)], Counters())["skipped_steps"] == 0


@pytest.mark.parametrize("kind", ["discrete", "multi", "image", "table"])
def test_goals_reach_compute_reward_in_the_form_of_their_space(kind):
    job = make_job("toy_goals:Matching", "algorithm=dqn", f"env.args.kind={kind}")
    assert job.spec.hindsight  # so the rewards of random play were all computed rightly


def test_a_function_that_takes_batches_is_called_once_and_a_wrong_one_for_each_pair():
    spaces = make_job("toy_goals:Clock").spec.spaces
    goals, calls = np.arange(200.0).reshape(100, 2), []

    class Counted(toy_goals.Clock):
        def compute_reward(self, achieved, desired, info):
            calls.append(achieved.shape)
            return super().compute_reward(achieved, desired, info)

    class WrongAxis(toy_goals.Clock):
        def compute_reward(self, achieved, desired, info):
            return achieved.T[0] - desired.max()

    GoalFunctions(Counted(), spaces).rewards(goals, goals)
    assert calls[-1] == (100, 2)
    assert GoalFunctions(WrongAxis(), spaces).rewards(goals, goals).tolist() == [-1] * 100


def test_a_copy_whose_reward_function_needs_it_open_stays_open():
    spec = make_job("toy_goals:FragileClock", "algorithm=sac").spec
    with contextlib.ExitStack() as stack:
        goals = np.zeros((3, 2))
        assert open_goal_functions(spec, stack).rewards(goals, goals).tolist() == [0, 0, 0]


class Copies(gymnasium.vector.SyncVectorEnv):
    def __init__(self, num_envs):
        super().__init__([lambda: toy_goals.Clock(length=3)] * num_envs)


@pytest.fixture(autouse=True)
def _copies(monkeypatch):
    monkeypatch.setattr(toy_goals, "Copies", Copies, raising=False)


SCALED = "env.wrappers=[{type: gymnasium.wrappers:ClipReward, args: {min_reward: -0.5}}]"


@pytest.mark.parametrize(
    ("env", "settings", "is_on", "said"),
    [
        ("toy_goals:Clock", ["algorithm=sac"], True, ""),
        ("toy_goals:Copies", ["algorithm=sac"], True, ""),
        ("toy_goals:Clock", ["algorithm=td3:Td3"], True, ""),
        ("toy_goals:Bits", ["algorithm=dqn"], True, ""),
        ("toy_goals:Bits", ["algorithm=dqn", "hindsight=false"], False, ""),
        ("toy_goals:Clock", ["algorithm=ppo"], False, ""),
        ("Pendulum-v1", ["algorithm=sac"], False, ""),
        ("toy_goals:Clock", ["algorithm=sac", SCALED], False, "a reward of -0.5, for which"),
        ("toy_goals:Clock", ["algorithm=sac", SCALED, "hindsight=true"], True, ""),
        ("toy_goals:InformedClock", ["algorithm=sac"], False, "empty info"),
    ],
)
def test_it_is_on_by_default_only_where_it_is_right(env, settings, is_on, said, caplog):
    assert bool(make_job(env, *settings).spec.hindsight) == is_on
    assert said in caplog.text
    assert ("hindsight replay is off" in caplog.text) == bool(said)


@pytest.mark.parametrize(
    ("env", "algorithm", "said"),
    [("toy_goals:Clock", "ppo", "needs a replay buffer"), ("Pendulum-v1", "sac", "compute_reward")],
)
def test_it_is_refused_where_it_cannot_work(env, algorithm, said):
    with pytest.raises(ConfigError, match=said):
        make_job(env, f"algorithm={algorithm}", "hindsight=true")


@pytest.mark.slow
@pytest.mark.processes
def test_a_stored_run_from_before_hindsight_resumes_without_it(tmp_path):
    folder = tmp_path / "run"
    train(env="toy_goals:Bits", algorithm="dqn", hindsight=False, updates=1, out=folder)
    for path in folder.glob("checkpoints/*/state.json"):
        state = json.loads(path.read_text())
        del state["spec"]["hindsight"]
        path.write_text(json.dumps(state))
    named = {"env": {"id": "toy_goals:Bits"}, "algorithm": {"type": "dqn"}}
    assert not resolve(named, folder)[0].hindsight.enabled
    experiment, spaces = resolve(named | {"hindsight": {"enabled": True}}, folder)
    with pytest.raises(ConfigError, match=r"hindsight\.enabled = False"):
        check_resumable(experiment.job(spaces, folder, True))


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.timeout(400)
def test_two_actors_with_subprocesses_learn_to_flip_12_bits(tmp_path):
    """Random play finds the goal in about three episodes of a thousand."""
    env = {"id": "toy_goals:Bits", "processes": 1}
    run = train(env=env, algorithm="dqn", actor={"count": 2}, steps=24_000, out=tmp_path / "run")
    assert run.evaluate(episodes=100).info["success"] > 0.8
