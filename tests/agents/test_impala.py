"""IMPALA's update against Espeholt et al. (2018), sections 4.1 and 4.2."""

import math

import pytest
import torch
from oracles import actor_critic, assert_follows, gradient_of, one_update, rest_of_episode


def test_the_loss_and_its_gradient_are_the_papers():
    own = "algorithm={type: impala, gae_lambda: 1, value_weight: 0.7, entropy_weight: 0.3}"
    model, steps, update = one_update("toy_envs:Counting-v0", own)
    pi, value = actor_critic(model.policy)
    gamma = 0.9

    def rho(step):
        return min(1, math.exp(pi(step.x).log_prob(step.action).item() - step.log_prob))

    def next_value(step):
        return 0 if step.terminated else value(step.x_next).item()

    def v(rest):
        """Equation 1, where both truncation levels are 1."""
        total = value(rest[0].x).item()
        for t, step in enumerate(rest):
            delta = rho(step) * (step.reward + gamma * next_value(step) - value(step.x).item())
            total += gamma**t * math.prod(rho(earlier) for earlier in rest[:t]) * delta
        return total

    losses = []
    for s, step in enumerate(steps):
        rest = rest_of_episode(steps, s)
        q = step.reward + gamma * (v(rest[1:]) if rest[1:] else next_value(step))
        policy = rho(step) * pi(step.x).log_prob(step.action) * (q - value(step.x).item())
        baseline = 0.5 * (v(rest) - value(step.x)) ** 2
        losses.append(-policy + 0.7 * baseline - 0.3 * pi(step.x).entropy())
    assert min(map(rho, steps)) < 0.9 < 1 == max(map(rho, steps))

    loss = torch.stack(losses).mean()
    expected = gradient_of(loss, model.optimizations["main"].weights)
    assert update()["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_follows(model.optimizations["main"], expected)
