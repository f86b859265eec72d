"""What the learner finds for stored steps, against what the actor saw and did."""

import gymnasium
import numpy as np
import pytest
import torch
from rollouts import (
    SMALL,
    as_batch,
    counting,
    flat_weights,
    make_job,
    make_model,
    play,
    predict_all,
    update,
)

COURIER = "own_envs:Courier-v0"


# Two episodes: one that terminates after 3 steps, and one that is truncated after 5.
REWARDS = [1, 2, 3, 11, 12, 13, 14, 15]


@pytest.mark.parametrize("frames", [1, 3])
@pytest.mark.parametrize("unroll", [1, 2, 4, 8])
def test_a_truncated_episode_bootstraps_from_its_own_last_observation(unroll, frames):
    job, model, trajectories = counting(unroll, f"env.frame_stack={frames}")
    batch = as_batch(job.spec, trajectories)
    assert batch.rewards.flatten().tolist() == REWARDS
    # Nothing follows the termination, and 105 follows the truncation: not 200, the next start.
    following = predict_all(model, batch).next_values
    assert following.flatten().tolist() == [1, 2, 0, 101, 102, 103, 104, 105]


@pytest.mark.parametrize("memory", ["none", "lstm"])
@pytest.mark.parametrize("frames", [1, 3])
@pytest.mark.parametrize("unroll", [1, 2, 8])
def test_actors_send_the_values_that_the_learner_would_find(unroll, frames, memory):
    settings = (f"env.frame_stack={frames}", f"network.memory={memory}")
    job, model, trajectories = counting(unroll, *settings, "algorithm.correction=adaptive")
    batch = as_batch(job.spec, trajectories)
    found = predict_all(model, batch)
    torch.testing.assert_close((batch.values, batch.next_values), (found.values, found.next_values))


@pytest.mark.parametrize("memory", ["lstm", "gru"])
def test_the_last_observation_of_a_truncated_episode_is_valued_with_that_episodes_memory(memory):
    job, model, trajectories = counting(2, f"network.memory={memory}")
    network, state = model.policy, torch.zeros(1, job.spec.network.state_size)
    actions = np.concatenate([trajectory["action"] for trajectory in trajectories])[3:]
    for time, action in enumerate([0, *actions]):
        state = network.memory(torch.tensor([[1.0, time, action]]), state)
    following = predict_all(model, as_batch(job.spec, trajectories)).next_values
    assert following[-1, -1].item() == pytest.approx(
        network.values(network.memory.output(state)).item(), abs=1e-5
    )


@pytest.mark.parametrize(
    ("env_id", "settings"),
    [
        (COURIER, ["network.memory=lstm", "env.frame_stack=2", "env.args.size=2"]),
        (COURIER, ["env.wrappers=[{type: 'own_envs:CourierWithMap'}]", "network.pooled=true"]),
        ("own_envs:Recall-v0", ["network.memory=gru"]),
        ("toy_envs:Noise-v0", ["network={type: impala, width: 2}", "env.frame_stack=3"]),
        ("Pendulum-v1", ["env.args.max_episode_steps=11"]),
        ("Taxi-v4" if "Taxi-v4" in gymnasium.registry else "Taxi-v3", []),
    ],
)
@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_the_learner_finds_the_probabilities_that_the_actor_acted_on(env_id, settings, algorithm):
    job = make_job(env_id, *SMALL, "network.precision=fp32", f"algorithm={algorithm}", *settings)
    model = make_model(job)
    torch.nn.init.normal_(model.policy.action_head.weight, std=0.3)
    trajectories = play(job.spec, model.policy, 6).trajectories
    batch = as_batch(job.spec, trajectories)
    assert batch.log_probs.std() > 0.05
    torch.testing.assert_close(
        predict_all(model, batch).log_probs, batch.log_probs, atol=1e-4, rtol=0
    )
    before, metrics = flat_weights(model.policy), update(model, job, trajectories)
    assert (metrics["optimizer_steps"], metrics["skipped_steps"]) == (job.algorithm.epochs, 0)
    assert not torch.equal(before, flat_weights(model.policy))


def test_entropy_is_reported_for_each_head_and_counts_only_what_masks_allow():
    job = make_job(COURIER, *SMALL, "algorithm.epochs=1")
    model = make_model(job)
    played = play(job.spec, model.policy, 2)
    trajectories, seen = played.trajectories, played.seen
    metrics = update(model, job, trajectories)
    choices = {name: np.array([step[f"mask.{name}"] for step in seen]) for name in job_heads(job)}
    expected = {
        name: np.log(allowed.sum(-1) + ("ring" in name)).mean() for name, allowed in choices.items()
    }
    assert {name: metrics[f"entropy/action.{name}"] for name in expected} == pytest.approx(
        expected, abs=1e-3
    )
    assert metrics["entropy"] == pytest.approx(sum(expected.values()), abs=1e-3)


def job_heads(job):
    return [name.removeprefix("action.") for name in job.spec.spaces.actions]


def test_batch_norm_trains_with_a_lone_truncation_and_the_anchor_has_no_dropout():
    job, model, trajectories = counting(8, "network=toy_parts:Normed")
    batch = as_batch(job.spec, trajectories)
    torch.testing.assert_close(predict_all(model, batch).log_probs, batch.log_probs)
    assert update(model, job, trajectories)["optimizer_steps"] == 16
