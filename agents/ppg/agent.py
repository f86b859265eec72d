"""PPG (Cobbe et al., 2021): phases of PPO, and between them, phases that teach features values.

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
        """The value loss never reaches the features that the policy uses."""
        return super().values(features.detach() if self.value_encoder is None else features)


class Kept(NamedTuple):
    batch: Trajectories
    targets: Tensor


class Ppg(Ppo):
    """PPO, plus a periodic phase that trains the policy's encoder to predict values."""

    config: PpgConfig
    policy_type = PhasicPolicy
    config_type = PpgConfig

    def __init__(self, policy: PhasicPolicy, config: PpgConfig) -> None:
        super().__init__(policy, config)
        self.auxiliary_head = orthogonal(OutputLayer(policy.action_head.in_features, 1), 0.1)
        self._kept: list[Kept] = []
        """Of this phase. No checkpoint has them, so a resume shortens one phase."""

    def optimizers(self, learning_rate: float) -> dict[str, Optimizer]:
        """Each phase has its own moments, since their gradients differ in size."""
        return {
            "main": self.make_optimizer(self.policy.parameters(), learning_rate),
            "auxiliary": self.make_optimizer(self.parameters(), learning_rate),
        }

    def update(self, batch: Trajectories, context: UpdateContext) -> None:
        self._kept.append(Kept(batch, self.ppo_update(batch, context).values))
        if (context.updates + 1) % self.config.phase_updates == 0:
            self._distill(context)
            self._kept.clear()

    def _distill(self, context: UpdateContext) -> None:
        predictor = Predictor(self.policy, context)
        passes = []
        for batch, targets in self._kept:
            before = self._distribution(predictor, batch, context)
            passes.append((batch, self._loss(predictor, batch, targets, before)))
        for _ in range(self.config.auxiliary_epochs):
            # The batches take turns, so that none is fitted at the cost of the others.
            for turn in zip(*(context.epoch(batch) for batch, _ in passes), strict=True):
                for (_, loss), steps in zip(passes, turn, strict=True):
                    context.step("auxiliary", loss, steps)

    def _distribution(
        self, predictor: Predictor, batch: Trajectories, context: UpdateContext
    ) -> Distribution:
        """At every step, with no gradient."""
        with evaluating(self.policy):
            chunks = batch.all_steps().chunks(context.chunk_steps)
            parts = [predictor.unroll(batch, chunk, bootstrap=False) for chunk in chunks]
            masks = {k: torch.cat([part.masks[k] for part in parts]) for k in parts[0].masks}
            features = torch.cat([part.features.policy for part in parts])
            return self.policy.distribution(features, masks)

    def _loss(
        self, predictor: Predictor, batch: Trajectories, targets: Tensor, before: Distribution
    ) -> Loss:
        def loss(steps: Steps) -> Tensors:
            features, masks, _ = predictor.unroll(batch, steps, bootstrap=False)
            auxiliary = value_loss(self.auxiliary_head(features.policy)[..., 0], targets[steps])
            value = value_loss(self.policy.values(features.value), targets[steps])
            kl = before[steps].kl(self.policy.distribution(features.policy, masks))
            return {
                "loss": auxiliary + value + self.config.clone_weight * kl,
                "auxiliary_value_loss": auxiliary,
                "auxiliary_kl": kl,
            }

        return loss
