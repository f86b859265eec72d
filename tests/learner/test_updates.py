"""What the learner does around any agent's update: chunks, clipping, schedules, normalisers."""

import numpy as np
import pytest
import torch
from rollouts import (
    CPU,
    SMALL,
    cartpole,
    flat_weights,
    make_job,
    make_model,
    play,
    update,
)

from headrace.learner import model as model_module
from headrace.learner.context import BatchSlice, split_by_step, split_by_trajectory
from headrace.runs.progress import Counters


def gradient(job, trajectories, device=CPU):
    model = make_model(job, device)
    return update(model, job, trajectories), model.optimizations["main"].gradient.cpu()


def noise(network, precision):
    settings = (f"network={{type: {network}, precision: {precision}}}", "algorithm.epochs=1")
    job = make_job("toy_envs:Noise-v0", *SMALL, *settings, "algorithm.max_gradient_norm=1e9")
    trajectories = play(job.spec, make_model(job).policy, 2).trajectories
    for trajectory in trajectories:
        trajectory["reward"] = trajectory["action"].astype(np.float32)
    return job, trajectories


@pytest.mark.parametrize("network", ["mlp", "nature", "impala"])
def test_chunking_a_minibatch_does_not_change_its_gradient(network, monkeypatch):
    job, trajectories = noise(network, "fp32")
    metrics, whole = gradient(job, trajectories)
    monkeypatch.setitem(model_module._CPU_CHUNKS, network, 5)
    chunked_figures, chunked = gradient(job, trajectories)
    assert whole.norm().item() == pytest.approx(metrics["gradient_norm"], rel=1e-3)
    assert (chunked - whole).norm() < 1e-3 * whole.norm()
    assert chunked_figures == pytest.approx(metrics, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("network", ["mlp", "nature", "impala"])
def test_bf16_follows_the_fp32_gradient(network):
    job, trajectories = noise(network, "fp32")
    exact, rounded = (gradient(j, trajectories)[1] for j in (job, noise(network, "bf16")[0]))
    assert torch.cosine_similarity(exact, rounded, dim=0) > 0.95
    assert not torch.equal(exact, rounded)


def test_the_gradient_is_clipped_to_its_limit():
    job, model, trajectories = cartpole("algorithm.max_gradient_norm=0.001")
    assert update(model, job, trajectories)["gradient_norm"] > 0.1
    assert model.optimizations["main"].gradient.norm().item() == pytest.approx(0.001, rel=1e-3)


def test_the_optimiser_steps_as_torchs_adam_does():
    job, model, trajectories = cartpole(
        "algorithm={optimizer: adam, epochs: 1, learning_rate: 1e-3}",
        "network.normalize_observations=false",
    )
    twin = make_model(job).policy
    adam = torch.optim.Adam(twin.parameters(), lr=1e-3, eps=1e-5)
    for _ in range(3):
        update(model, job, trajectories)
        for ours, theirs in zip(model.policy.parameters(), twin.parameters(), strict=True):
            theirs.grad = ours.grad.clone()
        adam.step()
    torch.testing.assert_close(flat_weights(model.policy), flat_weights(twin), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("schedule", "quarter", "end"),
    [
        ("0.4", 0.4, 0.4),
        ("{start: 0.4, end: 0}", 0.3, 0),
        ("{start: 0.4, end: 0.2, steps: 500}", 0.3, 0.2),
        ("{start: 0.4, end: 0, shape: cosine}", 0.2 + 0.2 * 0.5**0.5, 0),
        ("{start: 0.16, end: 0.01, shape: exponential}", 0.08, 0.01),
    ],
)
def test_schedules_follow_the_steps_trained(schedule, quarter, end):
    both = (f"algorithm.{key}={schedule}" for key in ("learning_rate", "entropy_weight"))
    job, model, trajectories = cartpole("steps=1000", "algorithm.epochs=1", *both)
    bias = model.policy.value_head.bias
    metrics = update(model, job, trajectories, Counters(steps=250))
    assert metrics["entropy_weight"] == pytest.approx(quarter)
    assert abs(bias.item()) == pytest.approx(quarter, rel=1e-2)  # Adam's first step is the rate
    assert update(model, job, trajectories, Counters(steps=2000))["learning_rate"] == end


def test_normalisers_hold_the_moments_of_all_that_was_trained_on():
    job, model, trajectories = cartpole("network.normalize_observations=true")
    for half in (trajectories[:2], trajectories[2:]):
        update(model, job, half)
    seen = np.concatenate([trajectory["observation"][:-1] for trajectory in trajectories])
    inputs = model.policy.inputs({"observation": torch.from_numpy(seen)})["observation"]
    np.testing.assert_allclose(inputs, (seen - seen.mean(0)) / seen.std(0), atol=0.05)
    returns = np.concatenate([trajectory["discounted_return"] for trajectory in trajectories])
    scaled = model.returns.scale(torch.tensor([2.0, -1e6]))
    np.testing.assert_allclose(scaled, [2 / returns.std(), -10], rtol=1e-3)


@pytest.mark.parametrize("cut", [split_by_step, split_by_trajectory])
@pytest.mark.parametrize(("size", "count"), [(1, 4), (5, 3), (8, 16)])
def test_an_epoch_holds_each_step_once(cut, size, count):
    taken = torch.zeros(size, 8)
    parts = cut(BatchSlice(3, size, 20, 8), count, torch.Generator())
    for steps in parts:
        taken[steps] += 1
    assert len(parts) == count
    assert taken.eq(1).all()
