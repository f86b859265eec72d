"""PPO (Schulman et al., 2017) for data that is a few updates old."""

import torch
from torch import Tensor

from ...nets.tensors import Tensors
from ..actor_critic import ActorCritic, Prediction, Predictor, forget_stale_values
from ..agent import Agent, UpdateContext, fit
from ..losses import advantages_and_targets, approximate_kl, clipped_policy_loss, value_loss
from ..trajectories import Steps, Trajectories
from .config import PpoConfig

_MAX_WEIGHT = 2.0
"""Bounds the variance that a rare action of an older policy can add."""


class Ppo(Agent[ActorCritic, PpoConfig]):
    policy_type = ActorCritic
    config_type = PpoConfig

    def update(self, batch: Trajectories, context: UpdateContext) -> None:
        improve(self.policy, self.config, batch, context)


def improve(
    policy: ActorCritic, config: PpoConfig, batch: Trajectories, context: UpdateContext
) -> Tensor:
    """One update of PPO. Returns the value targets."""
    predictor = Predictor(policy, context)
    forget_stale_values(batch)
    if batch.values is None or batch.next_values is None:
        current = predictor.review(batch)
    else:  # the weights that acted stand in for the current ones
        current = Prediction(batch.log_probs, {}, batch.values, batch.next_values)
    ratios = (current.log_probs - batch.log_probs).exp()
    ones = torch.ones_like(ratios)
    if config.correction == "decoupled":
        anchors = current.log_probs
        weights = ratios.clamp(max=_MAX_WEIGHT)
        traces = ones
    else:
        anchors = batch.log_probs
        weights = ones
        traces = ratios.clamp(max=1)
    advantages, targets = advantages_and_targets(
        rewards=batch.rewards,
        values=current.values,
        following=current.next_values,
        ended=batch.terminated | batch.truncated,
        weights=traces,
        gamma=config.gamma,
        lam=config.gae_lambda,
    )
    explained = 1 - advantages.square() / (targets.var(correction=0) + 1e-8)
    advantages = context.standardize(advantages, config.advantage_floor)
    entropy_weight = context.value_of(config.entropy_weight)

    def loss(steps: Steps) -> Tensors:
        now = predictor.predict(batch, steps)
        log_ratios = now.log_probs - anchors[steps]
        surrogate = clipped_policy_loss(log_ratios, weights[steps], advantages[steps], config.clip)
        value = value_loss(now.values, targets[steps])
        bonus = entropy_weight * now.entropies["entropy"]
        return {
            "loss": surrogate + config.value_weight * value - bonus,
            "policy_loss": surrogate,
            "value_loss": value,
            "explained_variance": explained[steps],
            "kl": approximate_kl(now.log_probs.detach() - current.log_probs[steps]),
            "clip_fraction": log_ratios.detach().expm1().abs() > config.clip,
            **now.entropies,
        }

    fit(context, config, loss, config.max_kl)
    return targets
