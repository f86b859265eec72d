"""From an environment's steps, through the actor's recorder and the codec, to an update."""

import gymnasium
import numpy as np
import pytest
import torch
from rollouts import (
    CPU,
    as_batch,
    flat_weights,
    make_job,
    make_model,
    play,
    review,
    through_codec,
    update,
)

from headrace.agents.factory import make_policy
from headrace.core.errors import ConfigError, HeadraceError
from headrace.envs.describe import describe
from headrace.learner import model as model_module
from headrace.learner.data.validator import Validator
from headrace.learner.minibatches import BatchSlice, of_steps, of_trajectories
from headrace.nets.pooling import Pool
from headrace.runs.progress import Counters

SMALL = ("actor.envs=2", "actor.unroll=8", "algorithm={batch_steps: 32, minibatch_steps: 32}")
COURIER = "own_envs:Courier-v0"
# Two episodes: one that terminates after 3 steps, and one that is truncated after 5.
REWARDS = [1, 2, 3, 11, 12, 13, 14, 15]


def counting(unroll, *settings):
    """The value of an observation is 100 x its episode + its step."""
    own = ("network=toy_parts:PassThrough", "actor.envs=1", f"actor.unroll={unroll}")
    job = make_job("toy_envs:Counting-v0", *own, "algorithm.gamma=0.5", *settings)
    model = make_model(job)
    model.policy.value_head.weight.data.zero_()[0, -3:-1] = torch.tensor([100.0, 1.0])
    return job, model, play(job.spec, model.policy, 8 // unroll).trajectories


@pytest.mark.parametrize("frames", [1, 3])
@pytest.mark.parametrize("unroll", [1, 2, 4, 8])
def test_a_truncated_episode_bootstraps_from_its_own_last_observation(unroll, frames):
    job, model, trajectories = counting(unroll, f"env.frame_stack={frames}")
    batch = as_batch(job.spec, trajectories)
    assert batch.rewards.flatten().tolist() == REWARDS
    # Nothing follows the termination, and 105 follows the truncation: not 200, the next start.
    following = review(model, batch).next_values
    assert following.flatten().tolist() == [1, 2, 0, 101, 102, 103, 104, 105]


@pytest.mark.parametrize("memory", ["none", "lstm"])
@pytest.mark.parametrize("frames", [1, 3])
@pytest.mark.parametrize("unroll", [1, 2, 8])
def test_actors_send_the_values_that_the_learner_would_find(unroll, frames, memory):
    settings = (f"env.frame_stack={frames}", f"network.memory={memory}")
    job, model, trajectories = counting(unroll, *settings, "algorithm.correction=adaptive")
    batch = as_batch(job.spec, trajectories)
    found = review(model, batch)
    torch.testing.assert_close((batch.values, batch.next_values), (found.values, found.next_values))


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


@pytest.mark.parametrize("size", [(2, 2), (8, 6), (7, 8), (1, 1)])
def test_pooling_is_the_same_with_and_without_gradients(size):
    maps = torch.randn(3, 4, *size, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.max_pool2d(maps, 3, 2, 1)
    assert torch.equal(Pool()(maps), expected)
    assert torch.equal(Pool()(maps.requires_grad_()), expected)


@pytest.mark.parametrize(("size", "read"), [((64, 64), (60, 60)), ((84, 43), (84, 36))])
def test_the_pixels_that_are_cut_off_for_the_nature_cnn_would_not_have_counted(size, read):
    spec = make_job("procgen:maze", "network.precision=fp32").spec
    images = gymnasium.spaces.Box(0, 255, (*size, 3), np.uint8)
    spaces = describe(images, gymnasium.spaces.Discrete(2), action_masks=False)
    network = make_policy(spec.model_copy(update={"spaces": spaces}), CPU)
    frames = {"observation": torch.randint(0, 256, (2, *size, 3), dtype=torch.uint8)}
    assert network.inputs(frames)["observation"].shape[2:] == read
    uncut = network.encoder({"observation": frames["observation"].permute(0, 3, 1, 2) / 255})
    torch.testing.assert_close(network.encode(frames).policy, uncut, atol=1e-5, rtol=0)


@pytest.mark.parametrize("memory", ["lstm", "gru"])
def test_the_last_observation_of_a_truncated_episode_is_valued_with_that_episodes_memory(memory):
    job, model, trajectories = counting(2, f"network.memory={memory}")
    network, state = model.policy, torch.zeros(1, job.spec.network.state_size)
    actions = np.concatenate([trajectory["action"] for trajectory in trajectories])[3:]
    for time, action in enumerate([0, *actions]):
        state = network.memory(torch.tensor([[1.0, time, action]]), state)
    following = review(model, as_batch(job.spec, trajectories)).next_values
    assert following[-1, -1].item() == pytest.approx(
        network.values(network.memory.output(state)).item(), abs=1e-5
    )


def test_episode_returns_are_raw_and_span_unrolls():
    job, _, trajectories = counting(2)
    rows = Validator(job.spec, 1).validate(through_codec(trajectories))
    assert rows.returns == [(0, 6), (0, 65)]
    assert rows.fixed["discounted_return"][:2].ravel().tolist() == [1, 2.5, 4.25, 11]


@pytest.mark.parametrize("unroll", [1, 2, 4, 16])
def test_stacks_are_rebuilt_as_gymnasium_makes_them_from_frames_sent_once(unroll):
    settings = ("env.frame_stack=4", "actor.envs=1", f"actor.unroll={unroll}")
    job = make_job("toy_envs:Counting-v0", *settings)
    played = play(job.spec, make_policy(job.spec, CPU), 32 // unroll)
    trajectories, seen = played.trajectories, played.seen
    assert {len(trajectory["observation"]) for trajectory in trajectories} == {unroll + 4}
    env = gymnasium.wrappers.FrameStackObservation(gymnasium.make("Counting-v0"), 4)
    batch, expected, finals = as_batch(job.spec, trajectories), [env.reset()[0].flatten()], []
    for action in batch.actions["action"].flatten().tolist():
        stack, _, terminated, truncated, _ = env.step(action)
        finals += [stack.flatten()] * truncated
        expected.append((env.reset()[0] if terminated or truncated else stack).flatten())
    rebuilt = batch.observations(batch.all_steps())["observation"].flatten(0, 1)
    np.testing.assert_array_equal(rebuilt, expected[:-1])
    np.testing.assert_array_equal([step["observation"][0] for step in seen], expected[:-1])
    following = batch.next_observations(batch.all_steps())["observation"]
    np.testing.assert_array_equal(following[batch.truncated], finals)
    goes_on = ~(batch.terminated | batch.truncated).flatten()
    np.testing.assert_array_equal(following.flatten(0, 1)[goes_on], np.array(expected[1:])[goes_on])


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
    torch.testing.assert_close(review(model, batch).log_probs, batch.log_probs, atol=1e-4, rtol=0)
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


def cartpole(*settings):
    job = make_job("CartPole-v1", *SMALL, *settings)
    model = make_model(job)
    return job, model, play(job.spec, model.policy, 2).trajectories


@pytest.mark.parametrize(("correction", "clipped"), [("decoupled", 0), ("vtrace", 1)])
def test_ppo_clips_around_the_current_weights_or_those_that_acted(correction, clipped):
    job, model, trajectories = cartpole(f"algorithm={{epochs: 1, correction: {correction}}}")
    for trajectory in trajectories:
        trajectory["log_prob"] -= 0.5
    assert update(model, job, trajectories)["clip_fraction"] == clipped


def test_the_gradient_is_clipped_to_its_limit():
    job, model, trajectories = cartpole("algorithm.max_gradient_norm=0.001")
    assert update(model, job, trajectories)["gradient_norm"] > 0.1
    assert model.optimizations["main"].gradient.norm().item() == pytest.approx(0.001, rel=1e-3)


def test_the_optimiser_steps_as_torchs_adam_does():
    job, model, trajectories = cartpole("algorithm.epochs=1")
    twin = make_model(job).policy
    adam = torch.optim.Adam(twin.parameters(), lr=1e-3, eps=1e-5)
    for _ in range(3):
        update(model, job, trajectories)
        for ours, theirs in zip(model.policy.parameters(), twin.parameters(), strict=True):
            theirs.grad = ours.grad.clone()
        adam.step()
    torch.testing.assert_close(flat_weights(model.policy), flat_weights(twin), rtol=0, atol=1e-6)


def test_an_update_ends_at_the_kl_limit():
    steps = []
    for limit in ("null", 1e-3):
        job, model, trajectories = cartpole(f"algorithm={{epochs: 30, max_kl: {limit}}}")
        steps.append(update(model, job, trajectories)["optimizer_steps"])
    assert steps[0] == 30
    assert 1 <= steps[1] < 10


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


@pytest.mark.parametrize("cut", [of_steps, of_trajectories])
@pytest.mark.parametrize(("size", "count"), [(1, 4), (5, 3), (8, 16)])
def test_an_epoch_holds_each_step_once(cut, size, count):
    taken = torch.zeros(size, 8)
    parts = cut(BatchSlice(3, size, 20, 8), count, torch.Generator())
    for steps in parts:
        taken[steps] += 1
    assert len(parts) == count
    assert taken.eq(1).all()


def test_bad_trajectories_are_dropped_counted_and_blamed(caplog):
    job, _, trajectories = cartpole()
    trajectories[0]["observation"][3, 1] = np.inf
    trajectories[1]["run"][0] += 1
    validator = Validator(job.spec, most_bad=3)
    kept = validator.validate(through_codec(trajectories))
    np.testing.assert_array_equal(kept.fixed["action"], [t["action"] for t in trajectories[2:]])
    assert (validator.take_counts(), validator.take_counts()) == ([1, 1], [0, 0])
    assert "a non-finite 'observation' from actor 'an-actor'" in caplog.text
    assert validator.validate(through_codec(trajectories[:1] * 2)) is None
    with pytest.raises(HeadraceError, match="3 trajectories in a row were non-finite"):
        validator.validate(through_codec(trajectories[:1]))


def test_batch_norm_trains_with_a_lone_truncation_and_the_anchor_has_no_dropout():
    job, model, trajectories = counting(8, "network=toy_parts:Normed")
    batch = as_batch(job.spec, trajectories)
    torch.testing.assert_close(review(model, batch).log_probs, batch.log_probs)
    assert update(model, job, trajectories)["optimizer_steps"] == 16


def test_the_impala_cnn_has_the_published_size():
    network = make_policy(make_job("procgen:starpilot", "network=impala").spec, CPU)
    stages = [(3, 16), (16, 32), (32, 32)]
    convolutions = sum((9 * i + 1) * o + 4 * (9 * o + 1) * o for i, o in stages)
    dense = (8 * 8 * 32 + 1) * 256 + (256 + 1) * (15 + 1)
    assert sum(p.numel() for p in network.parameters()) == convolutions + dense


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("network=toy_parts:TooManyAxes", r"tensor of \(2, features\), not \(2, 1, 4\)"),
        ("network=toy_parts:PassThru", "Did you mean 'PassThrough'"),
        ("network={type: 'toy_parts:Normed', args: {size: 1}}", "network.args do not suit Normed"),
        ("algorithm=toy_parts:Normed", "has no Agent or Algorithm named 'Normed'"),
        ("algorithm=absent:Thing", "Cannot import 'absent' for algorithm.type"),
    ],
)
def test_a_mistake_in_the_users_own_parts_is_named(setting, said):
    with pytest.raises(ConfigError, match=said):
        make_model(make_job("CartPole-v1", setting))
