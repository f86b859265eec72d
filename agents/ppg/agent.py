"""PPG (Cobbe et al., 2021) alternates phases of PPO with auxiliary phases that distil values.

Where the value has no encoder of its own, this is the paper's variant with a single network.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...nets.distributions import Distribution
from ...nets.layers import OutputLayer, evaluating, orthogonal
from ...nets.tensors import Tensors
from ..actor_critic import ActorCritic, Predictor
from ..agent import Loss, Optimizer, UpdateContext
from ..losses import value_loss
from ..ppo.agent import Ppo
from ..trajectories import Steps, Trajectories
from .config import PpgConfig


class PhasicPolicy(ActorCritic):
    def values(self, features: Tensor) -> Tensor:
        """Returns the values, and keeps their gradient from reaching the policy's features."""
        return super().values(features.detach() if self.value_encoder is None else features)


class _PhaseBatch(NamedTuple):
    batch: Trajectories
    targets: Tensor


class Ppg(Ppo):
    """PPG is PPO, plus a periodic phase that trains the policy's encoder to predict values.

    That auxiliary phase minimises the loss below. V_aux is an extra head on the policy's features,
    and pi_old is the policy with which the phase began.

        loss = (V_aux - target)^2 / 2 + (V - target)^2 / 2 + clone_weight * KL(pi_old || pi)
    """

    config: PpgConfig
    policy_type = PhasicPolicy
    config_type = PpgConfig

    def __init__(self, policy: PhasicPolicy, config: PpgConfig) -> None:
        super().__init__(policy, config)
        self.auxiliary_head = orthogonal(OutputLayer(policy.action_head.in_features, 1), 0.1)
        self._phase_batches: list[_PhaseBatch] = []
        """No checkpoint holds this phase's batches, so a resume shortens one phase."""

    def optimizers(self, learning_rate: float) -> dict[str, Optimizer]:
        """Returns an optimiser for each phase, since their gradients differ in size."""
        return {
            "main": self.make_optimizer(self.policy.parameters(), learning_rate),
            "auxiliary": self.make_optimizer(self.parameters(), learning_rate),
        }

    def update(self, batch: Trajectories, context: UpdateContext) -> None:
        self._phase_batches.append(_PhaseBatch(batch, self.ppo_update(batch, context).values))
        if (context.updates + 1) % self.config.phase_updates == 0:
            self._auxiliary_phase(context)
            self._phase_batches.clear()

    def _auxiliary_phase(self, context: UpdateContext) -> None:
        predictor = Predictor(self.policy, context)
        passes = []
        for batch, targets in self._phase_batches:
            old_policy = self._frozen_distribution(predictor, batch, context)
            passes.append((batch, self._auxiliary_loss(predictor, batch, targets, old_policy)))
        for _ in range(self.config.auxiliary_epochs):
            # The batches take turns, so that none is fitted at the cost of the others.
            for turn in zip(*(context.epoch(batch) for batch, _ in passes), strict=True):
                for (_, loss), steps in zip(passes, turn, strict=True):
                    context.step("auxiliary", loss, steps)

    def _frozen_distribution(
        self, predictor: Predictor, batch: Trajectories, context: UpdateContext
    ) -> Distribution:
        """Returns the policy's distribution at every step of the batch, with no gradient."""
        with evaluating(self.policy):
            chunks = batch.all_steps().chunks(context.chunk_steps)
            parts = [predictor.unroll(batch, chunk, bootstrap=False) for chunk in chunks]
            masks = {k: torch.cat([part.masks[k] for part in parts]) for k in parts[0].masks}
            features = torch.cat([part.features.policy for part in parts])
            return self.policy.distribution(features, masks)

    def _auxiliary_loss(
        self, predictor: Predictor, batch: Trajectories, targets: Tensor, old_policy: Distribution
    ) -> Loss:
        def loss(steps: Steps) -> Tensors:
            features, masks, _ = predictor.unroll(batch, steps, bootstrap=False)
            auxiliary = value_loss(self.auxiliary_head(features.policy)[..., 0], targets[steps])
            value = value_loss(self.policy.values(features.value), targets[steps])
            kl = old_policy[steps].kl(self.policy.distribution(features.policy, masks))
            return {
                "loss": auxiliary + value + self.config.clone_weight * kl,
                "auxiliary_value_loss": auxiliary,
                "auxiliary_kl": kl,
            }

        return loss
