"""PPO (Schulman et al., 2017) for data that is a few updates old."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..client import Batch
from ..policy import categorical
from ..policy.networks import Policy
from .advantages import advantages_and_targets, next_values
from .config import PpoConfig
from .losses import clipped_policy_loss
from .reward_scale import RewardScale

_MAX_WEIGHT = 5.0
"""Bounds the variance that a rare action of a much older policy can add."""
_METRICS = ("policy_loss", "value_loss", "entropy", "kl", "clip_fraction")


class Samples(NamedTuple):
    """One entry for each step."""

    rows: Tensor
    """Where its observation is."""
    actions: Tensor
    anchor_log_probs: Tensor
    weights: Tensor
    advantages: Tensor
    targets: Tensor

    def take(self, indices: Tensor | slice) -> "Samples":
        return Samples(*(column[indices] for column in self))


class Ppo:
    def __init__(
        self,
        policy: Policy,
        config: PpoConfig,
        device: torch.device,
        bf16: bool,
        chunk: int,
        check_stop: Callable[[], None],
    ) -> None:
        """At most `chunk` steps go through the network at once, with `check_stop` between."""
        self.policy = policy.to(device)
        self.optimizer = torch.optim.Adam(
            policy.parameters(), config.learning_rate, eps=1e-5, fused=True
        )
        self.reward_scale = RewardScale()
        self._config, self._device, self._bf16 = config, device, bf16
        self._chunk, self._check_stop = chunk, check_stop

    def update(self, batch: Batch) -> dict[str, float]:
        config = self._config
        observations = torch.from_numpy(batch.data["observation"]).to(self._device).flatten(0, 1)
        samples = self.prepare(batch, observations)
        totals = torch.zeros(len(_METRICS) + 1, device=self._device)
        minibatches = 0
        for _ in range(config.epochs):
            order = torch.randperm(len(samples.rows), device=self._device)
            for indices in torch.split(order, config.minibatch_steps):
                totals += self._step(observations, samples.take(indices))
                minibatches += 1
        means = (totals / minibatches).tolist()
        return dict(zip((*_METRICS, "gradient_norm"), means, strict=True))

    def _forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        self._check_stop()
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16):
            return self.policy.forward(observations)

    def _evaluate(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        chunks = torch.split(observations, self._chunk)
        logits, values = zip(*map(self._forward, chunks), strict=True)
        return torch.cat(logits), torch.cat(values)

    @torch.no_grad()
    def prepare(self, batch: Batch, observations: Tensor) -> Samples:
        """Values and probabilities come from today's weights, not from those that acted."""
        config, data = self._config, dict(batch.data)
        if config.normalize_rewards:
            self.reward_scale.observe(data["discounted_return"])
            data["reward"] = self.reward_scale.apply(data["reward"])
        actions, acted_log_probs, rewards, terminated, truncated = (
            torch.from_numpy(data[name]).to(self._device)
            for name in ("action", "log_prob", "reward", "terminated", "truncated")
        )
        count, length = actions.shape
        rows = torch.arange(len(observations), device=self._device).view(count, length + 1)
        rows = rows[:, :-1].flatten()
        logits, values = self._evaluate(observations)
        values = values.view(count, length + 1)
        log_probs, _ = categorical.log_prob_and_entropy(logits[rows], actions.flatten())
        ratios = (log_probs.view(count, length) - acted_log_probs).exp()

        finals = torch.from_numpy(data["final_observation"])
        is_real = torch.arange(finals.shape[1]) < torch.from_numpy(
            batch.lengths["final_observation"][:, None]
        )
        final_values = values.new_empty(0)
        if is_real.any():
            final_values = self._evaluate(finals[is_real].to(self._device))[1]
        following = next_values(values, final_values, terminated, truncated)

        ones = torch.ones_like(ratios)
        if config.correction == "decoupled":
            anchors, loss_weights, trace_weights = log_probs, ratios.clamp(max=_MAX_WEIGHT), ones
        else:
            anchors, loss_weights, trace_weights = acted_log_probs, ones, ratios.clamp(max=1)
        advantages, targets = advantages_and_targets(
            *(rewards, values[:, :-1], following, terminated | truncated, trace_weights),
            *(config.gamma, config.gae_lambda),
        )
        columns = (rows, actions, anchors, loss_weights, advantages, targets)
        return Samples(*(column.flatten() for column in columns))

    def _step(self, observations: Tensor, samples: Samples) -> Tensor:
        config, size = self._config, len(samples.rows)
        deviation, mean = torch.std_mean(samples.advantages, correction=0)
        samples = samples._replace(advantages=(samples.advantages - mean) / (deviation + 1e-8))
        self.optimizer.zero_grad()
        sums = torch.zeros(len(_METRICS), device=self._device)
        for start in range(0, size, self._chunk):
            part = samples.take(slice(start, start + self._chunk))
            logits, values = self._forward(observations.index_select(0, part.rows))
            log_probs, entropies = categorical.log_prob_and_entropy(logits, part.actions)
            policy_loss = clipped_policy_loss(
                log_probs, part.anchor_log_probs, part.weights, part.advantages, config.clip
            ).sum()
            value_loss, entropy = 0.5 * (values - part.targets).square().sum(), entropies.sum()
            loss = policy_loss + config.value_weight * value_loss - config.entropy_weight * entropy
            (loss / size).backward()  # type: ignore[no-untyped-call]
            with torch.no_grad():
                log_ratios = log_probs - part.anchor_log_probs
                changes = log_ratios.expm1()
                kl, clipped = (changes - log_ratios).sum(), (changes.abs() > config.clip).sum()
                sums += torch.stack((policy_loss, value_loss, entropy, kl, clipped))
        norm = torch.nn.utils.clip_grad_norm_(self.policy.parameters(), config.max_gradient_norm)
        # As GradScaler does it: the fused step is skipped on the device, with no wait for the host.
        self.optimizer.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
        self.optimizer.step()
        return torch.cat((sums / size, norm[None]))
