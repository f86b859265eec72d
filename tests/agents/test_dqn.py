"""DQN: its formulas against literal transcriptions, its actors, and whole runs."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rollouts import (
    CPU,
    as_batch,
    flat_weights,
    make_job,
    make_model,
    play,
    scramble,
    through_codec,
)

from headrace.agents.dqn.config import Exploration
from headrace.agents.dqn.policy import ActionValues, n_step_targets, spread_epsilons
from headrace.agents.trajectories import to_device
from headrace.core.settings import dump_yaml
from headrace.experiment.resolution import resolve
from headrace.experiment.sources import gather
from headrace.learner.batches import Validator
from headrace.runs.progress import Counters


def literal_target(time, rewards, following, terminated, truncated, gamma, n):
    total = 0.0
    for ahead in range(n):
        now = time + ahead
        total += gamma**ahead * rewards[now]
        if terminated[now]:
            return total
        if truncated[now] or ahead == n - 1 or now == len(rewards) - 1:
            return total + gamma ** (ahead + 1) * following[now]
    raise AssertionError


@given(st.integers(1, 9), st.integers(1, 12), st.floats(0, 1), st.integers(0, 999))
def test_n_step_targets_match_the_formula(length, n, gamma, seed):
    random = np.random.default_rng(seed)
    rewards, following = random.normal(size=(2, 3, length))
    ends = random.integers(0, 6, (3, length))
    columns = (rewards, following, ends == 0, ends == 1)
    expected = [
        [literal_target(time, *row, gamma, n) for time in range(length)]
        for row in zip(*columns, strict=True)
    ]
    found = n_step_targets(*map(torch.from_numpy, columns), gamma, n)
    np.testing.assert_allclose(found, expected, atol=1e-12)


def act(job, network, unrolls):
    """Trajectories, their first priorities, and each step's observation before and after."""
    played = play(job.spec, network, unrolls + 1)
    seen = [step["observation"][0] for step in played.seen]
    pairs = []
    for before, after, finals in zip(seen, seen[1:], played.finals, strict=False):
        if 0 in finals:
            after = np.concatenate((before, finals[0]["observation"]), -1)[..., -before.shape[-1] :]
        pairs.append((before, after))
    count = unrolls * job.spec.actor.envs
    return played.trajectories[:count], played.priorities[:count], pairs


def literal_q(network, observation):
    with torch.no_grad():
        features = network.encode({"observation": torch.tensor(observation)[None]}).policy[0]
        value = 10 * network.value_head(features).item()
        advantages = network.action_head(features)
    return [value + advantage - advantages.mean().item() for advantage in advantages.tolist()]


def literal_errors(trajectory, pairs, online, target, gamma, n):
    following = []
    for _, after in pairs:
        choice = int(np.argmax(literal_q(online, after)))
        following.append(literal_q(target, after)[choice])
    ends = trajectory["terminated"], trajectory["truncated"]
    return [
        literal_target(time, trajectory["reward"], following, *ends, gamma, n)
        - literal_q(online, before)[trajectory["action"][time]]
        for time, (before, _) in enumerate(pairs)
    ]


def literal_priority(errors):
    return 0.9 * np.abs(errors).max() + 0.1 * np.abs(errors).mean()


@pytest.mark.parametrize(("frames", "loss"), [(1, "huber"), (3, "huber"), (1, "squared")])
def test_priorities_weights_and_loss_match_the_formulas(frames, loss):
    """Episodes terminate after 3 steps, or are truncated after 5."""
    job = make_job(
        "toy_envs:Counting-v0",
        "algorithm={type: dqn, batch_steps: 24, minibatch_steps: 24, gamma: 0.9}",
        "algorithm={n_step: 3, target_updates: 2}",
        *("algorithm.importance_exponent=0.4", f"algorithm.td_loss={loss}"),
        *("actor={envs: 1, unroll: 6}", f"env.frame_stack={frames}"),
        "network={hidden: 8, normalize_observations: false}",
    )
    model = make_model(job)
    online, target = model.policy, model.agent.target.network
    scramble(online, 1)
    scramble(target, 2)
    trajectories, first_priorities, pairs = act(job, online, 4)
    assert any(t["truncated"][:-1].any() for t in trajectories)
    assert any(t["terminated"].any() for t in trajectories)

    def errors(judge):
        return [
            literal_errors(trajectory, pairs[6 * row : 6 * row + 6], online, judge, 0.9, 3)
            for row, trajectory in enumerate(trajectories)
        ]

    assert first_priorities == pytest.approx(list(map(literal_priority, errors(online))), 1e-4)
    expected, table_size, chances = errors(target), 50, [0.01, 0.2, 0.04, 0.005]
    weights = [(1 / (table_size * chance)) ** 0.4 for chance in chances]
    bend = 1 if loss == "huber" else math.inf
    assert np.abs(expected).max() > 1
    losses = [
        weight / max(weights) * (0.5 * error**2 if abs(error) < bend else abs(error) - 0.5)
        for weight, row in zip(weights, expected, strict=True)
        for error in row
    ]
    rows = Validator(job.spec, 1).validate(through_codec(trajectories))
    rows.fixed["frequency"] = table_size * np.array(chances)[:, None]
    batch = to_device(rows.fixed | rows.ragged, job.spec, CPU)
    metrics = model.update(batch, [4], Counters(updates=1))
    assert metrics["loss"] == pytest.approx(np.mean(losses), 1e-4)
    assert batch.priorities.tolist() == pytest.approx(list(map(literal_priority, expected)), 1e-4)

    before = flat_weights(online)
    assert not torch.equal(flat_weights(target), before)
    model.update(batch, [4], Counters(updates=job.algorithm.target_updates))
    assert torch.equal(flat_weights(target), before)


def test_exploration_keeps_to_the_mask_and_to_its_rate():
    advantages, mask = torch.tensor([[9.0, 1, 2, 0]]), torch.tensor([[False, True, True, True]])
    values = ActionValues(torch.zeros(1), {"action": advantages}, {"mask": mask})
    policy = values.exploring(torch.tensor([0.3]))
    chances = [policy.log_prob({"action": torch.tensor([a])}).exp().item() for a in range(4)]
    assert chances == pytest.approx([0, 0.1, 0.8, 0.1], abs=1e-6)


def test_any_few_actors_cover_the_range_of_exploration_rates():
    span = Exploration()
    for first_ticket in (0, 7, 1000):
        rates = torch.cat([spread_epsilons(span, 1, first_ticket + n) for n in range(8)])
        places = (rates / span.most).log() / math.log(span.least / span.most)
        edges = torch.cat((torch.zeros(1), places.sort().values, torch.ones(1)))
        assert 0 <= edges.diff().min() <= edges.diff().max() < 0.25


def test_images_are_learnt_from_with_frames_stored_once():
    """The answer is in the frame before the newest, so it takes the learner's rebuilt stacks."""
    sizes = ("algorithm={type: dqn, batch_steps: 64, minibatch_steps: 32}", "actor.envs=8")
    job = make_job("toy_envs:Lamp-v0", *sizes, "env.frame_stack=2", "network.hidden=32")
    model = make_model(job)
    trajectories = play(job.spec, model.policy, 1).trajectories
    assert trajectories[0]["observation"].shape == (8 + 2, 36, 36, 1)
    for updates in range(15):
        batch = as_batch(job.spec, trajectories)
        model.update(batch, [8], Counters(updates=updates))
    lit = torch.zeros((2, 36, 36, 2), dtype=torch.uint8)
    lit[0, :18, :, 0] = lit[1, 18:, :, 0] = 255
    decision = model.policy.act({"observation": lit}, None, greedy=True)
    assert decision.actions["action"].tolist() == [0, 1]
    assert decision.extras["value"].tolist() == pytest.approx([1, 1], abs=0.35)


def test_a_run_stored_before_layer_norm_and_recency_goes_on_without_them(tmp_path):
    stored = resolve({"env": {"id": "CartPole-v1"}, "algorithm": {"type": "dqn"}})[0].as_stored()
    assert stored["network"].pop("layer_norm")
    assert stored["algorithm"].pop("recency_exponent")
    (path := tmp_path / "config.yaml").write_text(dump_yaml(stored))
    named_anew = {"env": stored["env"], "algorithm": {"type": "dqn"}}
    for experiment, _ in (resolve(gather(str(path), {}, [])), resolve(named_anew, tmp_path)):
        assert (experiment.network.layer_norm, experiment.algorithm.recency_exponent) == (False, 0)
