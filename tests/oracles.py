"""For checking an agent's loss against its paper: steps one by one, and gradients."""

from types import SimpleNamespace

import torch
from rollouts import as_batch, make_job, make_model, play, scramble

from headrace.runs.progress import Counters

UNROLL = 6


def one_update(env_id, *settings):
    """Four trajectories of a Counting environment, whose weights have changed since they acted.

    The update is one unclipped step on all of them, too small to change a weight.
    """
    job = make_job(
        env_id,
        *settings,
        f"actor={{envs: 1, unroll: {UNROLL}}}",
        "network={hidden: 8, normalize_observations: false}",
        "algorithm={batch_steps: 24, minibatch_steps: 24, epochs: 1, gamma: 0.9}",
        "algorithm={learning_rate: 1e-30, max_gradient_norm: 1e9, normalize_rewards: false}",
    )
    model = make_model(job)
    scramble(model.agent, 1)
    played = play(job.spec, model.policy, 5)
    scramble(model.agent, 2)
    steps = []
    for number in range(4 * UNROLL):
        row, time = divmod(number, UNROLL)
        step = {
            name: torch.as_tensor(played.trajectories[row][name][time])
            for name in ("action", "log_prob", "reward", "terminated", "truncated")
        }
        following = played.seen[number + 1]["observation"][0]
        if step["truncated"]:
            following = played.finals[number][0]["observation"]
        seen = played.seen[number]["observation"][0]
        steps.append(SimpleNamespace(x=torch.tensor(seen), x_next=torch.tensor(following), **step))
    assert any(step.terminated for step in steps)
    assert any(step.truncated for step in steps)
    batch = as_batch(job.spec, played.trajectories[:4])
    return model, steps, lambda: model.update(batch, [4], Counters())


def rest_of_episode(steps, start):
    """As far as it lies in the same trajectory."""
    rest = []
    for step in steps[start : start - start % UNROLL + UNROLL]:
        rest.append(step)
        if step.terminated or step.truncated:
            break
    return rest


def actor_critic(policy):
    """π(·|x) and V(x), for one observation."""

    def features(x):
        return policy.encode({"observation": x[None]})

    def pi(x):
        return torch.distributions.Categorical(logits=policy.action_head(features(x).policy)[0])

    return pi, lambda x: policy.value_head(features(x).value)[0, 0]


def gradient_of(loss, weights):
    found = torch.autograd.grad(loss, weights, materialize_grads=True, retain_graph=True)
    return torch.cat([part.flatten() for part in found])


def assert_follows(optimization, expected):
    assert expected.norm() > 0.1
    torch.testing.assert_close(optimization.gradient, expected, rtol=1e-3, atol=1e-4)
