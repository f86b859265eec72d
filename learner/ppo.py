"""PPO (Schulman et al., 2017) for data that is a few updates old."""

import torch

from ..policy.inputs import Tensors
from .advantages import advantages_and_targets
from .algorithm import Algorithm, Steps, Trajectories
from .losses import approximate_kl, clipped_policy_loss

_MAX_WEIGHT = 2.0
"""Bounds the variance that a rare action of an older policy can add."""


class Ppo(Algorithm):
    def update(self, batch: Trajectories) -> None:
        trainer, config = self.trainer, self.trainer.config
        # Ratios are clipped around the current weights. Clipped around those that acted, each
        # update would pull back towards older weights, and undo the one before.
        anchor = trainer.review(batch)
        weights = (anchor.log_probs - batch.log_probs).exp().clamp(max=_MAX_WEIGHT)
        # Plain GAE: V-trace's clipped weights would shorten the traces, as a lower λ does.
        advantages, targets = advantages_and_targets(
            *(batch.rewards, anchor.values, anchor.next_values),
            *(batch.terminated | batch.truncated, torch.ones_like(weights)),
            *(config.gamma, config.gae_lambda),
        )
        explained = 1 - advantages.square() / (targets.var(correction=0) + 1e-8)
        advantages = trainer.standardize(advantages)

        def loss(steps: Steps) -> Tensors:
            now = trainer.predict(batch, steps)
            log_ratios = now.log_probs - anchor.log_probs[steps]
            policy = clipped_policy_loss(log_ratios, weights[steps], advantages[steps], config.clip)
            value = 0.5 * (now.values - targets[steps]).square()
            bonus = trainer.entropy_weight * now.entropies["entropy"]
            return {
                "loss": policy + config.value_weight * value - bonus,
                "policy_loss": policy,
                "value_loss": value,
                "explained_variance": explained[steps],
                "kl": approximate_kl(log_ratios.detach()),
                "clip_fraction": log_ratios.detach().expm1().abs() > config.clip,
                **now.entropies,
            }

        trainer.fit(loss)
