"""Behaviour cloning: makes the dataset's actions likely."""

from torch import Tensor

from ...nets.tensors import Tensors
from ..actor_critic import ActorCritic, Predictor
from ..agent import Agent, UpdateContext, fit
from ..trajectories import Steps, Trajectories
from .config import BcConfig


class Bc(Agent[ActorCritic, BcConfig]):
    policy_type = ActorCritic
    config_type = BcConfig

    def update(self, batch: Trajectories, context: UpdateContext) -> None:
        predictor = Predictor(self.policy, context)

        def loss(steps: Steps) -> Tensors:
            now = predictor.predict(batch, steps)
            return {"loss": -now.log_probs, "policy_loss": -now.log_probs, **now.entropies}

        fit(context, self.config, loss)

    def held_out_loss(self, batch: Trajectories, context: UpdateContext) -> Tensor:
        return -Predictor(self.policy, context).evaluate(batch).log_probs
