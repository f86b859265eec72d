"""PPG: what each phase moves, and its auxiliary loss against the paper's."""

import pytest
import torch
from oracles import actor_critic, assert_follows, gradient_of, one_update, rest_of_episode
from rollouts import SMALL, flat_weights, make_job, make_model, play, update

from headrace.runs.progress import Counters


def test_the_auxiliary_loss_is_the_papers(monkeypatch):
    """Cobbe et al. (2021), section 2. The old policy is that of the phase's start."""
    own = "algorithm={type: ppg, phase_updates: 1, auxiliary_epochs: 1, clone_weight: 0.7}"
    model, steps, run = one_update("toy_envs:Counting-v0", own, "algorithm.gae_lambda=0.95")
    agent, (pi, value) = model.agent, actor_critic(model.policy)

    def delta(step):
        following = 0 if step.terminated else value(step.x_next).item()
        return step.reward + 0.9 * following - value(step.x).item()

    old = [torch.distributions.Categorical(logits=pi(step.x).logits.detach()) for step in steps]
    targets = [
        value(step.x).item()
        + sum((0.9 * 0.95) ** t * delta(s) for t, s in enumerate(rest_of_episode(steps, number)))
        for number, step in enumerate(steps)
    ]
    auxiliary = model.optimizations["auxiliary"]
    begin = auxiliary.begin

    def move_the_policy_first():
        model.policy.action_head.bias.data[0] += 2
        begin()

    monkeypatch.setattr(auxiliary, "begin", move_the_policy_first)
    metrics = run()
    losses = []
    for step, before, target in zip(steps, old, targets, strict=True):
        features = model.policy.encode({"observation": step.x[None]}).policy
        joint = 0.5 * (agent.auxiliary_head(features)[0, 0] - target) ** 2
        joint = joint + 0.7 * torch.distributions.kl_divergence(before, pi(step.x))
        losses.append(joint + 0.5 * (value(step.x) - target) ** 2)
    loss = torch.stack(losses).mean()
    assert metrics["auxiliary_kl"] > 0.05
    assert metrics["loss/auxiliary"] == pytest.approx(loss.item(), rel=1e-4)
    assert_follows(auxiliary, gradient_of(loss, auxiliary.weights))


def test_in_a_policy_phase_the_value_does_not_move_a_shared_encoder():
    encoders = []
    for weight in (0, 5):
        own = f"algorithm={{type: ppg, value_weight: {weight}, max_gradient_norm: 1e9}}"
        job = make_job("CartPole-v1", *SMALL, own, "network={memory: gru, memory_size: 4}")
        model = make_model(job)
        update(model, job, play(job.spec, model.policy, 2).trajectories)
        encoders.append((flat_weights(model.policy.encoder), flat_weights(model.policy.value_head)))
    assert torch.equal(encoders[0][0], encoders[1][0])
    assert not torch.equal(encoders[0][1], encoders[1][1])


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "toy_envs:Camera-v0", "own_envs:Courier-v0"])
def test_each_phase_ends_with_epochs_over_its_own_batches(env_id):
    own = "algorithm={type: ppg, phase_updates: 3, auxiliary_epochs: 2, minibatch_steps: 16}"
    job = make_job(env_id, *SMALL, own, "network={type: mlp, hidden: 4}")
    model = make_model(job)
    trajectories = play(job.spec, model.policy, 2).trajectories
    rows = [update(model, job, trajectories, Counters(updates=n)) for n in range(1, 6)]
    # It begins as if resumed after one update, so its first phase has two batches.
    assert [row.get("optimizer_steps/auxiliary", 0) for row in rows] == [0, 8, 0, 0, 12]
    assert 0 < rows[-1]["auxiliary_kl"] < 0.5
