"""What a run takes over from the one in `start_from`, and how it keeps that policy intact."""

import math

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from rollouts import CPU, SMALL, flat_weights, make_job, play, scramble, update

from headrace.core.errors import ConfigError
from headrace.core.stopping import Stop
from headrace.evaluation.episodes import Evaluation, evaluate
from headrace.evaluation.policy import TrainedPolicy
from headrace.experiment.checks import check_startable
from headrace.learner.model import Models, Snapshot
from headrace.learner.placement import Placement
from headrace.learner.ranks import Ranks
from headrace.learner.startup import restore
from headrace.learner.warm_up import adapt_trust, policy_rate
from headrace.runs.checkpoints import Checkpoint, CheckpointState, path_for, write_checkpoint
from headrace.runs.progress import WarmUp

MOTOR = "Motor-v0"
SEEN = np.linspace(-1, 1, 5, dtype=np.float32)[:, None]


class Motor(gymnasium.Env):
    """The reward is the torque that was applied."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, low=-10, high=10, first=None):
        self.action_space = Box(low, high, (1,)) if first is None else Discrete(3, start=first)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return SEEN[0], {}

    def step(self, action):
        return SEEN[1], float(np.sum(action)), True, False, {}


gymnasium.register(MOTOR, Motor)


def started(env_id, *settings):
    """Returns a job, its model and its counters, as a learner has them before its first update."""
    job = make_job(env_id, "network.hidden=8", *settings)
    if job.start_from:
        check_startable(job.start_from, job.spec)
    models = Models(job, ranks := Ranks(Placement(), CPU, Stop(), 60), CPU, Stop())
    return job, models.by_policy[""], restore(job, models, ranks).counters


def save(folder, job, model, counters):
    state = CheckpointState(spec=job.spec, algorithm=job.spec.agent, counters=counters, seconds=0)
    tensors = {name: Snapshot(part).to_bytes() for name, part in model.state().items()}
    write_checkpoint(Checkpoint(path_for(folder, 1), state, tensors))
    return f"start_from={folder}"


def torques(job, model):
    return TrainedPolicy(model.policy, job.spec).act_batch(SEEN).ravel()


@pytest.fixture
def clone(tmp_path):
    """A clone with no environment, whose log has torques from 0.5 to 2.5."""
    (tmp_path / "log.csv").write_text("x,u\n0,0.5\n1,2.5\n")
    dataset = f"dataset={{path: {tmp_path}/log.csv, observations: x, actions: u}}"
    job, model, counters = started("none", dataset)
    scramble(model.policy, 0)
    model.policy.log_deviations[0].data.fill_(math.log(0.05))
    assert 0.5 < torques(job, model).min() < torques(job, model).max() - 0.01 < 2.49
    return save(tmp_path, job, model, counters), torques(job, model)


@pytest.mark.parametrize("bounds", ["{}", "{low: 0, high: 3}", "{low: -.inf, high: .inf}"])
@pytest.mark.parametrize("agent", ["ppo", "sac"])
def test_actions_keep_their_units_across_other_bounds(clone, agent, bounds):
    start, expected = clone
    job, model, _ = started(MOTOR, start, f"algorithm={agent}", f"env.args={bounds}")
    np.testing.assert_allclose(torques(job, model), expected, atol=1e-4)


def test_sac_keeps_its_base_frozen_and_passes_it_on(clone, tmp_path):
    sac = ("algorithm=sac", "learner.warmup_steps=0", *SMALL)
    job, model, counters = started(MOTOR, clone[0], *sac)
    base = flat_weights(model.policy.base)
    update(model, job, play(job.spec, model.policy, 2).trajectories, counters)
    assert flat_weights(model.policy.base).equal(base)
    corrected = torques(job, model)
    assert abs(corrected - clone[1]).max() > 1e-3
    start = save(tmp_path / "sac", job, model, counters)
    for bounds in ("{}", "{low: -20, high: 30}"):
        job, model, _ = started(MOTOR, start, *sac, f"env.args={bounds}")
        np.testing.assert_allclose(torques(job, model), corrected, atol=1e-4)


def test_a_clone_with_no_environment_is_evaluated_in_one_with_other_bounds(clone, tmp_path):
    def score(**changes):
        return evaluate(Evaluation(tmp_path, "last", 1, 9, True, False, 0, None, changes), Stop())

    assert score(env={"id": MOTOR})["mean_return"] == pytest.approx(clone[1][0], abs=1e-4)
    with pytest.raises(ConfigError, match=r"--set env\.id"):
        score()


def test_the_spread_keeps_its_units_but_a_clone_gets_enough_to_explore(clone, tmp_path):
    def std(model):
        return model.policy.log_deviations[0].exp().item()

    job, model, counters = started(MOTOR, clone[0])
    assert std(model) == pytest.approx(0.15)
    assert std(started(MOTOR, clone[0], "network.initial_deviation=0.001")[1]) == pytest.approx(
        0.005
    )
    start = save(tmp_path / "ppo", job, model, counters)
    _, model, counters = started(MOTOR, start, "env.args={low: -20, high: 20}")
    assert (std(model), counters.warm_up) == (pytest.approx(0.075), None)


@pytest.mark.parametrize(
    ("settings", "change", "said"),
    [
        ("algorithm=td3:Td3", "env.args.high=20", "other bounds on its actions"),
        ("env.args.first=0", "env.args.first=-1", r"starts \(-1,\) here"),
    ],
)
def test_a_policy_whose_actions_would_change_their_meaning_is_refused(
    tmp_path, settings, change, said
):
    start = save(tmp_path, *started(MOTOR, settings))
    with pytest.raises(ConfigError, match=said):
        started(MOTOR, settings, start, change)


@pytest.mark.parametrize("agent", ["ppo", "impala", "td3:Td3"])
def test_only_the_critic_learns_in_the_warm_up_and_then_the_policy_slowly(clone, tmp_path, agent):
    settings = (f"algorithm={agent}", *SMALL)
    start = clone[0]
    if agent == "td3:Td3":  # a user's own agent, with critics that start afresh
        start = save(tmp_path / "own", *started(MOTOR, *settings))

    def moves(steps, *more):
        """Returns how far one optimiser step moves the policy's acting weights, and all others."""
        job, model, counters = started(MOTOR, start, *settings, "algorithm.epochs=1", *more)
        acting = set(model.policy.parameters()) - set(model.policy.critic_parameters())
        before = {weight: weight.detach().clone() for weight in model.agent.parameters()}
        counters.steps = round(steps * counters.warm_up.steps) if counters.warm_up else 0
        update(model, job, play(job.spec, model.policy, 2).trajectories, counters)
        return [
            sum((w - old).abs().sum().item() for w, old in before.items() if (w in acting) == own)
            for own in (True, False)
        ]

    policy, critic = moves(0, "learner.warmup_steps=0")
    assert min(policy, critic) > 0
    assert moves(0.9) == [0, pytest.approx(critic, rel=0.05)]
    assert moves(1.25) == pytest.approx([policy / 8, critic], rel=0.05)


def test_the_policys_rate_follows_its_kl_divergence():
    warm_up = WarmUp(steps=100, trust=0.3)
    assert [policy_rate(warm_up, steps) for steps in (100, 120, 999)] == [0, 0.1, 0.3]
    for kl, rate in ((0.001, 0.45), (0.01, 0.45), (0.1, 0.3), (0.1, 0.2)):
        adapt_trust(warm_up, policy_rate(warm_up, 999), {"kl": kl})
        assert policy_rate(warm_up, 999) == pytest.approx(rate)
