"""From an environment's steps, through the actor's recorder and the codec, to the loss."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from headrace.actor.unroll import Recorder
from headrace.core.codec import Codec, signature_of
from headrace.core.spaces import Spaces
from headrace.envs.registry import make_env
from headrace.learner.config import PpoConfig
from headrace.learner.ppo import Ppo
from headrace.policy.networks import Policy, make_policy
from headrace.policy.spec import NetworkConfig

CPU = torch.device("cpu")


class ReadsTheCounter(Policy):
    """Uniform over actions. Its value is `scale` x (100 x episode + step)."""

    def __init__(self, scale):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(float(scale)))

    def forward(self, observations):
        values = self.scale * (100 * observations[:, 0] + observations[:, 1])
        return torch.zeros(len(observations), 4), values


def collect(env_id, unroll, unrolls, probability=0.25):
    """Successive unrolls of one environment, as one batch."""
    env = make_env(f"toy_envs:{env_id}", {}, count=1, seed=0)
    recorder, payloads = Recorder(env.reset(), unroll, gamma=0.5), []
    for time in range(unroll * unrolls):
        actions = np.array([time % 3])
        if done := recorder.record(actions, np.log([probability]), 1, env.step(actions)):
            (trajectory,) = done.trajectories()
            codec = Codec(signature_of(trajectory))
            payloads.append(codec.encode(codec.arrays(trajectory)))
    data, lengths = codec.decode([codec.parse(payload, 10**9) for payload in payloads])
    return SimpleNamespace(data=data, lengths=lengths), env.spaces


def prepare(batch, policy, **settings):
    """By default the policy that acted is as likely to act so as this one: every weight is 1."""
    config = PpoConfig(normalize_rewards=False, **settings)
    ppo = Ppo(policy, config, CPU, bf16=False, chunk=3, check_stop=lambda: None)
    return ppo.prepare(batch, torch.from_numpy(batch.data["observation"]).flatten(0, 1))


# Two episodes: one that terminates after 3 steps, and one that is truncated after 5.
REWARDS = [1, 2, 3, 11, 12, 13, 14, 15]


@pytest.mark.parametrize("unroll", [1, 2, 4, 8])
def test_a_truncated_episode_bootstraps_from_its_own_last_observation(unroll):
    batch, _ = collect("Counting-v0", unroll, 8 // unroll)
    samples = prepare(batch, ReadsTheCounter(1), gamma=1, gae_lambda=0)
    # Nothing follows the termination, and 105 follows the truncation: not 200, the next start.
    following = [1, 2, 0, 101, 102, 103, 104, 105]
    assert samples.targets.tolist() == np.add(REWARDS, following).tolist()


@pytest.mark.parametrize("unroll", [1, 2, 4, 8])
def test_every_reward_reaches_the_loss_once_wherever_unrolls_are_cut(unroll):
    batch, _ = collect("Counting-v0", unroll, 8 // unroll)
    samples = prepare(batch, ReadsTheCounter(0), gamma=1, gae_lambda=0)
    assert samples.targets.tolist() == samples.advantages.tolist() == REWARDS


def test_a_reward_on_an_unrolls_last_step_counts_in_that_unroll_only():
    batch, _ = collect("Counting-v0", unroll=2, unrolls=2)
    samples = prepare(batch, ReadsTheCounter(0), gamma=1, gae_lambda=1)
    assert samples.targets.tolist() == [1 + 2, 2, 3, 11]


def test_episode_returns_are_raw_and_span_unrolls():
    batch, _ = collect("Counting-v0", unroll=2, unrolls=4)
    assert batch.lengths["episode_return"].tolist() == [0, 1, 0, 1]
    assert batch.data["episode_return"][[1, 3], 0].tolist() == [6, 65]
    assert batch.data["discounted_return"][:2].ravel().tolist() == [1, 2.5, 4.25, 11]


def test_stale_actions_are_weighted_by_how_likely_they_are_now():
    batch, _ = collect("Counting-v0", unroll=2, unrolls=1, probability=0.5)
    decoupled = prepare(batch, ReadsTheCounter(0), gamma=1, gae_lambda=1, correction="decoupled")
    assert decoupled.weights.tolist() == pytest.approx([0.5, 0.5])
    assert decoupled.anchor_log_probs.exp().tolist() == pytest.approx([0.25, 0.25])
    vtrace = prepare(batch, ReadsTheCounter(0), gamma=1, gae_lambda=1, correction="vtrace")
    assert vtrace.targets.tolist() == pytest.approx([0.5 * 1 + 0.25 * 2, 0.5 * 2])
    assert vtrace.anchor_log_probs.exp().tolist() == pytest.approx([0.5, 0.5])


def updated(policy, batch, device=CPU, bf16=False, chunk=16):
    config = PpoConfig(batch_steps=16, minibatch_steps=16, epochs=1, max_gradient_norm=1e9)
    ppo = Ppo(copy.deepcopy(policy), config, device, bf16, chunk, lambda: None)
    figures = ppo.update(batch)
    return figures, torch.cat([p.grad.cpu().flatten() for p in ppo.policy.parameters()])


@pytest.fixture(params=["mlp", "nature", "impala"])
def policy_and_batch(request):
    torch.manual_seed(0)
    batch, spaces = collect("Noise-v0", unroll=8, unrolls=2, probability=1 / 3)
    batch.data["reward"] = batch.data["action"].astype(np.float32)
    return make_policy(NetworkConfig(type=request.param), spaces), batch


def test_chunking_a_minibatch_does_not_change_its_gradient(policy_and_batch):
    (figures, whole), (chunked_figures, chunked) = (
        updated(*policy_and_batch, chunk=chunk) for chunk in (16, 5)
    )
    assert whole.norm() > 0
    assert (chunked - whole).norm() < 1e-3 * whole.norm()
    assert chunked_figures == pytest.approx(figures, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_bf16_follows_the_fp32_gradient(policy_and_batch, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    _, exact = updated(*policy_and_batch)
    _, rounded = updated(*policy_and_batch, device=torch.device(device), bf16=True)
    assert torch.cosine_similarity(exact, rounded, dim=0) > 0.95
    assert not torch.equal(exact, rounded)


def test_the_impala_cnn_has_the_published_size():
    spaces = Spaces(observation_shape=(64, 64, 3), action_count=15)
    policy = make_policy(NetworkConfig(type="impala"), spaces)
    stages = [(3, 16), (16, 32), (32, 32)]
    convolutions = sum((9 * i + 1) * o + 4 * (9 * o + 1) * o for i, o in stages)
    dense = (8 * 8 * 32 + 1) * 256 + (256 + 1) * (15 + 1)
    assert sum(p.numel() for p in policy.parameters()) == convolutions + dense
