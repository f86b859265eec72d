"""Categorical values, ensembles, and the tools for batch norm."""

import copy

import pytest
import torch
from rollouts import CPU, flat_weights, make_job, scramble

from headrace.agents.factory import make_policy
from headrace.nets.feed_forward import Ensemble, FeedForward
from headrace.nets.layers import make_target
from headrace.nets.normalization import (
    measuring_statistics,
    normalize_weights,
    using_running_statistics,
)
from headrace.nets.values import CategoricalValues


def test_a_backup_splits_each_atom_between_its_neighbours():
    values = CategoricalValues(0.9, size=11)  # the atoms are the integers from -5 to 5
    logits = torch.full((3, 11), -torch.inf).index_fill(1, torch.tensor([5, 9]), 0)  # 0 and 4
    found = values.backup(logits, torch.tensor([0.25, -2.0, 3.0]), torch.tensor([0.5, 0.0, 1.0]))
    expected = torch.zeros(3, 11)
    expected[0, 5:9] = torch.tensor([0.375, 0.125, 0.375, 0.125])  # 0.25 and 2.25
    expected[1, 3] = 1
    expected[2, [8, 10]] = 0.5  # 3, and 7, which is out of range
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(values.mean(found.log()), torch.tensor([1.25, -2, 4]))


def test_a_backup_of_nan_is_nan_and_no_index_error():
    nan = torch.tensor([torch.nan])
    assert CategoricalValues(0.9).backup(torch.zeros(1, 101), nan, nan).isnan().any()


@pytest.mark.parametrize("reward", [1e-6, -1.0, 1e6])
@pytest.mark.parametrize(("gamma", "length"), [(0.9, None), (0.999, None), (0.999, 50), (1, 400)])
def test_the_value_of_a_steady_reward_fills_most_of_the_range(reward, gamma, length):
    """`length` is that of an episode which terminates."""
    times = torch.arange(length or 5000)
    fields = {
        "reward": torch.full(times.shape, reward),
        "discounted_return": reward * (min(gamma, 0.99) ** times).cumsum(0),
        "terminated": times + 1 == (length or 0),
    }
    scaled = CategoricalValues(gamma).scale_rewards(fields, fields["reward"])
    assert 3.5 < (scaled * gamma**times).sum() * (1 if reward > 0 else -1) < 5


def twins(env="Pendulum-v1", **norms):
    job = make_job(env, "algorithm=sac", "network.hidden=[6, 5]")
    inputs = make_policy(job.spec, CPU).inputs
    ensemble = Ensemble(FeedForward(inputs, 3, 2, **norms) for _ in range(2))
    scramble(ensemble, 0, 0.1)
    seen = {name: torch.rand(8, *each.shape[1:]) for name, each in inputs.example().items()}
    return ensemble, (seen, torch.randn(8, 2))


@pytest.mark.parametrize(
    ("env", "norms"),
    [
        ("Pendulum-v1", {}),
        ("Pendulum-v1", {"layer_norm": True}),
        ("Pendulum-v1", {"batch_norm": True}),
        ("toy_envs:Camera-v0", {"batch_norm": True}),
    ],
)
def test_an_ensemble_computes_what_its_members_do(env, norms):
    ensemble, arguments = twins(env, **norms)
    members = copy.deepcopy(ensemble)
    for is_training in (True, False):
        found = ensemble.train(is_training)(*arguments)
        expected = torch.stack([member(*arguments) for member in members.train(is_training)])
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(
            torch.autograd.grad(found.square().sum(), list(ensemble.parameters())),
            torch.autograd.grad(expected.square().sum(), list(members.parameters())),
            atol=1e-4,
            rtol=1e-3,
        )


def test_an_ensemble_with_batch_norm_trains_on_a_single_step():
    ensemble, (seen, actions) = twins(batch_norm=True)
    assert ensemble({"observation": seen["observation"][:1]}, actions[:1]).isfinite().all()
    assert all(buffer.isfinite().all() for buffer in ensemble.buffers())


def test_a_measured_target_gives_what_the_network_does_on_that_batch():
    ensemble, (seen, actions) = twins(batch_norm=True)
    many = ({"observation": seen["observation"].repeat(500, 1)}, actions.repeat(500, 1))
    target = make_target(ensemble)
    with measuring_statistics(target):
        target(*many)
    before = flat_weights(target)
    torch.testing.assert_close(target(seen, actions), ensemble(seen, actions), atol=1e-4, rtol=0)
    assert torch.equal(flat_weights(target), before)


def test_running_statistics_are_used_and_kept_only_within_the_block():
    ensemble, arguments = twins(batch_norm=True)
    before = flat_weights(ensemble)
    with using_running_statistics(ensemble):
        torch.testing.assert_close(ensemble(*arguments), make_target(ensemble)(*arguments))
    assert torch.equal(flat_weights(ensemble), before)
    ensemble(*arguments)
    assert not torch.equal(flat_weights(ensemble), before)


def test_normalized_weights_keep_their_direction():
    layer = torch.nn.Linear(2, 2)
    layer.weight.data = torch.tensor([[3.0, -4.0], [0.0, 0.0]])
    normalize_weights(layer)
    torch.testing.assert_close(layer.weight.data, torch.tensor([[0.6, -0.8], [0.0, 0.0]]))
