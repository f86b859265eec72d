"""PPO: its loss against the papers' formulas, and how it allows for lag."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import actor_critic, assert_follows, gradient_of, one_update, rest_of_episode
from rollouts import (
    as_batch,
    cartpole,
    make_job,
    update,
)

from headrace.agents.losses import clipped_policy_loss
from headrace.core.errors import ConfigError
from headrace.runs.progress import Counters


@pytest.mark.parametrize(("lag", "is_believed"), [(1, True), (2, False)])
def test_the_actors_values_are_used_only_while_they_are_recent(lag, is_believed):
    job, model, trajectories = cartpole("algorithm={epochs: 1, correction: adaptive}")
    for trajectory in trajectories:
        trajectory["value"] += 100
        trajectory["next_value"] += 100
    batch = as_batch(job.spec, trajectories)
    batch.lag = lag
    metrics = model.update(batch, [len(trajectories)], Counters())
    assert (metrics["value_loss"] > 1000) == is_believed


@pytest.mark.parametrize(("correction", "clipped"), [("decoupled", 0), ("vtrace", 1)])
def test_ppo_clips_around_the_current_weights_or_those_that_acted(correction, clipped):
    job, model, trajectories = cartpole(f"algorithm={{epochs: 1, correction: {correction}}}")
    for trajectory in trajectories:
        trajectory["log_prob"] -= 0.5
    assert update(model, job, trajectories)["clip_fraction"] == clipped


def test_an_update_ends_at_the_kl_limit():
    steps = []
    for limit in ("null", 1e-3):
        job, model, trajectories = cartpole(f"algorithm={{epochs: 30, max_kl: {limit}}}")
        steps.append(update(model, job, trajectories)["optimizer_steps"])
    assert steps[0] == 30
    assert 1 <= steps[1] < 10


@given(st.floats(-2, 0), st.floats(-2, 0), st.floats(-2, 0), st.floats(-3, 3))
def test_the_policy_loss_is_the_decoupled_objective(now, anchor, acted, advantage):
    ratio, weight = math.exp(now - anchor), math.exp(anchor - acted)
    expected = -weight * min(ratio * advantage, min(max(ratio, 0.8), 1.2) * advantage)
    inputs = torch.tensor([[now - anchor], [weight], [advantage]], dtype=torch.float64)
    assert clipped_policy_loss(*inputs, clip=0.2).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("correction", "floor"), [("decoupled", 0), ("vtrace", 0), ("decoupled", 0.01), ("vtrace", 99)]
)
def test_the_loss_and_its_gradient_are_the_papers(correction, floor):
    """Schulman et al. (2017), equations 7, 9, 11 and 12. Hilton et al. (2022) add the anchor."""
    own = f"algorithm={{correction: {correction}, value_weight: 0.7, entropy_weight: 0.3}}"
    model, steps, update = one_update(
        "toy_envs:Counting-v0", own, f"algorithm.advantage_floor={floor}"
    )
    pi, value = actor_critic(model.policy)
    gamma, lam = 0.9, 0.95

    def ratio(step):
        return (pi(step.x).log_prob(step.action) - step.log_prob).exp()

    def trace(step):
        return 1 if correction == "decoupled" else min(1, ratio(step).item())

    def delta(step):
        following = 0 if step.terminated else value(step.x_next).item()
        return step.reward + gamma * following - value(step.x).item()

    def advantage(rest):
        return sum(
            (gamma * lam) ** t * math.prod(map(trace, rest[1 : t + 1])) * delta(step)
            for t, step in enumerate(rest)
        )

    raw = torch.stack([advantage(rest_of_episode(steps, t)) for t in range(len(steps))])
    assert 0.01 < raw.std() < 99
    standardized = (raw - raw.mean()) / max(raw.std(correction=0), floor)
    losses = []
    for step, excess, a in zip(steps, raw, standardized, strict=True):
        r, weight = ratio(step), 1
        if correction == "decoupled":
            r, weight = r / r.item(), min(2, r.item())
        clipped = weight * torch.min(r * a, r.clamp(0.8, 1.2) * a)
        target = value(step.x).item() + trace(step) * excess
        squared_error = 0.5 * (value(step.x) - target) ** 2
        losses.append(-clipped + 0.7 * squared_error - 0.3 * pi(step.x).entropy())
    assert min(map(ratio, steps)) < 0.8 < 1.2 < max(map(ratio, steps))

    loss = torch.stack(losses).mean()
    expected = gradient_of(loss, model.optimizations["main"].weights)
    assert update()["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_follows(model.optimizations["main"], expected)


@pytest.mark.parametrize("agent", ["ppo", "ppg"])
@pytest.mark.parametrize(("steps", "clip", "clipped"), [(0, 0.8, 0), (500, 0.4, 1)])
def test_the_clip_follows_its_schedule(agent, steps, clip, clipped):
    own = (
        f"algorithm={{type: {agent}, epochs: 1, correction: vtrace, clip: {{start: 0.8, end: 0}}}}"
    )
    job, model, trajectories = cartpole(own, "steps=1000")
    for trajectory in trajectories:
        trajectory["log_prob"] -= math.log(1.6)
    metrics = update(model, job, trajectories, Counters(steps=steps))
    assert (metrics["clip"], metrics["clip_fraction"]) == (clip, clipped)


@pytest.mark.parametrize("written", ["0.3", "{start: 0.3}"])
def test_a_constant_clip_is_a_number_for_a_users_own_loss(written):
    assert 1 + make_job("CartPole-v1", f"algorithm.clip={written}").algorithm.clip == 1.3


@pytest.mark.parametrize("written", ["0", "{start: 0, end: 0}"])
def test_a_clip_that_would_stop_all_learning_is_refused(written):
    with pytest.raises(ConfigError, match=r"clip.* (greater than|above) 0"):
        make_job("CartPole-v1", f"algorithm.clip={written}")
