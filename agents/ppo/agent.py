"""PPO (Schulman et al., 2017) for data that is a few updates old."""

import torch

from ...learner.algorithm import Algorithm
from ...nets.inputs import Tensors
from ..losses import approximate_kl, clipped_policy_loss
from ..prediction import Prediction
from ..returns import advantages_and_targets
from ..trajectories import Steps, Trajectories

_MAX_WEIGHT = 2.0
"""Bounds the variance that a rare action of an older policy can add."""


class Ppo(Algorithm):
    def update(self, batch: Trajectories) -> None:
        trainer, config = self.trainer, self.trainer.config
        if batch.values is None or batch.next_values is None:
            current = trainer.review(batch)
        else:  # the weights that acted stand in for the current ones
            current = Prediction(batch.log_probs, {}, batch.values, batch.next_values)
        ratios = (current.log_probs - batch.log_probs).exp()
        ones = torch.ones_like(ratios)
        if config.correction == "decoupled":
            anchors, weights, traces = current.log_probs, ratios.clamp(max=_MAX_WEIGHT), ones
        else:
            anchors, weights, traces = batch.log_probs, ones, ratios.clamp(max=1)
        advantages, targets = advantages_and_targets(
            *(batch.rewards, current.values, current.next_values),
            *(batch.terminated | batch.truncated, traces),
            *(config.gamma, config.gae_lambda),
        )
        explained = 1 - advantages.square() / (targets.var(correction=0) + 1e-8)
        advantages = trainer.standardize(advantages)

        def loss(steps: Steps) -> Tensors:
            now = trainer.predict(batch, steps)
            log_ratios = now.log_probs - anchors[steps]
            policy = clipped_policy_loss(log_ratios, weights[steps], advantages[steps], config.clip)
            value = 0.5 * (now.values - targets[steps]).square()
            bonus = trainer.entropy_weight * now.entropies["entropy"]
            return {
                "loss": policy + config.value_weight * value - bonus,
                "policy_loss": policy,
                "value_loss": value,
                "explained_variance": explained[steps],
                "kl": approximate_kl(now.log_probs.detach() - current.log_probs[steps]),
                "clip_fraction": log_ratios.detach().expm1().abs() > config.clip,
                **now.entropies,
            }

        trainer.fit(loss)
