"""This PPO (Schulman et al., 2017) corrects for data that is a few updates old."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...nets.tensors import Tensors
from ..actor_critic import ActorCritic, Prediction, Predictor
from ..agent import Agent, UpdateContext, fit
from ..losses import advantages_and_targets, approximate_kl, clipped_policy_loss, value_loss
from ..trajectories import Steps, Trajectories
from .config import PpoConfig

_MAX_WEIGHT = 2.0
"""This cap on importance weights bounds the variance that an older policy's rare action adds."""
_STALE_LAG = 2
"""The actors' values are ignored from this lag on.

They cost no learning at a lag of 1.2, but a fifth more steps at 2.2.
"""


class PpoTargets(NamedTuple):
    """PPO computes these once for a batch, before its epochs.

    Each tensor is (B, T). `Ppo.loss` gets only the minibatch's part, as (n, length).
    """

    advantages: Tensor
    """The advantages are standardised over all ranks. They are 0 at an overridden step."""
    values: Tensor
    """The values are the targets of the value loss."""
    anchor_log_probs: Tensor
    """The anchor is the policy around which the probability ratio is clipped."""
    weights: Tensor
    """The importance weights are pi_anchor(a|s) / pi_behaviour(a|s), with a cap."""
    initial_log_probs: Tensor
    """The initial policy is the one with which this update began. The KL is measured from it."""
    explained_variance: Tensor
    overridden: Tensor
    """This flag is true where an outside simulator applied another action than the policy's."""


class Ppo(Agent[ActorCritic, PpoConfig]):
    """This agent does proximal policy optimisation. To change only the loss, override `loss`."""

    policy_type = ActorCritic
    config_type = PpoConfig

    def update(self, batch: Trajectories, context: UpdateContext) -> None:
        self.ppo_update(batch, context)

    def ppo_update(self, batch: Trajectories, context: UpdateContext) -> PpoTargets:
        """Takes an optimiser step on each minibatch of each epoch, and returns the targets."""
        targets = self.targets(batch, context)
        predictor = Predictor(self.policy, context)

        def minibatch_loss(steps: Steps) -> Tensors:
            own_targets = PpoTargets(*steps.select(*targets))
            return self.loss(predictor.predict(batch, steps), own_targets, context)

        fit(context, self.config, minibatch_loss, self.config.max_kl)
        return targets

    def targets(self, batch: Trajectories, context: UpdateContext) -> PpoTargets:
        """Estimates advantages and value targets with the current weights."""
        config = self.config
        if batch.values is None or batch.next_values is None or batch.lag >= _STALE_LAG:
            current = Predictor(self.policy, context).evaluate(batch)
        else:  # the weights that acted stand in for the current ones
            current = Prediction(batch.log_probs, {}, batch.values, batch.next_values)
        ratios = (current.log_probs - batch.log_probs).exp()
        ones = torch.ones_like(ratios)
        is_decoupled = config.correction == "decoupled"
        advantages, values = advantages_and_targets(
            rewards=batch.rewards,
            values=current.values,
            bootstrap_values=current.next_values,
            ended=batch.terminated | batch.truncated,
            weights=ones if is_decoupled else ratios.clamp(max=1),
            gamma=config.gamma,
            lam=config.gae_lambda,
        )
        # An override is part of the world: its rewards reach the values and the earlier steps.
        standardized = context.standardize(advantages, config.advantage_floor)
        return PpoTargets(
            advantages=standardized.masked_fill(batch.overridden, 0),
            values=values,
            anchor_log_probs=current.log_probs if is_decoupled else batch.log_probs,
            weights=ratios.clamp(max=_MAX_WEIGHT) if is_decoupled else ones,
            initial_log_probs=current.log_probs,
            explained_variance=1 - advantages.square() / (values.var(correction=0) + 1e-8),
            overridden=batch.overridden,
        )

    def loss(self, prediction: Prediction, targets: PpoTargets, context: UpdateContext) -> Tensors:
        """Returns the loss of each step of a minibatch as `loss`, and other terms to log.

            r    = pi(a|s) / pi_anchor(a|s)
            loss = -w * min(r * A, clamp(r, 1 - clip, 1 + clip) * A)
                   + value_weight * (V - target)^2 / 2 - entropy_weight * entropy

        Args:
            prediction: (n, length), the network's outputs, with gradients.
            targets: (n, length), with the advantages A and the importance weights w.
            context: gives the current value of a schedule.
        """
        config = self.config
        clip = context.value_of(config.clip_schedule)
        log_ratios = prediction.log_probs - targets.anchor_log_probs
        policy = clipped_policy_loss(log_ratios, targets.weights, targets.advantages, clip)
        value = value_loss(prediction.values, targets.values)
        loss = policy.add(value, alpha=config.value_weight)
        if entropy_weight := context.value_of(config.entropy_weight):
            entropy = prediction.entropies["entropy"].masked_fill(targets.overridden, 0)
            loss = loss.sub(entropy, alpha=entropy_weight)
        return {
            "loss": loss,
            "policy_loss": policy,
            "value_loss": value,
            "explained_variance": targets.explained_variance,
            "kl": approximate_kl(prediction.log_probs.detach() - targets.initial_log_probs),
            "clip_fraction": log_ratios.detach().expm1().abs_() > clip,
            **prediction.entropies,
        }
